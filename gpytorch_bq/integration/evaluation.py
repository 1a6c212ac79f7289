"""Calling the user's function, so that every value that it returns is kept."""

from collections.abc import Callable
from concurrent.futures import Executor, Future, as_completed, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Record = Callable[[Tensor, Any], None]


class _WithEvaluations(BaseException):
    """What an integration had when it stopped.

    Attributes:
        x: The points that were evaluated.
        y: Their values.
        point: The point, or the batch of points, that was being evaluated.
        returned: What the function returned for it, if that could not be used.
    """

    x: Tensor
    y: Tensor
    point: Tensor | None = None
    returned: Any = None


class EvaluationError(_WithEvaluations, RuntimeError):
    """A run could not go on. To resume, pass this error's `x` and `y` to a new call."""


class Interrupted(_WithEvaluations, KeyboardInterrupt):
    """The user interrupted a run. To resume, pass this error's `x` and `y` to a new call."""


@dataclass
class Evaluator:
    """Evaluates batches of points, and hands each value to `record` as soon as it is there.

    Attributes:
        current: The points whose evaluation is under way, or has failed.
        returned: What the function returned for them, until that is recorded.
    """

    f: Callable[[Any], Any]
    record: Record
    vectorized: bool
    as_numpy: bool
    executor: Executor | None
    current: Tensor | None = None
    returned: Any = None

    def _argument(self, points: Tensor) -> Any:
        """A copy, which the function is free to change."""
        argument = (points if self.vectorized else points[0]).clone()
        return argument.cpu().numpy() if self.as_numpy else argument

    def evaluate(self, points: Tensor) -> None:
        """Evaluate and record the points `(n, d)`."""
        if self.executor is not None:
            self._in_parallel(self.executor, points)
        else:
            for piece in [points] if self.vectorized else points.split(1):
                self.current = piece
                self._keep(piece, self.f(self._argument(piece)))
        self.current = None

    def _keep(self, points: Tensor, values: Any) -> None:
        self.returned = values
        self.record(points, values)
        self.returned = None

    def _in_parallel(self, executor: Executor, points: Tensor) -> None:
        self.current = points
        waiting: dict[Future[Any], Tensor] = {}
        try:
            for piece in points.split(1):
                waiting[executor.submit(self.f, self._argument(piece))] = piece
            for future in as_completed(list(waiting)):
                self.current = waiting.pop(future)
                self._keep(self.current, future.result())
        except BaseException as error:
            # After a failure, running evaluations are worth the wait. After an interrupt, not.
            running = [future for future in waiting if not future.cancel()]
            timeout = None if isinstance(error, Exception) else 0
            for future in wait(running, timeout).done:
                if not future.cancelled() and future.exception() is None:
                    with suppress(ValueError, TypeError):  # The first error is the one to report.
                        self.record(waiting[future], future.result())
            raise
