"""Choosing rows, the same on every run."""

import torch
from torch import Tensor


def some_rows(rows: Tensor, count: int) -> Tensor:
    """The indices of up to `count` rows, in no pattern."""
    generator = torch.Generator("cpu").manual_seed(0)
    return torch.randperm(len(rows), generator=generator, device="cpu")[:count].to(rows.device)


def systematic_resample(weights: Tensor, count: int) -> Tensor:
    """`count` indices, each as often as its weight says to within one."""
    steps = (torch.arange(count, dtype=weights.dtype, device=weights.device) + 0.5) / count
    ends = weights.cumsum(0)
    return torch.searchsorted(ends / ends[-1], steps)
