"""Changing the base class of an `ExactGP`, and adding `measure=`, changes nothing else."""

import copy
import pickle

import gpytorch
import pytest
import torch
from botorch import fit_gpytorch_mll
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood

import gpytorch_bq as bq
from tests.helpers import assert_close, integrate_posterior

UNIT = bq.Box(0, 1)


class Tutorial:
    def __init__(self, x, y, likelihood, **kwargs):
        super().__init__(x, y, likelihood, **kwargs)
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

    def forward(self, x):
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))


class Stock(Tutorial, gpytorch.models.ExactGP):
    pass


class DropIn(Tutorial, bq.BQModel):
    pass


def data(dtype=torch.float64):
    x = torch.linspace(0, 1, 20, dtype=dtype)
    return x, (6 * x).sin() + 0.1 * (1000 * x).sin()


def adam(model, x, y):
    mll = ExactMarginalLogLikelihood(model.likelihood, model)
    optimizer = torch.optim.Adam(model.train().parameters(), lr=0.1)
    for _ in range(40):
        optimizer.zero_grad()
        (-mll(model(x), y)).backward()
        optimizer.step()
    return model.eval()


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 1e-3), (torch.float64, 1e-8)])
def test_the_adam_loop_and_predictions(dtype, rtol):
    x, y = data(dtype)
    stock = adam(Stock(x, y, GaussianLikelihood()).to(dtype), x, y)
    ours = adam(DropIn(x, y, GaussianLikelihood(), measure=UNIT).to(dtype), x, y)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=rtol, atol=rtol)
    found, expected = (model.likelihood(model(x[:5] + 0.01)) for model in (ours, stock))
    torch.testing.assert_close(
        found.confidence_region(), expected.confidence_region(), rtol=rtol, atol=rtol
    )
    assert found.sample(torch.Size([3])).shape == (3, 5)
    ours.load_state_dict(stock.state_dict())
    posterior = ours.integral_posterior()
    mean, variance = integrate_posterior(stock.double().train().eval(), UNIT)
    assert_close(posterior.mean, mean, rtol=rtol)
    assert_close(posterior.variance, variance, rtol=rtol)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("subclass", [True, False])
def test_fit_gpytorch_mll_adam_and_fit_agree(subclass, dtype):
    def build():
        if subclass:
            return DropIn(*data(dtype), GaussianLikelihood(), measure=UNIT)
        return bq.BQModel(*data(dtype), measure=UNIT, noise=0.005)

    model, expected = build(), build().fit().integral_posterior()
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    for fitted in (model, adam(build(), *data(dtype))):
        assert abs(fitted.integral_posterior().mean - expected.mean) < 0.1 * expected.stddev
    assert_close(model.integral_posterior().stddev, expected.stddev, rtol=0.02)


def test_state_dict_copy_and_pickle():
    fitted, fresh = bq.BQModel(*data(), measure=UNIT).fit(), bq.BQModel(*data(), measure=UNIT)
    fresh.load_state_dict(fitted.state_dict())
    for twin in (
        fresh,
        copy.deepcopy(fitted),
        pickle.loads(pickle.dumps(fitted)),
        fitted.to("cpu"),
    ):
        assert twin.integral_posterior().variance == fitted.integral_posterior().variance


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: MultivariateNormal(m.mean_module(x), m.covar_module(x.square())),
        lambda m, x: MultivariateNormal(m.mean_module(x), m.covar_module(1.001 * x)),
        lambda m, x: MultivariateNormal(m.mean_module(x), m.covar_module(x.clamp(0, 1))),
        lambda m, x: MultivariateNormal(m.mean_module(x) + 1e-9, m.covar_module(x)),
        lambda m, x: MultivariateNormal(m.mean_module(x), m.covar_module(x) * 2),
        lambda m, x: MultivariateNormal(m.mean_module(x), m.covar_module.base_kernel(x)),
    ],
)
@pytest.mark.parametrize("lengthscale", [1e-4, 0.3])
def test_another_forward_is_an_error(forward, lengthscale):
    cls = type("Other", (DropIn,), {"forward": forward})
    model = cls(*data(), GaussianLikelihood(), measure=bq.Box(0, 2))
    model.covar_module.base_kernel.lengthscale = lengthscale
    for use in (model.integral_posterior, model.quadrature_rule, lambda: bq.marginalize(model)):
        with pytest.raises(ValueError, match=r"`Other\.forward` is not"):
            use()
