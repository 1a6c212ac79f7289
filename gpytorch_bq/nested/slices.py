"""Slice sampling within a likelihood contour, for many chains at once.

Each slice shrinks an interval and never steps out, which is exact too (Neal 2003, section 4) and
takes fewer likelihoods. Some slices run along one coordinate across the whole cube: they move a
loose parameter however tight the others are, and can carry a frequency to another peak. The rest
run along the difference of two live points, which has the contour's own size and orientation.
"""

from typing import Protocol

import numpy as np

_AXIS_SHARE = 0.5
_DIFFERENCES_PER_INTERVAL = 2.0
_MAX_AHEAD = 6
_EDGE = 1e-15


class Target(Protocol):
    """A likelihood on the unit cube, for many points `(count, size)` at once."""

    batch_size: int

    def log_likelihoods(self, u: np.ndarray) -> np.ndarray:
        """`(count,)`."""

    def canonical(self, u: np.ndarray) -> np.ndarray:
        """Of the points that differ only in the order of a mixture's components, one."""


def walk(
    target: Target,
    starts: np.ndarray,
    live: np.ndarray,
    threshold: float,
    slices: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Move each start within {log likelihood > threshold}, keeping the uniform distribution there.

    Returns:
        The new points, their log likelihoods, and how many likelihoods each took.
    """
    u, live, count = target.canonical(starts), target.canonical(live), len(starts)
    directions, on_axis = _directions(u, live, slices, rng)
    log_likelihoods, calls, done = np.empty(count), np.zeros(count, int), np.zeros(count, int)
    interval = np.empty((count, 2))
    starting = active = np.arange(count)
    while len(active):
        turn = starting, done[starting]
        interval[starting] = _first_intervals(u[starting], directions[turn], on_axis[turn], rng)
        turn = active, done[active]
        # Where a small batch would cost as much as a large one, look ahead past likely misses.
        ahead = min(max(target.batch_size // len(active), 1), _MAX_AHEAD)
        steps, interval[active] = _shrink(interval[active], ahead, rng)
        points = np.clip(
            u[active, None] + steps[..., None] * directions[turn][:, None], _EDGE, 1 - _EDGE
        )
        proposals = target.canonical(points.reshape(-1, u.shape[1])).reshape(points.shape)
        # A random axis is blind to the order of components, so its points may be reordered. A
        # difference is not, so for it a change of order is a miss, which costs no likelihood.
        valid = on_axis[turn][:, None] | (proposals == points).all(-1)
        found = np.full(steps.shape, -np.inf)
        if valid.any():
            found[valid] = target.log_likelihoods(proposals[valid])
        calls[active] += valid.sum(1)
        # An interval that has shrunk to nothing lies on the threshold, up to round-off.
        inside = (found > threshold) | (np.abs(steps) < 1e-18)
        (rows,) = inside.any(1).nonzero()
        moved, first = active[rows], inside[rows].argmax(1)
        u[moved], log_likelihoods[moved] = proposals[rows, first], found[rows, first]
        done[moved] += 1
        starting, active = moved[done[moved] < slices], active[done[active] < slices]
    return u, log_likelihoods, calls


def _directions(
    starts: np.ndarray, live: np.ndarray, slices: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """`(count, slices, size)`, and which of them are axes."""
    count, size = starts.shape
    first, second = live[rng.integers(len(live), size=(2, count, slices))]
    # A line through the chain's own start and another live point would favor that point.
    unusable = [
        (a == b).all(-1)
        for a, b in ((first, second), (first, starts[:, None]), (second, starts[:, None]))
    ]
    on_axis = (rng.random((count, slices)) < _AXIS_SHARE) | np.any(unusable, 0)
    axes = np.eye(size)[rng.integers(size, size=(count, slices))]
    return np.where(on_axis[..., None], axes, _DIFFERENCES_PER_INTERVAL * (first - second)), on_axis


def _first_intervals(
    u: np.ndarray, direction: np.ndarray, on_axis: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """`(count, 2)`: the cube's whole width, or one direction's length at a random place in it."""
    with np.errstate(divide="ignore"):
        walls = np.stack([-u, 1 - u]) / direction
    start = -rng.random(len(u))
    lower, upper = np.where(on_axis, [[-1], [1]], [start, start + 1])
    return np.stack(
        [np.maximum(lower, walls.min(0).max(1)), np.minimum(upper, walls.max(0).min(1))], 1
    )


def _shrink(
    interval: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Each chain's next `count` steps if they all miss, and the interval that is then left."""
    (lower, upper), steps = interval.T, rng.random((count, len(interval)))
    for step in steps:
        step[:] = lower + (upper - lower) * step
        lower, upper = np.where(step < 0, step, lower), np.where(step < 0, upper, step)
    return steps.T, np.stack([lower, upper], 1)
