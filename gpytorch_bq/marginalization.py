"""`marginalize`: integrate a model's hyperparameters out by nested sampling."""

from dataclasses import replace

import numpy as np
import torch

from gpytorch_bq.models.marginalized import MarginalizedModel, Member, systematic_resample
from gpytorch_bq.models.model import BQModel
from gpytorch_bq.nested.run import HyperparameterTarget, run_nested
from gpytorch_bq.numerics.inputs import as_count
from gpytorch_bq.numerics.scales import spread_of


def marginalize(
    model: BQModel,
    *,
    seed: int | None = None,
    nlive: int | None = None,
    slices: int | None = None,
    dlogz: float = 0.1,
    num_samples: int = 512,
    progress: bool = True,
) -> MarginalizedModel:
    """Average a model over all its trainable hyperparameters, weighted by how well they fit.

    Priors that you registered are used, within the parameters' constraints. The others come from
    the data, and are free of units. The model itself is not changed.

    Args:
        model: A model without batch axes. It need not be fitted.
        seed: Makes the run repeatable.
        nlive: The number of live points: by default 200, or 10 per hyperparameter if that is more.
            Time grows in proportion, and the error of log Z falls with its square root.
        slices: The slices taken to decorrelate each new point; by default 3 more than there are
            hyperparameters.
        dlogz: Stop once the live points could add no more than this to log Z.
        num_samples: How many samples the result keeps.
        progress: Whether to show a progress bar.
    """
    if not isinstance(model, BQModel):
        raise TypeError(f"`model` must be a BQModel, not {type(model).__name__}.")
    if not dlogz > 0:
        raise ValueError(f"`dlogz` must be positive, not {dlogz}.")
    num_samples = as_count(num_samples, "num_samples")
    model = model.detached_copy()
    parts = model.parts()
    if parts.batch_shape:
        raise ValueError("`model` has batch axes. Marginalize each of its members separately.")
    if (parts.values == parts.values[0]).all():
        raise ValueError(
            "The values in `train_y` are all equal, so they say nothing of the function's scale "
            "and the error bar would shrink to zero. Add evaluations that differ."
        )
    trend_stddev = 3 * float(spread_of(parts.values))
    target = HyperparameterTarget(replace(parts, scale=None, trend_stddev=trend_stddev))
    if not target.size:
        raise ValueError("`model` has no trainable hyperparameters. Call `integral_posterior()`.")
    results = run_nested(
        target,
        np.random.default_rng(seed),
        nlive=as_count(nlive or max(200, 10 * target.size), "nlive", 2 * target.size + 2),
        slices=as_count(slices or 3 + target.size, "slices"),
        dlogz=dlogz,
        progress=progress,
    )
    weights = parts.values.new_tensor(results.importance_weights())
    chosen = parts.values.new_tensor(results.samples_u)[systematic_resample(weights, num_samples)]
    with torch.no_grad():
        raw = target.prior.raw(chosen)
    marginal = MarginalizedModel(
        [Member(model, raw, scale=None, trend_stddev=trend_stddev)], weights.new_ones(num_samples)
    )
    marginal.results = results
    marginal.log_evidence = float(results.logz[-1])
    marginal.log_evidence_error = float(results.logzerr[-1])
    marginal.num_likelihood_calls = target.calls
    marginal.num_failed_factorizations = target.failures
    return marginal
