"""GPyTorch's multivariate normal, freed from its global settings and floors."""

import math

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from linear_operator import to_linear_operator
from linear_operator.operators import DiagLinearOperator, MatmulLinearOperator, SumLinearOperator
from linear_operator.utils.errors import NotPSDError
from torch import Tensor

from gpytorch_bq.numerics.cholesky import Cholesky, covariance_root
from gpytorch_bq.numerics.modules import promoted
from gpytorch_bq.posterior import Evaluations, Snapshot

_MAX_DENSE_POINTS = 1024


class ExactNormal(MultivariateNormal):
    """Always uses a float64 Cholesky factorization with relative jitter, and clamps no variance.

    A likelihood returns the class that it is given, so the stock marginal likelihood of a model
    that returns this one uses it too.
    """

    @property
    def variance(self) -> Tensor:
        diagonal = self.lazy_covariance_matrix.diagonal(dim1=-2, dim2=-1)
        tiny = torch.finfo(diagonal.dtype).tiny
        return diagonal.clamp_min(tiny).expand(self.batch_shape + self.event_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        matrix = self.covariance_matrix
        factor = Cholesky.of(
            lambda: matrix.to(torch.float64, copy=True, memory_format=torch.contiguous_format),
            most=1e-2,
        )
        if factor.failed.any():
            raise NotPSDError("The covariance is not positive definite. Check the kernel.")
        misfit = factor.whiten((value.double() - self.loc)[..., None]).square().sum((-2, -1))
        total = -(misfit + factor.logdet + self.event_shape[0] * math.log(2 * math.pi)) / 2
        return total.to(self.loc.dtype)

    def rsample(
        self, sample_shape: tuple[int, ...] = (), base_samples: Tensor | None = None
    ) -> Tensor:
        if base_samples is None:
            base_samples = self.get_base_samples(torch.Size(sample_shape))
        root = covariance_root(self.covariance_matrix.double()).to(self.loc.dtype)
        return self.loc + torch.einsum("...ij,...j->...i", root, base_samples.to(root.dtype))


def predictive_normal(
    snapshot: Snapshot, points: Evaluations, kernel: Kernel, dtype: torch.dtype = torch.float64
) -> ExactNormal:
    """The posterior of the function at some points; a Student-t is matched in its covariance."""
    projection = snapshot.project(points)
    inflation = snapshot.inflation[..., None, None]
    if points.x.shape[-2] <= _MAX_DENSE_POINTS:
        covariance = to_linear_operator((snapshot.covariance(projection) * inflation).to(dtype))
        return ExactNormal(projection.mean.to(dtype), covariance)
    # Left as a sum, the matrix is never formed for those who want only its diagonal.
    left = right = projection.whitened
    if projection.trend is not None:
        left, right = (torch.cat([left, sign * projection.trend], -2) for sign in (-1, 1))
    prior = promoted(kernel)(points.x.expand(*left.shape[:-2], -1, -1))
    plain = SumLinearOperator(prior, MatmulLinearOperator(-left.mT, right))
    correction = DiagLinearOperator(snapshot.variance(projection) - plain.diagonal())
    return ExactNormal(projection.mean, SumLinearOperator(plain, correction) * inflation)


def with_noise(normal: ExactNormal, observation_noise: bool | Tensor, own: Tensor) -> ExactNormal:
    """Apply BoTorch's `observation_noise`: variances `(*batch, q, 1)`, or true for the `own`."""
    if observation_noise is False:
        return normal
    noise = own.mean(-1, keepdim=True) if observation_noise is True else observation_noise[..., 0]
    diagonal = DiagLinearOperator(noise.to(normal.loc) + torch.zeros_like(normal.loc))
    return ExactNormal(normal.loc, normal.lazy_covariance_matrix + diagonal)
