"""Special functions that torch lacks, differentiable and accurate over their whole range."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

LOG2_E = 1 / math.log(2)


def piecewise(
    mask: Tensor, if_true: Callable[..., Tensor], if_false: Callable[..., Tensor], *args: Tensor
) -> Tensor:
    """Like `torch.where`, but each elementwise branch sees only its own entries of `args`.

    That saves work, and a branch's overflow elsewhere cannot poison the gradient. The branches
    may append axes to their result.
    """
    mask, *arguments = torch.broadcast_tensors(mask, *args)
    if mask.all():
        return if_true(*arguments)
    if not mask.any():
        return if_false(*arguments)
    flat = [argument.reshape(-1) for argument in arguments]
    true, false = mask.reshape(-1).nonzero()[:, 0], (~mask).reshape(-1).nonzero()[:, 0]
    first = if_true(*(argument.index_select(0, true) for argument in flat))
    second = if_false(*(argument.index_select(0, false) for argument in flat))
    result = first.new_empty(mask.numel(), *first.shape[1:])
    return result.index_copy_(0, true, first).index_copy_(0, false, second).unflatten(0, mask.shape)


def horner(coefficients: list[float] | tuple[float, ...], x: Tensor) -> Tensor:
    """The polynomial with these coefficients, lowest degree first."""
    if len(coefficients) == 1:
        return torch.full_like(x, coefficients[0])
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = (result * x).add_(coefficient)
    return result


def erf_difference(lower: Tensor, upper: Tensor) -> Tensor:
    """erf(upper) − erf(lower), without cancellation in the upper tail."""
    tails = lower.clamp_max(26).erfc() - upper.clamp_max(26).erfc()  # Underflow is slow.
    return tails.where(lower > 0.5, upper.erf() - lower.erf())


@cache
def _weideman_series(terms: int = 40) -> tuple[float, list[float]]:
    """The pole and coefficients of Weideman (1994), SIAM J. Numer. Anal. 31, 1497."""
    pole = math.sqrt(terms / math.sqrt(2))
    angles = [math.pi * k / (2 * terms) for k in range(1 - 2 * terms, 2 * terms)]
    squares = [(pole * math.tan(angle / 2)) ** 2 for angle in angles]
    samples = [math.exp(-square) * (pole**2 + square) / (4 * terms) for square in squares]
    return pole, [
        math.fsum(f * math.cos(k * angle) for f, angle in zip(samples, angles, strict=True))
        for k in range(1, terms + 1)
    ]


class _ComplexErfcx(torch.autograd.Function):
    """exp(z²) erfc(z) for Re z ≥ 0: the Faddeeva function at iz."""

    @staticmethod
    def forward(ctx: Any, z: Tensor) -> Tensor:
        pole, coefficients = _weideman_series()
        inverse = 1 / (pole + z)
        series = horner(coefficients, (pole - z) * inverse)
        value = (2 * series * inverse + 1 / math.sqrt(math.pi)) * inverse
        ctx.save_for_backward(z, value)
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        z, value = ctx.saved_tensors
        return grad * (2 * z * value - 2 / math.sqrt(math.pi)).conj()


def half_line_moments(rate: Tensor, precision: Tensor, order: int) -> Tensor:
    """∫₀^∞ sᵏ exp(−rate·s − precision·s²/2) ds for k = 0, …, order, along a new last axis.

    `rate` may be complex, with a non-negative real part. `precision` may be zero.
    """
    near = rate.detach().abs().square() < 128 * precision.detach()
    branches = partial(_by_recurrence, order), partial(_by_asymptotic_series, order)
    return piecewise(near, *branches, rate, precision)


def _by_recurrence(order: int, rate: Tensor, precision: Tensor) -> Tensor:
    spread = (2 * precision).rsqrt()
    erfcx = _ComplexErfcx.apply if rate.is_complex() else torch.special.erfcx
    moments = [math.sqrt(math.pi) * spread * erfcx(rate * spread)]
    for k in range(order):
        moments.append(((k * moments[k - 1] if k else 1) - rate * moments[k]) / precision)
    return torch.stack(moments, -1)


def _by_asymptotic_series(order: int, rate: Tensor, precision: Tensor) -> Tensor:
    """Expand the Gaussian factor, where the recurrence would cancel."""
    inverse = 1 / rate
    ratio = -precision * inverse * inverse / 2
    moments, power = [], inverse
    for k in range(order + 1):
        series = [math.factorial(k + 2 * m) / math.factorial(m) for m in range(20)]
        moments.append(power * horner(series, ratio))
        power = power * inverse
    return torch.stack(moments, -1)
