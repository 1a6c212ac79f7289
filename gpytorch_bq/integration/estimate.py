"""An integral's posterior, with its scale corrected by leave-one-out errors."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpytorch_bq.posterior import IntegralPosterior, Integrals, Snapshot

_CAUTION = 1.5
"""Every model's standard deviation is widened by this, for being chosen on the data it fits."""
_LEAST_SURPRISE = 0.2


@dataclass(frozen=True)
class Estimate:
    """What one GP says of the integral.

    Attributes:
        mean: The estimate.
        scale: The square of the Student-t's scale.
        dof: Its degrees of freedom.
        surprise: The squared leave-one-out errors over their predicted variances, each node
            counting by its squared weight in the integral. It is near 1 for a model that fits.
        widening: The factor by which that has multiplied the model's own variance.
        risk: The squared error that the leave-one-out errors suggest by themselves, whether they
            cancel or add up.
    """

    mean: float
    scale: float
    dof: float
    surprise: float
    widening: float
    risk: float

    @classmethod
    def of(cls, snapshot: Snapshot, integral: Integrals) -> "Estimate":
        """A stationary GP has one scale everywhere. This rescales it to where the weight is."""
        projection = snapshot.project(integral)
        weights = snapshot.rule(projection)[0][0]
        errors, variances = snapshot.leave_one_out()
        scatter = float((weights * errors).square().sum())
        surprise = scatter / float(weights.square() @ variances)
        risk = scatter / 2 + float(weights @ errors) ** 2 / 4
        # A model that is surprised is wrong in its smoothness too, so that counts twice.
        widening = _CAUTION**2 * max(surprise, _LEAST_SURPRISE) * min(max(surprise, 1), 100)
        scale = widening * float(snapshot.variance(projection) * snapshot.scale)
        return cls(float(projection.mean), scale, snapshot.dof, surprise, widening, risk)


def mixture(estimates: Sequence[Estimate], weights: Tensor) -> IntegralPosterior:
    """The weighted mixture of estimates from the same data."""
    loc, scale = weights.new_tensor([(e.mean, e.scale + 1e-300) for e in estimates]).mT
    return IntegralPosterior(loc[:, None], scale[:, None, None], weights, estimates[0].dof, ())


def without_evidence(values: Tensor, mass: float) -> Estimate:
    """For values that are all equal: any one node's share of the domain may hide anything."""
    size = abs(float(values[0])) or 1.0
    return Estimate(float(values[0]) * mass, (size * mass / len(values)) ** 2, torch.inf, 1, 1, 0)
