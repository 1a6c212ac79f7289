"""CDFs and quantiles of scalar distributions, from torch where it has them and else from SciPy."""

from typing import Any

import scipy
import torch
from torch import Tensor, distributions


def _frozen(distribution: Any) -> Any:
    """The SciPy twin of a torch distribution whose own `icdf` is missing; otherwise itself."""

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
    return distribution


class Univariate:
    """Elementwise `cdf` and `icdf` on tensors, for a torch or a frozen SciPy distribution."""

    def __init__(self, distribution: Any) -> None:
        self.source = _frozen(distribution)

    def cdf(self, x: Tensor) -> Tensor:
        """The probability of a value below `x`."""
        if isinstance(self.source, distributions.Distribution):
            return self.source.cdf(x)
        value = self._scipy("cdf", x)
        if x.requires_grad:
            return value + self._scipy("pdf", x).nan_to_num(posinf=0) * (x - x.detach())
        return value

    def icdf(self, u: Tensor) -> Tensor:
        """The quantile at probability `u`."""
        if isinstance(self.source, distributions.Distribution):
            return self.source.icdf(u)
        return self._scipy("ppf", u)

    def _scipy(self, method: str, argument: Tensor) -> Tensor:
        result = getattr(self.source, method)(argument.detach().cpu().numpy())
        return torch.as_tensor(result, dtype=argument.dtype, device=argument.device)
