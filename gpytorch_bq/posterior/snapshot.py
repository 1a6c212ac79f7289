"""The one posterior formula.

With a whitening map W and r = W(y − m), any linear functionals a and b have

    mean(a) = m(a) + (W k_a)ᵀ r,        cov(a, b) = k(a, b) − (W k_a)ᵀ (W k_b).

A trend with basis values H at the nodes adds a least-squares step. With W H = Q R and
u_a = R⁻ᵀ h_a − Qᵀ W k_a, the mean gains u_aᵀ Qᵀ r and the covariance gains u_aᵀ u_b.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gpytorch_bq.integrals.gram import gram_times
from gpytorch_bq.numerics.tiling import working_set
from gpytorch_bq.numerics.trees import TensorTree
from gpytorch_bq.posterior.functionals import Evaluations, Functional, prior_mean
from gpytorch_bq.posterior.prior import Prior
from gpytorch_bq.solvers import Solver

EPSILON = 2.0**-52
ROUND_OFF = 8 * EPSILON
"""A posterior variance is a difference, and so is unknown below this share of the prior's."""


@dataclass(frozen=True)
class Projection(TensorTree):
    """What the data say about m functionals.

    Attributes:
        functional: The functionals.
        mean: `(*batch, m)`: their posterior means.
        whitened: `(*batch, n, m)`: W k_a.
        trend: `(*batch, p, m)`: u_a, or None without a trend.
    """

    functional: Functional
    mean: Tensor
    whitened: Tensor
    trend: Tensor | None


class Snapshot(TensorTree):
    """A prior conditioned on data. It is immutable, so nothing in it can go stale.

    Its covariances are for the scale s = 1. `scale` and `dof` say what the data make of s.

    Args:
        prior: The prior.
        solver: A solver, which holds the nodes.
        values: `(*batch, n)`: the observations.
        noise: `(*batch, n or 1)`: their noise variances.
    """

    def __init__(self, prior: Prior, solver: Solver, values: Tensor, noise: Tensor) -> None:
        self.prior, self.nodes, self.values, self.noise = prior, solver.nodes, values, noise
        self.whitening = solver.factorize(prior.covariance, noise)
        self.free_count = values.shape[-1]
        observed = Evaluations(self.nodes)
        residual = (values - prior_mean(self.prior, observed))[..., None]
        if prior.trend is None:
            self.residual = self.whitening.whiten(residual)
            self.misfit = self.residual.square().sum((-2, -1))
            return
        # The trend absorbs any constant, and removing one first keeps a large offset harmless.
        self.level = residual.mean(-2, keepdim=True)
        columns = _side_by_side(residual - self.level, observed.of_basis(prior.trend))
        whitened = self.whitening.whiten(columns)
        self.residual, size = whitened[..., :1], whitened.shape[-1] - 1
        if prior.trend_stddev is None:
            self.free_count -= size
        else:
            ridge = torch.eye(size + 1, dtype=values.dtype, device=values.device)[1:]
            ridge = (ridge / prior.trend_stddev).expand(*whitened.shape[:-2], -1, -1)
            whitened = torch.cat([whitened, ridge], -2)
        q, self.r = _thin_qr(whitened[..., 1:])
        self.trend_fit = q.mT @ whitened[..., :1]
        self.misfit = (whitened[..., :1] - q @ self.trend_fit).square().sum((-2, -1))
        self.q = q[..., : values.shape[-1], :]

    @property
    def logdet(self) -> Tensor:
        """`(*batch,)`: the log determinant in the likelihood, with the trend integrated out."""
        logdet = self.whitening.logdet
        if self.prior.trend is None:
            return logdet
        pivots = self.r.diagonal(dim1=-2, dim2=-1).abs()
        if self.prior.trend_stddev is not None:
            pivots = pivots * self.prior.trend_stddev
        return logdet + 2 * pivots.log().sum(-1)

    @property
    def log_likelihood(self) -> Tensor:
        """`(*batch,)`: the log density of the data, with the trend and scale integrated out."""
        half = self.free_count / 2
        common = -self.logdet / 2 - half * math.log(2 * math.pi)
        if self.prior.scale is None:
            total = common - self.misfit / 2
        else:
            shape, rate = self.prior.scale
            constant = math.lgamma(shape + half) - math.lgamma(shape) + shape * math.log(rate)
            total = common + constant - (shape + half) * (rate + self.misfit / 2).log()
        return total.masked_fill(self.whitening.failed | total.isnan(), -math.inf)

    @property
    def dof(self) -> float:
        """The degrees of freedom of the Student-t posterior; infinite for a Gaussian one."""
        return math.inf if self.prior.scale is None else 2 * self.prior.scale[0] + self.free_count

    @property
    def scale(self) -> Tensor:
        """`(*batch,)`: what turns a covariance for s = 1 into the Student-t's scale matrix."""
        if self.prior.scale is None:
            return torch.ones_like(self.misfit)
        return (2 * self.prior.scale[1] + self.misfit) / self.dof

    @property
    def inflation(self) -> Tensor:
        """`(*batch,)`: E s², which turns a covariance for s = 1 into the posterior covariance."""
        return self.scale / max(1 - 2 / self.dof, 0)

    def project(self, functional: Functional) -> Projection:
        """Condition some functionals on the data."""
        whitened = self.whitening.whiten(functional.with_points(self.prior.covariance, self.nodes))
        mean = prior_mean(self.prior, functional) + (self.residual.mT @ whitened).squeeze(-2)
        if self.prior.trend is None:
            return Projection(functional, mean, whitened, None)
        basis = functional.of_basis(self.prior.trend).mT
        trend = torch.linalg.solve_triangular(self.r.mT, basis, upper=False) - self.q.mT @ whitened
        mean = mean + (self.trend_fit.mT @ trend + self.level * basis[..., :1, :]).squeeze(-2)
        return Projection(functional, mean, whitened, trend)

    def _floor(self, prior_variance: Tensor, mean: Tensor) -> Tensor:
        of_mean = (EPSILON * mean.detach()).square()
        if self.prior.scale is not None:
            of_mean = of_mean / self.scale.detach()[..., None]
        return (ROUND_OFF * prior_variance).maximum(of_mean + 1e-300)

    def variance(self, a: Projection) -> Tensor:
        """`(*batch, m)`: the posterior variances, positive and no smaller than their round-off."""
        prior = a.functional.variance(self.prior.covariance)
        variance = prior - a.whitened.square().sum(-2)
        if a.trend is not None:
            variance = variance + a.trend.square().sum(-2)
        return variance.maximum(self._floor(prior, a.mean))

    def marginals(self, points: Evaluations) -> tuple[Tensor, Tensor]:
        """`(*batch, m)` each: means and variances at any number of points, in bounded memory."""
        step = 64 * working_set(self.nodes.device) // self.residual.numel()
        pieces = (self.project(Evaluations(x)) for x in points.x.split(max(step, 64), -2))
        means, variances = zip(*((a.mean, self.variance(a)) for a in pieces), strict=True)
        return torch.cat(means, -1), torch.cat(variances, -1)

    def covariance(self, a: Projection) -> Tensor:
        """`(*batch, m, m)`: the posterior covariance, with `variance` on its diagonal."""
        prior = a.functional.covariance(self.prior.covariance)
        covariance = prior - _explained(a, a)
        floor = self._floor(prior.diagonal(dim1=-2, dim2=-1), a.mean)
        shortfall = (floor - covariance.diagonal(dim1=-2, dim2=-1)).clamp_min(0)
        return covariance + shortfall.diag_embed()

    def cross_covariance(self, values: Projection, other: Projection) -> Tensor:
        """`(*batch, m, m′)`: the covariance of values at points with other functionals."""
        assert isinstance(values.functional, Evaluations)
        prior = other.functional.with_points(self.prior.covariance, values.functional.x)
        return prior - _explained(values, other)

    def rule(self, a: Projection) -> tuple[Tensor, Tensor]:
        """Weights `(*batch, m, n)` and offsets `(*batch, m)`, with mean = offset + weights · y."""
        whitened = a.whitened if a.trend is None else a.whitened + self.q @ a.trend
        weights = self.whitening.whiten_transposed(whitened).mT
        at_nodes = prior_mean(self.prior, Evaluations(self.nodes)) + torch.zeros_like(self.values)
        return weights, prior_mean(self.prior, a.functional) - (weights @ at_nodes[..., None])[
            ..., 0
        ]

    def leave_one_out(self) -> tuple[Tensor, Tensor]:
        """`(*batch, n)` each: the error in predicting a value from the rest, and its variance."""
        rows = self.whitening.whiten(self.values.new_ones(self.values.shape[-1]).diag())
        if self.prior.trend is not None:
            rows = rows - self.q @ (self.q.mT @ rows)
        precision = rows.square().sum(-2)
        return (rows.mT @ self.residual)[..., 0] / precision, self.scale[..., None] / precision

    def mean_at(self, x: Tensor) -> Tensor:
        """`(m,)`: the posterior mean at very many points, in O(n) each. It takes no batch axes."""
        mean, residual = prior_mean(self.prior, Evaluations(x)), self.residual
        if self.prior.trend is not None:
            residual = residual - self.q @ self.trend_fit
            coefficients = torch.linalg.solve_triangular(self.r, self.trend_fit, upper=True)
            mean = (
                mean + (self.level + Evaluations(x).of_basis(self.prior.trend) @ coefficients)[:, 0]
            )
        weights = self.whitening.whiten_transposed(residual)[:, 0]
        return mean + gram_times(self.prior.covariance, x, self.nodes, weights)

    def checked(self) -> "Snapshot":
        """This snapshot, or an error that says why the prior cannot be conditioned."""
        if self.whitening.failed.any():
            raise ValueError(
                "The kernel's matrix is not positive definite at these nodes. Check that "
                "`covar_module` is a valid kernel in this dimension, with finite hyperparameters."
            )
        if self.prior.trend is not None and self.prior.trend_stddev is None:
            pivots = self.r.diagonal(dim1=-2, dim2=-1).abs()
            if not (pivots > 1e-12 * self.r.norm(dim=-2)).all():
                raise ValueError(
                    f"The nodes do not determine the {self.r.shape[-1]} coefficients of the "
                    "polynomial `mean_module`. Add distinct nodes, or lower its degree."
                )
        return self


def _side_by_side(first: Tensor, second: Tensor) -> Tensor:
    rows = torch.broadcast_tensors(first[..., 0], second[..., 0])[0].shape
    return torch.cat([first.expand(*rows, -1), second.expand(*rows, -1)], -1)


def _thin_qr(columns: Tensor) -> tuple[Tensor, Tensor]:
    missing = columns.shape[-1] - columns.shape[-2]
    if columns.shape[-1] == 1:
        norm = columns.norm(dim=-2, keepdim=True)
        return columns / norm, norm
    if missing > 0:  # R is then singular, which `checked` reports.
        q, r = torch.linalg.qr(torch.nn.functional.pad(columns, (0, 0, 0, missing)))
        return q[..., :-missing, :], r
    return torch.linalg.qr(columns)


def _explained(a: Projection, b: Projection) -> Tensor:
    explained = a.whitened.mT @ b.whitened
    return explained if a.trend is None or b.trend is None else explained - a.trend.mT @ b.trend
