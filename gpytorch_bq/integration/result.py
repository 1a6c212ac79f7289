"""What `integrate` returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from botorch.models.model import Model
from torch import Tensor

from gpytorch_bq.posterior import IntegralPosterior


class IntegrationWarning(UserWarning):
    """An integration ended without meeting its tolerance or passing its checks."""


class Step(NamedTuple):
    """The estimate after some number of evaluations."""

    nfev: int
    integral: float
    standard_error: float


@dataclass(frozen=True, repr=False)
class IntegrationResult:
    """An integral with its error bar.

    Attributes:
        posterior: The integral's posterior, corrected by leave-one-out errors.
        success: Whether the tolerance was met and the model passed its checks.
        message: Why the run ended.
        x: `(nfev, d)`: every point that was evaluated, earlier ones included.
        y: `(nfev,)`: the values there.
        history: The estimate after each round.
    """

    posterior: IntegralPosterior
    success: bool
    message: str
    x: Tensor
    y: Tensor
    history: tuple[Step, ...]
    _model: Callable[[], Model] = field(compare=False)

    @property
    def integral(self) -> float:
        """The posterior mean."""
        return float(self.posterior.mean)

    @property
    def standard_error(self) -> float:
        """The posterior standard deviation."""
        return float(self.posterior.stddev)

    @property
    def nfev(self) -> int:
        """The number of evaluations."""
        return len(self.y)

    @cached_property
    def model(self) -> Model:
        """A BoTorch model of the integrand, whose `integral_posterior` has no such correction."""
        return self._model()

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """The lower and upper end of the central credible interval."""
        lower, upper = self.posterior.interval(level)
        return float(lower), float(upper)

    def __repr__(self) -> str:
        return (
            f"IntegrationResult(integral={self.integral:.10g}, standard_error="
            f"{self.standard_error:.2g}, nfev={self.nfev}, success={self.success})"
        )
