"""The standard Student-t distribution, with the normal one as its limit at infinite `dof`."""

import math

import torch
from scipy import special
from torch import Tensor


def log_density(squared_norm: Tensor, dof: float, dim: int = 1) -> Tensor:
    """The log density of a point in `dim` dimensions."""
    if dof == math.inf:
        return -(squared_norm + dim * math.log(2 * math.pi)) / 2
    constant = math.lgamma((dof + dim) / 2) - math.lgamma(dof / 2)
    return (
        constant
        - dim / 2 * math.log(dof * math.pi)
        - (dof + dim) / 2 * (squared_norm / dof).log1p()
    )


def cdf(z: Tensor, dof: float) -> Tensor:
    """The probability of a value below `z`, accurate in the lower tail."""
    if dof == math.inf:
        return (z / -math.sqrt(2)).erfc() / 2
    value = z.new_tensor(special.stdtr(dof, z.detach().cpu().numpy()))
    if z.requires_grad:
        return value + log_density(z.detach().square(), dof).exp() * (z - z.detach())
    return value


def quantile(probability: float, dof: float) -> float:
    """The inverse of `cdf`."""
    return float(
        special.ndtri(probability) if dof == math.inf else special.stdtrit(dof, probability)
    )


def radii(shape: tuple[int, ...], dof: float, like: Tensor) -> Tensor:
    """Random factors that turn standard normal draws into Student-t ones."""
    if dof == math.inf:
        return like.new_ones(shape)
    half = like.new_tensor(dof / 2)
    return torch.distributions.Gamma(half, half).sample(shape).rsqrt()
