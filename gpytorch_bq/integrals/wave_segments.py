"""∫₀^width sᵏ g(start + s) ds for g(τ) = exp(−precision·τ²/2 + i·frequency·τ), and k ≤ 1.

Closed forms are differences of two tails, which cancel on a segment where g hardly changes. There
a short Gauss rule is exact to round-off.
"""

import math
from functools import partial

import torch
from torch import Tensor

from gpytorch_bq.numerics.quadrature import gauss_legendre
from gpytorch_bq.numerics.special import erf_difference, half_line_moments, piecewise


def gaussian_segment(order: int, precision: Tensor, start: Tensor | None, width: Tensor) -> Tensor:
    """The real case, without a frequency."""
    if start is None or not (far := (start > 32 * width) & (width > 0)).any():
        return _by_erf(order, precision, start, width)
    short = far & (precision * width * (start + width) < 2)
    branches = partial(_by_gauss_rule, order), partial(_by_erf, order)
    return piecewise(short, *branches, precision, start, width)


def wave_segment(
    order: int, precision: Tensor, frequency: Tensor, start: Tensor | None, width: Tensor
) -> Tensor:
    """The complex case. The precision may be zero."""
    start = width.new_zeros(()) if start is None else start
    short = width * (precision * (start + width) + frequency.abs()) < 2
    branches = partial(_by_gauss_rule, order), partial(_by_tails, order)
    return piecewise(short, *branches, precision, start, width, frequency)


def wave(precision: Tensor, frequency: Tensor | None, lag: Tensor) -> Tensor:
    """g itself, elementwise."""
    envelope = (precision * lag.square() / -2).exp()
    if frequency is None:
        return envelope
    phase = frequency * lag
    return torch.complex(envelope * phase.cos(), envelope * phase.sin())


def _by_gauss_rule(
    order: int, precision: Tensor, start: Tensor, width: Tensor, frequency: Tensor | None = None
) -> Tensor:
    nodes, weights = gauss_legendre(12, width)
    width = width[..., None]
    frequency = None if frequency is None else frequency[..., None]
    values = wave(precision[..., None], frequency, start[..., None] + width * nodes)
    rule = torch.stack([weights, weights * nodes][: order + 1], -1).to(values.dtype)
    return (values @ rule) * torch.cat([width, width.square()][: order + 1], -1)


def _by_erf(order: int, precision: Tensor, start: Tensor | None, width: Tensor) -> Tensor:
    rate = (precision / 2).sqrt()
    end = rate * (width if start is None else start + width)
    difference = end.erf() if start is None else erf_difference(rate * start, end)
    zeroth = difference / (rate * (2 / math.sqrt(math.pi)))
    if order == 0:
        return zeroth[..., None]
    if start is None:
        return torch.stack([zeroth, (-end.square()).expm1() / -precision], -1)
    drop = -(precision * width * (start + width / 2)).neg().expm1() * wave(precision, None, start)
    return torch.stack([zeroth, drop / precision - start * zeroth], -1)


def _by_tails(
    order: int, precision: Tensor, start: Tensor, width: Tensor, frequency: Tensor
) -> Tensor:
    lags = torch.stack([start, start + width])
    rates = torch.complex(precision * lags, -frequency.expand_as(lags))
    tails = half_line_moments(rates, precision, order) * wave(precision, frequency, lags)[..., None]
    moments = tails[0] - tails[1]
    if order == 0:
        return moments
    return torch.stack([moments[..., 0], moments[..., 1] - width * tails[1, ..., 0]], -1)
