"""From arrays to the integral's mean and variance: RBF, d = 5, fixed hyperparameters."""

import multiprocessing
import resource
from functools import partial

import gpytorch
import numpy as np
import torch

import gpytorch_bq as bq
from benchmarks.timing import header, row, side_by_side

DIM, LENGTHSCALE, NOISE = 5, 0.5, 1e-6


def problem(count):
    x = np.random.default_rng(0).random((count, DIM))
    return x, np.sin(x.sum(1))


def ours(x, y):
    kernel = bq.kernels.RBFKernel().double()
    kernel.lengthscale = LENGTHSCALE
    box, mean = bq.Box([0] * DIM, 1), gpytorch.means.ZeroMean()
    model = bq.BQModel(x, y, measure=box, covar_module=kernel, mean_module=mean, noise=NOISE)
    posterior = model.integral_posterior()
    return posterior.mean.item(), posterior.variance.item()


def peak_matrices(count):
    """How far one posterior raises the process's peak memory, in n × n matrices."""
    ours(*problem(300))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    ours(*problem(count))
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / (8 * count**2)


def main():
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        print(f"Peak memory at n = 4,000: {pool.apply(peak_matrices, [4000]):.2f} matrices")
    from benchmarks.peers import emukit_model  # noqa: PLC0415 (the other benchmarks need no peer)

    def emukit(x, y):
        return emukit_model(x, y, LENGTHSCALE, NOISE).integrate()

    header("n", "ours, ms", "Emukit, ms", "Cholesky, ms", "Emukit / ours", "ours / Cholesky")
    for count in (30, 100, 300, 1000, 2000, 4000):
        x, y = problem(count)
        np.testing.assert_allclose(ours(x, y), emukit(x, y), rtol=0.02)
        matrix = (-torch.cdist(*[torch.tensor(x)] * 2)).exp()
        jobs = {"ours": partial(ours, x, y), "emukit": partial(emukit, x, y)}
        times = side_by_side(
            jobs | {"cholesky": partial(torch.linalg.cholesky, matrix)}, seconds=0.5
        )
        own, peer, bare = times.values()
        row(count, 1e3 * own, round(1e3 * peer, 1), 1e3 * bare, peer / own, own / bare)


if __name__ == "__main__":
    main()
