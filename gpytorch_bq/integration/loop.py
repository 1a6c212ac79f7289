"""The ask/tell loop: what has been evaluated, when to look again, and when to stop."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from gpytorch_bq.integration.checkpoint import Checkpoint
from gpytorch_bq.integration.result import Result, Step, verdict
from gpytorch_bq.integration.strategy import Strategy, check_factory
from gpytorch_bq.integration.supply import Taken
from gpytorch_bq.measures import Measure
from gpytorch_bq.measures.inverse_cdf import Domain, node_measure, to_points
from gpytorch_bq.models.noise import as_noise
from gpytorch_bq.numerics.inputs import as_count, as_points, as_values
from gpytorch_bq.numerics.tiling import one_thread_if, recycle_temporaries

MAX_EVALS = 10_000
_SMALL = 100

Outcome = TypeVar("Outcome", bound=Result)


def check_settings(
    domain: Domain, seed: int | None, acquisition: Any, noise: Any
) -> tuple[Domain, int, float | None]:
    """The domain, seed and noise as a strategy takes them."""
    check_factory(acquisition)
    if noise is not None:
        noise = float(as_noise(noise, node_measure(domain).bounds[:1]))
    domain = domain.detach() if isinstance(domain, Measure) else domain
    return domain, int(np.random.default_rng(seed).integers(2**31)), noise


def as_evaluations(x: Any, y: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """Points `(n, d)` and values `(n,)`, which need not be finite."""
    points = as_points(x, "x", like.shape[-1], like.device).detach()
    values = as_values(y, "y", points, finite=False).detach()
    if points.ndim > 2 or values.ndim > 1:
        raise ValueError("`x` and `y` must have the shapes (n, d) and (n,).")
    return points, values


def keep_usable(
    points: Tensor,
    values: Tensor,
    accepts: Callable[[Tensor], Tensor],
    requirement: str,
    keep: Callable[[Tensor, Tensor], None],
) -> None:
    """Hand the usable evaluations to `keep`, and only then complain of any others."""
    if (good := accepts(values)).all():
        keep(points, values.clone())
        return
    keep(points[good], values[good])
    raise ValueError(
        f"The value at x = {points[~good][0].tolist()} is {values[~good][0].item()}, but must be "
        f"{requirement}. All such values were recorded."
    )


class Loop(ABC, Generic[Outcome]):
    """Runs a strategy. The arguments are as for `Integrator`.

    Attributes:
        x: `(n, d)`: the points that have been told.
        y: `(n,)`: their values.
    """

    _logarithms = False

    def __init__(
        self,
        strategy: Strategy,
        rtol: float,
        atol: float,
        max_evals: int,
        x: Any,
        y: Any,
        checkpoint: str | os.PathLike[str] | None,
    ) -> None:
        self.rtol, self.atol, self.max_evals = rtol, atol, as_count(max_evals, "max_evals")
        if self.max_evals > MAX_EVALS:
            raise ValueError(
                f"`max_evals` must be at most {MAX_EVALS:,}, because the time grows with its cube. "
                "For a function that cheap, call `integrate` with `method='lattice'`."
            )
        if (x is None) != (y is None):
            raise ValueError("Pass earlier evaluations as both `x` and `y`.")
        self._strategy, dim = strategy, strategy.domain.dim
        self._span = to_points(strategy.domain, node_measure(strategy.domain).bounds).diff(dim=0)
        self.x = self._pending = self._span[:0]
        self.y = self.x[:, 0]
        self._history: list[Step] = []
        self._asked: dict[tuple[float, ...], int] = {}
        self._exhausted, self._checkpoint = False, None
        self._first_round = self._next_look = min(strategy.first_round, max(self.max_evals // 2, 4))
        if checkpoint is not None:
            stored = Checkpoint(checkpoint, dim, self._logarithms)
            if stored.records:
                self.tell(*zip(*stored.records, strict=True))
            self._checkpoint = stored
        if x is not None and len(points := as_points(x, "x", dim, self.x.device)):
            rows = torch.cat([points, as_values(y, "y", points, finite=False)[:, None]], 1)
            rows = rows[Taken(torch.cat([self.x, self.y[:, None]], 1)).fresh(rows)]
            self.tell(rows[:, :-1], rows[:, -1])
        recycle_temporaries()

    def tell(self, x: Any, y: Any) -> None:
        """Record values `(n,)` at points `(n, d)`, in any order, whether asked for or not.

        If some values cannot be used, the others are recorded before the error is raised.
        """
        points, values = as_evaluations(x, y, self.x)
        if len(self._pending) and len(points):
            # A point may come back rounded, as from a spreadsheet.
            gaps = (self._pending[:, None] - points).abs() <= 1e-4 * self._span
            self._pending = self._pending[~gaps.all(-1).any(-1)]
        keep_usable(points, values, self._strategy.accepts, self._strategy.requirement, self._keep)

    def _keep(self, points: Tensor, values: Tensor) -> None:
        self.x, self.y = torch.cat([self.x, points]), torch.cat([self.y, values])
        if self._checkpoint is not None:
            self._checkpoint.append(list(zip(points.tolist(), values.tolist(), strict=True)))

    def ask(self, count: int | None = None) -> Tensor:
        """New points `(count, d)` to evaluate, which allow for those still awaited.

        By default, as many as should be evaluated before the next look at the data. There are
        fewer if the budget or the measure has no more.
        """
        self._look()
        taken = len(self.y) + len(self._pending)
        if count is None:
            count = 2 if self._strategy.sequential else max(self._next_look - taken, 1)
        count = min(as_count(count, "count"), self.max_evals - taken)
        if count <= 0:
            return self.x[:0]
        with one_thread_if(taken < _SMALL):
            points = self._strategy.propose(self.x, self.y, self._unseen(), count)
        self._exhausted = not len(points) and not len(self._pending)
        self._pending = torch.cat([self._pending, points])
        for row in points.tolist():
            self._asked[tuple(row)] = len(self._asked)
        return points

    def _unseen(self) -> Tensor:
        """The points that the last look did not see, unless only the values matter."""
        if not self._history or self._strategy.sequential:
            return self._pending
        return torch.cat([self.x[self._history[-1].nfev :], self._pending])

    @property
    def done(self) -> bool:
        """Whether the tolerance is met and the checks are passed, or nothing is left to ask."""
        if self._exhausted or len(self.y) >= self.max_evals:
            return True
        self._look()
        return bool(self._history) and self._failure() is None

    @property
    def history(self) -> tuple[Step, ...]:
        """The estimate after each look at the data."""
        return tuple(self._history)

    def result(self) -> Outcome:
        """The result from all evaluations so far. It warns if that is not a success."""
        if not len(self.y):
            raise ValueError("There are no evaluations yet. Call `ask` and `tell` first.")
        self._look(force=True)
        common = Result(
            self._posterior,
            *verdict(self._failure()),
            self.x.clone(),
            self.y.clone(),
            self.history,
            self._strategy.model(),
        )
        return self._result(common)

    def __repr__(self) -> str:
        text = f"{type(self).__name__}({len(self.y)} of {self.max_evals} evaluations"
        if self._history:
            text += ", {1:.10g} ± {2:.2g}".format(*self._history[-1])
        return text + ")"

    @abstractmethod
    def _result(self, common: Result) -> Outcome:
        """The result, from the fields that all have."""

    def _tolerance(self, estimate: float) -> float:
        return max(self.atol, self.rtol and self.rtol * abs(estimate))

    def _look(self, force: bool = False) -> None:
        """Refit, if the data have grown enough since the last time."""
        count, seen = len(self.y), self._history[-1].nfev if self._history else 0
        if count == seen or (count < self._next_look and not force):
            return
        self._sort_recent(seen)
        # Data that come all at once are seen in stages, to find hyperparameters and test stability.
        stages = [count]
        while stages[0] * 2 // 3 >= max(self._first_round, 1.3 * seen):
            stages.insert(0, stages[0] * 2 // 3)
        for stage in stages:
            with one_thread_if(stage < _SMALL):
                posterior = self._strategy.look(self.x[:stage], self.y[:stage], self._tolerance)
            self._posterior = posterior
            self._history.append(Step(stage, float(posterior.mean), float(posterior.stddev)))
        tolerance = self._tolerance(self._history[-1].integral)
        shortfall = 2 * self._history[-1].standard_error / tolerance if tolerance else math.inf
        stride = self._strategy.stride(count, shortfall)
        self._next_look = count + stride
        if self.max_evals - self._next_look < stride / 3:
            self._next_look = self.max_evals

    def _sort_recent(self, seen: int) -> None:
        """Put new data in the order asked, so that an executor's timing changes nothing."""
        ranks = [self._asked.get(tuple(row), -1) for row in self.x[seen:].tolist()]
        order = [*range(seen), *(seen + np.argsort(ranks, kind="stable")).tolist()]
        self.x, self.y = self.x[order], self.y[order]

    def _failure(self) -> str | None:
        """Why the last look was not a success, or None if it was."""
        count, estimate, _ = self._history[-1]
        tolerance = self._tolerance(estimate) if self.rtol or self.atol else None
        return self._strategy.failure(self.y[:count], self.history, tolerance, self._exhausted)
