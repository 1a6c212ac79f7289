"""Where to evaluate next."""

import math

import torch
from torch import Tensor

from gpytorch_bq.designs.pivoting import Pivoting
from gpytorch_bq.integrals.gram import gram, gram_diagonal
from gpytorch_bq.integration.strategy import AcquisitionFactory, by_acquisition
from gpytorch_bq.integration.supply import Supply, Taken
from gpytorch_bq.integration.surrogate import Belief, has_plateau
from gpytorch_bq.measures import Box, Elementary, Gaussian, TruncatedGaussian
from gpytorch_bq.measures.inverse_cdf import Domain, node_measure, to_nodes, to_points
from gpytorch_bq.numerics.cholesky import JITTER
from gpytorch_bq.posterior import Evaluations, Integrals

_CANDIDATES = 512


def edge_probes(domain: Domain, x: Tensor) -> Tensor:
    """A point far out along each half of an axis, unless one of the points `x` is nearly as far.

    A cap or a threshold between two points shows in their values. Beyond the last it does not.
    """
    measure, nodes = node_measure(domain), to_nodes(domain, x)
    if not isinstance(measure, Elementary):
        return x[:0]
    axes = torch.ones_like(nodes[0]).diag()
    sides = torch.cat([axes, -axes])
    near, far = (measure.from_unit_cube(0.5 + sides * (0.5 - tail)) for tail in (4e-3, 1e-3))
    missed = (sides @ nodes.mT).amax(1) < (sides * near).sum(1)
    probes = to_points(domain, far[missed])
    return probes[Taken(x).fresh(probes)]


class Proposer:
    """Chooses points that have not been taken, in the user's coordinates.

    A smooth model's own choices beat Sobol points by far, but a rough model's do not. So the share
    of chosen points rises with the smoothness, and the rest continue one Sobol sequence.

    Args:
        domain: What is integrated against.
        seed: Makes the choices repeatable.
        acquisition: The user's own way to choose: builds an acquisition function from a model.
    """

    def __init__(self, domain: Domain, seed: int, acquisition: AcquisitionFactory | None) -> None:
        self._domain, self._measure, self._acquisition = domain, node_measure(domain), acquisition
        self._even, self._pool = Supply(domain, seed), Supply(domain, seed + 1)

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
        taken = Taken(x, pending)
        if belief is None or belief.snapshot is None:
            return self._even.take(count, taken)
        if self.bisects(belief) and not len(pending) and count < len(x):
            return self._halve_gaps(x, y, count, taken)
        share = min(max(belief.regularity - 0.5, 0) / 2, 1)
        # Under noise, choices would pile up on a few points.
        if belief.snapshot.noise > 1e-4 * y.var() or has_plateau(y):
            share = 0
        if belief.warped or self._acquisition:
            share = 1
        even = self._even.take(count - round(share * count), taken)
        if len(even) == count:
            return even
        count -= len(even)
        u = self._pool.stream.take(max(_CANDIDATES, 4 * count))
        u[::2] = (1 - (math.pi * u[::2]).cos()) / 2  # Good nodes crowd toward edges and tails.
        pool = self._pool.mapped(u, taken)
        if not len(pool):
            return even
        earlier, count = torch.cat([pending, even]), min(count, len(pool))
        if self._acquisition is None:
            return torch.cat([even, pool[self._greedy(belief, earlier, pool, count)]])
        return by_acquisition(self._acquisition(belief.model()), earlier, pool, count)

    def _greedy(self, belief: Belief, earlier: Tensor, pool: Tensor, count: int) -> list[int]:
        """Pick by variance reduction; under a warp, by the variance of the function itself."""
        snapshot = belief.snapshot
        assert snapshot is not None
        nodes, k = to_nodes(self._domain, torch.cat([earlier, pool])), snapshot.prior.covariance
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

    def _halve_gaps(self, x: Tensor, y: Tensor, count: int, taken: Taken) -> Tensor:
        """Halve the gaps in which straight lines between the nodes may miss the most."""
        nodes, order = to_nodes(self._domain, x)[:, 0].sort()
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
        points = to_points(self._domain, middles[order])
        return points[taken.fresh(points)[:count]]
