"""The lag table and the Schur recursion against the plain dense solver."""

import pytest
import torch

import gpytorch_bq as bq
from gpytorch_bq.integrals.decompose import decompose
from gpytorch_bq.solvers import DenseSolver, ToeplitzSolver, for_any_kernel
from tests.helpers import assert_close

STEPS = torch.arange(90, dtype=torch.float64)[:, None]
NODES = {
    "regular": (STEPS / 9, ToeplitzSolver),
    "months": (1949 + STEPS / 12, ToeplitzSolver),
    "falling": (-STEPS[:65] / 7, ToeplitzSolver),
    "nearly regular": (STEPS / 9 + 1e-7 * (STEPS % 2), DenseSolver),
    "gaps and repeats": (STEPS[STEPS % 7 > 1].clamp_max(80)[:, None] / 9, DenseSolver),
    "plane": (torch.cartesian_prod(STEPS[:7, 0], STEPS[:9, 0] / 3), DenseSolver),
}


@pytest.mark.parametrize("name", NODES)
@torch.no_grad()
def test_against_the_dense_solver(name):
    x, cls = NODES[name]
    kernel = bq.kernels.SpectralMixtureKernel(2, x.shape[1], batch_shape=torch.Size([40])).double()
    for parameter in kernel.parameters():
        parameter.normal_(-1, 1)
    covariance, noise = decompose(kernel, x.shape[1]), torch.logspace(-4, 0, 40).double()[:, None]
    solver, columns = for_any_kernel(x), torch.randn(len(x), 2).double()
    assert type(solver) is cls
    found, expected = (s.factorize(covariance, noise) for s in (solver, DenseSolver(x)))
    assert_close(found.whiten(columns), expected.whiten(columns), atol=1e-5)
    assert_close(found.logdet, expected.logdet, atol=1e-6)
    assert not found.failed.any()
    assert_close(found.whiten_transposed(columns), expected.whiten_transposed(columns), atol=1e-5)


@torch.no_grad()
def test_a_singular_member_gets_more_jitter():
    kernel = bq.kernels.RBFKernel(batch_shape=torch.Size([40])).double()
    noise = torch.full((40, 1), -3e-12, dtype=torch.float64)
    factor = ToeplitzSolver(STEPS / 90).factorize(decompose(kernel, 1), noise)
    assert factor.whiten(STEPS).isfinite().all()
    assert factor.logdet.isfinite().all()
