"""Five classical rules as Bayesian posterior means, each with its error bar."""

import math

import numpy as np

import gpytorch_bq as bq


def main(count=9):
    grid, on_interval = np.linspace(-1, 1, count), math.e - 1 / math.e
    cases = {
        "trapezoid": (bq.rules.trapezoid(grid), on_interval),
        "cubic spline": (bq.rules.cubic_spline(grid), on_interval),
        "Clenshaw-Curtis": (bq.rules.clenshaw_curtis(count), on_interval),
        "Gauss-Legendre": (bq.rules.gauss_legendre(count), on_interval),
        "Gauss-Hermite": (bq.rules.gauss_hermite(count), math.sqrt(math.e)),
    }
    print(f"exp(x) at {count} nodes: over [-1, 1], or for Gauss-Hermite under N(0, 1)")
    print(f"{'rule':<17}{'estimate':>14}{'error':>10}{'stddev':>10}")
    scores = []
    for name, (rule, exact) in cases.items():
        posterior = rule.posterior(rule.nodes.exp())
        error = abs(posterior.mean - exact)
        print(f"{name:<17}{posterior.mean:>14.10f}{error:>10.1e}{posterior.stddev:>10.1e}")
        scores.append(error / posterior.stddev)
    return scores


if __name__ == "__main__":
    main()
