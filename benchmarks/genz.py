"""Genz's six families of integrands on the unit cube, with their exact integrals."""

import math
from dataclasses import dataclass

import mpmath
import numpy as np
from scipy import special

DIFFICULTY = {
    "oscillatory": 9.0,
    "product peak": 7.25,
    "corner peak": 1.85,
    "Gaussian": 7.03,
    "kink": 20.4,
    "jump": 4.3,
}


@dataclass(frozen=True)
class Genz:
    """One integrand, for points `(n, d)`."""

    family: str
    a: np.ndarray
    u: np.ndarray

    @classmethod
    def draw(cls, family, dim, seed):
        rng = np.random.default_rng([seed, dim, list(DIFFICULTY).index(family)])
        a = rng.uniform(0.1, 1, dim)
        return cls(family, a * DIFFICULTY[family] / a.sum(), rng.uniform(0.1, 0.9, dim))

    def __call__(self, x):
        x, a, u = np.asarray(x), self.a, self.u
        match self.family:
            case "oscillatory":
                return np.cos(2 * np.pi * u[0] + x @ a)
            case "product peak":
                return (1 / (a**-2 + (x - u) ** 2)).prod(-1)
            case "corner peak":
                return (1 + x @ a) ** -(len(a) + 1.0)
            case "Gaussian":
                return np.exp(-((a * (x - u)) ** 2).sum(-1))
            case "kink":
                return np.exp(-np.abs(x - u) @ a)
        return np.exp(x @ a) * (x[..., :2] <= u[:2]).all(-1)

    @property
    def exact(self):
        a, u = self.a, self.u
        match self.family:
            case "oscillatory":
                return (np.exp(2j * np.pi * u[0]) * (np.expm1(1j * a) / (1j * a)).prod()).real
            case "product peak":
                return (a * (np.arctan(a * (1 - u)) + np.arctan(a * u))).prod()
            case "corner peak":  # (1 + s)^−(d + 1) is a Gamma mixture of exp(−t s).

                def integrand(t):
                    return mpmath.exp(-t) * mpmath.fprod(-mpmath.expm1(-t * c) / c for c in a)

                return float(mpmath.quad(integrand, [0, 10, 40, mpmath.inf])) / math.factorial(
                    len(a)
                )
            case "Gaussian":
                return (
                    np.sqrt(np.pi) / (2 * a) * (special.erf(a * (1 - u)) + special.erf(a * u))
                ).prod()
            case "kink":
                return ((2 - np.exp(-a * u) - np.exp(-a * (1 - u))) / a).prod()
        ends = np.where(np.arange(len(a)) < 2, u, 1)
        return (np.expm1(a * ends) / a).prod()
