"""Running a module with other values for its tensors."""

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)


def substituted(module: Module, by_identity: Mapping[int, Tensor]) -> Module:
    """A shallow copy of a module tree, with the parameters and buffers of these `id`s replaced.

    Unlike `torch.func.functional_call`, it serves any method or property, leaves the original
    untouched throughout, and allows other shapes. Tied tensors stay tied.
    """
    copy = object.__new__(type(module))
    vars(copy).update(
        vars(module),
        _parameters={k: by_identity.get(id(t), t) for k, t in module._parameters.items()},
        _buffers={k: by_identity.get(id(t), t) for k, t in module._buffers.items()},
        _modules={
            k: None if m is None else substituted(m, by_identity)
            for k, m in module._modules.items()
        },
    )
    return copy


def floating_tensors(module: nn.Module) -> list[Tensor]:
    """The floating-point parameters and buffers, each once and in a fixed order."""
    return [t for t in (*module.parameters(), *module.buffers()) if t.is_floating_point()]


def promoted(module: Module) -> Module:
    """A shallow copy in float64 that later changes to the original do not reach. Gradients do."""
    tensors = floating_tensors(module)
    return substituted(module, {id(t): t.to(torch.float64, copy=True) for t in tensors})
