"""One run of dynesty over a model's hyperparameters."""

from types import SimpleNamespace
from typing import Any

import dynesty
import numpy as np
import torch
from dynesty.utils import Results
from threadpoolctl import threadpool_limits

from gpytorch_bq.models.hyperparameters import Hyperparameters
from gpytorch_bq.models.parts import Parts
from gpytorch_bq.nested.priors import UnitCubePrior
from gpytorch_bq.nested.slices import BatchedSliceSampler
from gpytorch_bq.numerics.tiling import recycle_temporaries


class HyperparameterTarget:
    """A model's marginal likelihood on the unit cube: NumPy outside, the model's device inside.

    Attributes:
        calls: How many likelihoods were computed.
        failures: How many of those could not be factorized, and so count as zero.
    """

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self.prior = UnitCubePrior(Hyperparameters(parts))
        self.size = self.prior.space.size
        self.solver = parts.make_solver(reuse=True)
        self.calls = self.failures = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> "HyperparameterTarget":
        return self  # dynesty copies its sampler, and the counts must not fork.

    @torch.no_grad()
    def log_likelihoods(self, u: np.ndarray) -> np.ndarray:
        raw = self.prior.raw(self.parts.values.new_tensor(u))
        found = self.parts.log_likelihoods(raw, self.solver).cpu().numpy()
        self.calls += len(found)
        self.failures += int(np.isneginf(found).sum())
        return found

    @torch.no_grad()
    def values(self, u: np.ndarray) -> np.ndarray:
        return self.prior.values(self.parts.values.new_tensor(u)).cpu().numpy()


def _unbatched(_: np.ndarray) -> None:
    raise RuntimeError("dynesty asked for a single point, so this version of it is not supported.")


def run_nested(
    target: HyperparameterTarget,
    rng: np.random.Generator,
    *,
    nlive: int,
    slices: int,
    dlogz: float,
    progress: bool,
) -> Results:
    """Run dynesty's static sampler, with every likelihood computed in a batch."""
    recycle_temporaries()
    u = rng.uniform(1e-15, 1 - 1e-15, (nlive, target.size))
    log_likelihoods = target.log_likelihoods(u)
    if np.isfinite(log_likelihoods).sum() <= target.size:
        raise ValueError(
            "The kernel's matrix is not positive definite for almost any draw of the priors. "
            "Check that `covar_module` is a valid kernel in this dimension."
        )
    # NumPy's idle threads would otherwise spin on the cores that torch needs.
    with threadpool_limits(1, "blas"):
        sampler = dynesty.NestedSampler(
            _unbatched,
            _unbatched,
            target.size,
            nlive=nlive,
            sample=BatchedSliceSampler(target=target, slices=slices),
            live_points=[u, target.values(u), log_likelihoods],
            rstate=rng,
            pool=SimpleNamespace(map=map),
            # A fifth of this queue is overtaken by the threshold before its turn; of more, more.
            queue_size=nlive // 2,
        )
        # End the opening phase, in which dynesty would draw from the prior one point at a time.
        sampler.update_bound_if_needed(-np.inf, force=True)
        sampler.run_nested(dlogz=dlogz, print_progress=progress, save_bounds=False)
    return sampler.results
