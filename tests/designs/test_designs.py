import numpy as np
import pytest
import torch
from scipy import stats

import gpytorch_bq as bq
from gpytorch_bq import designs
from tests.helpers import assert_close, make

SQUARE = bq.Box([0, 0], 1)
KERNEL = make(bq.kernels.MaternKernel(1.5), lengthscale=0.4)
WITH_KERNEL = [
    designs.greedy_variance,
    designs.minimum_variance,
    designs.herding,
    designs.determinantal,
]


@torch.no_grad()
def variance(x, equal_weights=False):
    gram, means = KERNEL(x).to_dense(), KERNEL.integrate_once(x, SQUARE)
    weights = (
        torch.full_like(means, 1 / len(x)) if equal_weights else torch.linalg.solve(gram, means)
    )
    return KERNEL.integrate_twice(SQUARE) - 2 * weights @ means + weights @ gram @ weights


def test_each_design_beats_the_one_that_it_improves_on():
    def typical(design, *args, **kwargs):
        return np.median([variance(design(*args, SQUARE, 16, seed), **kwargs) for seed in range(5)])

    random, even = typical(designs.monte_carlo), typical(designs.sobol)
    assert (
        typical(designs.minimum_variance, KERNEL)
        < typical(designs.greedy_variance, KERNEL)
        < even
        < random
    )
    assert typical(designs.determinantal, KERNEL) < random
    equal = {"equal_weights": True}
    assert typical(designs.herding, KERNEL, **equal) < typical(designs.monte_carlo, **equal) / 4


def test_one_optimal_node_is_the_center():
    assert_close(designs.minimum_variance(KERNEL, SQUARE, 1, 0), [[0.5, 0.5]], atol=1e-3)


def test_the_determinantal_process_of_a_line():
    """Two points from the span of 1 and x have a density proportional to their squared gap."""
    kernel, points = bq.kernels.OrthogonalPolynomialKernel(bq.Box(0, 1), 1), bq.Empirical(range(30))
    gaps = [
        designs.determinantal(kernel, points, 2, seed).diff(dim=0).abs().item()
        for seed in range(300)
    ]
    sizes = np.arange(1, 30)
    expected = (30 - sizes) * sizes**2 / ((30 - sizes) * sizes**2).sum()
    assert stats.ttest_1samp(gaps, expected @ sizes).pvalue > 0.01


@pytest.mark.parametrize("design", WITH_KERNEL)
def test_designs_are_repeatable_and_distinct(design):
    first, second = (design(KERNEL, bq.Gaussian([0, 5], 0.2), 6, seed=1) for _ in range(2))
    assert first.equal(second)
    assert first.unique(dim=0).shape == (6, 2)
    with pytest.raises(ValueError, match="the measure has 2 points"):
        design(KERNEL, bq.Empirical([0, 1]), 3)
