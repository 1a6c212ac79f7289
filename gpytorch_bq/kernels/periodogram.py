"""The strongest sinusoids in unevenly spaced data."""

import math

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from gpytorch_bq.numerics.sampling import some_rows
from gpytorch_bq.numerics.scales import resolvable_cycles, spread_of

_MAX_CANDIDATES = 8192
_MAX_POINTS = 2048


def strongest_waves(x: Tensor, y: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Repeatedly find the peak of the least-squares periodogram, and remove all peaks so far.

    Args:
        x: `(n, d)`, in units of its range.
        y: `(n,)`.
        count: How many sinusoids to find.

    Returns:
        Their frequencies, `(count, d)` in cycles across the range, and the share of the variance
        that each explains, `(count,)`, kept above zero.
    """
    candidates = _candidates(resolvable_cycles(x), count) * (x != x[0]).any(0)
    if len(x) > _MAX_POINTS:  # An irregular subset aliases nothing.
        rows = some_rows(x, _MAX_POINTS)
        x, y = x[rows], y[rows]
    phases = 2 * math.pi * candidates @ x.mT
    waves = torch.stack([phases.cos(), phases.sin_()], -2)
    waves -= waves.mean(-1, keepdim=True)
    ridge = 1e-3 * len(x) * torch.eye(2, dtype=x.dtype, device=x.device)
    residual = (y - y.mean()) / spread_of(y)
    chosen: list[int] = []
    shares = []
    for _ in range(count):
        overlap = waves @ residual
        fits = torch.linalg.solve(waves @ waves.mT + ridge, overlap)
        power = (overlap * fits).sum(-1) / len(x)
        power[chosen] = -1
        # Aliases tie up to round-off, and then the lowest frequency is to win.
        chosen.append(int((power >= power.max() - 1e-9).nonzero()[0]))
        shares.append(power[chosen[-1]])
        basis = waves[chosen].flatten(0, 1)
        normal = basis @ basis.mT + torch.block_diag(*[ridge] * len(chosen))
        residual = residual - torch.linalg.solve(normal, basis @ residual) @ basis
    least = 1e-3 if (y != y[0]).any() else 1.0  # Equal values do not say that the waves are small.
    return candidates[chosen], torch.stack(shares).clamp_min(least / count)


def _candidates(highest: Tensor, count: int) -> Tensor:
    """Frequencies about an eighth of a cycle apart, lowest first. Only the first is positive."""
    dim = len(highest)
    wanted = min(max(float((16 * highest).prod()) / 2, count + 2), _MAX_CANDIDATES)
    with torch.device("cpu"):
        u = SobolEngine(dim).draw_base2(math.ceil(math.log2(wanted)), dtype=torch.float64)
    u = u.to(highest)
    u = torch.cat([u[1:, :1], 2 * u[1:, 1:] - 1], -1)
    if dim > 2:  # Too few to fill the box, so favor the low frequencies.
        u = u * u.abs()
    return (highest * u)[u.norm(dim=-1).argsort(stable=True)]
