"""Large arrays built tile by tile, so that neither pass of autograd holds all intermediates."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from gpytorch_bq.numerics.trees import TensorTree

Tree = TypeVar("Tree", bound=TensorTree)
Tile = tuple[slice, slice]


def working_set(device: torch.device) -> int:
    """How many entries to compute at once: a CPU wants its cache, a GPU few launches."""
    return 2**16 if device.type == "cpu" else 2**23


def recycle_temporaries() -> None:
    """Prepare for a long loop over arrays of a few megabytes.

    glibc hands freed memory back to the system unless it has already seen a larger block freed.
    Faulting those pages in again would take as long as the arithmetic.
    """
    torch.empty(30 * 2**20, dtype=torch.uint8, device="cpu")


@contextmanager
def one_thread_if(small: bool) -> Iterator[None]:
    """On small arrays, waking a second thread takes longer than the work. It restores the count."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if small else threads)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def spans(size: int, step: int) -> Iterator[slice]:
    """Slices of at most `step` entries, and of nearly equal length, that cover `size`."""
    count = -(-size // max(step, 1))
    return (slice(size * i // count, size * (i + 1) // count) for i in range(count))


def tiled(
    compute: Callable[[Tree, Tile], Tensor],
    inputs: Tree,
    tiles: Sequence[Tile],
    shape: tuple[int, ...],
    known: Tensor | None = None,
) -> Tensor:
    """Add up `compute(inputs, tile)` in an array of zeros that ends in `shape`.

    Each result goes to its tile's rows and columns, or to its rows if `shape` has one axis.
    Gradients reach the tensors of `inputs`, by computing each tile again. A result that is
    `known` by a quicker way is not computed, and only gains those gradients.
    """
    return _Tiled.apply(compute, inputs, tiles, shape, [known], *inputs.tensors())


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, compute: Any, inputs: Any, tiles: Any, shape: Any, known: Any, *tensors: Tensor
    ) -> Tensor:
        ctx.recipe = compute, inputs, tiles, len(shape)
        ctx.save_for_backward(*tensors)
        if known[0] is not None:
            return known[0].detach()
        result = compute(inputs, tiles[0])
        total = result.new_zeros(result.shape[: -len(shape)] + shape)
        for i, tile in enumerate(tiles):
            total[..., *tile[: len(shape)]].add_(compute(inputs, tile) if i else result)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        compute, inputs, tiles, rank = ctx.recipe
        _ = ctx.saved_tensors  # Raises if any has been changed in place.
        inputs, leaves = inputs.with_leaves(ctx.needs_input_grad[5:])
        with torch.enable_grad():
            for tile in tiles:
                if (result := compute(inputs, tile)).requires_grad:
                    result.backward(grad[..., *tile[:rank]])
        return None, None, None, None, None, *(leaf.grad for leaf in leaves)
