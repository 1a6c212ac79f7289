"""Hyperparameters from Pyro's NUTS, in the same mixture that nested sampling gives."""

import gpytorch
import pyro
import torch
from gpytorch.priors import LogNormalPrior

import gpytorch_bq as bq


def main(samples=200):
    pyro.set_rng_seed(0)
    x = torch.rand(15, dtype=torch.float64)
    y = (6 * x).sin() + 0.1 * torch.randn_like(x)
    base = gpytorch.kernels.RBFKernel(lengthscale_prior=LogNormalPrior(-1.0, 1.0))
    model = bq.BQModel(
        x,
        y,
        gpytorch.likelihoods.GaussianLikelihood(
            LogNormalPrior(-4.0, 1.0), gpytorch.constraints.Positive()
        ),
        measure=bq.Box(0, 1),
        covar_module=gpytorch.kernels.ScaleKernel(base, LogNormalPrior(0.0, 1.0)),
        mean_module=gpytorch.means.ZeroMean(),
    )

    def joint_density():
        drawn = model.pyro_sample_from_prior()
        pyro.factor("data", drawn.likelihood(drawn(x)).log_prob(y))

    chain = pyro.infer.MCMC(pyro.infer.NUTS(joint_density, max_tree_depth=4), samples, samples // 2)
    chain.run()
    posteriors = {
        "NUTS": bq.MarginalizedModel.from_samples(model, chain.get_samples()).integral_posterior(),
        "nested sampling": bq.marginalize(model, seed=0).integral_posterior(),
    }
    for name, posterior in posteriors.items():
        print(f"{name}: {posterior}")
    return posteriors.values()


if __name__ == "__main__":
    main()
