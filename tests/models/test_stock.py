"""`bq.integral_posterior` against numerical integration of each model's own posterior."""

import copy
from unittest import mock

import gpytorch
import numpy as np
import pytest
import torch
from botorch.models import ModelListGP, MultiTaskGP, SingleTaskGP, SingleTaskVariationalGP
from botorch.models.fully_bayesian import SaasFullyBayesianSingleTaskGP
from botorch.models.map_saas import AdditiveMapSaasSingleTaskGP, EnsembleMapSaasSingleTaskGP
from botorch.models.transforms import input as inputs
from botorch.models.transforms import outcome
from gpytorch import kernels, means, variational
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import GaussianLikelihood

import gpytorch_bq as bq
from tests.helpers import assert_close, integrate_posterior, make, rule, scaled, tensor

pytestmark = pytest.mark.filterwarnings("ignore::botorch.exceptions.InputDataWarning")

BOX = bq.Box([10, -1], [14, 0])
OTHER = bq.Box([11, -0.5], [15, 0.5], normalize=True)
RULE = {"pieces": 2, "order": 9}


def data(*batch, outputs=1):
    x = BOX.from_unit_cube(torch.rand(*batch, 12, 2, dtype=torch.float64))
    y = [50 * (i + 1) + 7 * (x[..., 0] + i * x[..., 1]).sin() for i in range(outputs)]
    return x, torch.stack(y, -1)


def shaken(model):
    """Distinct, moderate hyperparameters, without the time that a fit takes."""
    for name, parameter in model.named_parameters():
        if "lengthscale" in name:
            parameter.data.uniform_(0.6, 1.0)
        elif "constant" in name or "variational_mean" in name:
            parameter.data.normal_()
        elif "chol_variational" in name:
            parameter.data.uniform_(0.1, 0.3)
    return model


def normalize(**kwargs):
    return {"input_transform": inputs.Normalize(2, **kwargs)}


def multitask(task_feature=-1, tasks=(0, 1, 2), **kwargs):
    x, y = data()
    task = tensor(tasks).repeat(4)[:, None]
    x = torch.cat([task, x] if task_feature == 0 else [x, task], -1)
    transform = inputs.Normalize(3, indices=[1, 2] if task_feature == 0 else [0, 1])
    return MultiTaskGP(x, y + 3 * task, task_feature, input_transform=transform, **kwargs)


def fully_bayesian():
    # Only NUTS needs JAX, and the samples are given here.
    with mock.patch.multiple("botorch.models.fully_bayesian", _HAS_JAX=True, jnp=np, create=True):
        model = SaasFullyBayesianSingleTaskGP(
            *data(), outcome_transform=outcome.Standardize(1), **normalize()
        )
    shapes = {"lengthscale": (4, 1, 2), "outputscale": (4,), "mean": (4,), "noise": (4, 1)}
    model.load_mcmc_samples(
        {k: 1.5 + torch.rand(s, dtype=torch.float64) for k, s in shapes.items()}
    )
    return model.eval()


def sparse(outputs):
    model = SingleTaskVariationalGP(
        *data(outputs=outputs),
        num_outputs=outputs,
        inducing_points=torch.rand(5, 2, dtype=torch.float64),
        outcome_transform=outcome.Standardize(outputs),
        **normalize(),
    )
    model.posterior(data()[0])
    return model.train()


def chained():
    first = inputs.AffineInputTransform(2, tensor([2, 3]), tensor([1, 0]), reverse=True)
    transform = inputs.ChainedInputTransform(a=first, b=inputs.InputStandardize(2))
    kernel = kernels.RBFKernel(lengthscale_constraint=gpytorch.constraints.GreaterThan(1))
    return SingleTaskGP(*data(), input_transform=transform, covar_module=kernel)


BOTORCH = {
    "default": lambda: SingleTaskGP(*data(), covar_module=kernels.RQKernel()),
    "Normalize": lambda: SingleTaskGP(*data(), **normalize()),
    "some columns": lambda: SingleTaskGP(*data(), **normalize(indices=[0])),
    "chained": chained,
    "fixed noise": lambda: SingleTaskGP(*data(), torch.rand(12, 1).double(), **normalize()),
    "linear mean": lambda: SingleTaskGP(*data(), mean_module=means.LinearMean(2), **normalize()),
    "two outputs": lambda: SingleTaskGP(*data(outputs=2), **normalize()),
    "batch": lambda: SingleTaskGP(*data(3), **normalize(batch_shape=torch.Size([3]))),
    "batch of two outputs": lambda: SingleTaskGP(
        *data(3, outputs=2), **normalize(bounds=BOX.bounds)
    ),
    "list": lambda: ModelListGP(
        BOTORCH["Normalize"](), BOTORCH["two outputs"](), multitask(output_tasks=[1])
    ),
    "tasks": multitask,
    "tasks first, renamed": lambda: multitask(0, (2, 5, 7), output_tasks=[7, 2]),
    "tasks, one mean": lambda: multitask(mean_module=means.ConstantMean()),
    "fully Bayesian": fully_bayesian,
    "ensemble": lambda: EnsembleMapSaasSingleTaskGP(*data(), num_taus=3, **normalize()),
    "additive": lambda: AdditiveMapSaasSingleTaskGP(*data(), **normalize()),
    "variational": lambda: sparse(1),
    "variational, two outputs": lambda: sparse(2),
}


@torch.no_grad()
def by_quadrature(model, measures):
    """The mean `(*batch, m, o)` and covariance `(*batch, m·o, m·o)`, from `model.posterior`."""
    rules = [tuple(map(tensor, rule(measure, **RULE))) for measure in measures]
    posterior = model.posterior(torch.cat([x for x, _ in rules]))
    weights = torch.block_diag(*(w for _, w in rules))
    identity = torch.eye(posterior.mean.shape[-1], dtype=torch.float64)
    if getattr(posterior.distribution, "_interleaved", True):
        functional = torch.kron(weights, identity)
    else:
        functional = torch.einsum("mn,ab->mabn", weights, identity).flatten(2).flatten(0, 1)
    mean = weights @ posterior.mean
    covariance = functional @ posterior.distribution.covariance_matrix @ functional.T
    if hasattr(posterior, "mixture_mean"):
        return mean.mean(0), covariance.mean(0) + mean.flatten(1).T.cov(correction=0)
    return mean, covariance


@pytest.mark.filterwarnings("ignore::botorch.exceptions.UserInputWarning")
@pytest.mark.parametrize("name", BOTORCH)
def test_botorch_models(name):
    model = shaken(BOTORCH[name]())
    state, training = copy.deepcopy(model.state_dict()), model.training
    found, single = (bq.integral_posterior(model, m) for m in ([BOX, OTHER], BOX))
    assert model.training == training
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0, equal_nan=True)
    mean, covariance = by_quadrature(model, [BOX, OTHER])
    # The oracle's rule is coarse for Matérn kernels, and variational models add jitter to it.
    loose = name in ("fully Bayesian", "ensemble", "additive") or "variational" in name
    assert_close(found.mean, mean.squeeze(-1), rtol=1e-5 if loose else 1e-8)
    assert_close(found.covariance_matrix, covariance, rtol=2e-3 if loose else 1e-6, atol=1e-10)
    assert_close(single.mean, mean[..., 0, :].squeeze(-1), rtol=1e-5)
    assert_close(bq.integral_posterior(model, BOX).variance, single.variance)


def test_tasks_that_are_standardized_separately():
    model = shaken(multitask(outcome_transform=outcome.StratifiedStandardize(-1, torch.arange(3))))
    found = bq.integral_posterior(model, BOX)
    for task in range(3):
        with_task = bq.Product([BOX, bq.Empirical([task])])
        mean, variance = integrate_posterior(lambda x: model.posterior(x).mvn, with_task, **RULE)
        assert_close(found.mean[task], mean, rtol=1e-8)
        assert_close(found.variance[task], variance, rtol=1e-6)


class Plain(gpytorch.models.ExactGP):
    def __init__(self, x, y, likelihood, kernel):
        super().__init__(x, y, likelihood)
        self.m, self.k = means.LinearMean(2), kernel

    def forward(self, x):
        return MultivariateNormal(self.m(x), self.k(x))


def plain(inducing=False):
    (x, y), likelihood = data(), make(GaussianLikelihood(), noise=0.01)
    kernel = scaled(make(kernels.RBFKernel(), lengthscale=1.5), 30.0)
    if inducing:
        kernel = kernels.InducingPointKernel(kernel, x[:5] + 0.1, likelihood)
    return Plain(x, y[:, 0], likelihood, kernel).double()


class Approximate(gpytorch.models.ApproximateGP):
    def __init__(self, strategy, distribution, latents=0):
        batch = torch.Size([latents] if latents else [])
        inner = strategy(self, data()[0][:5], distribution(5, batch), jitter_val=1e-10)
        super().__init__(
            variational.LMCVariationalStrategy(inner, 3, latents) if latents else inner
        )
        self.mean_module = means.ConstantMean(batch_shape=batch)
        self.covar_module = kernels.RBFKernel(batch_shape=batch)

    def forward(self, x):
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))


def approximate(strategy=variational.VariationalStrategy, distribution=None, latents=0):
    distribution = distribution or variational.CholeskyVariationalDistribution
    model = Approximate(strategy, distribution, latents).double()
    model(data()[0])
    return shaken(model)


GPYTORCH = {
    "exact": plain,
    "inducing points": lambda: plain(inducing=True),
    "whitened": approximate,
    "unwhitened": lambda: approximate(variational.UnwhitenedVariationalStrategy),
    "mean field": lambda: approximate(distribution=variational.MeanFieldVariationalDistribution),
    "point estimate": lambda: approximate(distribution=variational.DeltaVariationalDistribution),
}


@pytest.mark.parametrize("name", GPYTORCH)
def test_gpytorch_models(name):
    model = GPYTORCH[name]()
    found = bq.integral_posterior(model, BOX)
    assert model.training
    mean, variance = integrate_posterior(model.eval(), BOX, **RULE)
    assert_close(found.mean, mean, rtol=1e-7)
    assert_close(found.variance, variance, rtol=1e-6)


def test_coregionalized_outputs():
    model = approximate(latents=2).eval()
    x, weights = map(tensor, rule(BOX, **RULE))
    functional, normal = torch.kron(weights, torch.eye(3).double()), model(x)
    found = bq.integral_posterior(model, BOX)
    assert_close(found.mean, weights @ normal.mean, rtol=1e-7)
    expected = functional @ normal.covariance_matrix @ functional.T
    assert_close(found.covariance_matrix, expected, rtol=1e-4)


@pytest.mark.parametrize("name", GPYTORCH)
def test_gradients_reach_the_parameters(name):
    model = GPYTORCH[name]()

    def value():
        posterior = bq.integral_posterior(model, BOX)
        return posterior.mean + 10 * posterior.stddev

    parameters = list(model.parameters())
    steps = [1e-6 * torch.randn_like(p) for p in parameters]
    grads = torch.autograd.grad(value(), parameters)
    ends = []
    for factor in (1, -2):
        for parameter, step in zip(parameters, steps, strict=True):
            parameter.data += factor * step
        ends.append(value())
    slope = sum((grad * step).sum() for grad, step in zip(grads, steps, strict=True))
    assert_close(slope, (ends[0] - ends[1]) / 2, rtol=1e-5)


def test_float32_agrees_with_float64():
    model = plain().float()
    single = bq.integral_posterior(model, BOX)
    assert model.train_targets.dtype == model.k.raw_outputscale.dtype == torch.float32
    assert_close(single.mean, bq.integral_posterior(model.double(), BOX).mean)


class Deep(Plain):
    def forward(self, x):
        return super().forward(x + 0.01 * x.sin())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: SingleTaskGP(*data(), outcome_transform=outcome.Log()), "Log transform"),
        (lambda: SingleTaskGP(*data(), input_transform=inputs.Log10([0])), "Log10 transform"),
        (
            lambda: Deep(data()[0], data()[1][:, 0], GaussianLikelihood(), kernels.RBFKernel()),
            "deep",
        ),
        (lambda: torch.nn.Linear(2, 1), "Linear is not one"),
    ],
)
def test_what_has_no_formula_is_refused_with_a_way_out(build, message):
    with pytest.raises((bq.NoFormulaError, ValueError), match=f"{message}.*measure.sample"):
        bq.integral_posterior(build(), BOX)
