import numpy as np
import pytest
import torch
from scipy import integrate, interpolate

import gpytorch_bq as bq
from tests.helpers import assert_close


def uneven(count, start=2.0, width=3.0):
    steps = np.arange(count) + np.random.default_rng(0).uniform(-0.4, 0.4, count)
    return start + width * steps / count


@pytest.mark.parametrize("count", [2, 3, 9, 40])
@pytest.mark.parametrize(("start", "width"), [(2, 3), (1.8e9, 1e6), (0, 1e-6)])
def test_spline_rules(count, start, width):
    x, identity = uneven(count, start, width), np.eye(count)
    rule = bq.rules.trapezoid(x)
    assert_close(rule.weights, integrate.trapezoid(identity, x), atol=1e-10 * width)
    assert_close(rule.variance, (np.diff(x) ** 3).sum() / 12, rtol=1e-7)
    spline = interpolate.CubicSpline(x, identity, bc_type="natural")
    weights = bq.rules.cubic_spline(x[::-1]).weights.flip(0)
    assert_close(weights, spline.integrate(x[0], x[-1]), atol=1e-10 * width)


@pytest.mark.parametrize("rule", [bq.rules.trapezoid, bq.rules.cubic_spline])
def test_the_banded_form_is_the_same_posterior(rule):
    x = uneven(15)
    banded, general = rule(x), rule(x, bq.Box(x[0], x[-1]))
    assert_close(banded.weights, general.weights, atol=1e-10)
    assert_close(banded.variance, general.variance, 1e-6)


def test_spline_rules_on_many_nodes():
    x = uneven(1000)
    cardinal = interpolate.CubicSpline(x, np.eye(1000), bc_type="natural")
    assert_close(bq.rules.cubic_spline(x).weights, cardinal.integrate(x[0], x[-1]), atol=1e-13)
    spline = interpolate.CubicSpline(x, np.exp(x), bc_type="natural")
    assert_close(bq.rules.cubic_spline(x).posterior(np.exp(x)).mean, spline.integrate(x[0], x[-1]))
    assert_close(bq.rules.trapezoid(x).posterior(np.exp(x)).mean, integrate.trapezoid(np.exp(x), x))


def test_the_spline_variance_on_one_interval():
    assert_close(bq.rules.cubic_spline([1, 3]).variance, 2**5 / 120)


@pytest.mark.parametrize("count", [1, 2, 7, 30, 128])
def test_gauss_rules(count):
    nodes, weights = np.polynomial.legendre.leggauss(count)
    rule = bq.rules.gauss_legendre(count, bq.Box(1, 5))
    assert_close(rule.nodes, 3 + 2 * nodes)
    assert_close(rule.weights, 2 * weights)
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    rule = bq.rules.gauss_hermite(count)
    assert_close(rule.nodes, nodes, atol=1e-13)
    assert_close(rule.weights, weights / np.sqrt(2 * np.pi), atol=1e-16)
    assert_close(
        rule.weights @ rule.nodes ** (2 * min(count - 1, 8)),
        np.prod(range(1, 2 * min(count - 1, 8), 2)),
    )


@pytest.mark.parametrize("count", [2, 5, 16, 128])
def test_clenshaw_curtis(count):
    nodes = np.polynomial.chebyshev.chebpts2(count)
    moments = [2 / (1 - k**2) if k % 2 == 0 else 0 for k in range(count)]
    weights = np.linalg.solve(np.polynomial.chebyshev.chebvander(nodes, count - 1).T, moments)
    rule = bq.rules.clenshaw_curtis(count)
    assert_close(rule.nodes, nodes, atol=1e-15)
    assert_close(rule.weights, weights)


FAMILIES = {
    "entire": lambda x, c: np.exp(3 * c * x),
    "poles": lambda x, c: 1 / (1 + 9 * (x - c) ** 2),
    "kink": lambda x, c: np.abs(x - c),
}


@pytest.mark.parametrize("count", [12, 40])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", ["trapezoid", "cubic_spline", "gauss_legendre", "clenshaw_curtis"])
def test_the_error_bar_holds(name, family, count):
    spline, f = name in ("trapezoid", "cubic_spline"), FAMILIES[family]
    rule, hits = getattr(bq.rules, name)(np.linspace(-1, 1, count) if spline else count), 0
    for c in np.random.default_rng(0).uniform(-0.9, 0.9, 20):
        y, exact = f(rule.nodes.numpy(), c), integrate.quad(f, -1, 1, args=(c,), points=[c])[0]
        posterior = rule.posterior(y)
        lower, upper = posterior.interval(0.95)
        hits += bool(lower < exact < upper)
        assert_close(posterior.mean, rule.weights.numpy() @ y)
        assert posterior.stddev < y.max() / count
    assert hits >= 16
    assert_close(rule.posterior(1e-8 * y).stddev, 1e-8 * posterior.stddev, rtol=1e-2)


def test_gauss_hermite_has_an_error_bar():
    rule = bq.rules.gauss_hermite(8, bq.Gaussian(1, 0.25))
    posterior = rule.posterior(rule.nodes.exp())
    assert abs(posterior.mean - np.exp(1.125)) < 4 * posterior.stddev < 1e-3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bq.rules.trapezoid([0, 1, 1]), "distinct"),
        (lambda: bq.rules.gauss_legendre(500), "at most 128"),
        (lambda: bq.rules.gauss_hermite(3, bq.Box(0, 1)), "one-dimensional Gaussian"),
        (lambda: bq.rules.trapezoid([0, 1]).posterior([1, 2, 3]), "one value per point"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("nodes", [[0, 1], [0.3, 0, 1], [0.5, 0, 0.2, 1, 0.6]])
@pytest.mark.parametrize("build", [bq.rules.trapezoid, bq.rules.cubic_spline])
def test_gradients_in_the_nodes_match_finite_differences(build, nodes):
    def outputs(x):
        found = build(x)
        return found.weights, 1e4 * found.variance

    assert torch.autograd.gradcheck(outputs, torch.tensor(nodes).double().requires_grad_())
