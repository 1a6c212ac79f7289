"""What the mathematics promises, for any data and under each solver."""

import gc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpytorch_bq as bq
from tests.helpers import assert_close, make

SIDES = {"dense": (5, 3), "kalman": (40,), "kronecker": (5, 4), "inducing": (6, 5)}
solvers = pytest.mark.parametrize("solver", SIDES)
seeds, decades = st.integers(0, 2**32), st.floats(-6, 6).map(lambda power: 10**power)


def problem(solver, seed):
    """A random grid, two sets of values on it, and a generator."""
    rng = np.random.default_rng(seed)
    x = np.stack(np.meshgrid(*map(rng.random, SIDES[solver])), -1).reshape(-1, len(SIDES[solver]))
    return x, rng.normal(size=(2, len(x))), rng


def build(solver, x, y, shift=0.0, scale=1.0):
    dim = x.shape[1]
    points = shift + scale * np.linspace([0] * dim, 1, 7) if solver == "inducing" else None
    return bq.BQModel(
        shift + scale * x,
        y,
        measure=bq.Box([shift] * dim, shift + scale),
        covar_module=make(bq.kernels.MaternKernel(1.5), lengthscale=0.4 * scale),
        noise=0.01,
        solver=solver,
        inducing_points=points,
    )


@solvers
@given(seed=seeds, factor=decades)
def test_the_mean_is_linear_in_the_values(solver, seed, factor):
    x, (a, b), _ = problem(solver, seed)
    first, second, mixed = (
        build(solver, x, y).integral_posterior() for y in (a, b, a + factor * b)
    )
    assert_close(mixed.mean, first.mean + factor * second.mean, atol=1e-10 * (1 + factor))
    assert_close(mixed.variance, first.variance)


@solvers
@given(seed=seeds, scale=decades, shift=st.floats(-1e3, 1e3))
def test_neither_units_nor_the_order_of_rows_matter(solver, seed, scale, shift):
    x, (y, _), rng = problem(solver, seed)
    order, volume = rng.permutation(len(x)), scale ** x.shape[1]
    found = build(solver, x[order], y[order], shift * scale, scale).integral_posterior()
    expected = build(solver, x, y).integral_posterior()
    assert_close(found.mean / volume, expected.mean, atol=1e-8)
    assert_close(found.stddev / volume, expected.stddev, 1e-7)


@solvers
@given(seed=seeds, cut=st.floats(0.01, 0.99))
def test_the_halves_of_a_box_add_up(solver, seed, cut):
    x, (y, _), _ = problem(solver, seed)
    model, rest = build(solver, x, y), x.shape[1] - 1
    halves = [bq.Box(0, [cut] + [1] * rest), bq.Box([cut] + [0] * rest, 1)]
    found, expected = model.integral_posterior(halves).combine([1, 1]), model.integral_posterior()
    assert_close(found.mean, expected.mean, atol=1e-11)
    assert_close(found.variance, expected.variance, atol=1e-12)


@pytest.mark.parametrize("solver", ["dense", "kalman", "kronecker"])
@given(seed=seeds)
def test_more_nodes_never_raise_the_variance(solver, seed):
    x, (y, _), _ = problem(solver, seed)
    masks = (x[:, 0] <= edge for edge in np.quantile(x[:, 0], [0.4, 0.7, 1]))
    variances = [build(solver, x[m], y[m]).integral_posterior().variance.item() for m in masks]
    assert variances[0] >= variances[1] >= variances[2] > 0


def held_bytes():
    gc.collect()
    tensors = (
        each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)
    )
    return sum({t.data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def test_a_thousand_steps_of_an_acquisition_leak_nothing():
    """The window of data is fixed, so whatever grows is a leak."""
    box, x = bq.Box([0, 0], 1), torch.rand(12, 2).double()
    model, held = bq.BQModel(x, x.sum(1).sin(), measure=box, noise=1e-6), []
    for step in range(1000):
        pool = torch.rand(8, 1, 2, dtype=torch.float64, requires_grad=True)
        values = bq.acquisition.qIntegralVarianceReduction(model)(pool)
        values.sum().backward()
        best = pool.detach()[values.argmax()]
        model = model.condition_on_observations(best, best.sum(1).sin())
        model.set_train_data(model.train_inputs[0][1:], model.train_targets[1:], strict=False)
        if step in (99, 999):
            held.append((held_bytes(), len(gc.get_objects())))
    assert held[1][0] <= held[0][0] + 1000
    assert held[1][1] <= held[0][1] + 300


def test_a_thousand_steps_of_ask_and_tell_hold_a_few_matrices():
    before, loop = held_bytes(), bq.Integrator(bq.Box([0, 0], 1), 0, 0, 1000, seed=0)
    while not loop.done:
        loop.tell(x := loop.ask(1), (x - 0.3).abs().sum(1) - 0.5)
    assert len(loop.y) == 1000
    assert held_bytes() - before < 6 * 8 * 1000**2
