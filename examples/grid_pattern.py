"""Marginalize a separable spectral mixture on a 64 × 64 pattern, by the Kronecker solver."""

import numpy as np
import torch

import gpytorch_bq as bq


def pattern(x):
    return (2 * x).cos().prod(-1) * x.prod(-1).abs().sqrt()


def grid(side, reach):
    axis = torch.linspace(-reach, reach, side, dtype=torch.float64)
    return torch.cartesian_prod(axis, axis)


def build(solver="auto", side=64):
    x = grid(side, 6)
    y = pattern(x) + torch.from_numpy(np.random.default_rng(0).normal(0, 0.2, len(x)))
    kernel = bq.kernels.SeparableSpectralMixtureKernel(num_mixtures=2, ard_num_dims=2)
    return bq.BQModel(x, y, measure=bq.Box([0, 0], 7), covar_module=kernel, solver=solver)


def main(side=64, nlive=40):
    marginal = bq.marginalize(
        build(side=side), seed=0, runs=2, nlive=nlive, slices=6, num_samples=128
    )
    x = grid(20, 8)
    nlpd = -marginal.predictive(x).log_prob(pattern(x)).mean()
    line = torch.linspace(0, 7, 100_001, dtype=torch.float64)
    truth = torch.trapezoid(pattern(line[:, None]), line) ** 2
    posterior = marginal.integral_posterior()
    print(f"\n{marginal}, from {marginal.num_likelihood_calls:,} likelihoods")
    print(f"NLPD on [−8, 8]², a third beyond the data: {nlpd:.2f}")
    print(f"Over [0, 7]²: {posterior}; the truth is {truth:.3f}")
    return posterior, truth


if __name__ == "__main__":
    main()
