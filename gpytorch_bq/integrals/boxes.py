"""Averages of a stationary factor g(x − y) over intervals, from its integrals over segments.

The lag between two uniform variables has a piecewise linear density. Cut at lag 0, every piece is
an integral of g against a non-negative line, so nothing cancels, however far apart, narrow or
wide the intervals are. Each cut is made by one strict comparison, so that the gradient on a box's
edge is a true one-sided derivative.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from gpytorch_bq.measures import Box

Line = tuple[Tensor | float, Tensor | float]
Segment = Callable[[Tensor | None, Tensor, int], Tensor]
"""(start, width, order) ↦ ∫₀^width sᵏ g(start + s) ds for k ≤ order, along a new last axis.

Start and width are non-negative, and a start of None is 0. g(−τ) is the conjugate of g(τ).
"""


def point_mean(segment: Segment, x: Tensor, box: Box) -> Tensor:
    """`(*batch, n, d)`: E g(x − y) for y uniform on each side of the box."""
    width = box.width
    return line_integral(segment, x - box.upper, x - box.lower, width) / width


def box_mean(segment: Segment, left: Box, right: Box) -> Tensor:
    """`(*batch, n, d)`: E g(x − y) for x in each of n boxes, and y in another."""
    if left is right:
        width = right.width
        zeroth, first = segment(None, width, 1).unbind(-1)
        return 2 * (width * zeroth - first).real / width.square()
    narrower = left.width < right.width
    ramp = torch.where(narrower, left.width, right.width)
    plateau = torch.where(narrower, right.width - left.width, left.width - right.width)
    lowers, uppers = left.lower - right.lower, left.upper - right.upper
    rise_end, fall_start = lowers.where(~narrower, uppers), uppers.where(~narrower, lowers)
    return (
        line_integral(segment, left.lower - right.upper, rise_end, ramp, (0, 1))
        + line_integral(segment, rise_end, fall_start, plateau) * ramp
        + line_integral(segment, fall_start, left.upper - right.lower, ramp, (ramp, -1))
    ) / (left.width * right.width)


def line_integral(
    segment: Segment,
    lower: Tensor,
    upper: Tensor,
    width: Tensor,
    line: Line | None = None,
) -> Tensor:
    """∫ g(τ) dτ from `lower` to `upper`, or with `line` = (a, b), ∫ (a + b(τ − lower)) g(τ) dτ.

    `width` is upper − lower, passed separately because the subtraction may round.
    """
    if lower.numel() and lower.max().item() <= 0 <= upper.min().item():
        return _both_sides(segment, None, upper, -lower, line)
    # Mirror the intervals that lie below 0, so that only the positive side can start away from it.
    below = upper < 0
    lower, upper = (-upper).where(below, lower), (-lower).where(below, upper)
    if line is not None:
        level, slope = (torch.zeros_like(lower) + term for term in line)
        line = (level + slope * width).where(below, level), (-slope).where(below, slope)
    apart = lower > 0
    sides = lower.where(apart, 0), torch.where(apart, width, upper), (-lower).where(~apart, 0)
    total = _both_sides(segment, *sides, line)
    return total.conj().where(below, total) if total.is_complex() else total


def _both_sides(
    segment: Segment, start: Tensor | None, right: Tensor, left: Tensor, line: Line | None
) -> Tensor:
    """The integral over `left` below lag 0, and over `right` from `start` on."""
    order = 0 if line is None else 1
    positive, negative = segment(start, right, order), segment(None, left, order).conj()
    total = positive[..., 0] + negative[..., 0]
    if line is None:
        return total
    level, slope = line
    return (level + slope * left) * total + slope * (positive[..., 1] - negative[..., 1])
