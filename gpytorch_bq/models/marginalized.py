"""A GP averaged over weighted samples of its hyperparameters."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, Self

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import Model
from botorch.posteriors import Posterior
from botorch.posteriors.fully_bayesian import GaussianMixturePosterior
from linear_operator import to_linear_operator
from torch import Tensor, nn

from gpytorch_bq.models.hyperparameters import Raw
from gpytorch_bq.models.model import BQModel
from gpytorch_bq.models.noise import as_noise
from gpytorch_bq.models.normal import ExactNormal, with_noise
from gpytorch_bq.models.parts import Parts
from gpytorch_bq.posterior import Evaluations, IntegralPosterior, Snapshot

_MAX_KEPT_ENTRIES = 2**26
"""Factorizations are kept up to 512 MB in all, and beyond that computed again for each use."""


class Member(nn.Module):
    """One model, with samples of its parameters.

    Args:
        model: The model, which must not change afterwards.
        raw: The samples, along a leading axis.
        **options: Fields of `Parts` that differ from the model's own.
    """

    def __init__(self, model: BQModel, raw: Raw, **options: Any) -> None:
        super().__init__()
        self.model, self.options = model, options
        self.names = [name for name, p in model.named_parameters() if id(p) in raw]
        self.raw = nn.ParameterList(raw[id(model.get_parameter(name))] for name in self.names)
        self.requires_grad_(False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.__dict__.pop("_kept", None)
        return super()._apply(fn, recurse)

    def parts(self, measure: Any = None) -> Parts:
        """See `BQModel.parts`."""
        return replace(self.model.parts(measure), **self.options)

    def samples(self) -> dict[str, Tensor]:
        """Each sampled hyperparameter in the user's units."""
        samples = {}
        for name, raw in zip(self.names, self.raw, strict=True):
            constraint = self.model.constraint_for_parameter_name(name)
            value = raw.data if constraint is None else constraint.transform(raw.data)
            samples[name.replace("raw_", "")] = value
        return samples

    def with_model(self, change: Callable[[BQModel], BQModel]) -> "Member":
        """The same samples, for a changed copy of the model."""
        model = change(self.model)
        raw = zip(map(model.get_parameter, self.names), self.raw, strict=True)
        return Member(model, {id(parameter): samples for parameter, samples in raw}, **self.options)

    def _factorize(self) -> Iterable[Snapshot]:
        parts = self.parts()
        raw = dict(zip(map(id, map(self.model.get_parameter, self.names)), self.raw, strict=True))
        return parts.snapshots(raw, parts.make_solver(reuse=True))

    @cached_property
    def _kept(self) -> list[Snapshot]:
        return list(self._factorize())

    def snapshots(self) -> Iterable[Snapshot]:
        """The posteriors for the samples, a batch of them at a time."""
        entries = len(self.raw[0]) * self.model.train_targets.shape[-1] ** 2
        return self._kept if entries <= _MAX_KEPT_ENTRIES else self._factorize()


class MarginalizedModel(Model):
    """A mixture of GPs, one for each sample of the hyperparameters. See `bq.marginalize`.

    As a BoTorch model it is an ensemble, like the fully Bayesian models: `posterior` has an axis
    of equally weighted samples, over which acquisition functions average.

    Attributes:
        members: The models that are averaged over, each with its samples.
        weights: `(samples,)` over all members in turn, summing to 1.
        log_evidence: log Z, the log density of the data with the hyperparameters integrated out.
            Like the following, it is None for samples that nested sampling did not draw.
        log_evidence_error: Its standard error.
        num_likelihood_calls: How many marginal likelihoods were computed.
        num_failed_factorizations: How many of those failed, and so counted as zero.
        results: dynesty's own results, whose `samples` have the columns of `parameter_names`.
    """

    _is_ensemble = True
    weights: Tensor
    log_evidence: float | None = None
    log_evidence_error: float | None = None
    num_likelihood_calls: int | None = None
    num_failed_factorizations: int | None = None
    results: Any = None

    def __init__(self, members: Iterable[Member], weights: Tensor) -> None:
        super().__init__()
        self.members: Any = nn.ModuleList(members)
        self.register_buffer("weights", weights / weights.sum())
        self.eval()

    @property
    def num_outputs(self) -> int:
        return 1

    @property
    def batch_shape(self) -> torch.Size:
        return self.weights.shape

    @property
    def samples(self) -> dict[str, Tensor]:
        """Each sampled hyperparameter in the user's units, with a leading axis like `weights`."""
        if len(self.members) > 1:
            raise ValueError("This is an average of several models. Use `members[i].samples()`.")
        return self.members[0].samples()

    @property
    def parameter_names(self) -> list[str]:
        """A name for each scalar hyperparameter."""
        return [
            name if value[0].numel() == 1 else f"{name}[{i}]"
            for name, value in self.samples.items()
            for i in range(value[0].numel())
        ]

    def parts(self, measure: Any = None) -> Parts:
        """The first member's parts, whose data and measure all members share."""
        first, *_ = (member.parts(measure) for member in self.members)
        return first

    def snapshots(self) -> Iterable[Snapshot]:
        """The posteriors for the samples, a batch of them at a time."""
        return chain.from_iterable(member.snapshots() for member in self.members)

    def integral_posterior(self, measure: Any = None) -> IntegralPosterior:
        """The mixture posterior of the integral.

        Args:
            measure: Another measure than the model's own, or a list for a joint posterior.
        """
        integrals, joint = self.parts(measure).integrals(measure)
        parts = (IntegralPosterior.of(snapshot, integrals, joint) for snapshot in self.snapshots())
        return IntegralPosterior.mixture(parts, self.weights)

    def predictive(self, x: Any, noise: Any = None) -> IntegralPosterior:
        """The mixture for a new observation at each of the points `(*batch, n, d)`, one by one.

        Args:
            x: The points.
            noise: The variance of those observations; 0 gives the function itself. By default the
                model's own noise, or its average if it has one for each point.

        Returns:
            A batch of posteriors, so that `mean`, `interval` and `log_prob(y)` are `(*batch, n)`.
        """
        points = self.parts().evaluations(x).x
        given = None if noise is None else as_noise(noise, points).expand(points.shape[:-1])
        flat = Evaluations(points.reshape(-1, points.shape[-1]))
        means, variances = [], []
        for snapshot in self.snapshots():
            mean, variance = snapshot.marginals(flat)
            means.append(mean)
            own = snapshot.noise.mean(-1, keepdim=True)
            inflation = snapshot.inflation[:, None]
            noises = own * inflation if given is None else given.reshape(-1)
            variances.append(variance * inflation + noises)
        shape = (-1, *points.shape[:-1], 1)
        loc, matrix = torch.cat(means).reshape(shape), torch.cat(variances).reshape(*shape, 1)
        return IntegralPosterior(loc, matrix, self.weights, torch.inf, ())

    def posterior(
        self,
        X: Any,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        """BoTorch's posterior at `(*batch, q, d)`, with the shape `(*batch, samples, q, 1)`."""
        points = Evaluations(self.parts().evaluations(X, "X").x.unsqueeze(-3))
        means, covariances, noises = [], [], []
        for snapshot in self.snapshots():
            projection = snapshot.project(points)
            means.append(projection.mean)
            inflation = snapshot.inflation[:, None]
            covariances.append(snapshot.covariance(projection) * inflation[..., None])
            noises.append(snapshot.noise.mean(-1, keepdim=True) * inflation)
        chosen = systematic_resample(self.weights, len(self.weights))
        covariance = to_linear_operator(torch.cat(covariances, -3)[..., chosen, :, :])
        normal = ExactNormal(torch.cat(means, -2)[..., chosen, :], covariance)
        if isinstance(observation_noise, Tensor):
            observation_noise = observation_noise.unsqueeze(-3)
        posterior = _Ensemble(with_noise(normal, observation_noise, torch.cat(noises)[chosen]))
        return posterior_transform(posterior=posterior, X=X) if posterior_transform else posterior

    def __repr__(self) -> str:
        text = f"MarginalizedModel({len(self.weights)} samples"
        if self.log_evidence is not None:
            text += f", log_evidence={self.log_evidence:.2f} ± {self.log_evidence_error:.2f}"
        return text + ")"


class _Ensemble(GaussianMixturePosterior):
    @property
    def mixture_variance(self) -> Tensor:
        # BoTorch subtracts two second moments, which loses a small variance beside a large mean.
        return self.variance.mean(-3) + self.mean.var(-3, correction=0)


def systematic_resample(weights: Tensor, count: int) -> Tensor:
    """`count` indices, each as often as its weight says to within one."""
    steps = (torch.arange(count, dtype=weights.dtype, device=weights.device) + 0.5) / count
    ends = weights.cumsum(0)
    return torch.searchsorted(ends / ends[-1], steps)
