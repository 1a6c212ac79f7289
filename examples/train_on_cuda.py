"""Train with Adam on a GPU, through the model's own solver, and integrate there."""

import argparse

import torch

import gpytorch_bq as bq


def main(device, count=10_000, steps=60):
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(count, 3, dtype=torch.float64, generator=generator)
    y = (3 * x).sin().prod(1) + 0.05 * torch.randn(count, generator=generator)
    model = bq.BQModel(x.to(device), y, measure=bq.Box([0, 0, 0], 1))  # All else follows x.
    optimizer = torch.optim.Adam(model.parameters(), lr=0.15)
    for _ in range(steps):
        optimizer.zero_grad()
        (-model.log_marginal_likelihood() / count).backward()
        optimizer.step()
    posterior, truth = model.integral_posterior(), (1 - torch.tensor(3.0).cos()) ** 3 / 27
    print(f"{posterior} on {posterior.mean.device}; the truth is {truth:.6f}")
    return posterior, truth


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--count", type=int, default=10_000, help="the number of nodes")
    main(**vars(parser.parse_args()))
