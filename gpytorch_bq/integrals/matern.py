"""Polynomial times exponential: half-integer Matérn kernels, as a product over coordinates."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gpytorch_bq.integrals.boxes import box_mean, point_mean
from gpytorch_bq.integrals.pairs import Pairs
from gpytorch_bq.integrals.separable import NEGLIGIBLE, Separable, multiply
from gpytorch_bq.measures import Box, Elementary, Gaussian, Points
from gpytorch_bq.numerics.special import LOG2_E, half_line_moments, horner, piecewise

POLYNOMIALS = {0.5: (1.0,), 1.5: (1.0, 1.0), 2.5: (1.0, 1.0, 1 / 3)}
"""For each smoothness ν, the P of k = P(s) exp(−s), with s = √(2ν) · distance / lengthscale."""


def matern_profile(nu: float, s: Tensor) -> Tensor:
    """P(s) exp(−s)."""
    s = s.clamp_max(-math.log(NEGLIGIBLE))
    decay = (s * -LOG2_E).exp2_()
    if nu == 0.5:
        return decay
    # Each line is one pass over the memory, which is what takes the time.
    rise = s if nu == 1.5 else torch.addcmul(s, s, s, value=1 / 3)
    return torch.addcmul(decay, decay, rise)


@dataclass(frozen=True)
class ProductMatern(Separable):
    """Π_d P(s_d) exp(−s_d), with s_d = rate_d · |x_d − y_d|."""

    rate: Tensor
    nu: float

    @property
    def stationary(self) -> bool:
        return True

    def factors(self, x: Tensor, y: Tensor) -> Tensor:
        return matern_profile(self.nu, self.rate * (x - y).abs())

    def evaluate(self, pairs: Pairs) -> Tensor:
        factors = matern_profile(self.nu, self.rate.mT * pairs.absolute_lags.mT)
        return multiply(factors.mT).clamp_min(NEGLIGIBLE)

    def lag_knots(self) -> Tensor:
        return self.rate.new_tensor([-46, -26, -10, 0, 10, 26, 46]) / self.rate[..., None]

    def coordinate_means(self, left: Points | Elementary, right: Elementary) -> Tensor:
        match left, right:
            case Points(), Box():
                return point_mean(self._segment, left.x, right)
            case Box(), Box():
                return box_mean(self._segment, left, right)
            case Points() | Gaussian(), Gaussian():
                offset, lag = right.lag_from(left)
                stddev = lag.variance.sqrt()
                rate, offset = self.rate * stddev, offset / stddev
                return self._half_gaussian(rate, offset) + self._half_gaussian(rate, -offset)
        return super().coordinate_means(left, right)

    @property
    def _decay(self) -> Tensor:
        return self.rate

    def _segment(self, start: Tensor | None, width: Tensor, order: int) -> Tensor:
        """Expand P about the start. Each power gives an incomplete gamma function, all positive."""
        polynomial, decay = POLYNOMIALS[self.nu], self._decay
        taylor: list[Tensor | float] = list(polynomial)
        if start is not None:
            s, left = self.rate * start, (-decay * start).exp()
            taylor = [
                horner([c * math.comb(i, j) for i, c in enumerate(polynomial)][j:], s) * left
                for j in range(len(polynomial))
            ]
        if decay.is_complex():
            taylor = [c * (self.rate / decay) ** j for j, c in enumerate(taylor)]
        gammas = lower_gammas(len(polynomial) + order, decay * width)
        moments = [
            sum(c * gamma for c, gamma in zip(taylor, gammas[k:], strict=False)) / decay ** (k + 1)
            for k in range(order + 1)
        ]
        return torch.stack(moments, -1)

    def _half_gaussian(self, rate: Tensor, offset: Tensor) -> Tensor:
        """∫₀^∞ P(rate·t) exp(−rate·t) N(t; offset, 1) dt."""
        polynomial = POLYNOMIALS[self.nu]

        def falling(rate: Tensor, offset: Tensor) -> Tensor:
            moments = half_line_moments(rate - offset, torch.ones_like(rate), len(polynomial) - 1)
            return _normal_density(offset)[..., None] * moments

        def peaked(rate: Tensor, offset: Tensor) -> Tensor:
            peak = offset - rate
            moments = [torch.special.ndtr(peak)]
            moments.append(peak * moments[0] + _normal_density(peak))
            moments.append(peak * moments[1] + moments[0])
            return (rate * (rate / 2 - offset)).exp()[..., None] * torch.stack(
                moments[: len(polynomial)], -1
            )

        moments = piecewise(offset <= rate, falling, peaked, rate, offset)
        terms = [c * rate**k * moments[..., k] for k, c in enumerate(polynomial)]
        return sum(terms[1:], terms[0])


@dataclass(frozen=True)
class DampedWave(ProductMatern):
    """A Matérn kernel times exp(i · frequency · lag), for its integrals over boxes alone."""

    frequency: Tensor

    @property
    def _decay(self) -> Tensor:
        return torch.complex(*torch.broadcast_tensors(self.rate, -self.frequency))


def _complex_gamma(count: int, z: Tensor) -> Tensor:
    """∫₀ᶻ t^(count − 1) exp(−t) dt."""

    def series(z: Tensor) -> Tensor:
        terms = [math.factorial(count - 1) / math.factorial(count + k) for k in range(24)]
        return z**count * (-z).exp() * horner(terms, z)

    def by_parts(z: Tensor) -> Tensor:
        terms = [1 / math.factorial(k) for k in range(count)]
        return math.factorial(count - 1) * (1 - (-z).exp() * horner(terms, z))

    return piecewise(z.abs() < 2, series, by_parts, z)


def lower_gammas(count: int, x: Tensor) -> list[Tensor]:
    """∫₀ˣ tᵏ exp(−t) dt for k < count, by the downward recurrence, which only adds."""
    if x.is_complex():  # The recurrence would cancel.
        return [_complex_gamma(k + 1, x) for k in range(count)]
    if count == 1:  # `gammainc(1, x)` has a NaN gradient at 0.
        return [-(-x).expm1()]
    gammas = [math.factorial(count - 1) * torch.special.gammainc(x.new_tensor(count), x)]
    decay = (-x).exp()
    for k in range(count - 1, 0, -1):
        gammas.insert(0, (gammas[0] + x**k * decay) / k)
    return gammas


def _normal_density(z: Tensor) -> Tensor:
    return (z.square() / -2).exp() / math.sqrt(2 * math.pi)
