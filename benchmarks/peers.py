"""The other libraries, each used as its documentation shows.

The integrators take (f, dimension, budget, seed) for the unit cube, and return an estimate and its
standard deviation.
"""

import GPy
import numpy as np
import qmcpy
from emukit.model_wrappers import gpy_quadrature_wrappers as wrappers
from emukit.quadrature import kernels
from emukit.quadrature.loop import VanillaBayesianQuadratureLoop
from emukit.quadrature.measures import LebesgueMeasure
from emukit.quadrature.methods import VanillaBayesianQuadrature
from scipy.stats import qmc


def emukit_model(x, y, lengthscale=1.0, noise=None, matern=False):
    """Emukit's model on the unit cube. Without `noise` the values are exact."""
    dim, column = x.shape[1], y[:, None]
    measure = LebesgueMeasure.from_bounds([(0, 1)] * dim)
    if matern:
        wrapped = wrappers.ProductMatern32GPy(
            lengthscales=np.full(dim, lengthscale), variance=y.var() or 1
        )
        base, kernel = (
            wrapped.gpy_matern,
            kernels.QuadratureProductMatern32LebesgueMeasure(wrapped, measure),
        )
    else:
        base = GPy.kern.RBF(dim, 1.0, lengthscale)
        kernel = kernels.QuadratureRBFLebesgueMeasure(wrappers.RBFGPy(base), measure)
    gp = GPy.models.GPRegression(x, column, base, noise_var=noise or 1)
    wrapper = wrappers.BaseGaussianProcessGPy(kernel, gp, noise_free=noise is None)
    return VanillaBayesianQuadrature(wrapper, x, column)


def _power_of_two(budget):
    return 2 ** round(np.log2(budget))


def _estimate(model):
    mean, variance = model.integrate()
    return float(mean), float(np.sqrt(max(variance, 0)))


def _sobol_nodes(dim, count, seed):
    return qmc.Sobol(dim, seed=seed).random(2 ** int(np.ceil(np.log2(count))))[:count]


def emukit_loop(f, dim, budget, seed):
    np.random.seed(seed)
    x = _sobol_nodes(dim, 3 + 2 * dim, seed)
    model = emukit_model(x, f(x), 0.3)
    VanillaBayesianQuadratureLoop(model).run_loop(lambda x: f(x)[:, None], budget - len(x))
    return _estimate(model)


def emukit_sobol(f, dim, budget, seed, matern=False):
    x = _sobol_nodes(dim, budget, seed)
    model = emukit_model(x, f(x), 0.3, matern=matern)
    model.optimize()
    return _estimate(model)


def emukit_matern(f, dim, budget, seed):
    return emukit_sobol(f, dim, budget, seed, matern=True)


def _qmcpy(criterion, points, f, budget):
    integrand = qmcpy.CustomFun(qmcpy.Uniform(points), f)
    count = _power_of_two(budget)
    rule = criterion(integrand, abs_tol=1e-14, n_init=count, n_limit=count, alpha=0.05)
    estimate, data = rule.integrate()
    return float(estimate), float(data.comb_bound_diff) / 2 / 1.96


def qmcpy_lattice(f, dim, budget, seed):
    return _qmcpy(qmcpy.CubQMCBayesLatticeG, qmcpy.Lattice(dim, seed=seed), f, budget)


def qmcpy_net(f, dim, budget, seed):
    return _qmcpy(qmcpy.CubQMCBayesNetG, qmcpy.DigitalNetB2(dim, seed=seed), f, budget)


def sobol(f, dim, budget, seed):
    return float(f(_sobol_nodes(dim, _power_of_two(budget), seed)).mean()), np.nan


INTEGRATORS = [emukit_loop, emukit_sobol, emukit_matern, qmcpy_lattice, qmcpy_net, sobol]
