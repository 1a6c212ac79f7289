"""Solvers: each turns a covariance on fixed nodes into a whitening map and a log determinant."""

from torch import Tensor

from gpytorch_bq.solvers.base import Solver, Whitening
from gpytorch_bq.solvers.dense import DenseSolver
from gpytorch_bq.solvers.toeplitz import ToeplitzSolver, is_regular

__all__ = ["DenseSolver", "Solver", "Whitening", "check_solver", "make_solver"]

_NAMES = ("auto", "dense")


def check_solver(name: str) -> str:
    """Refuse an unknown value of the `solver` argument."""
    if name not in _NAMES:
        raise ValueError(f"`solver` must be one of {_NAMES}, not {name!r}.")
    return name


def make_solver(name: str, nodes: Tensor, *, reuse: bool = False) -> Solver:
    """The named solver. With `reuse` it prepares for many covariances on the same nodes."""
    if check_solver(name) == "auto" and reuse and is_regular(nodes):
        return ToeplitzSolver(nodes)
    return DenseSolver(nodes, reuse=reuse)
