"""Refusing at once what cannot fit in memory."""

import psutil
import torch

_ALWAYS_FITS = 2**24


def check_memory(entries: int, device: torch.device, what: str, way_out: str) -> None:
    """Raise a `MemoryError` unless the device has room for this many float64 numbers."""
    if entries <= _ALWAYS_FITS:
        return
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
    else:
        free = psutil.virtual_memory().available
    if 8 * entries > free:
        raise MemoryError(
            f"{what} needs {8e-9 * entries:,.1f} GB, and the {device.type} has {1e-9 * free:,.1f} "
            f"GB free. {way_out}"
        )
