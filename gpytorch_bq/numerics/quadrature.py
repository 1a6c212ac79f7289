"""Fixed Gauss rules, for the smooth pieces of integrals where closed forms cancel or run out."""

import math
from functools import cache

import torch
from scipy import special
from torch import Tensor

PANEL_ORDER = 16


@cache
def _rule(family: str, count: int) -> tuple[list[float], list[float]]:
    nodes, weights = getattr(special, f"roots_{family}")(count)
    return nodes.tolist(), (weights / math.fsum(weights)).tolist()


def gauss_legendre(count: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Nodes and weights for the uniform distribution on [0, 1], on the device of `like`."""
    nodes, weights = like.new_tensor(_rule("legendre", count))
    return (nodes + 1) / 2, weights


def gauss_hermite(count: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Nodes and weights for the standard normal distribution, on the device of `like`."""
    nodes, weights = like.new_tensor(_rule("hermitenorm", count))
    return nodes, weights


def panels(
    lower: Tensor, upper: Tensor, knots: Tensor, order: int = PANEL_ORDER
) -> tuple[Tensor, Tensor]:
    """A composite Gauss-Legendre rule on [lower, upper], for an integrand smooth between knots.

    The integrand must be continuous. Moving a knot then leaves the integral unchanged, so only
    the two ends carry gradients.

    Args:
        lower: `(...)`.
        upper: `(...)`.
        knots: `(..., k)`, in any order; those outside the interval are ignored.
        order: Nodes per panel.

    Returns:
        Nodes and Lebesgue weights, along a last axis.
    """
    lower, upper = lower.unsqueeze(-1), upper.unsqueeze(-1)
    inner = knots.clamp(lower, upper).detach().sort().values
    end = (*inner.shape[:-1], 1)
    useful = (inner > torch.cat([lower.expand(end), inner[..., :-1]], -1)) & (inner < upper)
    inner = inner[..., useful.reshape(-1, inner.shape[-1]).any(0)]
    edges = torch.cat([lower.expand(end), inner, upper.expand(end)], -1)
    widths = edges.diff().unsqueeze(-1)
    nodes, weights = gauss_legendre(order, lower)
    return (edges[..., :-1, None] + widths * nodes).flatten(-2), (widths * weights).flatten(-2)
