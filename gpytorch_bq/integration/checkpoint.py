"""Evaluations on disk: a header line, and then one line of JSON for each."""

import json
import math
import os
from pathlib import Path

_FORMATS, _VERSION = ("gpytorch_bq evaluations", "gpytorch_bq log likelihoods"), 1

Record = tuple[list[float], float]


class Checkpoint:
    """A file to which evaluations are appended as they finish.

    Attributes:
        records: The points and values that the file held when it was opened.
    """

    def __init__(self, path: str | os.PathLike[str], dim: int, logarithms: bool) -> None:
        self._path, self._format = Path(path), _FORMATS[logarithms]
        content = self._path.read_bytes() if self._path.exists() else b""
        header = json.dumps({"format": self._format, "version": _VERSION, "dim": dim})
        self.records: list[Record] = []
        if header.encode().startswith(content):
            self._write(header + "\n", "w")
            return
        first, *lines, unfinished = content.split(b"\n") if b"\n" in content else (content, b"")
        self._check_header(first, dim)
        self.records = [self._parse(line, number, dim) for number, line in enumerate(lines, 2)]
        # A run that was killed in the middle of a line has not finished writing that evaluation.
        os.truncate(self._path, len(content) - len(unfinished))

    def _check_header(self, line: bytes, dim: int) -> None:
        try:
            header = json.loads(line)
            ours = header["format"] == self._format
        except (ValueError, TypeError, KeyError):
            ours = False
        if not ours:
            raise ValueError(f"`checkpoint` {self._path} is some other file. Choose another path.")
        if header["version"] > _VERSION:
            raise ValueError(f"`checkpoint` {self._path} needs a newer version of gpytorch_bq.")
        if header["dim"] != dim:
            raise ValueError(
                f"`checkpoint` {self._path} has points in {header['dim']} dimension(s), but the "
                f"measure has {dim}. Choose another path."
            )

    def _parse(self, line: bytes, number: int, dim: int) -> Record:
        try:
            record = json.loads(line)
            if len(record["x"]) == dim:
                return [float(entry) for entry in record["x"]], float(record["y"])
        except (ValueError, TypeError, KeyError):
            pass
        raise ValueError(
            f"Line {number} of `checkpoint` {self._path} is damaged. Delete that line."
        )

    def append(self, records: list[Record]) -> None:
        """Return once these are on the disk. JSON has no number for −inf, so that is a string."""
        rows = ({"x": x, "y": y if math.isfinite(y) else str(y)} for x, y in records)
        self._write("".join(json.dumps(row) + "\n" for row in rows), "a")

    def _write(self, text: str, mode: str) -> None:
        with self._path.open(mode, encoding="utf-8", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
