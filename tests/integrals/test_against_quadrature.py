"""Every kernel under every measure that it supports, against quadrature of its own `forward`."""

import gpytorch.kernels as stock
import numpy as np
import pytest
import torch

import gpytorch_bq as bq
from gpytorch_bq import kernels as ours
from gpytorch_bq.integrals.decompose import decompose
from gpytorch_bq.integrals.gram import gram, gram_diagonal
from gpytorch_bq.numerics.modules import substituted
from tests.helpers import assert_close, make, rule, scaled, spectral, tensor

RADIUS = 0.7
"""The support of the compact kernels, where the oracle needs an edge."""


def with_lengthscales(cls, d, **kwargs):
    return make(cls(ard_num_dims=d, **kwargs), lengthscale=[0.6, 1.1][:d])


def periodic(d):
    kernel = stock.PeriodicKernel(ard_num_dims=d)
    return make(kernel, lengthscale=[1.5, 2.5][:d], period_length=[2.3, 3.1][:d])


def mixture(d, cls):
    sign = -1 if cls is ours.SpectralMixtureKernel else 1
    means, scales = np.array([[0.5, sign * 0.3], [0.1, 0.6]]), np.array([[0.2, 0.1], [0.05, 0.3]])
    return spectral([1.0, 2.0], means[:, :d], scales[:, :d], cls)


# Kernels that integrate under correlated Gaussians too.
GENERAL = {
    "RBF": lambda d: with_lengthscales(ours.RBFKernel, d),
    "SpectralMixture": lambda d: mixture(d, ours.SpectralMixtureKernel),
    "WeightedMatern": lambda d: make(
        with_lengthscales(ours.WeightedMaternKernel, d, nu=1.5), weights=[2, 0.3][:d]
    ),
    "stock RBF": lambda d: make(stock.RBFKernel(), lengthscale=0.8),
    "stock Matern 1/2": lambda d: with_lengthscales(stock.MaternKernel, d, nu=0.5),
    "stock Matern 3/2": lambda d: with_lengthscales(stock.MaternKernel, d, nu=1.5),
    "stock Matern 5/2": lambda d: make(stock.MaternKernel(), lengthscale=0.9),
    "stock RQ": lambda d: make(with_lengthscales(stock.RQKernel, d), alpha=0.7),
    "stock Periodic": periodic,
    "stock SpectralMixture": lambda d: mixture(d, stock.SpectralMixtureKernel),
    "stock SpectralDelta": lambda d: make(stock.SpectralDeltaKernel(d, 5), lengthscale=2.0),
    "stock RFF": lambda d: make(stock.RFFKernel(6, d), lengthscale=0.9),
    "stock Linear": lambda d: make(stock.LinearKernel(ard_num_dims=d), variance=[0.5, 2][:d]),
    "stock Polynomial": lambda d: make(stock.PolynomialKernel(3), offset=0.4),
    "stock Constant": lambda d: make(stock.ConstantKernel(), constant=[1.7]),
    "sum": lambda d: scaled(GENERAL["RBF"](d), 3.0) + GENERAL["stock Linear"](d),
    "RBF × Periodic": lambda d: GENERAL["stock RBF"](d) * scaled(periodic(d), 2.0),
    "(RBF + RFF) × mixture": lambda d: (
        (GENERAL["RBF"](d) + GENERAL["stock RFF"](d)) * GENERAL["SpectralMixture"](d)
    ),
    "last coordinate": lambda d: scaled(make(stock.MaternKernel(1.5, active_dims=[d - 1])), 2.0),
    "reversed coordinates": lambda d: with_lengthscales(
        stock.RBFKernel, d, active_dims=range(d)[::-1]
    ),
}
# Products over coordinates, which need those to be independent.
SEPARABLE = {
    "Matern 1/2": lambda d: with_lengthscales(ours.MaternKernel, d, nu=0.5),
    "Matern 3/2": lambda d: with_lengthscales(ours.MaternKernel, d, nu=1.5),
    "Matern 5/2": lambda d: with_lengthscales(ours.MaternKernel, d, nu=2.5),
    "Wendland 0": lambda d: make(ours.WendlandKernel(0), lengthscale=RADIUS),
    "Wendland 3": lambda d: make(ours.WendlandKernel(3), lengthscale=RADIUS),
    "Brownian": lambda d: ours.BrownianKernel(),
    "IntegratedWiener": lambda d: ours.IntegratedWienerKernel(2),
    "OrthogonalPolynomial": lambda d: make(ours.OrthogonalPolynomialKernel(bq.Box([-2] * d, 3), 4)),
}
ONE_DIMENSIONAL = {
    "stock Cosine": lambda d: make(stock.CosineKernel(), period_length=0.6),
    **{
        f"Matern {nu} × Cosine": lambda d, nu=nu: (
            make(ours.MaternKernel(nu), lengthscale=0.8)
            * make(stock.CosineKernel(), period_length=0.6)
        )
        for nu in (0.5, 2.5)
    },
    "RQ × Periodic": lambda d: make(stock.RQKernel(), alpha=30) * periodic(d),
    **{
        f"stock PiecewisePolynomial {q}": lambda d, q=q: make(
            stock.PiecewisePolynomialKernel(q), lengthscale=RADIUS
        )
        for q in range(4)
    },
}
DISJOINT = {
    "Matern(0) × Linear(1)": lambda d: (
        make(stock.MaternKernel(0.5, active_dims=[0])) * make(stock.LinearKernel(active_dims=[1]))
    ),
}
KERNELS = GENERAL | SEPARABLE | ONE_DIMENSIONAL | DISJOINT

MEASURES = {
    1: {
        "Box": bq.Box(-0.3, 1.2),
        "Gaussian": bq.Gaussian(0.2, 0.3),
        "TruncatedGaussian": bq.TruncatedGaussian(0.1, 0.5, -0.3, np.inf),
        "Mixture": bq.Mixture([bq.Box(0, 2), bq.Box(-1, 0.5), bq.Gaussian(1, 0.1)], [1, 2, 0.5]),
        "Empirical": bq.Empirical([0.1, 0.5, 1.7], [1, 2, 3]),
    },
    2: {
        "Box": bq.Box([-0.3, 0], [1.2, 0.5], normalize=True),
        "Gaussian": bq.Gaussian([0.2, 0.4], [0.1, 0.05]),
        "TruncatedGaussian": bq.TruncatedGaussian([0.1, 1], [0.5, 0.2], [-0.3, 0], [1.2, 0.5]),
        "Product": bq.Product(
            [bq.Mixture([bq.Box(-0.3, 1.2), bq.Gaussian(0, 0.1)]), bq.Empirical([0.2, 0.8])]
        ),
        "correlated": bq.Gaussian([0.2, 0.4], [[0.1, -0.04], [-0.04, 0.05]]),
    },
}
POINTS = tensor([[0.4, 0.3], [1.2, 0.0], [-0.9, 1.4]])
EDGES = [[-1, -0.3, 0, 0.1, 0.5, 1.2, 1.7, 2], [0, 0.2, 0.5, 0.8]]

PAIRS = [
    pytest.param(kernel, d, measure, id=f"{kernel}-{d}d-{measure}")
    for d, kernels in (
        (1, GENERAL | SEPARABLE | ONE_DIMENSIONAL),
        (2, GENERAL | SEPARABLE | DISJOINT),
    )
    for kernel in kernels
    for measure in MEASURES[d]
    if measure != "correlated" or kernel in GENERAL
]


def options(name, d, places):
    """Edges wherever the kernel has a kink, graded if that is a cone in the plane."""
    compact = "Wendland" in name or "Piecewise" in name
    kinks = [[0, *(p + s * RADIUS * compact for p in own for s in (-1, 0, 1))] for own in places]
    cone = d == 2 and "stock Matern" in name
    return {"kinks": kinks, "grading": 0.25 ** np.arange(1, 7) if cone else ()}


@torch.no_grad()
def once_by_quadrature(kernel, name, x, measure):
    values = []
    for point in x:
        nodes, weights = rule(measure, **options(name, len(point), point[:, None].tolist()))
        values.append(kernel(point[None], tensor(nodes)).to_dense()[0] @ tensor(weights))
    return torch.stack(values)


@torch.no_grad()
def twice_from_once(kernel, name, measure, other):
    """The kernel mean is checked on its own, and is much smoother than the kernel."""
    settings = options(name, measure.dim, EDGES[: measure.dim])
    settings.update(grading=settings["grading"][:2], pieces=8, order=8 if measure.dim == 2 else 12)
    nodes, weights = rule(measure, **settings)
    return bq.integrate_once(kernel, nodes, other) @ tensor(weights)


@pytest.mark.parametrize(("name", "d", "measure_name"), PAIRS)
def test_both_integrals(name, d, measure_name):
    kernel, measure, x = KERNELS[name](d), MEASURES[d][measure_name], POINTS[:, :d]
    expected = once_by_quadrature(kernel, name, x, measure)
    assert_close(bq.integrate_once(kernel, x, measure), expected, rtol=1e-9, atol=1e-11)
    twice = twice_from_once(kernel, name, measure, measure)
    assert_close(bq.integrate_twice(kernel, measure), twice, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("name", GENERAL | SEPARABLE | ONE_DIMENSIONAL)
def test_cross_terms_of_unlike_measures(name):
    kernel, measures = KERNELS[name](1), list(MEASURES[1].values())
    for i, measure in enumerate(measures):
        for other in measures[:i]:
            expected = twice_from_once(kernel, name, measure, other)
            for pair in ((measure, other), (other, measure)):
                assert_close(bq.integrate_twice(kernel, *pair), expected, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("name", ["RBF", "SpectralMixture", "stock RFF", "stock Polynomial"])
def test_cross_term_with_a_correlated_gaussian(name):
    kernel, measure, other = KERNELS[name](2), MEASURES[2]["Gaussian"], MEASURES[2]["correlated"]
    expected = twice_from_once(kernel, name, measure, other)
    assert_close(bq.integrate_twice(kernel, measure, other), expected, rtol=1e-9)
    assert_close(bq.integrate_twice(kernel, other, measure), expected, rtol=1e-9)


@pytest.mark.parametrize("name", KERNELS)
def test_the_decomposition_evaluates_as_forward_does(name):
    d = 1 if name in ONE_DIMENSIONAL else 2
    kernel, x1, x2 = KERNELS[name](d), torch.randn(5, d).double(), torch.randn(4, d).double()
    covariance = decompose(kernel, d)
    assert_close(gram(covariance, x1, x2), kernel(x1, x2).to_dense(), atol=1e-13)
    assert_close(gram_diagonal(covariance, x1), kernel(x1).to_dense().diagonal(), atol=1e-7)


@pytest.mark.parametrize(("name", "d", "measure_name"), PAIRS)
def test_gradients(name, d, measure_name):
    """A random directional derivative in points, hyperparameters and both measures at once."""
    kernel, measure = KERNELS[name](d), MEASURES[d][measure_name]
    parameters = list(kernel.parameters())
    start = [POINTS[:, :d] + 0.013, *parameters, *measure.tensors(), *measure.tensors()]
    direction = [0.1 * torch.randn_like(t) for t in start]
    direction = [(v + v.mT) / 2 if v.shape == (2, 2) else v for v in direction]

    def total(step):
        moved = iter([t.detach() + step * v for t, v in zip(start, direction, strict=True)])
        x = next(moved)
        k = substituted(kernel, {id(p): next(moved) for p in parameters})
        first = measure.map(lambda _: next(moved))
        shift = torch.full((d,), 0.11, dtype=torch.float64)
        second = measure.map(lambda _: next(moved)).affine(shift, 1 + shift)
        once = bq.integrate_once(k, x, first).sum()
        return once + bq.integrate_twice(k, first) + bq.integrate_twice(k, first, second)

    step = torch.zeros((), dtype=torch.float64, requires_grad=True)
    (found,) = torch.autograd.grad(total(step), step)
    assert_close(found, (total(1e-5) - total(-1e-5)) / 2e-5, rtol=1e-6, atol=1e-8)


BATCHED = {
    "RBF": lambda b: ours.RBFKernel(ard_num_dims=2, batch_shape=b),
    "Matern": lambda b: ours.MaternKernel(1.5, batch_shape=b),
    "Wendland": lambda b: ours.WendlandKernel(1, ard_num_dims=2, batch_shape=b),
    "WeightedMatern": lambda b: ours.WeightedMaternKernel(batch_shape=b),
    "SpectralMixture": lambda b: ours.SpectralMixtureKernel(2, 2, batch_shape=b),
    "stock Matern": lambda b: stock.ScaleKernel(stock.MaternKernel(batch_shape=b), batch_shape=b),
    "stock RQ": lambda b: stock.RQKernel(batch_shape=b),
    "stock Polynomial": lambda b: stock.PolynomialKernel(2, batch_shape=b),
    "stock Constant": lambda b: stock.ConstantKernel(batch_shape=b),
    "RBF × Periodic": lambda b: (
        stock.RBFKernel(batch_shape=b) * stock.PeriodicKernel(batch_shape=b)
    ),
}


@pytest.mark.parametrize("measure_name", ["Box", "Gaussian", "TruncatedGaussian", "Product"])
@pytest.mark.parametrize("name", BATCHED)
def test_batches_match_their_members(name, measure_name):
    kernel, measure = BATCHED[name](torch.Size([3])).double(), MEASURES[2][measure_name]
    for parameter in kernel.parameters():
        parameter.data.normal_(std=0.5)
    x = torch.randn(4, 1, 5, 2, dtype=torch.float64)
    once, twice = bq.integrate_once(kernel, x, measure), bq.integrate_twice(kernel, measure)
    assert (once.shape, twice.shape) == ((4, 3, 5), (3,))
    member = BATCHED[name](torch.Size()).double()
    for own, batched in zip(member.parameters(), kernel.parameters(), strict=True):
        own.data = batched.data[1]
    assert_close(once[2, 1], bq.integrate_once(member, x[2, 0], measure), atol=1e-14)
    assert_close(twice[1], bq.integrate_twice(member, measure))
