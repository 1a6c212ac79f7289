"""`integrate`, as a call and as an ask/tell object."""

import math
import os
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

from gpytorch.kernels import Kernel

from gpytorch_bq.integration.call import AskTell, run
from gpytorch_bq.integration.doubling import Doubling
from gpytorch_bq.integration.loop import Loop, check_settings
from gpytorch_bq.integration.nonnegative import Nonnegative
from gpytorch_bq.integration.result import IntegrationResult, Result
from gpytorch_bq.integration.signed import Signed
from gpytorch_bq.integration.strategy import AcquisitionFactory, Strategy
from gpytorch_bq.measures.inverse_cdf import as_any_domain, as_domain
from gpytorch_bq.models.warped.model import warping_named


class Integrator(Loop[IntegrationResult]):
    """`integrate` as an object, for evaluations that happen elsewhere.

    Call `ask` for points and `tell` with their values until `done`, and then `result`.

    Args:
        measure: A measure, a torch or frozen SciPy distribution, or a list of independent ones.
        rtol: Stop once half the 95% interval is within this share of the estimate,
        atol: or within this. With both 0, the whole of `max_evals` is spent.
        max_evals: The most evaluations in all, earlier ones included. At most 10,000.
        seed: Makes the run repeatable.
        nonnegative: Declares that the function is never negative, and so selects a `WarpedModel`:
            true for the default one, or the name of a method.
        kernel: A kernel to fit by ML-II, in place of the default average over smoothness.
        acquisition: Builds an acquisition function from a model, such as a class in
            `bq.acquisition`. It then chooses the points.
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
        nonnegative: bool | str = False,
        kernel: Kernel | None = None,
        acquisition: AcquisitionFactory | None = None,
        noise: float | None = None,
        x: Any = None,
        y: Any = None,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> None:
        _check_tolerances(rtol, atol)
        # A change of variables would change what the user's kernel acts on.
        domain = (as_any_domain if kernel is None else as_domain)(measure, "measure")
        domain, seed, noise = check_settings(domain, seed, acquisition, noise)
        if nonnegative:
            name = nonnegative if isinstance(nonnegative, str) else "peaks"
            method = warping_named(name, "nonnegative", domain.dim, kernel)
            strategy: Strategy = Nonnegative(domain, seed, method, kernel, acquisition, noise)
        else:
            strategy = Signed(domain, seed, kernel, acquisition, noise)
        super().__init__(strategy, rtol, atol, max_evals, x, y, checkpoint)

    def _result(self, common: Result) -> IntegrationResult:
        return IntegrationResult(**vars(common))


def _check_tolerances(rtol: float, atol: float) -> None:
    if not (0 <= rtol < math.inf and 0 <= atol < math.inf):
        raise ValueError(f"`rtol` and `atol` must be 0 or more, not {rtol} and {atol}.")


def integrate(
    f: Callable[[Any], Any],
    measure: Any,
    rtol: float = 1e-3,
    atol: float = 0.0,
    max_evals: int | None = None,
    seed: int | None = None,
    *,
    method: str = "active",
    transform: str | None = None,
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
        measure: A measure, a torch or frozen SciPy distribution, or a list of independent ones.
        rtol: Stop once half the 95% interval is within this share of the estimate,
        atol: or within this. With both 0, the whole of `max_evals` is spent.
        max_evals: The most evaluations in all, earlier ones included: 200 by default, and at most
            10,000. For a lattice or a net, 2²⁰ by default and at most 2²⁴.
        seed: Makes the run repeatable.
        method: "active" chooses each point with care. For a cheap function, "lattice" and "net"
            double a lattice or a Sobol net, and take neither `executor` nor `options`.
        transform: What makes `f` periodic for those: "none", "tent", "c1" or "c2". By default it
            follows from the dimension and `max_evals`.
        vectorized: False calls `f` on one point `(d,)` at a time.
        as_numpy: True gives `f` NumPy arrays.
        executor: A `concurrent.futures` executor, which gets one task for each point. For Dask,
            pass `client.get_executor()`.
        batch_size: How many points to evaluate at once. By default it grows with their number.
        progress: Whether to show a progress bar, once the run has taken two seconds.
        **options: `nonnegative`, `kernel`, `acquisition`, `noise`, `x`, `y` and `checkpoint`, as
            for `Integrator`.

    Raises:
        EvaluationError: If `f` raises or returns a value that is not finite.
        Interrupted: On a keyboard interrupt. Both carry all evaluations so far, as `x` and `y`.
    """

    def start() -> AskTell[IntegrationResult]:
        if method == "active" and transform is None:
            budget = 200 if max_evals is None else max_evals
            return Integrator(measure, rtol, atol, budget, seed, **options)
        if method not in ("lattice", "net"):
            raise ValueError(
                '`method` must be "active", "lattice" or "net". "active" has no `transform`.'
            )
        if unused := [*options, *["executor"] * (executor is not None)]:
            raise ValueError(
                f"`method={method!r}` is for cheap functions, and takes no `{unused[0]}`."
            )
        _check_tolerances(rtol, atol)
        domain, stream, _ = check_settings(as_any_domain(measure, "measure"), seed, None, None)
        budget = 2**20 if max_evals is None else max_evals
        return Doubling(domain, rtol, atol, budget, stream, method == "net", transform)

    return run(start, f, vectorized, as_numpy, executor, batch_size, progress)
