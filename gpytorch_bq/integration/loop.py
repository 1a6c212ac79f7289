"""The ask/tell loop: what has been evaluated, when to look again, and when to stop."""

import math
import os
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from botorch.acquisition import AcquisitionFunction
from gpytorch.kernels import Kernel
from torch import Tensor

from gpytorch_bq.integration.checkpoint import Checkpoint
from gpytorch_bq.integration.checks import failure
from gpytorch_bq.integration.proposals import Proposer
from gpytorch_bq.integration.result import IntegrationResult, IntegrationWarning, Step
from gpytorch_bq.integration.surrogate import Belief, Surrogate
from gpytorch_bq.measures import InverseCDF, as_measure
from gpytorch_bq.models.noise import as_noise
from gpytorch_bq.numerics.inputs import as_count, as_points, as_values
from gpytorch_bq.numerics.tiling import one_thread_if, recycle_temporaries

MAX_EVALS = 10_000
_SMALL = 100


class Integrator:
    """`integrate` as an object, for evaluations that happen elsewhere.

    Call `ask` for points and `tell` with their values until `done`, and then `result`.

    Args:
        measure: A measure, a torch distribution or an `InverseCDF`.
        rtol: Stop once half the 95% interval is within this share of the estimate,
        atol: or within this. With both 0, the whole of `max_evals` is spent.
        max_evals: The most evaluations in all, earlier ones included. At most 10,000.
        seed: Makes the run repeatable.
        kernel: A kernel to fit by ML-II, in place of the default average over smoothness.
        acquisition: Builds an acquisition function from a model, such as a class in
            `bq.acquisition`. It then chooses every point after the first few.
        noise: The variance of the noise in the values, if it is known. 0 means exact.
        x: Points that were evaluated earlier, `(n, d)`.
        y: Their values.
        checkpoint: A file that keeps every evaluation. Those already in it are not repeated.
    """

    def __init__(
        self,
        measure: Any,
        rtol: float = 1e-3,
        atol: float = 0.0,
        max_evals: int = 200,
        seed: int | None = None,
        *,
        kernel: Kernel | None = None,
        acquisition: Callable[..., AcquisitionFunction] | None = None,
        noise: float | None = None,
        x: Any = None,
        y: Any = None,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> None:
        if not (0 <= rtol < math.inf and 0 <= atol < math.inf):
            raise ValueError(f"`rtol` and `atol` must be 0 or more, not {rtol} and {atol}.")
        self.rtol, self.atol, self.max_evals = rtol, atol, as_count(max_evals, "max_evals")
        if self.max_evals > MAX_EVALS:
            raise ValueError(
                f"`max_evals` must be at most {MAX_EVALS:,}, because the time grows with its cube. "
                "For a function that cheap, use quasi-Monte Carlo: `scipy.integrate.qmc_quad`."
            )
        if (x is None) != (y is None):
            raise ValueError("Pass earlier evaluations as both `x` and `y`.")
        if isinstance(acquisition, AcquisitionFunction) or not (
            acquisition is None or callable(acquisition)
        ):
            raise TypeError("`acquisition` must build one from a model: pass its class.")
        measure = measure if isinstance(measure, InverseCDF) else as_measure(measure).detach()
        self.x = self._pending = getattr(measure, "normal", measure).bounds[:0]
        self.y = self.x[:, 0]
        noise = None if noise is None else float(as_noise(noise, self.x.new_zeros(1, 1)))
        self._surrogate = Surrogate(measure, kernel, noise, warp=acquisition is None)
        self._proposer = Proposer(
            self._surrogate, int(np.random.default_rng(seed).integers(2**31)), acquisition
        )
        self._belief: Belief | None = None
        self._history: list[Step] = []
        self._asked: dict[tuple[float, ...], int] = {}
        self._exhausted, self._checkpoint = False, None
        self._first_round = min(
            2 ** math.ceil(math.log2(max(8, 4 * measure.dim))), max(self.max_evals // 2, 4)
        )
        self._next_look = self._first_round
        if checkpoint is not None:
            stored = Checkpoint(checkpoint, measure.dim)
            if stored.records:
                self.tell(*zip(*stored.records, strict=True))
            self._checkpoint = stored
        if x is not None and len(points := as_points(x, "x", measure.dim, self.x.device)):
            known = set(map(tuple, torch.cat([self.x, self.y[:, None]], 1).tolist()))
            rows = torch.cat([points, as_values(y, "y", points)[:, None]], 1)
            rows = rows[[tuple(row) not in known for row in rows.tolist()]]
            self.tell(rows[:, :-1], rows[:, -1])
        recycle_temporaries()

    def tell(self, x: Any, y: Any) -> None:
        """Record values `(n,)` at points `(n, d)`, in any order, whether asked for or not.

        If some values are not finite, the others are recorded before the error is raised.
        """
        points = as_points(x, "x", self.x.shape[-1], self.x.device).detach()
        values = as_values(y, "y", points, finite=False).detach()
        if points.ndim > 2 or values.ndim > 1:
            raise ValueError("`x` and `y` must have the shapes (n, d) and (n,).")
        good = values.isfinite()
        self.x, self.y = torch.cat([self.x, points[good]]), torch.cat([self.y, values[good]])
        if len(self._pending) and len(points):
            # A point may come back rounded, as from a spreadsheet.
            span = self._surrogate.points(self._surrogate.measure.bounds).diff(dim=0)
            gaps = (self._pending[:, None] - points).abs() <= 1e-4 * span
            self._pending = self._pending[~gaps.all(-1).any(-1)]
        if self._checkpoint is not None:
            self._checkpoint.append(
                list(zip(points[good].tolist(), values[good].tolist(), strict=True))
            )
        if not good.all():
            raise ValueError(
                f"The value at x = {points[~good][0].tolist()} is {values[~good][0].item()}, but "
                "must be finite. All finite values were recorded."
            )

    def ask(self, count: int | None = None) -> Tensor:
        """New points `(count, d)` to evaluate, which allow for those still awaited.

        By default, as many as should be evaluated before the next look at the data. There are
        fewer if the budget or the measure has no more.
        """
        self._look()
        taken = len(self.y) + len(self._pending)
        if count is None:
            count = 2 if self._proposer.bisects(self._belief) else max(self._next_look - taken, 1)
        count = min(as_count(count, "count"), self.max_evals - taken)
        if count <= 0:
            return self.x[:0]
        with one_thread_if(taken < _SMALL):
            points = self._proposer.propose(self._belief, self.x, self.y, self._unseen(), count)
        self._exhausted = not len(points) and not len(self._pending)
        self._pending = torch.cat([self._pending, points])
        for row in points.tolist():
            self._asked[tuple(row)] = len(self._asked)
        return points

    def _unseen(self) -> Tensor:
        """The points that the belief does not know, unless only the values matter."""
        if self._belief is None or self._proposer.bisects(self._belief):
            return self._pending
        return torch.cat([self.x[self._history[-1].nfev :], self._pending])

    @property
    def done(self) -> bool:
        """Whether the tolerance is met and the checks are passed, or nothing is left to ask."""
        if self._exhausted or len(self.y) >= self.max_evals:
            return True
        self._look()
        return self._belief is not None and self._failure() is None

    @property
    def history(self) -> tuple[Step, ...]:
        """The estimate after each look at the data."""
        return tuple(self._history)

    def result(self) -> IntegrationResult:
        """The integral from all evaluations so far. It warns if that is not a success."""
        if not len(self.y):
            raise ValueError("There are no evaluations yet. Call `ask` and `tell` first.")
        self._look(force=True)
        assert self._belief is not None
        reason = self._failure()
        if reason is not None:
            warnings.warn(reason, IntegrationWarning, stacklevel=2)
        return IntegrationResult(
            self._belief.posterior,
            reason is None,
            reason or "The tolerance was met, and the model passed its checks.",
            self.x.clone(),
            self.y.clone(),
            self.history,
            self._belief.model,
        )

    def _tolerance(self, estimate: float) -> float:
        return max(self.atol, self.rtol * abs(estimate))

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
                self._belief = self._surrogate.update(
                    self.x[:stage], self.y[:stage], self._tolerance
                )
            posterior = self._belief.posterior
            self._history.append(Step(stage, float(posterior.mean), float(posterior.stddev)))
        # Take long strides while the tolerance is far off, and short ones near it.
        tolerance = self._tolerance(self._history[-1].integral)
        shortfall = 2 * self._history[-1].standard_error / tolerance if tolerance else math.inf
        stride = max(math.ceil(count * min(max(shortfall**0.3 - 1, 0.15), 0.5)), 4)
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
        assert self._belief is not None
        count, estimate, _ = self._history[-1]
        tolerance = self._tolerance(estimate) if self.rtol or self.atol else None
        fewest = 0 if self._exhausted else max(16, 8 * self.x.shape[-1])
        return failure(self._belief, self.y[:count], self.history, tolerance, fewest)
