"""`integrate`: the ask/tell loop, run on a function."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from gpytorch_bq.integration.evaluation import EvaluationError, Evaluator, Interrupted
from gpytorch_bq.integration.loop import Integrator
from gpytorch_bq.integration.result import IntegrationResult, IntegrationWarning
from gpytorch_bq.numerics.inputs import as_count


def integrate(
    f: Callable[[Any], Any],
    measure: Any,
    rtol: float = 1e-3,
    atol: float = 0.0,
    max_evals: int = 200,
    seed: int | None = None,
    *,
    vectorized: bool = True,
    as_numpy: bool = False,
    executor: Executor | None = None,
    batch_size: int | None = None,
    progress: bool = True,
    **options: Any,
) -> IntegrationResult:
    """Integrate an expensive function in few evaluations, with an error bar.

    Args:
        f: Takes an `(n, d)` float64 tensor and returns n values, as a tensor, array or list.
        measure: A measure, a torch distribution or an `InverseCDF`.
        rtol: Stop once half the 95% interval is within this share of the estimate,
        atol: or within this. With both 0, the whole of `max_evals` is spent.
        max_evals: The most evaluations in all, earlier ones included. At most 10,000.
        seed: Makes the run repeatable.
        vectorized: False calls `f` on one point `(d,)` at a time.
        as_numpy: True gives `f` NumPy arrays.
        executor: A `concurrent.futures` executor, which gets one task for each point. For Dask,
            pass `client.get_executor()`.
        batch_size: How many points to evaluate at once. By default it grows with their number.
        progress: Whether to show a progress bar, once the run has taken two seconds.
        **options: `kernel`, `acquisition`, `noise`, `x`, `y` and `checkpoint`, as for `Integrator`.

    Raises:
        EvaluationError: If `f` raises or returns a value that is not finite.
        Interrupted: On a keyboard interrupt. Both carry all evaluations so far, as `x` and `y`.
    """
    if not callable(f):
        raise TypeError(f"`f` must be a function, not {type(f).__name__}.")
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError("`executor` must be an Executor. For Dask, pass `client.get_executor()`.")
    batch_size = None if batch_size is None else as_count(batch_size, "batch_size")
    loop = Integrator(measure, rtol, atol, max_evals, seed, **options)
    bar = tqdm(total=max_evals, initial=len(loop.y), unit="eval", delay=2, disable=not progress)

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


def _carrying(cause: BaseException, evaluator: Evaluator, loop: Integrator) -> BaseException:
    place, points = "", evaluator.current
    if points is not None:
        known = set(map(tuple, loop.x.tolist()))
        points = points[[tuple(row) not in known for row in points.tolist()]]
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
