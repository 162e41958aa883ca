"""The interface of a diffusion process, its shape checks, and the bound of a Markov chain."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self, Unpack

import torch
from torch import Tensor

from backdrift.conditioning import NetworkCondition
from backdrift.network_protocol import Network, get_device
from backdrift.runtime.errors import InputError, require
from backdrift.runtime.randomness import Device, RandomStream, Seed, as_stream
from backdrift.sampler_config import SamplerConfig, SamplerOptions, SamplingInputs, SamplingPlan

type Denoiser[Prediction] = Callable[[Tensor, Tensor], Prediction]
"""A network with its condition and guidance bound in: `denoiser(xt, t)` predicts clean data."""

MIN_BOUND_CALLS = 4
PREVIEW_STEPS = 20


class TrajectoryOptions(SamplerOptions, total=False):
    """The keywords of `Process.trajectory`, which describes them."""

    condition: NetworkCondition | None
    classifier: Network | None
    known: Tensor | None
    gaps: Tensor | None
    noise: Tensor | None
    seed: Seed
    device: Device | None


@dataclass(frozen=True)
class ScoringInputs:
    """One batch for the loss or the bound. `Process.loss` describes the other attributes.

    Attributes:
        mask: True at the values to score, with the shape and device of `x0`. None scores all.
    """

    network: Network
    x0: Tensor
    condition: NetworkCondition | None
    mask: Tensor | None
    rng: RandomStream


@dataclass(frozen=True)
class Bound:
    """A variational upper bound on -log p(x_0), in nats for each example.

    Attributes:
        prior: L_T, shape (batch,).
        steps: L_1 to L_{T-1}, shape (batch, T - 1). In an estimate, the steps that were drawn
            carry their importance weights and the others are 0.
        reconstruction: L_0, shape (batch,).
        variance: The Monte Carlo variance of `total`, shape (batch,).
        calls: Network calls for each example.
    """

    prior: Tensor
    steps: Tensor
    reconstruction: Tensor
    variance: Tensor
    calls: int

    @property
    def diffusion(self) -> Tensor:
        """The sum of `steps`, shape (batch,)."""
        return self.steps.sum(1)

    @property
    def total(self) -> Tensor:
        """The bound itself, shape (batch,)."""
        return self.prior + self.diffusion + self.reconstruction


@dataclass(frozen=True)
class StepDistribution:
    """A distribution over the steps 1 to T.

    Attributes:
        probabilities: float64, shape (T,).
        boundaries: Their cumulative sums without the last, shape (T - 1,).
    """

    probabilities: Tensor
    boundaries: Tensor

    @classmethod
    def from_weights(cls, weights: Tensor) -> Self:
        """Normalize non-negative `weights` of shape (T,)."""
        probabilities = weights.double() / weights.sum()
        return cls(probabilities, probabilities.cumsum(0)[:-1])

    def to(self, device: Device) -> Self:
        """Return the distribution that draws on `device`."""
        return type(self)(self.probabilities.to(device), self.boundaries.to(device))

    def draw(self, count: int, rng: RandomStream) -> tuple[Tensor, Tensor]:
        """Return `count` steps that cover the distribution evenly, and their probabilities."""
        quantiles = rng.low_discrepancy(count, self.boundaries.device)
        index = torch.searchsorted(self.boundaries, quantiles)
        return index + 1, self.probabilities[index]


class Process(ABC):
    """A way to corrupt data, and to undo that with a network. This is all that a model needs.

    Attributes:
        can_score_gaps: Whether `bound` takes `gaps`.
    """

    can_score_gaps: ClassVar[bool] = False

    def loss(
        self,
        network: Network,
        x0: Tensor,
        condition: NetworkCondition | None = None,
        *,
        loss_mask: Tensor | None = None,
        seed: Seed = None,
    ) -> Tensor:
        """Return the training loss of a batch: a scalar, averaged over examples and dimensions.

        Args:
            network: Called as `network(x, time, condition)`, in its current mode.
            x0: The clean data, shape (batch, ...).
            condition: The network's third argument.
            loss_mask: bool, broadcastable to `x0`. The mean is over its True values only. Real
                values outside it are still noised; symbols outside it are uncorrupted context.
            seed: Fixes the steps and the noise.
        """
        mask = _expand_mask(loss_mask, x0, "loss_mask")
        return self._compute_loss(ScoringInputs(network, x0, condition, mask, as_stream(seed)))

    @abstractmethod
    def _compute_loss(self, inputs: ScoringInputs) -> Tensor:
        """Implement `loss`."""

    def to(self, device: Device) -> Self:
        """Return a copy whose `loss` reads only tables on `device`, and so copies nothing to it."""
        return self

    @abstractmethod
    def plan_sampling(
        self, config: SamplerConfig, shape: Sequence[int], *, is_filling: bool
    ) -> SamplingPlan:
        """Choose the sampler and its steps, and refuse the options that do not apply to it.

        Args:
            config: The user's options.
            shape: The shape of one example.
            is_filling: Whether some values will be known.
        """

    def trajectory(
        self,
        network: Network,
        shape: Sequence[int],
        *,
        condition: NetworkCondition | None = None,
        classifier: Network | None = None,
        known: Tensor | None = None,
        gaps: Tensor | None = None,
        noise: Tensor | None = None,
        seed: Seed = None,
        device: Device | None = None,
        **options: Unpack[SamplerOptions],
    ) -> Iterator[Tensor]:
        """Yield the state after each denoising step; the last one is the sample.

        Args:
            network: Called as `network(x, time, condition)`.
            shape: The shape of the batch.
            condition: Labels of shape (batch,), a `Condition`, or a tensor that the network takes.
            classifier: A network that returns log p(condition | x_t), shape (batch,). With it,
                `guidance` scales classifier guidance; without, classifier-free guidance.
            known: Data to keep, which broadcasts to `shape`.
            gaps: True where to generate instead of keeping `known`.
            noise: For real values: x_T, instead of a fresh draw.
            seed: Fixes the noise.
            device: Where to sample; by default, where the network is.
            options: See `SamplerOptions`.
        """
        plan = self.plan_sampling(SamplerConfig(**options), shape[1:], is_filling=known is not None)
        inputs = SamplingInputs(
            shape=tuple(shape),
            rng=as_stream(seed),
            device=device or get_device(network),
            condition=condition,
            classifier=classifier,
            known=known,
            gaps=gaps,
            noise=noise,
        )
        return plan.run(network, inputs)

    @torch.no_grad()
    def bound(
        self,
        network: Network,
        x0: Tensor,
        condition: NetworkCondition | None = None,
        *,
        exact: bool = False,
        calls: int = 32,
        seed: Seed = None,
        gaps: Tensor | None = None,
    ) -> Bound:
        """Return the variational bound on -log p(x0).

        Args:
            network: Called as `network(x, time, condition)`, in evaluation mode.
            x0: The clean data, shape (batch, ...).
            condition: The network's third argument.
            exact: Visit every step, or in continuous time every number of masked tokens, instead
                of making an unbiased estimate. Autoregression always gives the likelihood itself.
            calls: The most network calls that an estimate spends on each example.
            seed: Fixes the steps and the noise.
            gaps: If `can_score_gaps`: True at the values to score, given the others.
        """
        require(
            gaps is None or self.can_score_gaps, "Only masking can score `gaps` given other values."
        )
        mask = _expand_mask(gaps, x0, "gaps")
        inputs = ScoringInputs(network, x0, condition, mask, as_stream(seed))
        return self._compute_bound(inputs, exact=exact, calls=calls)

    @abstractmethod
    def _compute_bound(self, inputs: ScoringInputs, *, exact: bool, calls: int) -> Bound:
        """Implement `bound`."""

    def get_preview_step_count(self) -> int | None:
        """Return the steps for the samples shown during training; None leaves the default."""
        return None

    def sample(
        self, network: Network, shape: Sequence[int], **options: Unpack[TrajectoryOptions]
    ) -> Tensor:
        """Draw a batch of this shape. The options are those of `trajectory`."""
        return run_to_end(self.trajectory(network, shape, **options))


class Chain[Prediction](Process):
    """A process that is one Markov chain. Its bound follows from single steps.

    Times have shape (batch,). They are on the CPU, whatever device holds the data, unless `to`
    has moved the process.

    Attributes:
        times: The times of x_0 (clean) to x_T, shape (T + 1,).
    """

    times: Tensor

    @abstractmethod
    def corrupt(self, x0: Tensor, t: Tensor, rng: RandomStream) -> Tensor:
        """Draw from q(x_t | x_0)."""

    @abstractmethod
    def denoiser(
        self, network: Network, condition: NetworkCondition | None = None
    ) -> Denoiser[Prediction]:
        """Wrap a network so that it returns this process's canonical prediction."""

    @abstractmethod
    def compute_prior_term(self, x0: Tensor) -> Tensor:
        """Return KL(q(x_T | x_0) ‖ p(x_T)), shape (batch,)."""

    @abstractmethod
    def compute_step_term(
        self, prediction: Prediction, x0: Tensor, xt: Tensor, s: Tensor, t: Tensor
    ) -> Tensor:
        """Return KL(q(x_s | x_t, x_0) ‖ p(x_s | x_t)), or -log p(x_0 | x_t) where s is clean."""

    def get_preview_step_count(self) -> int | None:
        return min(PREVIEW_STEPS, len(self.times) - 1)

    def compute_network_time(self, t: Tensor, device: Device) -> Tensor:
        """Return times as the network sees them: by default, as a fraction of the last."""
        return (t / self.times[-1]).float().to(device)

    @abstractmethod
    def estimate_term_sizes(self) -> Tensor:
        """Approximate the relative sizes of L_0 to L_{T-1}. Errors add variance, never bias."""

    def compute_training_weights(self) -> Tensor:
        """Return how often, in proportion, training should draw each of the steps 1 to T."""
        return torch.ones(len(self.times) - 1, dtype=torch.float64)

    @cached_property
    def step_distribution(self) -> StepDistribution:
        """The normalized `compute_training_weights`."""
        return StepDistribution.from_weights(self.compute_training_weights())

    def estimate_term(
        self, denoiser: Denoiser[Prediction], x0: Tensor, step: Tensor, rng: RandomStream
    ) -> Tensor:
        """Estimate L_{step - 1} from one draw of x_step, for steps in 1..T of shape (batch,)."""
        s = self.times[step - 1]
        t = self.times[step]
        xt = self.corrupt(x0, t, rng)
        return self.compute_step_term(denoiser(xt, t), x0, xt, s, t)

    def _compute_bound(self, inputs: ScoringInputs, *, exact: bool, calls: int) -> Bound:
        """Sum eq. 5 of Ho et al. 2020, or draw its steps from strata of equal importance."""
        require(calls >= MIN_BOUND_CALLS, f"`calls={calls}` must be at least {MIN_BOUND_CALLS}.")
        x0 = inputs.x0
        rng = inputs.rng
        denoiser = self.denoiser(inputs.network, inputs.condition)

        def estimate_terms(steps: Tensor) -> Tensor:
            terms = [self.estimate_term(denoiser, x0, step, rng) for step in steps.T]
            return torch.stack(terms, dim=1).cpu().double()

        # Two draws, since no other term predicts the variance of this one.
        reconstructions = estimate_terms(torch.ones(len(x0), 2, dtype=torch.long))
        distribution = StepDistribution.from_weights(self.estimate_term_sizes()[1:].cpu())
        probabilities = distribution.probabilities
        terms = torch.zeros(len(x0), len(probabilities), dtype=torch.float64)
        if exact or len(probabilities) <= calls - 2:
            draw_count = len(probabilities)
            if draw_count:
                terms = estimate_terms(torch.arange(2, draw_count + 2).expand(len(x0), -1))
            # Adjacent steps, once scaled alike, substitute for repeated draws.
            variance = ((terms / probabilities).diff() * probabilities[:-1]).square().sum(1) / 2
        else:
            stratum_count = calls // 2 - 1
            draw_count = 2 * stratum_count
            strata = torch.arange(draw_count) // 2
            quantiles = (strata + rng.uniform((len(x0), draw_count))) / stratum_count
            indices = torch.searchsorted(distribution.boundaries, quantiles)
            weighted = estimate_terms(indices + 2) / (probabilities[indices] * draw_count)
            terms.scatter_add_(1, indices, weighted)
            variance = (weighted[:, ::2] - weighted[:, 1::2]).square().sum(1)
        variance += reconstructions.var(1) / 2
        prior = self.compute_prior_term(x0).cpu().double()
        return Bound(prior, terms, reconstructions.mean(1), variance, draw_count + 2)


def run_to_end(trajectory: Iterator[Tensor]) -> Tensor:
    """Run a trajectory to its end and return the final state."""
    return deque(trajectory, maxlen=1)[0]


def validate_output_shape(output: Tensor, shape: tuple[int, ...]) -> None:
    """Raise an InputError unless a network's `output` has this `shape`."""
    if output.shape != shape:
        raise InputError(
            f"The network returned shape {tuple(output.shape)}; it must return {shape}."
        )


def broadcast_argument(value: Tensor, shape: Sequence[int], name: str) -> Tensor:
    """Return `value` expanded to `shape`, or raise an InputError about the parameter `name`."""
    sizes = zip(reversed(value.shape), reversed(shape), strict=False)
    if value.ndim > len(shape) or any(size not in (1, expected) for size, expected in sizes):
        raise InputError(
            f"`{name}` has shape {tuple(value.shape)}, which does not fit {tuple(shape)}."
        )
    return value.expand(shape)


def broadcast_mask(mask: Tensor, shape: Sequence[int], name: str) -> Tensor:
    """Call `broadcast_argument` on a tensor that must be boolean."""
    require(mask.dtype == torch.bool, f"`{name}` must be boolean, not {mask.dtype}.")
    return broadcast_argument(mask, shape, name)


def _expand_mask(mask: Tensor | None, x0: Tensor, name: str) -> Tensor | None:
    return None if mask is None else broadcast_mask(mask.to(x0.device), x0.shape, name)
