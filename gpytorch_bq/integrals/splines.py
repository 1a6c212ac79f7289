"""Piecewise polynomial covariances, for which Gauss rules between the knots are exact."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from gpytorch_bq.integrals.pairs import Pairs
from gpytorch_bq.integrals.separable import Separable, multiply
from gpytorch_bq.measures import Elementary
from gpytorch_bq.numerics.special import horner


@dataclass(frozen=True)
class Compact(Separable):
    """Π_d (1 − r_d)₊^power · P(r_d), with r_d = |x_d − y_d| / radius_d."""

    radius: Tensor
    power: int
    polynomial: tuple[float, ...]

    @property
    def stationary(self) -> bool:
        return True

    def factors(self, x: Tensor, y: Tensor) -> Tensor:
        r = ((x - y).abs() / self.radius).clamp_max(1)
        return (1 - r) ** self.power * horner(self.polynomial, r)

    def lag_knots(self) -> Tensor:
        return self.radius[..., None] * self.radius.new_tensor([-1, 0, 1])


@dataclass(frozen=True)
class IntegratedWiener(Separable):
    """Brownian motion, integrated `order` times, running both ways from `start`, `(1, d or 1)`."""

    start: Tensor
    order: int

    def origin(self, right: Elementary) -> Tensor:
        return self.start.reshape(-1).expand(right.dim)

    def recentered(self) -> Self:
        return self.replace(start=torch.zeros_like(self.start))

    def factors(self, x: Tensor, y: Tensor) -> Tensor:
        # ∫₀ᵐ (|x| − u)^q (|y| − u)^q du / q!², with m the part of the way that x and y share.
        x, y, q = x - self.start, y - self.start, self.order
        shared = torch.minimum(x, y).clamp_min(0) - torch.maximum(x, y).clamp_max(0)
        gap = (x - y).abs()
        terms = [
            math.comb(q, j) / (2 * q + 1 - j) * gap**j * shared ** (2 * q + 1 - j)
            for j in range(q + 1)
        ]
        return sum(terms[1:], terms[0]) / math.factorial(q) ** 2

    def evaluate(self, pairs: Pairs) -> Tensor:
        return multiply(self.factors(*pairs.ends))

    def lag_knots(self) -> Tensor:
        return self.start.new_zeros(1, 1, 1)
