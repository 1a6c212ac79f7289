"""Each stock kernel's two integrals on a box, beside its Gram matrix and Cholesky; n = 1,000."""

from functools import partial

import torch
from gpytorch import kernels

import gpytorch_bq as bq
from benchmarks.timing import header, row, side_by_side

COUNT, DIM = 1000, 5


def cases():
    ard = {"ard_num_dims": DIM}
    for nu in (0.5, 1.5, 2.5):
        yield f"Matérn {nu}", kernels.MaternKernel(nu, **ard), DIM
    yield "RBF", kernels.RBFKernel(**ard), DIM
    yield "RQ", kernels.RQKernel(**ard), DIM
    yield "Periodic", kernels.PeriodicKernel(**ard), DIM
    yield "RBF × Periodic", kernels.RBFKernel(**ard) * kernels.PeriodicKernel(**ard), DIM
    yield "SpectralMixture, 4", kernels.SpectralMixtureKernel(4, DIM), DIM
    yield "SpectralDelta, 128", kernels.SpectralDeltaKernel(DIM), DIM
    yield "RFF, 128", kernels.RFFKernel(128, DIM), DIM
    yield "RFF, 2048", kernels.RFFKernel(2048, DIM), DIM
    yield "Linear", kernels.LinearKernel(), DIM
    yield "Polynomial, 4", kernels.PolynomialKernel(4), DIM
    yield "Constant", kernels.ConstantKernel(), DIM
    yield "Cosine, d = 1", kernels.CosineKernel(), 1
    yield "PiecewisePolynomial, d = 1", kernels.PiecewisePolynomialKernel(), 1


def integrals(kernel, x, box):
    return bq.integrate_once(kernel, x, box), bq.integrate_twice(kernel, box)


def factorization(kernel, x):
    matrix = kernel(x).to_dense().contiguous()
    matrix.diagonal().add_(1)
    return torch.linalg.cholesky(matrix)


@torch.no_grad()
def main():
    torch.manual_seed(0)
    header(
        "kernel", "integrals, ms", "with nodes outside, ms", "Gram and Cholesky, ms", "worst ratio"
    )
    for name, kernel, dim in cases():
        x = torch.rand(COUNT, dim, dtype=torch.float64)
        jobs = {
            "inside": partial(integrals, kernel.double(), x, bq.Box([0] * dim, 1)),
            "outside": partial(integrals, kernel, x, bq.Box([0.2] * dim, 0.7)),
            "bare": partial(factorization, kernel, x),
        }
        inside, outside, bare = side_by_side(jobs, rounds=3, seconds=0.1).values()
        row(name, 1e3 * inside, 1e3 * outside, 1e3 * bare, max(inside, outside) / bare)


if __name__ == "__main__":
    main()
