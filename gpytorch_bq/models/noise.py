"""Observation noise, without GPyTorch's floors."""

from typing import Any

import torch
from gpytorch import Module
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood, Likelihood
from gpytorch.likelihoods.noise_models import FixedGaussianNoise, HomoskedasticNoise
from torch import Tensor

from gpytorch_bq.numerics.inputs import as_tensor, as_values


def as_noise(noise: Any, points: Tensor) -> Tensor:
    """Check the `noise` argument: a variance, of shape `(1,)`, or one per point, `(*batch, n)`."""
    variances = as_tensor(noise, "noise", points.device)
    if (variances < 0).any():
        raise ValueError("`noise` is a variance and cannot be negative. Pass 0 for exact values.")
    if variances.numel() == 1:
        return variances.reshape(1)
    return as_values(variances, "noise", points)


class _KnownNoise(FixedGaussianNoise):
    def __init__(self, variances: Tensor) -> None:
        Module.__init__(self)  # Its parent would round small variances up.
        self.register_buffer("noise", variances)

    def forward(self, *params: Any, shape: torch.Size | None = None, **kwargs: Any) -> Any:
        if self.noise.shape[-1] == 1 and kwargs.get("noise") is None:
            count = params[0].shape[-2] if shape is None else shape[-1]
            kwargs["noise"] = self.noise.expand(*self.noise.shape[:-1], count)
        return super().forward(*params, shape=shape, **kwargs)


class KnownNoiseLikelihood(FixedNoiseGaussianLikelihood):
    """Exactly these variances, `(*batch, n)`, or `(1,)` for one that holds at every point."""

    def __init__(self, variances: Tensor) -> None:
        super(FixedNoiseGaussianLikelihood, self).__init__(_KnownNoise(variances))
        self.second_noise_covar = None


def noise_of(likelihood: Likelihood) -> Tensor:
    """`(*batch, n or 1)`: the noise variance at the nodes."""
    source = getattr(likelihood, "noise_covar", None)
    if not isinstance(source, HomoskedasticNoise | FixedGaussianNoise) or not isinstance(
        likelihood, GaussianLikelihood | FixedNoiseGaussianLikelihood
    ):
        raise TypeError(
            "`likelihood` must be a GaussianLikelihood or a FixedNoiseGaussianLikelihood, not "
            f"{type(likelihood).__name__}. For noise that varies, pass one variance per point."
        )
    return torch.atleast_1d(likelihood.noise.double())


def check_exact_values(x: Tensor, y: Tensor, noise: Tensor) -> None:
    """Refuse two different values at one node, where both are declared to be exact."""
    if x.ndim > 2 or y.ndim > 1 or noise.ndim > 1 or noise.all():
        return
    x, y = x.detach(), y.detach()
    if noise.numel() > 1:
        x, y = x[noise == 0], y[noise == 0]
    if x[:, 0].sort().values.diff().all():
        return
    nodes, group = x.unique(dim=0, return_inverse=True)
    highest = y.new_empty(len(nodes)).scatter_reduce(0, group, y, "amax", include_self=False)
    conflicts = highest[group] - y > 1e-6 * (y.max() - y.min()) + 1e-14 * y.abs()
    if conflicts.any():
        raise ValueError(
            f"`train_y` has different values at the repeated node {x[conflicts][0].tolist()}, "
            "but `noise` is 0. Leave `noise` out to learn it, or pass its variance."
        )
