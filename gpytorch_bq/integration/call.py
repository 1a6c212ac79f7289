"""The ask/tell loop, run on a function."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any, Protocol, TypeVar

from torch import Tensor
from tqdm.auto import tqdm

from gpytorch_bq.integration.evaluation import EvaluationError, Evaluator, Interrupted
from gpytorch_bq.integration.result import IntegrationWarning, Result, Step
from gpytorch_bq.integration.supply import Taken
from gpytorch_bq.numerics.inputs import as_count

Outcome = TypeVar("Outcome", bound=Result, covariant=True)  # noqa: PLC0105


class AskTell(Protocol[Outcome]):
    """See `Integrator`."""

    max_evals: int

    @property
    def x(self) -> Tensor: ...
    @property
    def y(self) -> Tensor: ...
    @property
    def history(self) -> Sequence[Step]: ...
    @property
    def done(self) -> bool: ...
    def ask(self, count: int | None) -> Tensor: ...
    def tell(self, x: Any, y: Any) -> None: ...
    def result(self) -> Outcome: ...


def run(
    start: Callable[[], AskTell[Outcome]],
    f: Callable[[Any], Any],
    vectorized: bool,
    as_numpy: bool,
    executor: Executor | None,
    batch_size: int | None,
    progress: bool,
) -> Outcome:
    """Check the arguments, which are those of `integrate`; then run a new loop to its end."""
    if not callable(f):
        raise TypeError(f"The first argument must be a function, not {type(f).__name__}.")
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError("`executor` must be an Executor. For Dask, pass `client.get_executor()`.")
    batch_size = None if batch_size is None else as_count(batch_size, "batch_size")
    loop = start()
    bar = tqdm(
        total=loop.max_evals, initial=len(loop.y), unit="eval", delay=2, disable=not progress
    )

    def record(points: Tensor, values: Any) -> None:
        loop.tell(points, values)
        if loop.history:
            bar.set_postfix_str("{1:.8g} ± {2:.2g}".format(*loop.history[-1]), refresh=False)
        bar.update(len(points))

    evaluator = Evaluator(f, record, vectorized, as_numpy, executor)
    try:
        with bar:
            while not loop.done:
                if len(points := loop.ask(batch_size)):
                    evaluator.evaluate(points)
            return loop.result()
    except IntegrationWarning:  # The user has turned warnings into errors.
        raise
    except (Exception, KeyboardInterrupt) as cause:
        raise _carrying(cause, evaluator, loop) from cause


def _carrying(cause: BaseException, evaluator: Evaluator, loop: AskTell[Any]) -> BaseException:
    place, points = "", evaluator.current
    if points is not None:
        points = points[Taken(loop.x).fresh(points)]
        rows = points.tolist()
        if rows:
            place = (
                f" at x = {rows[0]}"
                if len(rows) == 1
                else f" in a batch of {len(rows)} from x = {rows[0]}"
            )
    interrupted = isinstance(cause, KeyboardInterrupt)
    what = (
        f"Interrupted{place}."
        if interrupted
        else f"Stopped{place} by {type(cause).__name__}: {cause}"
    )
    hint = ""
    if isinstance(cause, TypeError | AttributeError | ValueError) and not len(loop.y):
        hint = " For NumPy input pass `as_numpy=True`, and for single points `vectorized=False`."
    error = (Interrupted if interrupted else EvaluationError)(
        f"{what}{hint} The {len(loop.y)} evaluations so far are this error's `x` and `y`."
    )
    error.x, error.y, error.returned = loop.x.clone(), loop.y.clone(), evaluator.returned
    error.point = points if points is None or len(points) != 1 else points[0]
    return error
