"""A differentiable tridiagonal solve, which torch lacks."""

from typing import Any

import numpy as np
import torch
from scipy.linalg import solve_banded
from torch import Tensor


def solve_tridiagonal(diagonal: Tensor, beside: Tensor, right: Tensor) -> Tensor:
    """`(n,)`, for the symmetric matrix with `diagonal`, `(n,)`, and `beside` it `(n − 1,)`."""
    return _Solve.apply(diagonal, beside, right)


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, diagonal: Tensor, beside: Tensor, right: Tensor) -> Tensor:
        middle, side, vector = (part.numpy(force=True) for part in (diagonal, beside, right))
        bands = np.stack([np.r_[0, side], middle, np.r_[side, 0]])
        solution = right.new_tensor(solve_banded((1, 1), bands, vector))
        ctx.save_for_backward(diagonal, beside, solution)
        return solution

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        diagonal, beside, x = ctx.saved_tensors
        u = solve_tridiagonal(diagonal, beside, grad)
        return -u * x, -u[1:] * x[:-1] - u[:-1] * x[1:], u
