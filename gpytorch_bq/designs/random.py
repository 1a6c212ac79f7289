"""Designs that need only the measure."""

from typing import Any

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from gpytorch_bq.measures import as_measure
from gpytorch_bq.numerics.inputs import as_count


def monte_carlo(measure: Any, count: int, seed: int | None = None) -> Tensor:
    """Independent draws. A `BQModel` on them is Bayesian Monte Carlo."""
    return as_measure(measure).sample(as_count(count, "count"), seed)


def sobol(measure: Any, count: int, seed: int | None = None) -> Tensor:
    """Scrambled Sobol points, mapped to the measure. A power of two is a digital net."""
    measure = as_measure(measure)
    u = SobolStream(measure.cube_dim, seed).take(as_count(count, "count"))
    return measure.from_unit_cube(u.to(measure.device))


class SobolStream:
    """One scrambled Sobol sequence in the unit cube, a piece at a time."""

    def __init__(self, dim: int, seed: int | None) -> None:
        with torch.device("cpu"):
            self._engine = SobolEngine(dim, scramble=True, seed=seed)

    def take(self, count: int) -> Tensor:
        """`(count, dim)`: the next points, on the CPU."""
        first = not self._engine.num_generated
        with torch.device("cpu"):
            points = self._engine.draw(count, dtype=torch.float64)
        if first:  # torch rounds it to the default dtype, which would break the net.
            points[:1] = self._engine.shift.double() / 2**SobolEngine.MAXBIT
        return points
