"""The only classes and functions that a file can name, other than those that the user passes."""

from functools import cache
from types import ModuleType
from typing import Any

import gpytorch
import scipy
import torch
from gpytorch.utils.transforms import inv_sigmoid, inv_softplus

from gpytorch_bq import kernels
from gpytorch_bq.models.defaults import DefaultKernel, DefaultLikelihood
from gpytorch_bq.models.means import PolynomialMean
from gpytorch_bq.models.noise import KnownNoiseLikelihood
from gpytorch_bq.numerics.constraints import LogScale, Signed


def _classes(prefix: str, module: ModuleType, base: type) -> dict[str, type]:
    return {
        f"{prefix}.{name}": value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, base)
    }


@cache
def named() -> dict[str, Any]:
    """Each, by its name in files."""
    families = vars(scipy.stats).items()
    return {
        **_classes("bq", kernels, gpytorch.kernels.Kernel),
        **_classes("gpytorch", gpytorch.kernels, gpytorch.kernels.Kernel),
        **_classes("gpytorch", gpytorch.means, gpytorch.means.Mean),
        **_classes("gpytorch", gpytorch.likelihoods, gpytorch.likelihoods.Likelihood),
        **_classes("gpytorch", gpytorch.constraints, gpytorch.constraints.Interval),
        **_classes("gpytorch", gpytorch.priors, gpytorch.priors.Prior),
        **_classes("torch", torch.distributions, torch.distributions.Distribution),
        **{f"scipy.{n}": d for n, d in families if isinstance(d, scipy.stats.rv_continuous)},
        "bq.DefaultKernel": DefaultKernel,
        "bq.DefaultLikelihood": DefaultLikelihood,
        "bq.KnownNoiseLikelihood": KnownNoiseLikelihood,
        "bq.LogScale": LogScale,
        "bq.PolynomialMean": PolynomialMean,
        "bq.Signed": Signed,
        "exp": torch.exp,
        "inv_sigmoid": inv_sigmoid,
        "inv_softplus": inv_softplus,
        "log": torch.log,
        "sigmoid": torch.sigmoid,
        "softplus": torch.nn.functional.softplus,
        "sqrt": torch.sqrt,
    }
