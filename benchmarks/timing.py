"""Timing, tables and the command line."""

import argparse
import statistics
import time
import warnings


def timed(job):
    """The job's result, and the seconds that it took."""
    start = time.perf_counter()
    result = job()
    return result, time.perf_counter() - start


def side_by_side(jobs, rounds=5, seconds=0.2):
    """Each job's median time. The jobs take turns, so that a noisy machine slows all alike."""
    times = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            deadline = time.perf_counter() + seconds
            times[name].append(timed(job)[1])
            while time.perf_counter() < deadline:
                times[name].append(timed(job)[1])
    return {name: statistics.median(values) for name, values in times.items()}


def row(*cells):
    """Print one line of a Markdown table."""
    texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def header(*names):
    """Start a Markdown table."""
    print()
    row(*names)
    print("|---" * len(names) + "|")


def run_on_seeds(description, parts, first_seed):
    """A command line for functions that each take a range of seeds."""
    parts = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--first-seed", type=int, default=first_seed, help="lower ones tuned it")
    parser.add_argument("--draws", type=int, default=20)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in args.parts:
        parts[name](range(args.first_seed, args.first_seed + args.draws))
