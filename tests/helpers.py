"""Builders and oracles. The oracles use a kernel's `forward` and SciPy, never our integrals."""

import itertools
from contextlib import contextmanager

import distributed
import gpytorch
import numpy as np
import torch
from scipy import stats

import gpytorch_bq as bq


def tensor(values):
    return torch.as_tensor(np.asarray(values, dtype=float))


def make(kernel, **values):
    """The kernel, or any module, in float64 with these hyperparameters."""
    kernel = kernel.double()
    for name, value in values.items():
        setattr(kernel, name, tensor(value))
    return kernel


def scaled(kernel, outputscale):
    return make(gpytorch.kernels.ScaleKernel(kernel), outputscale=outputscale)


def spectral(weights, means, scales, cls=bq.kernels.SpectralMixtureKernel, **kwargs):
    means, scales = (tensor(v).reshape(len(weights), 1, -1) for v in (means, scales))
    kernel = cls(num_mixtures=len(weights), ard_num_dims=means.shape[-1], **kwargs)
    return make(kernel, mixture_weights=weights, mixture_means=means, mixture_scales=scales)


def assert_close(found, expected, rtol=1e-10, atol=0.0):
    found, expected = (torch.as_tensor(v, dtype=torch.float64).detach() for v in (found, expected))
    torch.testing.assert_close(found, expected, rtol=rtol, atol=atol)


def line_rule(lower, upper, kinks=(), pieces=12, grading=(), order=10):
    """Composite Gauss-Legendre, with edges at the kinks and at these distances around them."""
    near = [k + sign * step for k in kinks for step in (0, *grading) for sign in (-1, 1)]
    edges = np.unique(np.clip([*np.linspace(lower, upper, pieces + 1), *near], lower, upper))
    nodes, weights = np.polynomial.legendre.leggauss(order)
    half = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + half * (nodes + 1)).ravel(), (half * weights).ravel()


def tensor_rule(rules):
    """The product of rules, each with nodes `(n,)` or `(n, d)`."""
    index = np.indices([len(weights) for _, weights in rules]).reshape(len(rules), -1)
    nodes = np.column_stack([rule[0][i] for rule, i in zip(rules, index, strict=True)])
    return nodes, np.prod([rule[1][i] for rule, i in zip(rules, index, strict=True)], axis=0)


def rule(measure, kinks=None, **options):
    """Nodes and weights for a measure; `kinks` lists places for each coordinate."""
    kinks = [()] * measure.dim if kinks is None else kinks
    if isinstance(measure, bq.Empirical):
        return measure.points.numpy(), measure.weights.numpy()
    if isinstance(measure, bq.Mixture):
        rules = [rule(m, kinks, **options) for m in measure.measures]
        shares = (measure.probabilities * measure.mass).tolist()
        weights = [s * w / w.sum() for s, (_, w) in zip(shares, rules, strict=True)]
        return np.concatenate([x for x, _ in rules]), np.concatenate(weights)
    if isinstance(measure, bq.Product):
        each = iter(kinks)
        return tensor_rule(
            [rule(m, list(itertools.islice(each, m.dim)), **options) for m in measure.measures]
        )
    if isinstance(measure, bq.Box):
        lower, upper = measure.lower.numpy(), measure.upper.numpy()
    else:
        mean, stddev = measure.mean.numpy(), measure.variance.sqrt().numpy()
        lower, upper = mean - 8 * stddev, mean + 8 * stddev
        if isinstance(measure, bq.TruncatedGaussian):
            lower, upper = (
                np.maximum(lower, measure.lower.numpy()),
                np.minimum(upper, measure.upper.numpy()),
            )
    x, weights = tensor_rule(
        [line_rule(*e, **options) for e in zip(lower, upper, kinks, strict=True)]
    )
    if isinstance(measure, bq.Box):
        return x, weights / (weights.sum() if measure.normalize else 1)
    covariance = measure.covariance if isinstance(measure, bq.Gaussian) else measure.variance.diag()
    weights = weights * stats.multivariate_normal(mean, covariance.numpy()).pdf(x)
    return x, weights / weights.sum()


@torch.no_grad()
def integrate_posterior(predict, measure, order=10, **options):
    """The mean and variance of the integral, from a model's own joint predictive distribution."""
    # Two different rules keep any white noise on the diagonal out of the variance.
    (x1, w1), (x2, w2) = (map(tensor, rule(measure, order=order + i, **options)) for i in (0, 1))
    normal = predict(torch.cat([x1, x2]))
    between = normal.covariance_matrix[..., : len(x1), len(x1) :]
    return normal.mean[..., : len(x1)] @ w1, between @ w2 @ w1


@contextmanager
def local_cluster():
    """A client of two Dask worker processes on loopback."""
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=2, **options) as cluster,
        cluster.get_client() as client,
    ):
        yield client
