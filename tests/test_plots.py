"""Plots show the numbers that the models give, and summaries are short."""

import math

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import gpytorch_bq as bq
from tests.helpers import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::gpytorch_bq.IntegrationWarning")


def bump(x):
    return (-4 * (x - 0.3).square() @ x.new_tensor([1, 3][: x.shape[1]])).exp()


def fitted(box):
    x = bq.designs.sobol(box, 64, 0)
    return bq.BQModel(x, bump(x), measure=box).fit()


SOURCES = {
    "model": (fitted, bump),
    "signed": (lambda m: bq.integrate(lambda x: bump(x) - 0.5, m, seed=0), lambda x: bump(x) - 0.5),
    "negative": (lambda m: bq.integrate(lambda x: -bump(x), m, seed=0), lambda x: -bump(x)),
    "nonnegative": (lambda m: bq.integrate(bump, m, nonnegative=True, seed=0), bump),
    "evidence": (
        lambda m: bq.evidence(lambda x: bump(x).log(), m, seed=0),
        lambda x: bump(x).log(),
    ),
}


@pytest.mark.parametrize("name", SOURCES)
def test_the_fit_on_a_line(name):
    make, f = SOURCES[name]
    given = plt.subplots()[1]
    assert bq.plots.prediction(make(bq.Box(0, 1)), ax=given) is given
    for line, tolerance in zip(given.lines, (0.01, 1e-12), strict=True):
        x, y = (torch.tensor(np.array(part)) for part in line.get_data())
        assert_close(y, f(x[:, None]), atol=tolerance)


@pytest.mark.parametrize("name", SOURCES)
def test_the_fit_on_a_plane(name):
    make, _ = SOURCES[name]
    ax = bq.plots.prediction(make(bq.Box([0, -0.2], [1, 0.6])))
    bands = [path.vertices for path in ax.collections[0].get_paths() if len(path.vertices)]
    peak = bands[0 if name == "negative" else -1]
    assert_close((peak.min(0) + peak.max(0)) / 2, [0.3, 0.3], atol=0.03)


def test_the_posterior_of_one_integral_and_of_several():
    model = bq.BQModel([0, 0.4, 1], [1, 2, 0], measure=bq.Box(0, 1), noise=0.1)
    posterior = model.integral_posterior().detach()
    x, density = bq.plots.integral(model, truth=1).lines[0].get_data()
    assert_close(density, stats.norm.pdf(x, posterior.mean, posterior.stddev))
    joint = model.integral_posterior([bq.Box(0, 0.5), bq.Box(0.5, 1)])
    ends = np.array(bq.plots.integral(joint, level=0.5).collections[0].get_segments())[..., 1]
    table = pd.DataFrame(joint.summary(0.5))
    assert_close(ends.T, np.array(stats.norm.interval(0.5, table["mean"], table["stddev"])))


def test_convergence():
    result = bq.integrate(torch.sin, bq.Box(0, math.pi), 0, 0, 24, seed=0)
    stated, actual = bq.plots.convergence(result, truth=2).lines
    assert tuple(stated.get_xydata()[-1]) == (24, result.standard_error)
    assert actual.get_ydata()[-1] == abs(result.integral - 2)


def test_what_cannot_be_drawn():
    model = bq.BQModel(np.eye(3), [1, 2, 3])
    with pytest.raises(ValueError, match="one or two dimensions"):
        bq.plots.prediction(model)
    with pytest.raises(ValueError, match="`integrate` or `evidence`"):
        bq.plots.convergence(model)


@pytest.mark.parametrize("name", SOURCES)
def test_summaries_are_short(name):
    source = SOURCES[name][0](bq.Box(0, 1))
    model = getattr(source, "model", source)
    for text in map(repr, (source, model, model.integral_posterior())):
        assert len(text) < 250
        assert any(map(str.isdigit, text))
    wide = bq.BQModel(np.eye(50), range(50), measure=bq.Gaussian(0, np.eye(50) + 0.1))
    assert len(repr(wide)) < 400


def test_the_spectrum_along_one_coordinate_of_a_sum():
    terms = [bq.kernels.RBFKernel(active_dims=[i]) for i in (0, 1)]
    model = bq.BQModel(x := torch.rand(30, 2), x.sum(1), covar_module=terms[0] + terms[1])
    marginal = bq.MarginalizedModel.from_samples(model, {"covar_module.kernels.0.lengthscale": [1]})
    frequency, density = bq.plots.spectrum(marginal).lines[0].get_data()
    assert_close(density, 2 * stats.norm.pdf(frequency, 0, 1 / (2 * math.pi)), atol=0.02)
    with pytest.raises(TypeError, match="marginalize"):
        bq.plots.spectrum(model)
