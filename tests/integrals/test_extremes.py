"""The leaves at extreme lengthscales and nodes, against textbook formulas in 120 digits."""

import itertools

import gpytorch.kernels as stock
import mpmath as mp
import pytest
import torch

import gpytorch_bq as bq
from tests.helpers import assert_close, make, spectral, tensor

LENGTHSCALES = [1e-4, 3e-3, 0.05, 0.4, 1.0, 30.0, 1e3, 1e6]
POLYNOMIALS = {0.5: [3], 1.5: [3, 3], 2.5: [3, 3, 1]}  # Times 3.
BOXES = [(0, 1), (0.25, 0.5), (1, 3), (-0.5, 0.25), (1 + 2**-12, 1 + 2**-11), (700, 700.5)]


@pytest.fixture(autouse=True)
def precise():
    with mp.workdps(120):
        yield


def exact(value):
    return mp.mpf(value.item())


class Wave:
    """exp(−τ²/2ℓ²) cos ωτ, by its tails ∫_t^∞ k and ∫_t^∞ (τ − t) k for t ≥ 0."""

    def __init__(self, lengthscale, frequency):
        self.length, self.frequency = lengthscale, frequency

    def tails(self, t):
        ell, omega = self.length, self.frequency
        z = (t / ell - 1j * omega * ell) / mp.sqrt(2)
        first = ell * mp.sqrt(mp.pi / 2) * mp.exp(-((omega * ell) ** 2) / 2) * mp.erfc(z)
        at_t = mp.exp(-((t / ell) ** 2) / 2 + 1j * omega * t)
        return first.real, (ell**2 * at_t + (1j * omega * ell**2 - t) * first).real

    def under_gaussian(self, offset, variance):
        total = self.length**2 + variance
        exponent = -(offset**2 + variance * (self.frequency * self.length) ** 2) / (2 * total)
        phase = self.frequency * offset * self.length**2 / total
        return self.length / mp.sqrt(total) * mp.exp(exponent) * mp.cos(phase)


class Matern:
    def __init__(self, nu, lengthscale):
        self.rate = mp.sqrt(2 * nu) / lengthscale
        self.coefficients = [mp.mpf(c) / 3 for c in POLYNOMIALS[nu]]

    def tails(self, t):
        s = self.rate * t
        first, second = (
            sum(c * mp.gammainc(k + j, s) for k, c in enumerate(self.coefficients)) for j in (1, 2)
        )
        return first / self.rate, (second - s * first) / self.rate**2

    def under_gaussian(self, offset, variance):
        rate, total = self.rate * mp.sqrt(variance), 0
        for m in (offset / mp.sqrt(variance), -offset / mp.sqrt(variance)):
            peak = m - rate
            below, density = mp.ncdf(peak), mp.npdf(peak)
            moments = [below, peak * below + density, (peak**2 + 1) * below + peak * density]
            terms = (c * rate**k * moments[k] for k, c in enumerate(self.coefficients))
            total += mp.exp(rate**2 / 2 - rate * m) * sum(terms)
        return total


def once_on_box(profile, x, lower, upper):
    near, far = sorted([abs(mp.mpf(x) - lower), abs(mp.mpf(x) - upper)])
    if lower < x < upper:
        return 2 * profile.tails(0)[0] - profile.tails(near)[0] - profile.tails(far)[0]
    return profile.tails(near)[0] - profile.tails(far)[0]


def twice_on_boxes(profile, first, second):
    overlap = max(mp.mpf(min(first[1], second[1])) - max(first[0], second[0]), 0)
    corners = itertools.product(enumerate(first), enumerate(second))
    tails = [
        (-1) ** (i + j + 1) * profile.tails(abs(mp.mpf(a) - b))[1] for (i, a), (j, b) in corners
    ]
    return 2 * overlap * profile.tails(0)[0] + sum(tails)


def build(family, lengthscale):
    """The kernel, its exact twin, and a bound on |k| that errors are measured against."""
    if family == "RBF":
        kernel = make(bq.kernels.RBFKernel(), lengthscale=lengthscale)
        return kernel, *[Wave(exact(kernel.lengthscale), 0)] * 2
    if family in POLYNOMIALS:
        kernel = make(bq.kernels.MaternKernel(family), lengthscale=lengthscale)
        return kernel, *[Matern(family, exact(kernel.lengthscale))] * 2
    kernel = spectral([1.0], [float(family)], [1 / (2 * torch.pi * lengthscale)])
    length = 1 / (2 * mp.pi * exact(kernel.mixture_scales))
    return kernel, Wave(length, 2 * mp.pi * exact(kernel.mixture_means)), Wave(length, 0)


def check(found, expected, size):
    assert abs(exact(found) - expected) <= 1e-10 * size + 1e-300


FAMILIES = ["RBF", 0.5, 1.5, 2.5, "0", "1e-6", "0.3", "-2.5", "40", "3000"]


@pytest.mark.parametrize("lengthscale", [*LENGTHSCALES, 1e12])
@pytest.mark.parametrize("family", FAMILIES)
def test_on_a_box(family, lengthscale):
    kernel, twin, envelope = build(family, lengthscale)
    outside = [1 + step * min(lengthscale, 1e3) for step in (0.01, 1, 9, 25)]
    points = [0, 1, 1e-9, 0.5, 1 - 1e-5, -1e-9, -0.3, -40, *outside]
    for x, found in zip(points, kernel.integrate_once(points, bq.Box(0, 1)), strict=True):
        check(found, once_on_box(twin, x, 0, 1), once_on_box(envelope, x, 0, 1))
    same = BOXES[0], BOXES[0]
    check(
        kernel.integrate_twice(bq.Box(0, 1)), *(twice_on_boxes(p, *same) for p in (twin, envelope))
    )
    for other in BOXES:
        found = kernel.integrate_twice(bq.Box(0, 1), bq.Box(*other))
        check(found, *(twice_on_boxes(p, BOXES[0], other) for p in (twin, envelope)))


@pytest.mark.parametrize("lengthscale", LENGTHSCALES)
@pytest.mark.parametrize("family", FAMILIES)
def test_under_a_gaussian(family, lengthscale):
    kernel, twin, envelope = build(family, lengthscale)
    measure, points = bq.Gaussian(0, 1), [0, 1e-9, 0.7, -3, 9, 20, -45]
    for x, found in zip(points, kernel.integrate_once(points, measure), strict=True):
        check(found, *(p.under_gaussian(mp.mpf(x), 1) for p in (twin, envelope)))
    check(kernel.integrate_twice(measure), *(p.under_gaussian(0, 2) for p in (twin, envelope)))
    found = kernel.integrate_twice(measure, bq.Gaussian(3, 0.25))
    check(found, *(p.under_gaussian(3, mp.mpf(1.25)) for p in (twin, envelope)))


@pytest.mark.parametrize("lengthscale", LENGTHSCALES)
def test_a_correlated_gaussian_with_unlike_units(lengthscale):
    units = tensor([1e-5, 1e4])
    covariance = tensor([[1, 0.9], [0.9, 1]]) * units.outer(units)
    scales = 1 / (2 * torch.pi * units * tensor([lengthscale, 1]))
    kernel, x = spectral([1.0], tensor([0.2, -0.1]) / units, scales), tensor([[0.5, -1]]) * units
    squares = mp.diag([(2 * mp.pi * exact(s)) ** -2 for s in kernel.mixture_scales.flatten()])
    omega = 2 * mp.pi * mp.matrix(kernel.mixture_means.flatten().tolist())
    total = squares + mp.matrix(covariance.tolist())
    shifted = mp.matrix(x[0].tolist()) - 1j * squares * omega
    exponent = -(shifted.T * total**-1 * shifted)[0] / 2 - (omega.T * squares * omega)[0] / 2
    expected = mp.sqrt(mp.det(squares) / mp.det(total)) * mp.exp(exponent)
    check(kernel.integrate_once(x, bq.Gaussian(0, covariance)), expected.real, abs(expected))


def test_a_bandwidth_of_zero_is_a_cosine():
    kernel = spectral([2.0], [1.25], [0.0])
    omega, x = 2 * torch.pi * 1.25, tensor([0.2, 2.0])
    once = 2 * ((omega * x).sin() - (omega * (x - 1)).sin()) / omega
    assert_close(kernel.integrate_once(x, bq.Box(0, 1)), once)
    assert_close(kernel.integrate_twice(bq.Box(0, 1)), 4 / omega**2)


@pytest.mark.parametrize("family", ["RBF", 0.5, 1.5, 2.5, "2.5"])
def test_the_gradient_on_the_edge_of_a_box(family):
    """d/dx ∫₀¹ k(x − y) dy = k(x) − k(x − 1), and d/du ∬ k = 2 ∫ k(u − y) dy."""
    kernel = build(family, 0.7)[0]
    x, upper = tensor([[0], [1]]).requires_grad_(), tensor(1).requires_grad_()
    (found,) = torch.autograd.grad(kernel.integrate_once(x, bq.Box(0, 1)).sum(), x)
    at_ends = kernel(x, tensor([[0], [1]])).to_dense()
    assert_close(found[:, 0], at_ends[:, 0] - at_ends[:, 1])
    for other, factor in ((None, 2), (bq.Box(0, 1), 1), (bq.Box(1, 2), 1)):
        (found,) = torch.autograd.grad(kernel.integrate_twice(bq.Box(0, upper), other), upper)
        assert_close(found, factor * kernel.integrate_once(1, other or bq.Box(0, 1))[0])


@pytest.mark.parametrize("dim", [2, 20])
@pytest.mark.parametrize("lengthscale", [1e-4, 0.1, 3.0, 1e4])
@pytest.mark.parametrize("shape", ["0.5", "2.5", 0.02, 0.5, 3.0, 1e4])
def test_scale_mixtures(shape, lengthscale, dim):
    """Under an isotropic Gaussian the distance from its center has a chi distribution."""
    if isinstance(shape, str):
        kernel = make(stock.MaternKernel(float(shape)), lengthscale=lengthscale)
        twin = Matern(float(shape), exact(kernel.lengthscale))

        def profile(r):
            return mp.polyval(twin.coefficients[::-1], twin.rate * r) * mp.exp(-twin.rate * r)
    else:
        kernel = make(stock.RQKernel(), lengthscale=lengthscale, alpha=shape)
        length, alpha = exact(kernel.lengthscale), exact(kernel.alpha)

        def profile(r):
            return (1 + (r / length) ** 2 / (2 * alpha)) ** -alpha

    def integrand(t):
        return profile(mp.exp(t)) * mp.exp(dim * t - mp.exp(2 * t) / 2)

    with mp.workdps(25):
        total = mp.fsum(integrand(mp.mpf(t) / 16) for t in range(-480, 48)) / 16
        expected = total / 2 ** (dim / 2 - 1) / mp.gamma(dim / 2)
    found = bq.integrate_once(kernel, torch.zeros(1, dim), bq.Gaussian([0] * dim, 1))
    check(found, expected, expected)


@pytest.mark.parametrize("lengthscale", [1e-4, 0.02, 1.0, 1e4])
def test_periodic_over_whole_periods(lengthscale):
    kernel = make(stock.PeriodicKernel(), lengthscale=lengthscale, period_length=0.5)
    sharpness = 1 / exact(kernel.lengthscale)
    expected = mp.exp(-sharpness) * mp.besseli(0, sharpness)
    check(bq.integrate_once(kernel, [0.3], bq.Box(0, 1)), expected, expected)
    check(bq.integrate_twice(kernel, bq.Box(0, 1)), expected, expected)


@pytest.mark.parametrize(
    "kernel",
    [
        spectral([1.0], [2.0], [0.3]),
        make(bq.kernels.WendlandKernel(), lengthscale=0.3),
        make(stock.PeriodicKernel()),
        make(stock.CosineKernel()),
        make(stock.RQKernel()),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
def test_time_stamps_lose_nothing(kernel):
    x, stamp = tensor([0.25, 0.5, 1.5]), 1.8e9
    for measure in (lambda t: bq.Box(t, t + 1), lambda t: bq.Gaussian(t, 0.3)):
        late, early = (bq.integrate_once(kernel, x + t, measure(t)) for t in (stamp, 0))
        assert_close(late, early, atol=1e-14)
        assert_close(*(bq.integrate_twice(kernel, measure(t)) for t in (stamp, 0)))
