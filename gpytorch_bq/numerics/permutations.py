"""Between the order of the user's nodes and that of a solver."""

import torch
from torch import Tensor


def sorted_by(places: Tensor) -> Tensor | None:
    """The order in which the places count up from 0, if each is there once."""
    steps = torch.arange(len(places), device=places.device)
    order = torch.zeros_like(places).scatter_(0, places, steps)
    return order if places[order].equal(steps) else None


def unsorted(values: Tensor, dim: int, order: Tensor) -> Tensor:
    """The inverse of `values.index_select(dim, order)`."""
    return torch.empty_like(values).index_copy_(dim, order, values)
