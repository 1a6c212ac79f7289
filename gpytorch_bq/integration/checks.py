"""What must hold before an integration may claim success."""

import math
from collections.abc import Sequence

from torch import Tensor

from gpytorch_bq.integration.result import Step
from gpytorch_bq.integration.surrogate import Belief

_MAX_SURPRISE = 10.0
_FEWEST_VARYING = 4.0


def failure(
    belief: Belief, y: Tensor, history: Sequence[Step], tolerance: float | None, fewest: int
) -> str | None:
    """The first check that fails, in words, or None.

    Args:
        belief: What the values `y` say.
        y: The values.
        history: The estimates so far, the last of them the belief's.
        tolerance: The widest half of the 95% interval that will do, or None if none was asked for.
        fewest: The fewest evaluations to trust; 0 if they cover the whole measure.
    """
    count, estimate, _ = history[-1]
    if belief.snapshot is None and count > 2:
        return (
            f"All {count} values are equal, or below 1e-130. The function may be constant, or may "
            "differ in a region that no point has hit, so the error bar is a guess."
        )
    if tolerance is None:
        return f"No tolerance was set, so the run went on for {count} evaluations."
    lower, upper = belief.posterior.interval(0.95)
    if (error := float(upper - lower) / 2) > tolerance:
        return (
            f"After {count} evaluations the 95% interval is ±{error:.2g}, and the tolerance "
            f"{tolerance:.2g}. Raise `max_evals`, or for an integral near 0 set `atol`."
        )
    if not fewest:
        return None
    earlier = [step for step in history if step.nfev <= 0.87 * count]
    if count < fewest or not earlier:
        return f"{count} evaluations are too few to check the model. Allow at least {fewest}."
    modeled = y.abs().log() if belief.warped else y
    deviations = (modeled - modeled.median()).abs()
    if deviations.sum() < _FEWEST_VARYING * deviations.max():
        return (
            "A few points hold nearly all the variation of the values. They may lie on the flank "
            "of a peak that no point has hit. Raise `max_evals`."
        )
    if belief.surprise > _MAX_SURPRISE:
        return (
            f"The leave-one-out errors are {math.sqrt(belief.surprise):.1f} times as large as the "
            "model predicts, so it does not fit. Raise `max_evals`."
        )
    if abs(estimate - earlier[-1].integral) > max(3 * earlier[-1].standard_error, tolerance / 4):
        return (
            f"The estimate is not yet stable: since evaluation {earlier[-1].nfev} it has moved by "
            "more than its error bar allowed. Raise `max_evals`."
        )
    return None
