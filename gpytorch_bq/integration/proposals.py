"""Where to evaluate next."""

import math
from collections.abc import Callable

import torch
from botorch.acquisition import AcquisitionFunction
from botorch.optim import optimize_acqf_discrete
from torch import Tensor

from gpytorch_bq.designs.pivoting import Pivoting
from gpytorch_bq.designs.random import SobolStream
from gpytorch_bq.integrals.gram import gram, gram_diagonal
from gpytorch_bq.integration.surrogate import Belief, Surrogate, has_plateau
from gpytorch_bq.measures import Box, Gaussian, TruncatedGaussian
from gpytorch_bq.numerics.cholesky import JITTER
from gpytorch_bq.posterior import Evaluations, Integrals

_CANDIDATES = 512


class Proposer:
    """Chooses points that have not been taken, in the user's coordinates.

    A smooth model's own choices beat Sobol points by far, but a rough model's do not. So the share
    of chosen points rises with the smoothness, and the rest continue one Sobol sequence.

    Args:
        surrogate: Holds the measure.
        seed: Makes the choices repeatable.
        acquisition: The user's own way to choose: builds an acquisition function from a model.
    """

    def __init__(
        self,
        surrogate: Surrogate,
        seed: int,
        acquisition: Callable[..., AcquisitionFunction] | None,
    ) -> None:
        self._surrogate, self._acquisition = surrogate, acquisition
        self._measure = surrogate.measure
        self._even, self._pool = (SobolStream(self._measure.cube_dim, seed + i) for i in (0, 1))

    def bisects(self, belief: Belief | None) -> bool:
        """Whether the integrand is rough on a line, where it pays to halve one gap at a time."""
        line = self._measure.dim == 1 and isinstance(
            self._measure, Box | Gaussian | TruncatedGaussian
        )
        if belief is None or belief.snapshot is None or self._acquisition or not line:
            return False
        return belief.regularity < 2 and not belief.warped and not belief.snapshot.noise.any()

    @torch.no_grad()
    def propose(
        self, belief: Belief | None, x: Tensor, y: Tensor, pending: Tensor, count: int
    ) -> Tensor:
        """Up to `count` new points; fewer only if the measure has no more."""
        taken = set(map(tuple, torch.cat([x, pending]).tolist()))
        if belief is None or belief.snapshot is None:
            return self._continue_sobol(count, taken)
        if self.bisects(belief) and not len(pending) and count < len(x):
            return self._halve_gaps(x, y, count, taken)
        share = min(max(belief.regularity - 0.5, 0) / 2, 1)
        # Under noise, choices would pile up on a few points.
        if belief.snapshot.noise > 1e-4 * y.var() or has_plateau(y):
            share = 0
        if belief.warped or self._acquisition:
            share = 1
        even = self._continue_sobol(count - round(share * count), taken)
        if len(even) == count:
            return even
        count -= len(even)
        u = self._pool.take(max(_CANDIDATES, 4 * count))
        u[::2] = (1 - (math.pi * u[::2]).cos()) / 2  # Good nodes crowd toward edges and tails.
        pool = self._untaken(u, taken)
        if not len(pool):
            return even
        earlier, count = torch.cat([pending, even]), min(count, len(pool))
        if self._acquisition is None:
            return torch.cat([even, pool[self._greedy(belief, earlier, pool, count)]])
        acquisition = self._acquisition(belief.model())
        acquisition.set_X_pending(earlier if len(earlier) else None)
        return optimize_acqf_discrete(acquisition, count, pool)[0]

    def _untaken(self, u: Tensor, taken: set[tuple[float, ...]]) -> Tensor:
        points = self._surrogate.points(self._measure.from_unit_cube(u.to(self._measure.device)))
        fresh = [row for row in dict.fromkeys(map(tuple, points.tolist())) if row not in taken]
        return points.new_tensor(fresh).reshape(-1, self._measure.dim)

    def _continue_sobol(self, count: int, taken: set[tuple[float, ...]]) -> Tensor:
        """The sequence passes over what is taken, as after a restart or among few points."""
        found = [self._measure.bounds[:0]]
        misses = 0
        while count and misses < 4096 + 4 * len(taken):
            found.append(self._untaken(self._even.take(count), taken))
            taken.update(map(tuple, found[-1].tolist()))
            count -= len(found[-1])
            misses += count
        return torch.cat(found)

    def _greedy(self, belief: Belief, earlier: Tensor, pool: Tensor, count: int) -> list[int]:
        """Pick by variance reduction; under a warp, by the variance of the function itself."""
        snapshot = belief.snapshot
        assert snapshot is not None
        nodes, k = self._surrogate.nodes(torch.cat([earlier, pool])), snapshot.prior.covariance
        values = snapshot.project(Evaluations(nodes))
        assert values.trend is not None
        left, right = (torch.cat([values.whitened, sign * values.trend]).mT for sign in (1, -1))
        if belief.warped:
            mass = (values.mean + self._measure.log_density(nodes)).softmax(0)
            emphasis, with_integral = mass + 0.01 * mass.mean(), None
        else:
            integral = snapshot.project(Integrals.against([self._measure]))
            with_integral = snapshot.cross_covariance(values, integral)[:, 0]
        pivoting = Pivoting(
            lambda i: torch.addmv(gram(k, nodes[i, None], nodes)[0], left, right[i], alpha=-1),
            snapshot.variance(values),
            len(earlier) + count,
            snapshot.noise + JITTER * gram_diagonal(k, nodes),
            with_integral,
        )
        for index in range(len(earlier)):
            pivoting.choose(index)
        for _ in range(count):
            pivoting.choose_best(
                pivoting.variance * emphasis if belief.warped else pivoting.gains()
            )
        return [index - len(earlier) for index in pivoting.chosen[len(earlier) :]]

    def _halve_gaps(
        self, x: Tensor, y: Tensor, count: int, taken: set[tuple[float, ...]]
    ) -> Tensor:
        """Halve the gaps in which straight lines between the nodes may miss the most."""
        nodes, order = self._surrogate.nodes(x)[:, 0].sort()
        lower, upper = self._measure.bounds[:, 0]
        widths = nodes.diff().clamp_min(1e-300)
        bends = torch.nn.functional.pad(
            (y[order].diff() / widths).diff().abs()[None], (1, 1), "replicate"
        )[0]
        # A jump bends the line at both ends of its gap. The ends of the domain have no line at all.
        inner = widths * (bends[:-1].minimum(bends[1:]) + 0.1 * bends[:-1].maximum(bends[1:]))
        edges = torch.cat([lower.minimum(nodes[0])[None], nodes, upper.maximum(nodes[-1])[None]])
        slopes = (y[order].diff() / widths).abs()[[0, -1]] + bends[[0, -1]]
        outer = 3 * edges.diff()[[0, -1]] * slopes
        errors = torch.cat([outer[:1], inner, outer[1:]])
        # Any gap may hide what no node has seen, in proportion to its width.
        errors = errors + 0.3 * y.std() * edges.diff() / (upper - lower)
        middles = (edges[:-1] + edges[1:])[:, None] / 2
        scores = (errors * edges.diff()).log() + self._measure.log_density(middles)
        order = scores.argsort(descending=True)
        # A gap of one rounding step has no middle, and the domain's own ends may be poles.
        order = order[((middles[:, 0] > edges[:-1]) & (middles[:, 0] < edges[1:]))[order]]
        points = self._surrogate.points(middles[order])
        return points[
            [i for i, row in enumerate(points.tolist()) if tuple(row) not in taken][:count]
        ]
