"""The one door through which users' numbers become checked float64 tensors."""

import datetime
import math
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

Device = torch.device | str | None


def as_tensor(
    value: Any, name: str, device: Device = None, *, finite: bool = True, dates: bool = True
) -> Tensor:
    """Convert a number, list, array, pandas object or tensor to float64, keeping its gradient.

    Args:
        value: The user's input.
        name: The argument's name, for error messages.
        device: Where the result should live. By default tensors stay put and the rest go to
            the CPU.
        finite: Whether to refuse NaN and infinity.
        dates: Whether to take dates, as days since 1970, and durations, as days.
    """
    if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
        device = device or next(item.device for item in value if isinstance(item, Tensor))
        items = [as_tensor(item, name, device, finite=False) for item in value]
        if len({item.shape for item in items}) > 1:
            raise ValueError(f"`{name}` has entries of different shapes. Make them equally long.")
        value = torch.stack(items)
    elif not isinstance(value, Tensor):
        value = torch.from_numpy(_as_array(value, name, dates))
    if value.is_complex():
        raise TypeError(f"`{name}` is complex. Pass its real and imaginary parts separately.")
    tensor: Tensor = value.to(device=device, dtype=torch.float64)
    # The sum is a far quicker first test, though it may overflow by itself.
    if finite and not math.isfinite(tensor.detach().sum()) and not tensor.isfinite().all():
        index = tuple((~tensor.isfinite()).nonzero()[0].tolist())
        place = f" at index {list(index)}" if index else ""
        raise ValueError(
            f"`{name}` must be finite, but holds {tensor[index].item()}{place}. "
            "Drop or replace NaN and infinite entries."
        )
    return tensor


def _as_array(value: Any, name: str, dates: bool) -> np.ndarray:
    try:
        array = np.asarray(value)
        if dates and array.dtype.kind in "mMO":
            array = np.vectorize(_days, [object])(array) if array.dtype == object else _days(array)
        if array.dtype.kind in "mMSU" or value is None:
            raise TypeError(f"its type is {array.dtype}")
        array = np.array(array, dtype=complex if array.dtype.kind == "c" else float, order="C")
    except (TypeError, ValueError) as error:
        advice = (
            "For dates in text use `pandas.to_datetime`, and for periods their `to_timestamp`."
            if dates
            else "Convert dates and durations, for example with `t / np.timedelta64(1, 'D')`."
        )
        raise TypeError(
            f"`{name}` must be a rectangular array of real numbers ({error}). {advice}"
        ) from None
    return np.where(value.mask, np.nan, array) if np.ma.is_masked(value) else array


def _days(value: Any) -> Any:
    """Dates without a time zone count as UTC, as in matplotlib. Anything else stays as it is."""
    if isinstance(value, datetime.date | datetime.timedelta):
        if value != value:
            return math.nan
        if isinstance(value, datetime.datetime) and value.tzinfo is not None:
            return value.timestamp() / 86400
        value = (np.datetime64 if isinstance(value, datetime.date) else np.timedelta64)(value)
    match getattr(value, "dtype", np.dtype(float)).kind:
        case "M":
            return (value - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")
        case "m":
            return value / np.timedelta64(1, "D")
    return value


def as_points(value: Any, name: str, dim: int | None = None, device: Device = None) -> Tensor:
    """Convert to points of shape `(*batch, n, dim)`.

    A flat vector is n points in one dimension, or one point if its length is `dim` > 1.
    """
    points = as_tensor(value, name, device)
    shape = tuple(points.shape)
    if points.ndim < 2:
        points = points.reshape(1, -1) if points.numel() == dim else points.reshape(-1, 1)
    if dim is not None and points.shape[-1] != dim:
        raise ValueError(
            f"`{name}` has shape {shape}, but the measure and model have {dim} dimension(s). "
            f"Pass one row per point, of shape (n, {dim})."
        )
    return points


def as_values(value: Any, name: str, points: Tensor, *, finite: bool = True) -> Tensor:
    """Convert to one value per point, `(*batch, n)`, from a flat vector or a column."""
    values = as_tensor(value, name, points.device, finite=finite, dates=False)
    shape, count = tuple(values.shape), points.shape[-2]
    if shape[-2:] == (count, 1) and (count > 1 or values.ndim >= points.ndim):
        values = values.squeeze(-1)
    values = torch.atleast_1d(values)
    batches = zip(reversed(values.shape[:-1]), reversed(points.shape[:-2]), strict=False)
    if values.shape[-1] != count or any(a != b and 1 not in (a, b) for a, b in batches):
        raise ValueError(
            f"`{name}` has shape {shape}, but the points have shape {tuple(points.shape)}. "
            f"Pass one value per point, of shape ({count},) or ({count}, 1)."
        )
    return values


def as_vector(value: Any, name: str, *, finite: bool = True) -> Tensor:
    """Convert a number, a flat vector, a row or a column to shape `(k,)`."""
    vector = as_tensor(value, name, finite=finite)
    if vector.numel() == 0 or vector.numel() != max(vector.shape, default=1):
        raise ValueError(
            f"`{name}` must be a number or a vector, but has shape {tuple(vector.shape)}."
        )
    return vector.reshape(-1)


def as_matching_vectors(*, finite: bool = True, **values: Any) -> tuple[Tensor, ...]:
    """Convert the named values to vectors of one length on one device; numbers are repeated."""
    vectors = [as_vector(value, name, finite=finite) for name, value in values.items()]
    size = max(len(vector) for vector in vectors)
    if any(len(vector) not in (1, size) for vector in vectors):
        lengths = " and ".join(f"`{n}` has {len(v)}" for n, v in zip(values, vectors, strict=True))
        raise ValueError(f"Give one entry per dimension, or a single number: {lengths} entries.")
    device = next((v.device for v in vectors if v.device.type != "cpu"), vectors[0].device)
    return tuple(vector.to(device).expand(size) for vector in vectors)


def as_weights(value: Any, name: str, count: int) -> Tensor:
    """Convert to `count` non-negative weights that are not all zero."""
    weights = as_vector(value, name)
    if len(weights) != count or (weights < 0).any() or not weights.any():
        raise ValueError(f"`{name}` must be {count} non-negative numbers that are not all zero.")
    return weights


def as_count(value: Any, name: str, minimum: int = 1) -> int:
    """Check that a value is a whole number of at least `minimum`."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not hasattr(value, "__index__") or operator.index(value) < minimum:
        raise ValueError(f"`{name}` must be a whole number of at least {minimum}, not {value!r}.")
    return operator.index(value)


def check_level(level: float) -> None:
    """Refuse a bad probability for an interval."""
    if not 0 < level < 1:
        raise ValueError(f"`level` must lie between 0 and 1, such as 0.95, not {level}.")
