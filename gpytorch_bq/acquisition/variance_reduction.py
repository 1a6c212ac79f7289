"""How much a batch of evaluations would shrink the variance of the integral."""

from typing import Any

import torch
from botorch.acquisition import AcquisitionFunction
from botorch.utils.transforms import concatenate_pending_points, t_batch_mode_transform
from torch import Tensor

from gpytorch_bq.models.marginalized import MarginalizedModel
from gpytorch_bq.models.model import BQModel
from gpytorch_bq.models.noise import as_noise
from gpytorch_bq.numerics.cholesky import JITTER, covariance_root
from gpytorch_bq.numerics.inputs import as_points
from gpytorch_bq.posterior import Evaluations, Projection, Snapshot
from gpytorch_bq.posterior.snapshot import ROUND_OFF


class qIntegralVarianceReduction(AcquisitionFunction):
    """The fall in the integral's variance from evaluating q points together, in closed form.

    Its value is log(variance removed / variance left). That ranks batches as the reduction does,
    and keeps `optimize_acqf` well scaled whether a batch removes a billionth or nearly all.
    It holds a snapshot of the model, so make a new one after new data or a new fit.

    Args:
        model: A `BQModel`, or a marginalized one, whose samples are averaged over.
        X_pending: `(m, d)`: points that are being evaluated. Only the further gain counts.
        measure: Another measure than the model's own. For a list, the variances are summed.
        noise: The noise variance of the new evaluations. By default the model's own, or its
            average if it has one for each point.
    """

    _log = True

    def __init__(
        self,
        model: BQModel | MarginalizedModel,
        X_pending: Any = None,
        *,
        measure: Any = None,
        noise: Any = None,
    ) -> None:
        if not isinstance(model, BQModel | MarginalizedModel):
            raise TypeError(
                f"`model` must be a BQModel or marginalized, not {type(model).__name__}."
            )
        super().__init__(model)
        self._parts = model.parts(measure)
        if self._parts.batch_shape:
            raise ValueError("`model` has batch axes. Pass one of its members.")
        integrals = self._parts.integrals(measure)[0].detach()
        self._noise = None if noise is None else as_noise(noise, self._parts.nodes[:1])
        with torch.no_grad():
            if isinstance(model, BQModel):
                snapshots, weights = [self._parts.snapshot().detach()], integrals.masses.new_ones(1)
            else:
                snapshots, weights = list(model.snapshots()), model.weights
            self._integrals = [(snapshot, snapshot.project(integrals)) for snapshot in snapshots]
            variances = [torch.atleast_1d(s.variance(p).sum(-1)) for s, p in self._integrals]
            self._weights = weights * torch.cat([torch.atleast_1d(s.inflation) for s in snapshots])
            self._variance = torch.cat(variances) @ self._weights
        self.set_X_pending(X_pending)

    def set_X_pending(self, X_pending: Any = None) -> None:
        """Set the points that are being evaluated, or None."""
        parts = self._parts
        if X_pending is not None:
            X_pending = as_points(X_pending, "X_pending", parts.dim, parts.nodes.device)
        super().set_X_pending(X_pending)

    @t_batch_mode_transform()
    def forward(self, X: Tensor) -> Tensor:
        """`(*batch,)`: log(variance removed / variance left) for batches `(*batch, q, d)`."""
        gains = self._gains(X.double())
        left = (self._variance - gains.sum(-1)).maximum(ROUND_OFF * self._variance)
        return (gains[..., -X.shape[-2] :].sum(-1) / left + 1e-200).log().to(X.dtype)

    def variance_reduction(self, X: Any) -> Tensor:
        """`(*batch,)`: the variance removed, in the squared units of the integral."""
        points = as_points(X, "X", self._parts.dim, self._parts.nodes.device)
        return self._gains(points)[..., -points.shape[-2] :].sum(-1)

    @concatenate_pending_points
    def _gains(self, X: Tensor) -> Tensor:
        """`(*batch, pending + q)`: what each point removes in turn, the pending ones first."""
        points = Evaluations(self._parts.evaluations(X, "X").x.flip(-2).unsqueeze(-3))
        gains = [self._sample_gains(*pair, points) for pair in self._integrals]
        return self._weights @ torch.cat(gains, -2)

    def _sample_gains(
        self, snapshot: Snapshot, integral: Projection, points: Evaluations
    ) -> Tensor:
        values = snapshot.project(points)
        noise = snapshot.noise.mean(-1, keepdim=True) if self._noise is None else self._noise
        # The jitter that conditioning on these points would add.
        noise = noise + JITTER * points.variance(snapshot.prior.covariance)
        root = covariance_root(snapshot.covariance(values) + noise.diag_embed())
        cross = snapshot.cross_covariance(values, integral)
        return torch.linalg.solve_triangular(root, cross, upper=False).square().sum(-1)
