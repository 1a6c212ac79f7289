"""The interface between solvers and the posterior."""

from typing import Protocol

from torch import Tensor

from gpytorch_bq.integrals.covariance import Covariance


class Whitening(Protocol):
    """A map W with WᵀW = (K + noise)⁻¹."""

    @property
    def failed(self) -> Tensor:
        """`(*batch,)`: where K + noise is not positive definite."""

    @property
    def logdet(self) -> Tensor:
        """`(*batch,)`: log det (K + noise)."""

    def whiten(self, columns: Tensor) -> Tensor:
        """W · columns, for `(*batch, n, m)`."""

    def whiten_transposed(self, columns: Tensor) -> Tensor:
        """Wᵀ · columns, for `(*batch, n, m)`."""


class Solver(Protocol):
    """Factorizes covariances on its nodes."""

    nodes: Tensor

    def entries(self, covariance: Covariance) -> int:
        """About how many numbers it holds for each member of a batch like this covariance."""

    def factorize(self, covariance: Covariance, noise: Tensor) -> Whitening:
        """The whitening map, for noise variances of shape `(*batch, n or 1)`."""
