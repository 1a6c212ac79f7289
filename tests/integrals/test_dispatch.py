"""Which formula a kernel gets, and what happens when there is none."""

import gpytorch.kernels as stock
import numpy as np
import pytest
import torch
from gpytorch.means import ZeroMean
from scipy import integrate

import gpytorch_bq as bq
from tests.helpers import assert_close, make, scaled, tensor

UNIT, SQUARE = bq.Box(0, 1), bq.Box([0, 0], 1)
CORRELATED = bq.Gaussian(0, np.eye(6) + 0.1)


class Exponential(stock.Kernel):
    """exp(x + y), whose hooks know only boxes."""

    def forward(self, x1, x2, diag=False, **_):
        return (x1 + x2)[..., 0].exp() if diag else (x1 + x2.mT).exp()

    def integrate_once(self, x, measure):
        return x[..., 0].exp() * (measure.upper.exp() - measure.lower.exp())

    def integrate_twice(self, measure, other=None):
        return torch.mul(*((m.upper.exp() - m.lower.exp())[0] for m in (measure, other or measure)))


def test_a_users_hooks_join_the_rules():
    kernel = scaled(Exponential(active_dims=[1]), 2.0) * stock.LinearKernel(active_dims=[0])
    kernel = kernel + make(stock.ConstantKernel(), constant=[1.0])
    measure = bq.Mixture([bq.Box([0, 0], [2, 1]), bq.Box([0, 1], [2, 3])], [1, 1])
    factor, variance = 2 * (np.exp(3) - 1), kernel.kernels[0].kernels[1].variance.item()
    once = 2 * variance * 0.5 * np.exp(0.25) * factor + 6
    assert_close(bq.integrate_once(kernel, [0.5, 0.25], measure), [once])
    assert_close(bq.integrate_twice(kernel, measure), 2 * variance * factor**2 + 36)
    model = bq.BQModel(
        [0.5],
        [np.exp(0.5)],
        measure=UNIT,
        covar_module=Exponential(),
        noise=0,
        mean_module=ZeroMean(),
    )
    assert_close(model.integral_posterior().mean, np.e - 1)


@pytest.mark.parametrize("base", [stock.RBFKernel, bq.kernels.RBFKernel, Exponential])
def test_a_subclass_inherits_a_formula_only_with_its_forward(base):
    class Same(base):
        pass

    class Doubled(base):
        def forward(self, *args, **kwargs):
            return 2 * super().forward(*args, **kwargs)

    assert bq.integrate_twice(Same(), UNIT) == bq.integrate_twice(base(), UNIT)
    with pytest.raises(bq.NoFormulaError, match="Doubled has no formula"):
        bq.integrate_twice(Doubled(), UNIT)
    points = bq.Empirical([0.1, 0.7])
    assert_close(
        bq.integrate_twice(Doubled().double(), points),
        2 * bq.integrate_twice(base().double(), points),
    )


def test_hooks_come_before_the_formula_and_may_call_it():
    class Counted(bq.kernels.RBFKernel):
        def integrate_twice(self, measure, other=None):
            return 1 + super().integrate_twice(measure, other)

    expected = 1 + bq.kernels.RBFKernel().integrate_twice(UNIT)
    assert_close(bq.integrate_twice(Counted(), UNIT), expected)


@pytest.mark.parametrize(
    ("kernel", "measure"),
    [
        (stock.RBFKernelGrad(), UNIT),
        (stock.CosineKernel(), SQUARE),
        (stock.PiecewisePolynomialKernel(), SQUARE),
        (bq.kernels.MaternKernel(), CORRELATED),
        (bq.kernels.WendlandKernel() * stock.RBFKernel(), UNIT),
        (stock.LinearKernel() * stock.RQKernel(), UNIT),
        (stock.PeriodicKernel(), CORRELATED),
        (stock.PolynomialKernel(30), CORRELATED),
        (stock.RBFKernel(ard_num_dims=3), bq.Sphere(3)),
        (stock.RBFKernel(active_dims=[0]), bq.Sphere(3)),
        (bq.kernels.GegenbauerKernel(), SQUARE),
    ],
    ids=lambda value: type(value).__name__,
)
def test_no_formula_is_an_error_with_a_way_out(kernel, measure):
    with pytest.raises(bq.NoFormulaError, match=r"bq\.Empirical|Lower the degree"):
        bq.integrate_twice(kernel, measure)


def test_a_large_empirical_measure_is_summed_in_tiles():
    points = torch.randn(3000, 2, dtype=torch.float64, requires_grad=True)
    kernel = make(stock.ArcKernel(stock.RBFKernel()))
    found, expected = (
        bq.integrate_twice(kernel, bq.Empirical(points)),
        kernel(points).to_dense().mean(),
    )
    assert_close(found, expected)
    for leaf in (points, kernel.raw_radius):
        grads = [torch.autograd.grad(v, leaf, retain_graph=True)[0] for v in (found, expected)]
        assert_close(*grads, atol=1e-14)


def test_a_product_of_mixtures_does_not_multiply_out():
    kernel, two = bq.kernels.RBFKernel(), bq.Mixture([UNIT, bq.Gaussian(2, 1)])
    assert_close(kernel.integrate_twice(bq.Product([two] * 30)), kernel.integrate_twice(two) ** 30)


def test_random_features_get_their_weights_when_first_integrated():
    kernel = stock.RFFKernel(4).double()
    found = bq.integrate_once(kernel, [0.3], UNIT)
    expected = integrate.quad(lambda y: kernel(tensor([0.3]), tensor([y])).to_dense().item(), 0, 1)
    assert_close(found, expected[:1])


@pytest.mark.parametrize("dim", [2, 3, 6])
@pytest.mark.parametrize(
    "build",
    [
        lambda: make(bq.kernels.GegenbauerKernel(12), lengthscale=0.5),
        lambda: make(bq.kernels.RBFKernel(), lengthscale=0.05),
        lambda: make(stock.MaternKernel(0.5), lengthscale=0.7),
        lambda: make(stock.RQKernel()) + make(stock.PolynomialKernel(4)),
    ],
    ids=["Gegenbauer", "RBF", "Matern", "RQ + Polynomial"],
)
def test_on_the_sphere(build, dim):
    kernel, sphere = build(), bq.Sphere(dim)
    x, turn = torch.linalg.qr(torch.randn(dim, 2, dtype=torch.float64))[0].T

    def mean_at(point):
        def integrand(angle):
            y = np.cos(angle) * x + np.sin(angle) * turn
            return kernel(point[None], y[None]).to_dense().item() * np.sin(angle) ** (dim - 2)

        total = integrate.quad(lambda angle: np.sin(angle) ** (dim - 2), 0, np.pi)[0]
        return integrate.quad(integrand, 0, np.pi, epsabs=0, epsrel=1e-11)[0] / total

    points = torch.stack([x, 1.1 * x]).requires_grad_()
    assert_close(bq.integrate_once(kernel, points, sphere), [mean_at(p) for p in points], rtol=1e-9)
    assert_close(bq.integrate_twice(kernel, sphere), mean_at(x), rtol=1e-9)
    assert torch.autograd.gradcheck(lambda p: bq.integrate_once(kernel, p[1:], sphere), points)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k: k.integrate_once([[0, 1, 2]], SQUARE), r"`x` has shape \(1, 3\)"),
        (lambda k: k.integrate_once([np.nan], UNIT), "`x` must be finite"),
        (lambda k: k.integrate_twice(UNIT, SQUARE), "`other` has 2"),
        (lambda k: bq.integrate_twice(stock.RBFKernel(active_dims=[2]), SQUARE), "`active_dims`"),
        (lambda k: bq.integrate_twice(None, UNIT), "`kernel` must be a GPyTorch kernel"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(bq.kernels.RBFKernel())
