"""Plots, which need matplotlib from the `plots` extra. All but `corner` take and return axes."""

from gpytorch_bq.plots.functions import prediction
from gpytorch_bq.plots.hyperparameters import corner, spectrum
from gpytorch_bq.plots.integrals import convergence, integral

__all__ = ["convergence", "corner", "integral", "prediction", "spectrum"]
