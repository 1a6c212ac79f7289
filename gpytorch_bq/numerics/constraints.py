"""GPyTorch constraints under which an optimizer's steps are free of units."""

import math

import torch
from gpytorch.constraints import Interval, Positive
from torch import Tensor, nn


class LogScale(Positive):
    """Positivity through the logarithm."""

    _transform, _inv_transform = staticmethod(torch.exp), staticmethod(torch.log)
    _initial_value = None

    def __init__(self) -> None:
        # `Interval` would check these fixed bounds, in a twentieth of a small model's whole time.
        nn.Module.__init__(self)
        self._buffers["lower_bound"], self._buffers["upper_bound"] = torch.tensor([0, math.inf])


class Signed(Interval):
    """No bounds, but a unit: the raw frequency counts cycles across the data."""

    def __init__(self, dim: int) -> None:
        super().__init__(-math.inf, math.inf, nn.Identity(), nn.Identity())
        self.register_buffer("unit", torch.ones(dim))

    def transform(self, tensor: Tensor) -> Tensor:
        return tensor * self.unit

    def inverse_transform(self, transformed_tensor: Tensor) -> Tensor:
        return transformed_tensor / self.unit


def inside(constraint: Interval, value: Tensor) -> Tensor:
    """Move values strictly within a constraint's bounds, where its raw value is finite."""
    lower, upper = (bound.to(value) for bound in constraint)
    size = (upper - lower).nan_to_num(posinf=0)
    low, high = (1e-6 * size.where(size > 0, b.abs().nan_to_num(posinf=0)) for b in (lower, upper))
    return value.clamp(lower + low.clamp_min(1e-300), upper - high)
