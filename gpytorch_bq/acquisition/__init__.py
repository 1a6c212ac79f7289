"""BoTorch acquisition functions that choose where to evaluate the integrand next."""

from gpytorch_bq.acquisition.variance_reduction import qIntegralVarianceReduction

__all__ = ["qIntegralVarianceReduction"]
