"""Kernel integrals: a few one-dimensional formulas, and rules that reduce everything to them."""

from gpytorch_bq.integrals.kernel_means import integrate_once, integrate_twice

__all__ = ["integrate_once", "integrate_twice"]
