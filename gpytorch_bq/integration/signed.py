"""The strategy for a function of any sign."""

import math
from collections.abc import Callable, Sequence

import torch
from botorch.models.model import Model
from gpytorch.kernels import Kernel
from torch import Tensor

from gpytorch_bq.integration import checks
from gpytorch_bq.integration.proposals import Proposer, edge_probes
from gpytorch_bq.integration.result import Step
from gpytorch_bq.integration.strategy import AcquisitionFactory, Strategy, Tolerance
from gpytorch_bq.integration.supply import Taken
from gpytorch_bq.integration.surrogate import Belief, Surrogate
from gpytorch_bq.measures.inverse_cdf import Domain, node_measure
from gpytorch_bq.posterior import IntegralPosterior

NEAR_ZERO = ", or for an integral near 0 set `atol`"
_NEAR_THE_END = 3.0
"""Within so many tolerances of standard error, the edges are probed."""


class Signed(Strategy):
    """A `Surrogate` with its `Proposer`. The arguments are as for `Integrator`."""

    def __init__(
        self,
        domain: Domain,
        seed: int,
        kernel: Kernel | None,
        acquisition: AcquisitionFactory | None,
        noise: float | None,
    ) -> None:
        self.domain, self.first_round = domain, 2 ** math.ceil(math.log2(max(8, 4 * domain.dim)))
        self._surrogate = Surrogate(domain, kernel, noise, warp=acquisition is None)
        self._proposer = Proposer(domain, seed, acquisition)
        self._belief: Belief | None = None
        self._probes = node_measure(domain).bounds[:0]

    @property
    def sequential(self) -> bool:
        return self._proposer.bisects(self._belief)

    def look(self, x: Tensor, y: Tensor, tolerance: Tolerance) -> IntegralPosterior:
        self._belief = self._surrogate.update(x, y, tolerance)
        posterior, self._probes = self._belief.posterior, x[:0]
        if posterior.stddev < _NEAR_THE_END * tolerance(float(posterior.mean)):
            self._probes = edge_probes(self.domain, x)
        return posterior

    def stride(self, count: int, shortfall: float) -> int:
        """Long while the tolerance is far off, and short near it."""
        return max(math.ceil(count * min(max(shortfall**0.3 - 1, 0.15), 0.5)), 4)

    def propose(self, x: Tensor, y: Tensor, unseen: Tensor, count: int) -> Tensor:
        probes = self._probes
        if len(probes):
            probes = probes[Taken(x, unseen).fresh(probes)[:count]]
            unseen, count = torch.cat([unseen, probes]), count - len(probes)
        if not count:
            return probes
        return torch.cat([probes, self._proposer.propose(self._belief, x, y, unseen, count)])

    def failure(
        self, y: Tensor, history: Sequence[Step], tolerance: float | None, exhausted: bool
    ) -> str | None:
        belief = self._belief
        assert belief is not None
        if belief.snapshot is None and len(y) > 2:
            return checks.all_equal(len(y))
        wide = checks.too_wide(belief.posterior, len(y), tolerance, NEAR_ZERO)
        if wide or exhausted or tolerance is None:
            return wide
        return (
            checks.too_few(history, max(16, 8 * self.domain.dim))
            or checks.lopsided(y.abs().log() if belief.warped else y)
            or checks.surprised(belief.surprise)
            or checks.unstable(history, tolerance)
            or checks.unprobed(len(self._probes))
        )

    def model(self) -> Callable[[], Model]:
        assert self._belief is not None
        return self._belief.model
