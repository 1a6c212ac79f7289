"""What the loop asks of a way to integrate."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from botorch.acquisition import AcquisitionFunction
from botorch.models.model import Model
from botorch.optim import optimize_acqf_discrete
from torch import Tensor

from gpytorch_bq.integration.result import Step
from gpytorch_bq.measures.inverse_cdf import Domain
from gpytorch_bq.posterior import IntegralPosterior

Tolerance = Callable[[float], float]
"""Maps an estimate to the widest half of its 95% interval that will do."""
AcquisitionFactory = Callable[..., AcquisitionFunction]


class Strategy(ABC):
    """A model of the function, its choice of points and its checks. It remembers its last look.

    Attributes:
        domain: What is integrated against.
        first_round: How many points to evaluate before the first look.
        requirement: What `accepts` asks of a value, in words.
    """

    domain: Domain
    first_round: int
    requirement = "finite"

    def accepts(self, values: Tensor) -> Tensor:
        """Which values can be used."""
        return values.isfinite()

    @property
    def sequential(self) -> bool:
        """Whether each choice needs the values before it, but no new look."""
        return False

    @abstractmethod
    def look(self, x: Tensor, y: Tensor, tolerance: Tolerance) -> IntegralPosterior:
        """Condition on all the data."""

    @abstractmethod
    def stride(self, count: int, shortfall: float) -> int:
        """How many more points until the next look, given the error bar over the tolerance."""

    @abstractmethod
    def propose(self, x: Tensor, y: Tensor, unseen: Tensor, count: int) -> Tensor:
        """Up to `count` new points, which allow for the `unseen`; fewer only if none are left."""

    @abstractmethod
    def failure(
        self, y: Tensor, history: Sequence[Step], tolerance: float | None, exhausted: bool
    ) -> str | None:
        """Why the last look was not a success, in words, or None if it was.

        Args:
            y: The values at that look.
            history: The estimates up to it.
            tolerance: The one for its estimate, or None if none was asked for.
            exhausted: Whether the points cover the whole measure.
        """

    @abstractmethod
    def model(self) -> Callable[[], Model] | None:
        """What builds the user's model of the last look, if it gave one."""


def check_factory(acquisition: Any) -> None:
    """Refuse a bad value of the `acquisition` argument."""
    if isinstance(acquisition, AcquisitionFunction) or not (
        acquisition is None or callable(acquisition)
    ):
        raise TypeError("`acquisition` must build one from a model: pass its class.")


def by_acquisition(
    acquisition: AcquisitionFunction, earlier: Tensor, pool: Tensor, count: int
) -> Tensor:
    """The best `count` points of the pool, after the `earlier` ones."""
    acquisition.set_X_pending(earlier if len(earlier) else None)
    return optimize_acqf_discrete(acquisition, count, pool)[0]
