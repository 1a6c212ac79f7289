"""SciPy's L-BFGS-B, on a loss in torch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.optimize import Bounds, minimize
from torch import Tensor


def descend(
    loss: Callable[[Tensor], Tensor],
    start: Tensor,
    limits: Tensor,
    *,
    relative: bool = False,
    **options: Any,
) -> tuple[float, Tensor]:
    """The lowest loss that is found, and its place.

    Args:
        loss: Of a vector.
        start: `(k,)`.
        limits: `(2, k)`.
        relative: Measure the loss from its start, and make the first step one unit long, where it
            would be the gradient itself. `ftol` and `gtol` then apply to the loss as it is.
        **options: L-BFGS-B's own.
    """

    @torch.enable_grad()
    def evaluate(point: np.ndarray) -> tuple[float, np.ndarray]:
        value = loss(z := start.new_tensor(point).requires_grad_())
        if not value.isfinite():
            return np.inf, np.zeros_like(point)
        return value.item(), torch.autograd.grad(value, z)[0].nan_to_num(0).cpu().numpy()

    origin = start.detach().cpu().numpy()
    first = evaluate(origin)
    if first[0] == np.inf:
        return np.inf, start
    level, size = (first[0], max(float(np.linalg.norm(first[1])), 1.0)) if relative else (0.0, 1.0)

    def scaled(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = first if np.array_equal(point, origin) else evaluate(point)
        return (min(value, first[0] + 1e3 * size) - level) / size, slope / size

    options |= {name: options[name] / size for name in ("ftol", "gtol") if name in options}
    bounds = Bounds(*limits.cpu().numpy())
    found = minimize(scaled, origin, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return level + size * found.fun, start.new_tensor(found.x)
