"""Node sets that need no evaluations. Each function returns `(count, d)` points."""

from gpytorch_bq.designs.lattices import lattice
from gpytorch_bq.designs.random import monte_carlo, sobol
from gpytorch_bq.designs.with_kernels import (
    determinantal,
    greedy_variance,
    herding,
    minimum_variance,
)

__all__ = [
    "determinantal",
    "greedy_variance",
    "herding",
    "lattice",
    "minimum_variance",
    "monte_carlo",
    "sobol",
]
