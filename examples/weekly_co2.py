"""Marginalize a model of all 2,225 weekly CO2 values, by the Kalman solver.

The data are the measurements of C. D. Keeling and T. P. Whorf (Scripps Institution of Oceanography)
at Mauna Loa, as statsmodels ships them. Their gaps of 1964 are to be filled in.
"""

import gpytorch
import numpy as np
import statsmodels.datasets
from gpytorch.kernels import ScaleKernel

import gpytorch_bq as bq


def cycle(years):
    """A cosine of a known period, whose phase and size drift."""
    cosine = gpytorch.kernels.CosineKernel().double().requires_grad_(False)
    cosine.period_length = years / 2  # GPyTorch's cosine repeats after twice this.
    return ScaleKernel(bq.kernels.MaternKernel(0.5) * cosine)


def build(solver="auto"):
    weekly = statsmodels.datasets.co2.load_pandas().data["co2"].dropna()
    years = 1970 + (weekly.index - np.datetime64("1970")) / np.timedelta64(1, "D") / 365.2425
    trend, weather = (ScaleKernel(bq.kernels.MaternKernel(nu)) for nu in (1.5, 0.5))
    kernel = trend + cycle(1) + cycle(1 / 2) + weather
    measure = bq.Box(1964, 1965, normalize=True)
    return bq.BQModel(years, weekly, measure=measure, covar_module=kernel, solver=solver)


def main(nlive=30, dlogz=0.5):
    options = {"runs": 2, "nlive": nlive, "slices": 4, "dlogz": dlogz, "num_samples": 32}
    marginal = bq.marginalize(build(), seed=0, **options)
    posterior = marginal.integral_posterior()
    lower, upper = posterior.interval(0.95)
    print(f"\n{marginal}, from {marginal.num_likelihood_calls:,} likelihoods")
    print(f"The average of 1964: {posterior.mean:.2f} ppm, in [{lower:.2f}, {upper:.2f}]")
    return posterior


if __name__ == "__main__":
    main()
