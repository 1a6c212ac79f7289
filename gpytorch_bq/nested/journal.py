"""A checkpoint of one run: the queues of new points that it has made, in order.

A run is a function of its seed and those queues, so it resumes by replaying them. The file is a
NumPy archive, and holds no code.
"""

import time
from pathlib import Path

import numpy as np

from gpytorch_bq.numerics.archives import damaged, read_archive, write_archive

_VERSION = 1
_SECONDS_BETWEEN_SAVES = 10

Queue = tuple[np.ndarray, np.ndarray, np.ndarray]


class Journal:
    """Remembers queues, in memory and at `path` if there is one.

    Attributes:
        seed: The stored run's seed, or else the given one.
    """

    def __init__(self, path: Path | None, seed: int) -> None:
        self._path, self.seed, self._saved = path, seed, time.monotonic()
        self._opening: np.ndarray | None = None
        self._thresholds: list[float] = []
        self._queues: list[Queue] = []
        self._position = 0
        if path is not None and path.exists():
            self._load(path)

    def _load(self, path: Path) -> None:
        stored = read_archive(path)
        try:
            if stored["version"] > _VERSION:
                raise RuntimeError(f"`checkpoint` {path} needs a newer version of gpytorch_bq.")
            self.seed, self._opening = int(stored["seed"]), stored["opening"]
            self._thresholds = stored["thresholds"].tolist()
            ends = stored["sizes"].cumsum()[:-1]
            parts = (np.split(stored[name], ends) for name in ("u", "log_likelihoods", "calls"))
            self._queues = list(zip(*parts, strict=True))
        except KeyError as error:
            raise damaged(path) from error

    def check_opening(self, log_likelihoods: np.ndarray) -> None:
        """The first live points' likelihoods identify the model, its data and its priors."""
        stored, self._opening = self._opening, log_likelihoods.copy()
        if stored is not None and not (
            stored.shape == log_likelihoods.shape
            and np.isclose(stored, log_likelihoods, rtol=1e-6).mean() > 0.8
        ):
            raise ValueError(
                f"`checkpoint` {self._path} is of another model, data, prior or `nlive`. "
                "Choose another folder."
            )

    def replay(self, threshold: float, count: int) -> Queue | None:
        """The next stored queue. Once the run departs from the stored one, the rest is dropped."""
        i = self._position
        if i < len(self._queues) and len(self._queues[i][0]) == count:
            stored = self._thresholds[i]
            if stored == threshold or abs(stored - threshold) < 1e-6 * abs(threshold):
                self._position += 1
                return self._queues[i]
        del self._thresholds[i:], self._queues[i:]
        return None

    def append(self, threshold: float, queue: Queue) -> None:
        """Remember a new queue, and save now and then."""
        self._thresholds.append(threshold)
        self._queues.append(queue)
        self._position += 1
        if time.monotonic() - self._saved > _SECONDS_BETWEEN_SAVES:
            self.save()

    def save(self) -> None:
        """Replace the file, atomically."""
        if self._path is None or self._opening is None or not self._queues:
            return
        u, log_likelihoods, calls = map(np.concatenate, zip(*self._queues, strict=True))
        arrays = {
            "version": _VERSION,
            "seed": self.seed,
            "opening": self._opening,
            "thresholds": self._thresholds[: len(self._queues)],
            "sizes": [len(queue[0]) for queue in self._queues],
            "u": u,
            "log_likelihoods": log_likelihoods,
            "calls": calls,
        }
        write_archive(self._path, arrays)
        self._saved = time.monotonic()
