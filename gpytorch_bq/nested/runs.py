"""Independent runs, in threads or on an executor, and their merger."""

import math
import statistics
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from pathlib import Path

import torch
from dynesty.utils import merge_runs
from tqdm.auto import tqdm

from gpytorch_bq.nested.run import Run, Settings, run_nested
from gpytorch_bq.nested.target import HyperparameterTarget
from gpytorch_bq.numerics.tiling import one_thread_if


def run_all(
    target: HyperparameterTarget,
    settings: Settings,
    seeds: Sequence[int],
    folder: Path | None,
    executor: Executor | None,
    progress: bool,
) -> list[Run]:
    """One run for each seed, in their order."""
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
    paths = [folder and folder / f"run-{i}.npz" for i in range(len(seeds))]
    abandoned = threading.Event()
    bar = tqdm(desc="Nested sampling", unit=" likelihoods", unit_scale=True, disable=not progress)

    def report(count: int) -> None:
        if abandoned.is_set():
            raise CancelledError
        bar.update(count)

    with ExitStack() as stack:
        stack.enter_context(bar)
        local = executor is None
        if executor is None:
            # Small factorizations do not share cores well, but whole runs do. Where a likelihood
            # is so light that the time goes to Python, any second thread only gets in the way.
            stack.enter_context(one_thread_if(target.batch_size >= 60))
            cores = torch.get_num_threads()
            workers = min(cores, len(seeds))
            pool = ThreadPoolExecutor(workers, "", torch.set_num_threads, (cores // workers,))
            executor = stack.enter_context(pool)
        stack.callback(abandoned.set)
        futures = [
            executor.submit(run_nested, target, settings, seed, path, report if local else None)
            for seed, path in zip(seeds, paths, strict=True)
        ]
        for future in futures:
            stack.callback(future.cancel)
        for done, future in enumerate(as_completed(futures), 1):
            run = future.result()
            bar.set_postfix_str(f"run {done} of {len(seeds)}: log Z = {run.results.logz[-1]:.1f}")
            bar.update(0 if local else run.calls)
        return [future.result() for future in futures]


def merged(runs: Sequence[Run]) -> tuple[Run, float]:
    """The runs as one, and the standard error of its log Z.

    dynesty's error covers only the statistics of shrinkage. Runs also differ in which peaks they
    find, and only their scatter shows that.
    """
    if len(runs) == 1:
        return runs[0], float(runs[0].results.logzerr[-1])
    results = merge_runs([run.results for run in runs], print_progress=False)
    scatter = statistics.stdev(float(run.results.logz[-1]) for run in runs) / math.sqrt(len(runs))
    whole = Run(results, sum(run.calls for run in runs), sum(run.failures for run in runs))
    return whole, max(float(results.logzerr[-1]), scatter)
