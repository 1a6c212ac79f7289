"""A dynesty sampler that advances a whole queue of slice-sampling chains together."""

from typing import Any, Protocol

import numpy as np
from dynesty.internal_samplers import RSliceSampler, SamplerReturn

_CALLS_PER_SLICE = 3.0


class Target(Protocol):
    """A posterior on the unit cube, for many points `(count, size)` at once."""

    def log_likelihoods(self, u: np.ndarray) -> np.ndarray:
        """`(count,)`."""

    def values(self, u: np.ndarray) -> np.ndarray:
        """`(count, size)`: the parameters."""


class BatchedSliceSampler(RSliceSampler):
    """Slice sampling along random directions, with one batch of likelihoods per step.

    dynesty would hand each queued chain to a pool. Here `prepare_sampler` finishes them all, and
    `sample` only passes the results on. Each slice shrinks a wide interval placed at random, and
    never steps out: that is exact too (Neal 2003, section 4), and takes half the likelihoods.

    Args:
        target: The batched likelihood.
        slices: How many slices each chain takes.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.target: Target = kwargs["target"]
        self.scale = 4.0

    def prepare_sampler(
        self, loglstar: float, points: Any, axes: Any, seeds: Any, **_: Any
    ) -> list[SamplerReturn]:
        slices = self.sampler_kwargs["slices"]
        rng = np.random.default_rng(seeds[0])
        u, log_likelihoods, calls = _walk(
            self.target, np.array(points), self.scale * np.array(axes), loglstar, slices, rng
        )
        surplus = calls.mean() / slices - _CALLS_PER_SLICE
        self.scale = min(self.scale * np.exp(-np.clip(surplus, -1, 1) / 2), 100.0)
        chains = zip(u, self.target.values(u), log_likelihoods, calls, strict=True)
        return [SamplerReturn(*chain, [], None, None) for chain in chains]

    @staticmethod
    def sample(args: SamplerReturn) -> SamplerReturn:
        return args


def _walk(
    target: Target,
    u: np.ndarray,
    axes: np.ndarray,
    threshold: float,
    slices: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Move each point within {log likelihood > threshold}; also return its value and its calls."""
    count, size = u.shape
    log_likelihoods, calls, left = np.empty(count), np.zeros(count, int), np.full(count, slices)
    direction, interval = np.empty_like(u), np.empty((count, 2))
    starting = active = np.arange(count)
    while len(active):
        unit = rng.standard_normal((len(starting), size))
        unit /= np.linalg.norm(unit, axis=1, keepdims=True)
        direction[starting] = np.einsum("cij,cj->ci", axes[starting], unit)
        interval[starting] = _first_intervals(u[starting], direction[starting], rng)
        step = rng.uniform(interval[active, 0], interval[active, 1], len(active))
        proposal = np.clip(u[active] + step[:, None] * direction[active], 1e-15, 1 - 1e-15)
        found = target.log_likelihoods(proposal)
        calls[active] += 1
        # An interval that has shrunk to nothing lies on the threshold, up to round-off.
        inside = (found > threshold) | (np.abs(step) < 1e-18)
        starting, missed = active[inside], active[~inside]
        u[starting], log_likelihoods[starting] = proposal[inside], found[inside]
        interval[missed, (step[~inside] > 0).astype(int)] = step[~inside]
        left[starting] -= 1
        active = active[left[active] > 0]
    return u, log_likelihoods, calls


def _first_intervals(u: np.ndarray, direction: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`(count, 2)`: steps one direction long that cover 0 at a random place, cut to the cube."""
    with np.errstate(divide="ignore"):
        walls = np.stack([-u, 1 - u]) / direction
    start = -rng.random(len(u))
    lower, upper = walls.min(0).max(1), walls.max(0).min(1)
    return np.stack([np.maximum(start, lower), np.minimum(start + 1, upper)], 1)
