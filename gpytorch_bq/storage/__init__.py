"""`save` and `load`."""

from gpytorch_bq.storage.files import load, save

__all__ = ["load", "save"]
