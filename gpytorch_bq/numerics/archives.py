"""NumPy archives that are written whole or not at all, and are checked as they are read."""

import io
import os
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np


def write_archive(path: Path, arrays: Mapping[str, Any]) -> None:
    """Replace the file, atomically."""
    partial = path.with_name(f"{path.name[:64]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as file:
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_archive(path: Path) -> dict[str, np.ndarray]:
    """Every array, after its checksum has passed. Nothing is unpickled."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return {
                    name.removesuffix(".npy"): np.lib.format.read_array(
                        io.BytesIO(archive.read(name)), allow_pickle=False
                    )
                    for name in archive.namelist()
                }
        except MemoryError:
            raise
        except Exception as error:  # Damage shows as any of half a dozen kinds.
            raise damaged(path) from error


def damaged(path: Path) -> ValueError:
    """The error for a file that does not hold what it should."""
    return ValueError(f"{path} is damaged or some other file.")
