"""What must hold before a run may claim success. Each check gives its complaint, or None."""

import math
from collections.abc import Sequence

from torch import Tensor

from gpytorch_bq.integration.result import Step
from gpytorch_bq.posterior import IntegralPosterior

_MAX_SURPRISE = 10.0
_FEWEST_VARYING = 4.0


def all_equal(count: int) -> str:
    """The complaint about values that do not vary."""
    return (
        f"All {count} values are equal, or below 1e-130. The function may be constant, or may "
        "differ in a region that no point has hit, so the error bar is a guess."
    )


def too_wide(
    posterior: IntegralPosterior, count: int, tolerance: float | None, advice: str
) -> str | None:
    """Half the 95% interval must be within the tolerance."""
    if tolerance is None:
        return f"No tolerance was set, so the run went on for {count} evaluations."
    lower, upper = posterior.interval(0.95)
    if (error := float(upper - lower) / 2) <= tolerance:
        return None
    return (
        f"After {count} evaluations the 95% interval is ±{error:.2g}, and the tolerance "
        f"{tolerance:.2g}. Raise `max_evals`{advice}."
    )


def too_few(history: Sequence[Step], fewest: int) -> str | None:
    """There must be enough evaluations, and an earlier estimate to compare with."""
    count = history[-1].nfev
    if count >= fewest and _earlier(history):
        return None
    return f"{count} evaluations are too few to check the model. Allow at least {fewest}."


def lopsided(values: Tensor) -> str | None:
    """The variation must not rest on a few points."""
    deviations = (values - values.median()).abs()
    if deviations.sum() >= _FEWEST_VARYING * deviations.max():
        return None
    return (
        "A few points hold nearly all the variation of the values. They may lie on the flank "
        "of a peak that no point has hit. Raise `max_evals`."
    )


def surprised(surprise: float) -> str | None:
    """The model must predict its own errors; see `Estimate.surprise`."""
    if surprise <= _MAX_SURPRISE:
        return None
    return (
        f"The leave-one-out errors are {math.sqrt(surprise):.1f} times as large as the "
        "model predicts, so it does not fit. Raise `max_evals`."
    )


def unstable(history: Sequence[Step], tolerance: float) -> str | None:
    """The estimate must have stayed within its earlier error bar."""
    earlier = _earlier(history)[-1]
    if abs(history[-1].integral - earlier.integral) <= max(
        3 * earlier.standard_error, tolerance / 4
    ):
        return None
    return (
        f"The estimate is not yet stable: since evaluation {earlier.nfev} it has moved by "
        "more than its error bar allowed. Raise `max_evals`."
    )


def unconfirmed(history: Sequence[Step], tolerance: float) -> str | None:
    """The error bar must have been nearly as small before, so that new points have tested it."""
    earlier = _earlier(history)[-1]
    if max(earlier.standard_error, abs(history[-1].integral - earlier.integral)) <= 1.5 * tolerance:
        return None
    return (
        f"The error bar has only just shrunk: at evaluation {earlier.nfev} it was "
        f"{earlier.standard_error:.2g}. Raise `max_evals` to confirm it."
    )


def unprobed(count: int) -> str | None:
    """The points must reach the edges; see `edge_probes`."""
    if not count:
        return None
    return f"No point lies near {count} of the measure's edges. Raise `max_evals` by as many."


def _earlier(history: Sequence[Step]) -> list[Step]:
    return [step for step in history if step.nfev <= 0.87 * history[-1].nfev]
