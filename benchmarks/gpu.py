"""The dense posterior and nested sampling on a GPU, beside a bare Cholesky and the CPU."""

import argparse
from functools import partial

import numpy as np
import torch

import gpytorch_bq as bq
from benchmarks.dense import ours, problem
from benchmarks.timing import header, row, side_by_side, timed


def cholesky(matrix):
    return torch.linalg.cholesky(matrix)[-1, -1].item()  # Reading an entry waits for the device.


def marginalize(count, device):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, count)
    y = np.sin(3 * x) + 0.1 * rng.normal(size=count)
    kernel = bq.kernels.SpectralMixtureKernel(2)
    model = bq.BQModel(torch.tensor(x, device=device), y, covar_module=kernel)
    return bq.marginalize(model, seed=0, progress=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dense", type=int, nargs="*", default=[1000, 10_000, 30_000])
    parser.add_argument("--nested", type=int, nargs="*", default=[90, 300])
    args = parser.parse_args()
    header("n", "posterior, ms", "Cholesky, ms", "ratio")
    for count in args.dense:
        x, y = (torch.tensor(part, device=args.device) for part in problem(count))
        matrix = torch.cdist(x, x).neg_().exp_()
        jobs = {"ours": partial(ours, x, y), "bare": partial(cholesky, matrix)}
        own, bare = side_by_side(jobs, rounds=3).values()
        row(count, 1e3 * own, 1e3 * bare, own / bare)
    header("n", "device", "seconds", "µs per likelihood", "log Z")
    for count in args.nested:
        for device in (args.device, "cpu"):
            marginal, seconds = timed(partial(marginalize, count, device))
            each = 1e6 * seconds / marginal.num_likelihood_calls
            row(count, device, seconds, each, f"{marginal.log_evidence:.1f}")


if __name__ == "__main__":
    main()
