"""How the integral's posterior standard deviation falls with the number of nodes, by design."""

import argparse
from functools import partial

import gpytorch
import matplotlib.pyplot as plt
import numpy as np

import gpytorch_bq as bq


def main(path, counts=(4, 8, 16, 32, 64, 128)):
    square, kernel = bq.Box([0, 0], [1, 1]), bq.kernels.MaternKernel(2.5).requires_grad_(False)
    kernel.lengthscale = 0.4
    designs = {
        "Monte Carlo": bq.designs.monte_carlo,
        "Sobol": bq.designs.sobol,
        "determinantal": partial(bq.designs.determinantal, kernel),
        "herding": partial(bq.designs.herding, kernel),
        "greedy": partial(bq.designs.greedy_variance, kernel),
        "jointly optimized": partial(bq.designs.minimum_variance, kernel),
    }

    def stddev(x):
        """With a fixed kernel it does not depend on the values."""
        mean = gpytorch.means.ZeroMean()
        model = bq.BQModel(
            x, 0 * x[:, 0], measure=square, covar_module=kernel, mean_module=mean, noise=0
        )
        return model.integral_posterior().stddev.item()

    figure, axes = plt.subplots(layout="constrained")
    curves = {}
    for name, design in designs.items():
        curves[name] = [
            np.median([stddev(design(square, n, seed)) for seed in range(3)]) for n in counts
        ]
        axes.loglog(counts, curves[name], "o-", label=name)
    axes.set(
        xlabel="nodes", ylabel="posterior standard deviation", title="Matérn 5/2 on the unit square"
    )
    axes.legend(frameon=False)
    figure.savefig(path, dpi=130)
    return curves


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="designs.png", help="where to save the plot")
    main(parser.parse_args().output)
