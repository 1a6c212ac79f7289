"""Hills in the data that have not been climbed, and steps that would climb them."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gpytorch_bq.models.warped.warping import Search

Surface = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Maps points `(m, d)` to a model's log of likelihood times prior, and to a hopeful value of it."""

ANOTHER_MODE = math.log(2) / 2
"""A standard deviation of log Z that allows for as much mass again."""
_CANDIDATES = 96
_MAX_HILLS = 4


def climb(x: Tensor, joint: Tensor, noise: float, surface: Surface) -> Search:
    """From the points `x` and their log of likelihood times prior, with this much noise."""
    (count, dim), rng = x.shape, np.random.default_rng(len(x))
    if count == 1:
        return Search(x[:0], ANOTHER_MODE)
    order = joint.argsort(descending=True)
    x, joint, size = x[order], joint[order], min(2 * dim + 3, count)
    steps, doubt = [x[:0]], 0.0
    spread = float(joint[0] - joint[size - 1])
    if spread > 1 + dim / 2 + 2 * noise:  # The top is not yet resolved.
        steps.append(_steps(x[:size], min(max(count // 16, 1 + dim // 2), 8), surface, rng))
        doubt = min(spread, 1e100)
    near, passes = _other_hills(x, joint, 0.1 + 4 * noise, surface)
    heights = joint[near[:, 0]]
    rise = heights - joint[near[:, 1:]].median(1).values
    # A hill is left alone once its top is resolved, in height and as finely as the best one, or
    # once its slopes say that it cannot matter.
    spacing = (x[near[:, 1]] - x[near[:, 0]]).norm(dim=-1)
    coarse = spacing > 2 * (x[:size] - x[0]).norm(dim=-1).median()
    room = (passes - x[near[:, 0]]).norm(dim=-1)
    hope = rise * (2 * room / spacing).clamp(4, 30)
    unclimbed = ((rise > 1) | coarse) & (heights + hope > joint[0] - 10 - dim)
    for i in unclimbed.nonzero()[:_MAX_HILLS, 0].tolist():
        steps.append(_steps(x[near[i]], min(max(count // 40, 1), 4), surface, rng, float(room[i])))
        if surface(passes[i, None])[1] > heights[i]:  # The valley may not be real.
            steps[-1] = torch.cat([passes[i, None], steps[-1][1:]])
        doubt = max(doubt, ANOTHER_MODE)
    modes = 1 + int((~unclimbed & (heights > joint[0] - 8 - dim)).sum())
    return Search(torch.cat(steps), doubt, modes)


def _steps(
    points: Tensor, count: int, surface: Surface, rng: np.random.Generator, room: float = 0.0
) -> Tensor:
    """Random steps from the first point, shaped by the others, each the most hopeful of many.

    Some go about as far as `room` in any direction, in case the points are huddled.
    """
    shape = (count, _CANDIDATES)
    mixes = rng.normal(size=(*shape, len(points))) * rng.uniform(0.1, 1, (*shape, 1))
    x = points[0] + points.new_tensor(mixes) @ (points - points[0]) / math.sqrt(len(points))
    x = x + x.new_tensor(rng.normal(size=x.shape) * rng.uniform(0, 1, (*shape, 1)) ** 2) * (
        room / math.sqrt(x.shape[-1])
    )
    best = surface(x.flatten(0, 1))[1].view(shape).argmax(1)
    return x[range(count), best]


def _other_hills(x: Tensor, joint: Tensor, depth: float, surface: Surface) -> tuple[Tensor, Tensor]:
    """The points that a valley this deep parts from all better ones, for points sorted best first.

    Returns:
        `(hills, k)`: the index of each, and of its neighbors. `(hills, d)`: its highest pass.
    """
    count, dim = x.shape
    gaps, rank = torch.cdist(x, x), torch.arange(count, device=x.device)
    near = gaps.topk(min(dim + 3, count), largest=False).indices
    hills = rank[(near[:, : 2 + dim // 2] >= rank[:, None]).all(1) & (rank > 0)]
    if not len(hills):
        return near[:0], x[:0]
    gaps = gaps[hills].masked_fill(rank >= hills[:, None], math.inf)
    lengths, better = gaps.topk(min(3, count), largest=False)
    ends = x[better.where(lengths.isfinite(), 0)]
    paths = x[hills, None, None].lerp(ends[:, :, None], x.new_tensor([[0.2], [0.4], [0.6], [0.8]]))
    lowest, where = surface(paths.flatten(0, 2))[0].view(paths.shape[:-1]).min(-1)
    levels, which = lowest.max(-1)
    each = torch.arange(len(hills), device=x.device)
    parted = levels < joint[hills] - depth
    return near[hills[parted]], paths[each, which, where[each, which]][parted]
