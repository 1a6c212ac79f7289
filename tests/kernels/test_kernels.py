"""Our kernels' values against their definitions."""

import gpytorch
import numpy as np
import pytest
import torch
from scipy import integrate, special

import gpytorch_bq as bq
from gpytorch_bq import kernels
from tests.helpers import assert_close, make, spectral, tensor

X1, X2 = np.random.default_rng(0).uniform(-1, 2, (2, 5, 2))
LAGS = X1[:, None] - X2
R = np.abs(LAGS) / [0.9, 2.0]


def values(kernel, x1=X1, x2=X2):
    return kernel(tensor(x1), tensor(x2)).to_dense()


def ard(cls, *args, **values):
    return make(cls(*args, ard_num_dims=2), lengthscale=[0.9, 2.0], **values)


def matern(nu):
    s = np.sqrt(2 * nu) * R
    return 2 ** (1 - nu) / special.gamma(nu) * s**nu * special.kv(nu, s)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_matern(nu):
    assert_close(values(ard(kernels.MaternKernel, nu)), matern(nu).prod(-1))
    weighted = ard(kernels.WeightedMaternKernel, nu, weights=[3, 0.1])
    assert_close(values(weighted), (1 + [3, 0.1] * matern(nu)).prod(-1))


def test_rbf():
    kernel = make(kernels.RBFKernel(ard_num_dims=2), lengthscale=[0.9, 2.0])
    assert_close(values(kernel), np.exp(-(R**2).sum(-1) / 2))


@pytest.mark.parametrize("q", range(4))
def test_wendland(q):
    """Wendland's functions are truncated powers, integrated q times against t dt."""
    r = np.polynomial.Polynomial([0, 1])
    profile = (1 - r) ** (q + 1)
    for _ in range(q):
        profile = -(r * profile).integ(lbnd=1)
    expected = (profile(np.minimum(R, 1)) / profile(0)).prod(-1)
    assert_close(values(ard(kernels.WendlandKernel, q)), expected, atol=1e-12)


def test_the_spectral_mixture_is_a_sum_of_products():
    means, scales = np.array([[0.5, -0.3], [0.1, 0.6]]), np.array([[0.2, 0.1], [0.05, 0.3]])
    terms = np.cos(2 * np.pi * LAGS @ means.T) * np.exp(-2 * np.pi**2 * LAGS**2 @ scales.T**2)
    assert_close(values(spectral([1, 2], means, scales)), terms @ [1, 2])


@pytest.mark.parametrize("order", [0, 1, 3])
def test_integrated_wiener(order):
    kernel = kernels.IntegratedWienerKernel(order, origin=1)
    shared = integrate.quad(lambda u: ((0.7 - u) * (2 - u)) ** order, 0, 0.7)[0]
    expected = shared / special.factorial(order) ** 2
    assert_close(values(kernel, [1.7, 0.3], [3, -1]), expected * np.eye(2))


@pytest.mark.parametrize(
    ("measure", "polynomial"),
    [
        (bq.Box(-1, 1), lambda j, x: special.eval_legendre(j, x) * np.sqrt(2 * j + 1)),
        (
            bq.Gaussian(0, 1),
            lambda j, x: special.eval_hermitenorm(j, x) / special.factorial(j) ** 0.5,
        ),
    ],
)
def test_orthogonal_polynomials(measure, polynomial):
    kernel, j = make(kernels.OrthogonalPolynomialKernel(measure, 9), decay=0.3), np.arange(10)
    expected = (polynomial(j, X1[:, :1]) * 0.3**j) @ polynomial(j, X2[:, :1]).T
    assert_close(values(kernel, X1[:, 0], X2[:, 0]), expected)


def test_gegenbauer():
    x, k = bq.Sphere(3).sample(4, seed=0), np.arange(7)
    spectrum = (2 * k + 1) * (3 / 0.25 + k * (k + 1)) ** -2.5
    expected = np.polynomial.legendre.legval((x @ x.T).numpy(), spectrum / spectrum.sum())
    assert_close(values(make(kernels.GegenbauerKernel(6, 1.5), lengthscale=0.5), x, x), expected)


def test_a_number_is_set_without_passing_through_float32():
    kernel = kernels.RBFKernel().double()
    kernel.lengthscale = 0.1
    assert_close(kernel.lengthscale, [[0.1]], rtol=1e-15)


@pytest.mark.parametrize(("start", "unit"), [(0, 1), (1.8e9, 1e5)])
def test_initialization_finds_signed_frequencies_in_any_units(start, unit):
    x = np.random.default_rng(0).random((100, 2))
    y = 5 + 2 * np.sin(2 * np.pi * x @ [3, -2]) + np.cos(2 * np.pi * x @ [1, 4])
    kernel = kernels.SpectralMixtureKernel(2, 2).double().initialize_from_data(start + unit * x, y)
    assert_close(kernel.mixture_means[:, 0] * unit, [[3, -2], [1, 4]], atol=0.3)
    assert_close(kernel.mixture_weights, [2, 0.5], rtol=0.35)


def test_a_model_initializes_only_what_was_not_set():
    kernel, x = kernels.SpectralMixtureKernel(1), np.linspace(0, 1, 50)
    kernel.mixture_weights = 1.0
    bq.BQModel(x, 9 * np.sin(6 * np.pi * x), covar_module=kernel)
    assert kernel.mixture_weights == 1
    assert_close(kernel.mixture_means.item(), 3, atol=0.1)


def test_they_work_in_float32_under_stock_kernels_with_priors():
    prior = gpytorch.priors.UniformPrior(1.0, 2.0)
    base = kernels.SpectralMixtureKernel(2, mixture_means_prior=prior)
    base.sample_from_prior("mixture_means_prior")
    assert ((base.mixture_means > 1) & (base.mixture_means < 2)).all()
    assert gpytorch.kernels.ScaleKernel(base)(torch.rand(3)).to_dense().dtype == torch.float32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.MaternKernel(2), "`nu` must be"),
        (lambda: kernels.SpectralMixtureKernel(0), "`num_mixtures`"),
        (lambda: make(kernels.RBFKernel(), lengthscale=-1), "`lengthscale` must satisfy"),
        (
            lambda: make(kernels.RBFKernel(), lengthscale=[1, 2]),
            "`lengthscale` must have the shape",
        ),
        (lambda: kernels.OrthogonalPolynomialKernel(bq.Empirical([0, 1]), 2), "distinct points"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
