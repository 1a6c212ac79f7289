import numpy as np
import pytest
import torch
from botorch.optim import optimize_acqf

import gpytorch_bq as bq
from gpytorch_bq.acquisition import qIntegralVarianceReduction
from tests.helpers import assert_close, tensor
from tests.models.test_model import UNIT, X, Y, fixed, rbf


def removed(model, x):
    after = model.condition_on_observations(x, 0 * x[:, 0])
    return model.integral_posterior().variance - after.integral_posterior().variance


@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.parametrize("mean", [bq.PolynomialMean(), bq.PolynomialMean(1)])
def test_it_is_what_conditioning_removes(mean, noise):
    model = fixed(X[:4], Y[:4], noise=noise, mean_module=mean)
    batches, pending = torch.rand(3, 2, 1, dtype=torch.float64), tensor([[0.9]])
    expected = torch.stack([removed(model, x) for x in batches])
    acquisition = qIntegralVarianceReduction(model)
    assert_close(acquisition.variance_reduction(batches), expected, rtol=1e-6)
    assert_close(
        acquisition(batches).sigmoid() * model.integral_posterior().variance, expected, rtol=1e-6
    )
    acquisition.set_X_pending(pending)
    further = [removed(model, torch.cat([x, pending])) - removed(model, pending) for x in batches]
    assert_close(acquisition.variance_reduction(batches), torch.stack(further), rtol=1e-6)


@pytest.mark.parametrize(("outputscale", "noise"), [(1e-20, 0), (1, 0), (1e20, 0), (1, 1e7)])
def test_optimize_acqf_finds_the_best_point_at_any_scale(outputscale, noise):
    model = fixed(X[:5], 0 * X[:5], covar_module=rbf(0.2, outputscale), noise=noise)
    acquisition = qIntegralVarianceReduction(model)
    best = acquisition.variance_reduction(np.linspace(0, 1, 2001)[:, None, None]).max()
    x, _ = optimize_acqf(acquisition, UNIT.bounds, q=1, num_restarts=2, raw_samples=16)
    assert acquisition.variance_reduction(x) > (1 - 1e-5) * best


@pytest.mark.parametrize("sequential", [False, True])
def test_a_batch_spreads_out_and_avoids_pending_points(sequential):
    box, x = bq.Box([0, 0], [1, 1]), torch.rand(6, 2, dtype=torch.float64)
    model, pending = bq.BQModel(x, x.sum(1).sin(), measure=box, noise=0), [[0.5, 0.5]]
    acquisition = qIntegralVarianceReduction(model, pending)
    batch, _ = optimize_acqf(acquisition, box.bounds, 4, 4, 64, sequential=sequential)
    assert torch.pdist(torch.cat([batch, tensor(pending)])).min() > 0.1
    chance = acquisition.variance_reduction(torch.rand(200, 4, 2)).quantile(0.9)
    assert acquisition.variance_reduction(batch) > chance


def test_repeated_points_add_nothing_and_have_gradients():
    acquisition = qIntegralVarianceReduction(fixed(X[:4], Y[:4], noise=0))
    x = tensor([[[0.8], [0.8], [X[1]]]]).requires_grad_()
    assert_close(acquisition(x), acquisition(x[:, :1]), atol=0.01)
    assert torch.autograd.grad(acquisition(x), x)[0].isfinite().all()


def test_it_holds_a_snapshot():
    model, x = fixed(), tensor([[[0.6]]])
    acquisition = qIntegralVarianceReduction(model)
    before = acquisition(x)
    model.fit()
    assert acquisition(x) == before


def test_a_marginalized_model_averages_its_samples():
    marginal = bq.marginalize(fixed(), seed=0, nlive=20, num_samples=5, progress=False)
    x, samples = tensor([[0.6], [0.95]]), marginal.samples.values()
    members = [fixed(covar_module=rbf(ell, s)) for s, ell in zip(*samples, strict=True)]
    expected = torch.stack([removed(member, x) for member in members]) @ marginal.weights
    assert_close(qIntegralVarianceReduction(marginal).variance_reduction(x), expected, rtol=1e-6)


def test_mutual_information():
    model, x = fixed(X[:4], Y[:4], noise=0.01), tensor([[0.6], [0.95]])
    before = model.integral_posterior().variance
    expected = (before / (before - removed(model, x))).log() / 2
    assert_close(bq.acquisition.qMutualInformation(model)(x).exp(), [expected], rtol=1e-6)


def test_uncertainty_sampling_weighs_the_variance_by_the_density():
    model, x = fixed(measure=bq.Gaussian(0, 4), noise=0).eval(), tensor([[[1.5]], [[-3.0]]])
    values = bq.acquisition.qUncertaintySampling(model, [2.0])(x)
    variances = model.condition_on_observations([2.0], [0.0])(x[:, 0]).variance
    expected = variances.log() - x.flatten() ** 2 / 8
    assert_close(values.diff(), expected.diff(), rtol=1e-6)


@pytest.mark.parametrize("name", bq.acquisition.__all__)
def test_a_cost_moves_the_choice(name):
    model, build = fixed([0.5], [1.0], noise=0), getattr(bq.acquisition, name)
    for side, cost in ((-1, lambda x: 1 + 9 * x), (1, lambda x: 10 - 9 * x[..., 0])):
        x, _ = optimize_acqf(build(model, cost=cost), UNIT.bounds, 1, 2, 32)
        assert side * (x - 0.5) > 0.05
    with pytest.raises(ValueError, match="`cost`"):
        build(model, cost=torch.zeros_like)(x)
