"""Integrands beyond Genz, as (f, measure, budget, exact integral or None)."""

import numpy as np
from emukit.test_functions import quadrature
from scipy import special, stats

import gpytorch_bq as bq


def emukit_function(name, budget):
    function, bounds = getattr(quadrature, name)()
    return lambda x: function.f(x)[:, 0], bq.Box(*np.transpose(bounds)), budget, None


def borehole(x):
    """Water flow through a borehole (Harper and Gupta 1983)."""
    rw, r, tu, hu, tl, hl, length, kw = x.T
    log = np.log(r / rw)
    return 2 * np.pi * tu * (hu - hl) / (log * (1 + 2 * length * tu / (log * rw**2 * kw) + tu / tl))


def piston(x):
    """A piston's cycle time (Kenett and Zacks 1998)."""
    mass, area, volume, spring, pressure, ambient, filling = x.T
    force, gas = (
        pressure * area + 19.62 * mass - spring * volume / area,
        pressure * volume * ambient / filling,
    )
    volume = area / (2 * spring) * (np.sqrt(force**2 + 4 * spring * gas) - force)
    return 2 * np.pi * np.sqrt(mass / (spring + area**2 * gas / volume**2))


def call(z):
    """A call at the money, on the geometric mean of lognormal prices."""
    return np.maximum(np.exp(0.3 * z.sum(1) / np.sqrt(z.shape[1])) - 1, 0)


def problems(seed):
    rng = np.random.default_rng(seed)
    price = np.exp(0.045) * stats.norm.cdf(0.3) - 0.5
    correlated = bq.Gaussian([0, 0, 0], 0.5 + 0.5 * np.eye(3))
    return {
        "hennig1D": emukit_function("hennig1D", 50),
        "hennig2D": emukit_function("hennig2D", 200),
        "sombrero2D": emukit_function("sombrero2D", 200),
        "circular_gaussian": emukit_function("circular_gaussian", 200),
        "borehole, d = 8": (
            borehole,
            bq.Box(
                [0.05, 100, 63070, 990, 63.1, 700, 1120, 9855],
                [0.15, 5e4, 115600, 1110, 116, 820, 1680, 12045],
                True,
            ),
            200,
            None,
        ),
        "piston, d = 7": (
            piston,
            bq.Box(
                [30, 0.005, 0.002, 1e3, 9e4, 290, 340], [60, 0.02, 0.01, 5e3, 1.1e5, 296, 360], True
            ),
            200,
            None,
        ),
        "call, d = 1": (call, bq.Gaussian(0, 1), 50, price),
        "call, d = 4": (call, bq.Gaussian([0] * 4, 1), 200, price),
        "1/√x": (lambda x: x[:, 0] ** -0.5, bq.Box(0, 1), 50, 2.0),
        "log x": (lambda x: np.log(x[:, 0]), bq.Box(0, 1), 50, -1.0),
        "√(x + y)": (lambda x: np.sqrt(x.sum(1)), bq.Box([0, 0], 1), 100, (32 * 2**0.5 - 16) / 30),
        "noisy, d = 2": (
            lambda x: np.sin(3 * x.sum(1)) + 0.1 * rng.normal(size=len(x)),
            bq.Box([0, 0], 1),
            100,
            ((np.expm1(3j) / 3j) ** 2).imag,
        ),
        "correlated Gaussian": (lambda x: np.cos(x.sum(1) / 2), correlated, 100, np.exp(-0.75)),
        "sphere": (lambda x: np.exp(2 * x[:, 0]) - x[:, 1] * 3, bq.Sphere(3), 60, np.sinh(2) / 2),
        "cosine, d = 20": (
            lambda x: np.cos(x.sum(1) / 4),
            bq.Box([0] * 20, 1),
            200,
            np.cos(2.5) * special.spherical_jn(0, 1 / 8) ** 20,
        ),
    }
