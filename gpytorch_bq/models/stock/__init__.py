"""The integral of a GPyTorch or BoTorch model that someone has already trained."""

from gpytorch_bq.models.stock.dispatch import integral_posterior

__all__ = ["integral_posterior"]
