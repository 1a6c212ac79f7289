"""The dense solver: a Cholesky factorization, in the memory of one matrix."""

from functools import cached_property, partial

import torch
from torch import Tensor

from gpytorch_bq.integrals.covariance import Covariance
from gpytorch_bq.integrals.gram import lower_gram
from gpytorch_bq.integrals.pairs import ListedPairs
from gpytorch_bq.numerics.cholesky import JITTER, Cholesky

_MAX_KEPT_LAGS = 2**19
"""Beyond this many numbers, kept differences no longer fit the cache and tiles are faster."""


class DenseSolver:
    """Works with any covariance, in O(n³) time.

    Args:
        nodes: `(*batch, n, d)`.
        reuse: Keep the differences between the nodes, for many covariances.
        jitter: The first relative jitter to try.
    """

    def __init__(self, nodes: Tensor, *, reuse: bool = False, jitter: float = JITTER) -> None:
        self.nodes, self._jitter = nodes, jitter
        self._keeps_lags = reuse and nodes.numel() * nodes.shape[-2] // 2 <= _MAX_KEPT_LAGS

    def factorize(self, covariance: Covariance, noise: Tensor) -> Cholesky:
        """The whitening map, for noise variances of shape `(*batch, n or 1)`."""
        if self._keeps_lags:
            return Cholesky.of(partial(self._from_triangle, covariance), noise, self._jitter)
        return Cholesky.of(partial(lower_gram, covariance, self.nodes), noise, self._jitter)

    @cached_property
    def _triangle(self) -> tuple[ListedPairs, Tensor]:
        """The pairs on and below the diagonal, and for each entry of the matrix its pair."""
        count = self.nodes.shape[-2]
        rows, columns = torch.tril_indices(count, count, device=self.nodes.device)
        entries = rows.new_zeros(count, count)
        entries[rows, columns] = torch.arange(len(rows), device=rows.device)
        return ListedPairs(self.nodes, self.nodes, rows, columns), entries.flatten()

    def _from_triangle(self, covariance: Covariance) -> Tensor:
        pairs, entries = self._triangle
        values = covariance.evaluate(pairs)
        matrix = values.gather(-1, entries.expand(*values.shape[:-1], -1))
        return matrix.unflatten(-1, (self.nodes.shape[-2], -1))
