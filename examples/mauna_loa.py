"""The average CO2 over two withheld years at Mauna Loa, with an error bar.

The data are the weekly measurements of C. D. Keeling and T. P. Whorf (Scripps Institution of
Oceanography), as statsmodels ships them.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import statsmodels.datasets
import torch

import gpytorch_bq as bq

FIRST, LAST = 1980, 1990
GAP = 1985, 1987


def monthly_co2():
    """The middle of each month, in years, and the month's mean in ppm."""
    weekly = statsmodels.datasets.co2.load_pandas().data["co2"]
    monthly = weekly[str(FIRST) : str(LAST - 1)].resample("MS").mean().dropna()
    return (monthly.index.year + (monthly.index.month - 0.5) / 12).to_numpy(), monthly.to_numpy()


def plot(marginal, posteriors, years, ppm, withheld, path):
    figure, (fit, density) = plt.subplots(
        1, 2, figsize=(12, 4.2), width_ratios=[2, 1], layout="constrained"
    )
    grid = np.linspace(FIRST, LAST, 600)
    prediction = marginal.predictive(grid)
    fit.axvspan(*GAP, color="0.94")
    fit.fill_between(grid, *prediction.interval(0.95), alpha=0.3, label="95% band")
    fit.plot(grid, prediction.mean, linewidth=1, label="marginalized fit")
    fit.plot(years[~withheld], ppm[~withheld], "k.", markersize=4, label="training months")
    fit.plot(years[withheld], ppm[withheld], "C3x", markersize=4, label="withheld months")
    fit.set(xlabel="year", ylabel="CO$_2$ (ppm)", title="Mauna Loa, spectral mixture")
    fit.legend(frameon=False)
    ends = torch.tensor([posterior.interval(0.999) for posterior in posteriors.values()])
    values = np.linspace(ends.min().item(), ends.max().item(), 400)
    for name, posterior in posteriors.items():
        density.plot(values, posterior.log_prob(values).exp(), label=name)
    density.axvline(ppm[withheld].mean(), color="C3", linestyle="--", label="withheld mean")
    density.set(
        xlabel="CO$_2$ (ppm)", ylabel="density", title=f"Average of {GAP[0]} and {GAP[1] - 1}"
    )
    density.set_ylim(0, 1.3 * density.get_ylim()[1])
    density.legend(frameon=False)
    figure.savefig(path, dpi=130)


def main(path, **options):
    years, ppm = monthly_co2()
    withheld = (years > GAP[0]) & (years < GAP[1])
    model = bq.BQModel(
        years[~withheld],
        ppm[~withheld],
        measure=bq.Box(*GAP, normalize=True),
        covar_module=bq.kernels.SpectralMixtureKernel(num_mixtures=4),
    )
    marginal = bq.marginalize(model, seed=0, **options)
    model.fit().requires_grad_(False)
    posteriors = {
        "marginalized": marginal.integral_posterior(),
        "ML-II": model.integral_posterior(),
    }

    print(f"\nAverage CO2 of {GAP[0]} and {GAP[1] - 1}, in ppm, with 95% intervals")
    for name, posterior in posteriors.items():
        lower, upper = posterior.interval(0.95)
        print(f"  {name:<14}{posterior.mean:.2f}  [{lower:.2f}, {upper:.2f}]")
    print(f"  {'withheld data':<14}{ppm[withheld].mean():.2f}")
    print(
        f"log Z = {marginal.log_evidence:.1f} ± {marginal.log_evidence_error:.1f}, "
        f"from {marginal.num_likelihood_calls:,} likelihoods"
    )
    plot(marginal, posteriors, years, ppm, withheld, path)
    print(f"Saved {path}")
    return posteriors, ppm[withheld].mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="mauna_loa.png", help="where to save the plot")
    main(parser.parse_args().output)
