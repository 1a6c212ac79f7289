"""A check that a model's `forward` is the mean and kernel that we integrate."""

from collections.abc import Sequence

import torch
from gpytorch import Module
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from gpytorch_bq.measures import Measure
from gpytorch_bq.numerics.modules import promoted


@torch.no_grad()
def check_forward(
    model: Module, mean: Mean, kernel: Kernel, nodes: Tensor, measures: Sequence[Measure] = ()
) -> None:
    """Compare the two on nodes, on the measures' corners and samples, and on close pairs."""
    flat = nodes.detach().reshape(-1, nodes.shape[-1])
    probes = [flat[:: -(-len(flat) // 12)], flat[flat.argmin(0)[:4]], flat[flat.argmax(0)[:4]]]
    for measure in measures[:: max(len(measures) // 4, 1)]:
        probes += [measure.bounds, measure.sample(4, seed=0)]
    x = torch.cat(probes)
    # Distant pairs alone would agree under any short lengthscale.
    steps = 10.0 ** -torch.arange(1, 7, dtype=x.dtype, device=x.device)[:, None]
    x = torch.cat([x, torch.lerp(x[0], x[1:].mean(0), steps)])
    x = x.expand(*nodes.shape[:-2], -1, -1)
    failure = None
    for dtype in (torch.float64, torch.float32):  # A forward may hold float32 constants of its own.
        cast = promoted if dtype == torch.float64 else lambda module: module
        try:
            found = cast(model).forward(x.to(dtype))
            declared = cast(mean)(x.to(dtype)), cast(kernel)(x.to(dtype)).to_dense()
            if (
                isinstance(found, MultivariateNormal)
                and len(found.event_shape) == 1
                and all(map(_agree, (found.mean, found.covariance_matrix), declared))
            ):
                return
            break
        except (RuntimeError, ValueError, TypeError) as error:
            failure = error
    raise ValueError(
        f"`{type(model).__name__}.forward` is not MultivariateNormal(mean_module(x), "
        "covar_module(x)), so the kernel's integrals do not describe this model. Keep the mean and "
        "kernel in attributes of those names, and transform the inputs before building the model. "
        "For a deep kernel or another nonlinear map, average its predictions over "
        "`measure.sample(n)`."
    ) from failure


def _agree(found: Tensor, declared: Tensor) -> bool:
    tolerance = 1e3 * torch.finfo(declared.dtype).eps * declared.abs().max()
    return bool((found - declared).abs().max() <= tolerance)
