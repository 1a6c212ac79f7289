import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.kernels import ScaleKernel
from gpytorch.means import ConstantMean, LinearMean, ZeroMean
from scipy import optimize, stats

import gpytorch_bq as bq
from tests.helpers import assert_close, make
from tests.models.test_model import EXACT, UNIT, X, Y

RNG = np.random.default_rng(0)
SCATTERED = RNG.random(40)
NOISY = np.sin(9 * SCATTERED) + 0.1 * RNG.normal(size=40)


@pytest.mark.parametrize("prior", [None, gpytorch.priors.GammaPrior(30.0, 100.0)])
def test_it_finds_the_maximum(prior):
    def loss(logs):
        scale, length, noise = np.exp(logs)
        gram = scale * np.exp(-(((SCATTERED[:, None] - SCATTERED) / length) ** 2) / 2)
        extra = stats.gamma(30, scale=0.01).logpdf(length) if prior else 0
        return -stats.multivariate_normal(cov=gram + noise * np.eye(40)).logpdf(NOISY) - extra

    kernel = ScaleKernel(gpytorch.kernels.RBFKernel(lengthscale_prior=prior))
    model = bq.BQModel(SCATTERED, NOISY, covar_module=kernel, mean_module=ZeroMean()).fit()
    found = [kernel.outputscale, kernel.base_kernel.lengthscale, model.likelihood.noise]
    expected = np.exp(optimize.minimize(loss, np.log([1, 0.2, 0.01])).x)
    assert_close([value.item() for value in found], expected, rtol=2e-3)


MODULES = {
    "default": dict,
    "stock": lambda: {
        "covar_module": ScaleKernel(gpytorch.kernels.RBFKernel()),
        "mean_module": ConstantMean(),
    },
    "spectral": lambda: {"covar_module": bq.kernels.SpectralMixtureKernel(1)},
    "linear": lambda: {"mean_module": LinearMean(1)},
}


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize(
    ("start", "width", "level", "size"),
    [(0, 1e3, 0, 1), (1.8e9, 1e5, 0, 1), (0, 1e-6, 0, 1e-8), (0, 1, 1e6, 1), (0, 1, 0, 1e12)],
)
def test_it_is_free_of_units(name, start, width, level, size):
    def posterior(start, width, level, size):
        measure = bq.Box(start, start + 1.2 * width, normalize=True)
        x, y = start + width * SCATTERED, level + size * NOISY
        return bq.BQModel(x, y, measure=measure, **MODULES[name]()).fit().integral_posterior()

    found, expected = posterior(start, width, level, size), posterior(0, 1, 0, 1)
    assert_close((found.mean - level) / size, expected.mean, atol=2e-3 * expected.stddev.item())
    assert_close(found.stddev / size, expected.stddev, rtol=2e-3)


def test_learned_noise_has_no_floor():
    x = np.linspace(0, 1, 15)
    kernel = ScaleKernel(bq.kernels.RBFKernel())
    posterior = (
        bq.BQModel(x, 1 + np.sin(3 * x), measure=UNIT, covar_module=kernel)
        .fit()
        .integral_posterior()
    )
    assert abs(posterior.mean - EXACT) < 3 * posterior.stddev < 3e-6


@pytest.mark.parametrize("noise", [0, None])
@pytest.mark.parametrize(
    ("x", "y", "exact", "widest"),
    [
        (X, 1 + 0 * X, 1, 0.01),
        (X, 100 * X, 50, 0.01),
        (np.r_[X, 0.5 + 1e-12], np.r_[Y, 1 + np.sin(1.5 + 3e-12)], EXACT, 0.01),
        (np.r_[X, X], np.r_[Y, Y], EXACT, 0.01),
        ([0.5], [2.0], EXACT, 5),
    ],
    ids=["constant", "line", "close nodes", "repeats", "one node"],
)
def test_small_hard_inputs(x, y, exact, widest, noise):
    posterior = bq.BQModel(x, y, measure=UNIT, noise=noise).fit().integral_posterior()
    assert abs(posterior.mean - exact) < 3 * posterior.stddev
    assert 0 < posterior.stddev < widest


def test_values_that_are_all_zero_give_no_certainty():
    assert bq.BQModel(X, 0 * X, measure=UNIT).fit().integral_posterior().stddev > 1e-4


def test_frozen_parameters_and_constraints_hold():
    kernel = ScaleKernel(
        gpytorch.kernels.RBFKernel(lengthscale_constraint=gpytorch.constraints.Interval(0.5, 2))
    )
    make(kernel, outputscale=3.0).raw_outputscale.requires_grad_(False)
    model = bq.BQModel(SCATTERED, NOISY, covar_module=kernel, noise=0.01).fit()
    assert_close(kernel.outputscale, 3.0)
    assert_close(kernel.base_kernel.lengthscale.item(), 0.5, rtol=1e-4)
    assert model.likelihood.noise == 0.01


def test_a_prior_with_bounded_support():
    kernel = bq.kernels.RBFKernel(lengthscale_prior=gpytorch.priors.UniformPrior(0.5, 0.8))
    bq.BQModel(SCATTERED, NOISY, covar_module=kernel, noise=0.01).fit()
    assert_close(kernel.lengthscale.item(), 0.5, rtol=1e-4)


def test_a_spectral_mixture_beside_a_constant_column():
    x = np.c_[SCATTERED, np.full(40, 7.0)]
    line = bq.Product([UNIT, bq.Empirical([7])])
    model = bq.BQModel(x, NOISY, measure=line, covar_module=bq.kernels.SpectralMixtureKernel(2, 2))
    posterior = model.fit().integral_posterior()
    assert abs(posterior.mean - (1 - np.cos(9)) / 9) < 3 * posterior.stddev < 0.1


def test_fit_is_repeatable_and_leaves_the_generator_alone():
    state = torch.get_rng_state()
    first, second = (bq.BQModel(SCATTERED, NOISY, measure=UNIT).fit() for _ in range(2))
    assert first.integral_posterior().mean == second.integral_posterior().mean
    assert torch.get_rng_state().equal(state)
