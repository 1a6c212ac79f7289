"""Conditioning a Gaussian process, and the posterior of its linear functionals."""

from gpytorch_bq.posterior.functionals import Evaluations, Functional, Integrals
from gpytorch_bq.posterior.integral import IntegralPosterior
from gpytorch_bq.posterior.prior import Monomials, Polynomial, Prior
from gpytorch_bq.posterior.snapshot import Projection, Snapshot

__all__ = [
    "Evaluations",
    "Functional",
    "IntegralPosterior",
    "Integrals",
    "Monomials",
    "Polynomial",
    "Prior",
    "Projection",
    "Snapshot",
]
