"""Whole nested-sampling runs of a spectral mixture, against stock dynesty with two likelihoods.

All three have the published priors, a zero mean, and the same live points, slices and stopping
rule. Stock samplers that `--whole` leaves out are estimated instead: their time per likelihood on
our run's points, times the calls of a whole stock run, or else five calls per slice.
"""

import argparse
from functools import partial

import dynesty
import gpytorch
import numpy as np
import torch
from scipy import linalg, special

import gpytorch_bq as bq
from benchmarks.timing import header, row, timed
from gpytorch_bq.numerics.scales import resolvable_cycles

NLIVE, DLOGZ = 100, 0.5


def problem(count, regular):
    rng = np.random.default_rng(0)
    x = np.linspace(0, 1, count) if regular else np.r_[0, np.sort(rng.random(count - 2)), 1]
    y = np.sin(30 * x) + 0.5 * np.sin(70 * x) + x + 0.2 * rng.normal(size=count)
    return x, (y - y.mean()) / y.std()


def published_prior(highest, u):
    weights, means, scales = u[:-1].reshape(3, -1)
    slow = np.exp(7 * special.ndtri(1.5 * np.minimum(means, 1 / 3)))
    means = np.where(means < 1 / 3, slow, 1 + (highest - 1) * (1.5 * means - 0.5))
    noise = np.exp(3 * special.ndtri(u[-1:]) - 2)
    return np.concatenate([np.exp(17 * weights - 10), means, np.exp(15 * scales - 10), noise])


def numpy_likelihood(x, y):
    lags = 2 * np.pi * (x[:, None] - x)
    squares = -(lags**2) / 2

    def log_likelihood(values):
        matrix = values[-1] * np.eye(len(x))
        for weight, mean, scale in values[:-1].reshape(3, -1).T:
            matrix += weight * np.exp(scale**2 * squares) * np.cos(mean * lags)
        root, info = linalg.lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
        if info:
            return -np.inf
        residual = linalg.lapack.dtrtrs(root, y, lower=True)[0]
        return (
            -(residual @ residual + len(y) * np.log(2 * np.pi)) / 2 - np.log(root.diagonal()).sum()
        )

    return log_likelihood


class Stock(gpytorch.models.ExactGP):
    def __init__(self, x, y, components):
        positive = gpytorch.constraints.Positive()
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood(noise_constraint=positive))
        self.mean_module = gpytorch.means.ZeroMean()
        self.covar_module = gpytorch.kernels.SpectralMixtureKernel(components)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def gpytorch_likelihood(x, y, components):
    x, y = torch.tensor(x), torch.tensor(y)
    model = Stock(x, y, components).double().requires_grad_(False)
    kernel = model.covar_module

    def log_likelihood(values):
        values = torch.tensor(values)
        kernel.mixture_weights, kernel.mixture_means, kernel.mixture_scales = values[:-1].reshape(
            3, -1
        )
        model.likelihood.noise = values[-1:]
        return model.likelihood(model(x)).log_prob(y).item()

    return log_likelihood


def stock_run(log_likelihood, x, components, seed):
    transform = partial(published_prior, resolvable_cycles(torch.tensor(x)[:, None]).item())
    rstate = np.random.default_rng(seed)
    size = 3 * components + 1
    sampler = dynesty.NestedSampler(
        log_likelihood, transform, size, NLIVE, sample="rslice", rstate=rstate
    )
    sampler.run_nested(dlogz=DLOGZ, print_progress=False)
    return sampler.results


def our_runs(x, y, components, seed, runs):
    kernel, mean = bq.kernels.SpectralMixtureKernel(components), gpytorch.means.ZeroMean()
    model = bq.BQModel(x, y, covar_module=kernel, mean_module=mean)
    options = {"priors": "published", "nlive": NLIVE, "dlogz": DLOGZ, "progress": False}
    return bq.marginalize(model, seed=seed, runs=runs, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=["90,3,scattered", "90,3,regular"])
    parser.add_argument("--whole", nargs="*", default=["NumPy", "GPyTorch"])
    args = parser.parse_args()
    header(
        "n, Q, inputs",
        "sampler",
        "seconds",
        "likelihoods",
        "log Z",
        "over ours alone",
        "over ours, of two",
    )
    for case in args.cases:
        count, components, inputs = (
            int(part) if part.isdigit() else part for part in case.split(",")
        )
        x, y = problem(count, inputs == "regular")
        one, alone = timed(partial(our_runs, x, y, components, 0, 1))
        two, together = timed(partial(our_runs, x, y, components, 1, 2))
        row(
            case,
            "ours, one run",
            alone,
            one.num_likelihood_calls,
            f"{one.log_evidence:.1f}",
            "",
            "",
        )
        row(
            case,
            "ours, each of two",
            together / 2,
            two.num_likelihood_calls // 2,
            f"{two.log_evidence:.1f}",
            "",
            "",
        )
        peers = {"NumPy": numpy_likelihood(x, y), "GPyTorch": gpytorch_likelihood(x, y, components)}
        calls = 5 * (3 * components + 4) * one.results.niter
        for name, log_likelihood in peers.items():
            if name in args.whole:
                results, seconds = timed(partial(stock_run, log_likelihood, x, components, 0))
                calls, evidence = results.ncall.sum(), f"{results.logz[-1]:.1f}"
            else:
                points = np.roll(one.results.samples[:: one.results.niter // 300], -1, 1)
                seconds = timed(partial(list, map(log_likelihood, points)))[1] * calls / len(points)
                evidence = "estimated"
            row(
                case,
                name,
                f"{seconds:.0f}",
                calls,
                evidence,
                seconds / alone,
                2 * seconds / together,
            )


if __name__ == "__main__":
    main()
