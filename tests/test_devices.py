"""Everything runs on the data's device: on CUDA if there is one, and by a stand-in if not."""

import copy
from concurrent.futures import Executor, Future
from unittest import mock

import gpytorch
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gpytorch_bq as bq
from gpytorch_bq.models.warped.model import METHODS
from tests.helpers import assert_close
from tests.integrals.test_against_quadrature import KERNELS, MEASURES, PAIRS, POINTS
from tests.solvers.test_against_dense import CASES, pair, results

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class OneDevice(TorchDispatchMode):
    """With "meta" as the default device, a tensor made without `device=` lands there."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        # CUDA accepts a CPU scalar in any operation, too.
        if len({t.device for t in tensors if t.ndim}) > 1:
            raise AssertionError(f"{func} mixes devices")
        return func(*args, **(kwargs or {}))


class InThisThread(Executor):
    """The stand-in's modes do not reach other threads."""

    def __init__(self, *_):
        pass

    def submit(self, job, *args):
        (future := Future()).set_result(job(*args))
        return future


def strictly(job):
    with torch.device("meta"), OneDevice():
        return job()


def build(device, **modules):
    x = torch.rand(20, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return bq.BQModel(x.to(device), x.sum(1).sin(), measure=bq.Box([0, 0], 1), **modules)


MODULES = {
    "default": dict,
    "spectral": lambda: {"covar_module": bq.kernels.SpectralMixtureKernel(1, 2), "noise": 0.01},
    "stock": lambda: {
        "covar_module": gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel()),
        "mean_module": gpytorch.means.ConstantMean(),
        "noise": [0.01] * 20,
    },
}


def use(model):
    x = model.train_inputs[0][:3] + 0.01
    joint = model.integral_posterior([bq.Gaussian([0.5, 0.5], 0.1), bq.Box([0, 0], [1, 2])])
    acquisition = bq.acquisition.qIntegralVarianceReduction(model, [[0.2, 0.2]])
    results = [*joint.interval(), joint.log_prob([0.8, 1.5]), *model.quadrature_rule()]
    results += [acquisition(x), model.posterior(x, observation_noise=True).variance]
    torch.autograd.grad(joint.variance.sum(), list(model.covar_module.parameters()))
    assert all(result.device == x.device for result in [*results, joint.rsample((2,))])
    return results


def fit_and_marginalize(model):
    model.fit()
    with mock.patch("gpytorch_bq.nested.runs.ThreadPoolExecutor", InThisThread):
        marginal = bq.marginalize(
            model, seed=0, runs=1, nlive=16, slices=2, num_samples=8, progress=False
        )
    x = model.train_inputs[0][:2]
    results = [*marginal.integral_posterior().interval(), marginal.predictive(x).log_prob([0, 1])]
    return [*results, bq.acquisition.qIntegralVarianceReduction(marginal)(x)]


def test_the_stand_in_catches_a_forgotten_device():
    x = torch.ones(2)
    with pytest.raises(AssertionError, match="mixes devices"):
        strictly(lambda: x + torch.ones(2))


@pytest.mark.parametrize("name", MODULES)
def test_models_make_no_tensor_elsewhere(name):
    model = build("cpu", **MODULES[name]())
    torch.testing.assert_close(strictly(lambda: use(model)), use(model))
    assert all(result.isfinite().all() for result in strictly(lambda: fit_and_marginalize(model)))


@pytest.mark.parametrize(("name", "d", "measure_name"), PAIRS)
def test_integrals_make_no_tensor_elsewhere(name, d, measure_name):
    kernel, measure = KERNELS[name](d), MEASURES[d][measure_name]

    def both():
        return bq.integrate_once(kernel, POINTS[:, :d], measure), bq.integrate_twice(
            kernel, measure
        )

    torch.testing.assert_close(strictly(both), both())


@needs_cuda
@pytest.mark.parametrize(("name", "d", "measure_name"), PAIRS)
def test_integrals_on_cuda(name, d, measure_name):
    kernel, measure, x = KERNELS[name](d), MEASURES[d][measure_name], POINTS[:, :d]
    expected = bq.integrate_once(kernel, x, measure), bq.integrate_twice(kernel, measure)
    found = bq.integrate_once(kernel.cuda(), x.cuda(), measure), bq.integrate_twice(kernel, measure)
    for on_cuda, on_cpu in zip(found, expected, strict=True):
        assert on_cuda.is_cuda
        assert_close(on_cuda.cpu(), on_cpu, atol=1e-13)


@needs_cuda
@pytest.mark.parametrize("name", MODULES)
def test_models_on_cuda(name):
    expected = use(build("cpu", **MODULES[name]()))
    for model in (build("cuda", **MODULES[name]()), build("cpu", **MODULES[name]()).to("cuda")):
        torch.testing.assert_close(use(model), expected, rtol=1e-6, atol=1e-9, check_device=False)
    assert all(result.is_cuda and result.isfinite().all() for result in fit_and_marginalize(model))


@pytest.mark.parametrize("name", CASES)
def test_solvers_make_no_tensor_elsewhere(name):
    model = pair(name)[0]
    torch.testing.assert_close(strictly(lambda: results(model)), results(model))
    strictly(lambda: sum(result.sum() for result in results(model)).backward())


@needs_cuda
@pytest.mark.parametrize("name", CASES)
def test_solvers_on_cuda(name):
    model = pair(name)[0]
    expected, found = results(model), results(copy.deepcopy(model).cuda())
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-9, check_device=False)
    assert all(result.is_cuda for result in found)


def evidence_on(device, method):
    def f(x):
        return (-4 * (x - 0.3).square().sum(1)).masked_fill(x[:, 0] < 0, -torch.inf)

    prior = bq.Gaussian(torch.zeros(2, device=device), 1)
    with pytest.warns(bq.IntegrationWarning):
        result = bq.evidence(f, prior, 30, 0, atol=0, method=method, progress=False)
    assert result.samples.device == prior.device
    return result.log_evidence


def test_evidence_makes_no_tensor_elsewhere():
    assert strictly(lambda: evidence_on("cpu", "peaks")) == evidence_on("cpu", "peaks")


@needs_cuda
@pytest.mark.parametrize("method", METHODS)
def test_evidence_on_cuda(method):
    assert evidence_on("cuda", method) == pytest.approx(evidence_on("cpu", method), abs=0.3)
