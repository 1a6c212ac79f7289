"""CDFs and quantiles of scalar distributions, from torch where it has them and else from SciPy."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor, distributions

_WITHOUT_ICDF = (
    distributions.Beta,
    distributions.Gamma,
    distributions.InverseGamma,
    distributions.StudentT,
)
EDGE = 2.0**-51
"""A probability that stays off 0 and 1 when a folded distribution halves it."""
_FAR = 4.0
"""Beyond this many standard deviations, a probability near 1 has lost too many digits."""
_FARTHEST = 37.0


def normal_quantile(u: Tensor) -> Tensor:
    """The standard normal quantile, finite at the edges of the unit interval too."""
    return torch.special.ndtri(u.clamp(2.0**-53, 1 - 2.0**-53))


def _twin(distribution: Any) -> Any:
    """The same distribution in SciPy, or None if there is none here."""

    def values(*names: str) -> list[Any]:
        return [getattr(distribution, name).detach().double().cpu().numpy() for name in names]

    match distribution:
        case distributions.Gamma():
            shape, rate = values("concentration", "rate")
            return scipy.stats.gamma(shape, scale=1 / rate)
        case distributions.InverseGamma():
            shape, rate = values("concentration", "rate")
            return scipy.stats.invgamma(shape, scale=rate)
        case distributions.Beta():
            return scipy.stats.beta(*values("concentration1", "concentration0"))
        case distributions.StudentT():
            return scipy.stats.t(*values("df", "loc", "scale"))
        case distributions.Normal():
            return scipy.stats.norm(*values("loc", "scale"))
        case distributions.LogNormal():
            loc, scale = values("loc", "scale")
            return scipy.stats.lognorm(scale, scale=np.exp(loc))
        case distributions.HalfNormal():
            return scipy.stats.halfnorm(0, *values("scale"))
        case distributions.Exponential():
            return scipy.stats.expon(0, 1 / values("rate")[0])
        case distributions.Laplace():
            return scipy.stats.laplace(*values("loc", "scale"))
        case distributions.Distribution():
            return None
    return distribution


class Univariate:
    """Elementwise `cdf` and `icdf` on tensors, for a torch or a frozen SciPy distribution."""

    def __init__(self, distribution: Any) -> None:
        self.source = (
            _twin(distribution) if isinstance(distribution, _WITHOUT_ICDF) else distribution
        )

    def cdf(self, x: Tensor) -> Tensor:
        """The probability of a value below `x`."""
        if isinstance(self.source, distributions.Distribution):
            return self.source.cdf(x)
        value = _call(self.source.cdf, x)
        if x.requires_grad:
            return value + _call(self.source.pdf, x).nan_to_num(posinf=0) * (x - x.detach())
        return value

    def icdf(self, u: Tensor) -> Tensor:
        """The quantile at probability `u`."""
        if isinstance(self.source, distributions.Distribution):
            return self.source.icdf(u)
        return _call(self.source.ppf, u)

    def to_normal(self, x: Tensor) -> Tensor:
        """Φ⁻¹(cdf(x)). An end of the support counts as 8.2 standard deviations out."""
        z = normal_quantile(self.cdf(x))
        if (z.abs() > _FAR).any() and (twin := _twin(self.source)):
            tail = _call(twin.cdf, x).minimum(_call(twin.sf, x))
            far = (z.abs() > _FAR) & (tail > 0)
            z = torch.where(far, z - z.detach() - z.sign() * torch.special.ndtri(tail), z)
        return z

    def from_normal(self, z: Tensor) -> Tensor:
        """The inverse of `to_normal`. It stays off the ends of the support, which may be poles."""
        x = self.icdf(torch.special.log_ndtr(z).exp().clamp(EDGE, 1 - EDGE))
        if (z.abs() > _FAR).any() and (twin := _twin(self.source)):
            tail = torch.special.log_ndtr(-z.abs().clamp_max(_FARTHEST)).exp()
            far = torch.where(z < 0, _call(twin.ppf, tail), _call(twin.isf, tail))
            lower, upper = (_tensor(end, z) for end in twin.support())
            x = torch.where((z.abs() > _FAR) & (far > lower) & (far < upper), far, x)
            x = x.clamp(lower.nextafter(upper), upper.nextafter(lower))
        return x


def _tensor(values: Any, like: Tensor) -> Tensor:
    return torch.as_tensor(values, dtype=like.dtype, device=like.device)


def _call(method: Callable[[np.ndarray], Any], argument: Tensor) -> Tensor:
    with np.errstate(all="ignore"):
        return _tensor(method(argument.detach().cpu().numpy()), argument)
