"""The map from the unit cube to a model's hyperparameters, which is how dynesty takes a prior."""

import math
from collections.abc import Callable
from functools import partial

import torch
from gpytorch.priors import SmoothedBoxPrior
from torch import Tensor, distributions, nn

from gpytorch_bq.measures.base import normal_quantile
from gpytorch_bq.models.hyperparameters import (
    Hyperparameter,
    Hyperparameters,
    Raw,
    RegisteredPrior,
)
from gpytorch_bq.numerics.modules import substituted
from gpytorch_bq.numerics.univariate import Univariate

Quantile = Callable[[Tensor], Tensor]


class UnitCubePrior:
    """Registered priors where there are any, and otherwise priors from the data.

    Each is restricted to what its parameter's constraint allows, and normalized there.
    """

    def __init__(self, space: Hyperparameters) -> None:
        self.space = space
        registered: dict[str, tuple[RegisteredPrior, bool]] = {}
        for prior in space.priors:
            targets = space.targets(prior)
            if len(targets) > 1 or any(entry.name in registered for entry, _ in targets):
                raise ValueError(
                    f"The prior `{prior.name}` is not the only one on a single parameter, as "
                    "nested sampling needs. Register one prior for each parameter."
                )
            registered |= {entry.name: (prior, direct) for entry, direct in targets}
        self._maps = [self._map_of(entry, registered.get(entry.name)) for entry in space]

    def _map_of(
        self, entry: Hyperparameter, registered: tuple[RegisteredPrior, bool] | None
    ) -> tuple[Quantile, bool]:
        """The map from uniform variables to the value, and whether it is the data's guess."""
        if registered is not None:
            prior, direct = registered
            quantile = _quantile_of(prior)
            if not direct:
                quantile = partial(self._through_setter, entry, prior, quantile)
            return _restricted(quantile, entry, required=True), False
        if entry.guess is None:
            raise ValueError(
                f"`{entry.name}` is of a kind that has no default prior. Register a prior for it, "
                "or freeze it with `requires_grad_(False)`."
            )
        return _restricted(partial(_guessed, entry), entry, required=False), True

    def _through_setter(
        self, entry: Hyperparameter, prior: RegisteredPrior, quantile: Quantile, u: Tensor
    ) -> Tensor:
        """For a prior on a function of the value, such as the noise's standard deviation."""
        if prior.setter is None:
            raise ValueError(f"Register the prior `{prior.name}` with a `setting_closure`.")
        raw = nn.Parameter(torch.zeros_like(u), requires_grad=False)
        owner = self.space.parts.owner.get_submodule(prior.path)
        module = substituted(owner, {id(entry.parameter): raw})
        for part in module.modules():  # A draw outside the constraint is not an error here.
            vars(part).update(_constraints={}, _priors={})
        prior.setter(module, quantile(u))
        return entry.value(raw.data)

    def raw(self, u: Tensor) -> Raw:
        """The raw parameters of points `(samples, size)`."""
        raw: Raw = {}
        for entry, (quantile, guessed) in zip(self.space, self._maps, strict=True):
            value = quantile(entry.take(u))
            value = value - self.space.pivot(entry, raw) if guessed else value
            raw[id(entry.parameter)] = entry.raw(value)
        return raw

    def values(self, u: Tensor) -> Tensor:
        """`(samples, size)`: the hyperparameters in the user's units."""
        pairs = zip(self.space, self.raw(u).values(), strict=True)
        return torch.cat([entry.value(raw).reshape(len(u), -1) for entry, raw in pairs], -1)


def _guessed(entry: Hyperparameter, u: Tensor) -> Tensor:
    assert entry.guess is not None
    return entry.guess.value(entry.guess.quantile(u))


def _quantile_of(registered: RegisteredPrior) -> Quantile:
    prior = registered.prior
    if getattr(prior, "_transform", None) is None:
        if isinstance(prior, SmoothedBoxPrior):
            return partial(_smoothed_box_quantile, prior)
        scalar = Univariate(prior)
        if scalar.source is not prior or type(prior).icdf is not distributions.Distribution.icdf:
            return scalar.icdf
    raise ValueError(
        f"The prior `{registered.name}`, a {type(prior).__name__}, has no quantile function, which "
        "nested sampling needs. Use a Normal, LogNormal, HalfNormal, HalfCauchy, Gamma, Uniform or "
        "SmoothedBox prior, without a `transform`."
    )


def _smoothed_box_quantile(prior: SmoothedBoxPrior, u: Tensor) -> Tensor:
    """A flat top from a to b, with half a Gaussian on each side."""
    a, b, sigma = (tensor.to(u) for tensor in (prior.a, prior.b, prior.sigma))
    tails = math.sqrt(2 * math.pi) * sigma
    along = u * (b - a + tails) - tails / 2
    top = along.clamp(torch.zeros_like(a), b - a)
    return a + top + sigma * normal_quantile(0.5 + (along - top) / tails)


def _restricted(quantile: Quantile, entry: Hyperparameter, *, required: bool) -> Quantile:
    """Find, by bisection, the part of the unit interval that satisfies the constraint."""
    lower, upper = entry.range()
    ends = torch.stack([torch.full_like(lower, 1e-15), torch.full_like(lower, 1 - 1e-15)])

    def allowed(value: Tensor) -> Tensor:
        return (value >= lower) & (value <= upper)

    if allowed(quantile(ends)).all():
        return quantile
    steps = torch.linspace(1e-15, 1 - 1e-15, 4097, dtype=lower.dtype, device=lower.device)
    grid = steps.reshape(-1, *[1] * lower.ndim).expand(-1, *lower.shape)
    good = allowed(quantile(grid))
    if not good.any(0).all():
        if required:
            raise ValueError(
                f"The prior on `{entry.name}` has almost no mass within its constraint, "
                f"{entry.constraint}. Change one of them."
            )
        # The constraint says more than the data do, so stay as near to the guess as it allows.
        return partial(_clamped, quantile, lower, upper)
    inner = torch.stack([grid.where(good, 1).amin(0), grid.where(good, 0).amax(0)])
    for _ in range(50):
        middle = (inner + ends) / 2
        fits = allowed(quantile(middle))
        inner, ends = middle.where(fits, inner), ends.where(fits, middle)
    return partial(_between, quantile, *inner)


def _clamped(quantile: Quantile, lower: Tensor, upper: Tensor, u: Tensor) -> Tensor:
    return quantile(u).clamp(lower, upper)


def _between(quantile: Quantile, start: Tensor, end: Tensor, u: Tensor) -> Tensor:
    return quantile(torch.lerp(start, end, u))
