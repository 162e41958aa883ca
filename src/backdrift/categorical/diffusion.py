"""The constructor of diffusion over discrete states, and what its implementations share."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import update_wrapper
from typing import ClassVar, Self

import torch
from torch import Tensor

from backdrift.categorical.draws import compute_probabilities
from backdrift.categorical.guidance import GuidedDenoiser
from backdrift.categorical.kernel import Kernel
from backdrift.categorical.predictor import Predictor
from backdrift.categorical.redraw import Absorbing, Autoregressive
from backdrift.categorical.sampler import CategoricalSampler, CategoricalSamplerContext
from backdrift.categorical.tensors import PAD, flatten_examples
from backdrift.conditioning import NetworkCondition
from backdrift.network_protocol import Network
from backdrift.process import (
    Bound,
    Chain,
    Denoiser,
    ScoringInputs,
    broadcast_argument,
    broadcast_mask,
)
from backdrift.runtime.devices import is_eager_on_cpu
from backdrift.runtime.errors import InputError, require, require_choice
from backdrift.runtime.randomness import Device, RandomStream
from backdrift.sampler_config import SamplerConfig, SamplingInputs, SamplingPlan


class CategoricalDiffusion(Chain[Tensor]):
    """Corrupt each position with a kernel, and learn to predict the clean symbols.

    Data is int64 of shape (batch, ...), with values in 0..K-1 or `PAD`. Times are the steps 0..T.
    The prediction is the logits of p̃(x_0 | x_t), shape (batch, ..., K).

    The constructor returns the subclass for the kernel: `Autoregression`,
    `ContinuousMaskedDiffusion` or `MaskedDiffusion` for a dedicated mask, and otherwise `D3PM`.

    Args:
        kernel: The forward process.
        reverse: "mixture" is p(x_s | x_t) = Σ q(x_s | x_t, x_0) p̃(x_0), whose best p̃ is the Bayes
            denoiser. "joints" is the paper's eq. 4, p(x_s | x_t) ∝ Σ q(x_s, x_t | x_0) p̃(x_0).
        output: The network returns K "logits" for each position, or the two parameters of a
            discretized "logistic".
        hybrid: λ in the loss L_{t-1} + λ · cross-entropy (eq. 5). By default 1/T, which weighs the
            cross-entropy like the whole bound; 0 for masking and BERT, whose bound is one already.
        continuous: With a dedicated mask, train on and report the continuous-time bound, the
            limit of many steps. Other kernels always use their T steps.
        single_term: Train on one L_{t-1} + λ · cross-entropy at a uniformly drawn t, as the paper's
            code does. The loss then estimates the mean of the T terms instead of their sum.
        loss_scale: Multiplies the training loss, to change its unit. The bound is unaffected.
        default_sampler: One of `samplers`; by default, the first.

    Attributes:
        samplers: The samplers by name.
        is_loss_static: Whether, after `to(device)`, `loss` reads no value back, copies nothing from
            the host and has no data-dependent shape, so that it can be compiled or captured.
    """

    samplers: ClassVar[Mapping[str, type[CategoricalSampler[Self]]]]
    _implementations: ClassVar[dict[str, type[CategoricalDiffusion]]] = {}

    def __init__(
        self,
        kernel: Kernel,
        *,
        reverse: str = "mixture",
        output: str = "logits",
        hybrid: float | None = None,
        continuous: bool = True,
        single_term: bool = False,
        loss_scale: float = 1.0,
        default_sampler: str | None = None,
    ) -> None:
        require_choice("reverse step", reverse, ["mixture", "joints"])
        require_choice("output", output, ["logits", "logistic"])
        require(hybrid is None or hybrid >= 0, f"`hybrid={hybrid}` must not be negative.")
        require(loss_scale > 0, f"`loss_scale={loss_scale}` must be positive.")
        if default_sampler is not None:
            require_choice("sampler", default_sampler, self.samplers)
        self.kernel = kernel
        self.default_sampler = default_sampler
        self.reverse = reverse
        self.output = output
        self.hybrid = self._choose_hybrid_weight() if hybrid is None else hybrid
        self.single_term = single_term
        self.loss_scale = loss_scale
        self.times = torch.arange(kernel.steps + 1)
        self.is_loss_static = kernel.supports_device_times
        self._device_kernel = kernel
        self._validate_options()

    def __new__(cls, kernel: Kernel | None = None, **options: object) -> CategoricalDiffusion:
        # `copy` and `pickle` call this on the subclass, with no arguments.
        if cls is not CategoricalDiffusion:
            require(
                issubclass(cls, tuple(cls._implementations.values())),
                f"{cls.__name__} must subclass D3PM, MaskedDiffusion, ContinuousMaskedDiffusion "
                "or Autoregression, one of which `CategoricalDiffusion(kernel)` returns.",
            )
            return object.__new__(cls)
        name = "d3pm"
        if isinstance(kernel, Autoregressive):
            name = "autoregression"
        elif isinstance(kernel, Absorbing) and kernel.has_dedicated_mask:
            name = "continuous_masked" if options.get("continuous", True) else "masked"
        return object.__new__(cls._implementations[name])

    # `inspect.signature` describes a class by its `__new__`.
    update_wrapper(__new__, __init__, assigned=())

    def __init_subclass__(cls, name: str | None = None) -> None:
        """Register a subclass under the `name` by which the constructor chooses it."""
        super().__init_subclass__()
        if name is not None:
            cls._implementations[name] = cls

    def to(self, device: Device) -> Self:
        """Return a copy whose `loss` and `corrupt` use tables on `device`, if `is_loss_static`.

        `kernel` stays on the host, for the samplers and for transitions between any two times.
        """
        process = copy.copy(self)
        if self.is_loss_static:
            process._device_kernel = self.kernel.to(device)
            process.step_distribution = self.step_distribution.to(device)
            process.times = self.times.to(device)
        return process

    def marginal(self, x0: Tensor, t: Tensor) -> Tensor:
        """Return q(x_t | x_0) = Q̄_t[x_0, :], shape (batch, ..., states); zeros at padding."""
        return _unflatten_distributions(self.kernel.row(_flatten_x0(x0), 0 * t, t), x0)

    def posterior(self, x0: Tensor, xt: Tensor, s: Tensor, t: Tensor) -> Tensor:
        """Return q(x_s | x_t, x_0) for s < t (eq. 3), shape (batch, ..., states)."""
        posterior = self.kernel.compute_posterior(_flatten_x0(x0), self._flatten_xt(xt, t), s, t)
        return _unflatten_distributions(posterior, xt)

    def reverse_distribution(self, prediction: Tensor, xt: Tensor, s: Tensor, t: Tensor) -> Tensor:
        """Return p(x_s | x_t) for s < t, shape (batch, ..., states)."""
        noisy = self._flatten_xt(xt, t)
        logits = self.compute_mixture_logits(_flatten_logits(prediction, xt), noisy, t)
        mixture = self.kernel.compute_mixture(compute_probabilities(logits), noisy, s, t)
        return _unflatten_distributions(mixture, xt)

    def compute_mixture_logits(self, logits: Tensor, xt: Tensor, t: Tensor) -> Tensor:
        """Return the logits of the weights w in p(x_s | x_t) = Σ_i w_i q(x_s | x_t, x_0 = i).

        Args:
            logits: The prediction, shape (batch, positions, K).
            xt: States with no padding, shape (batch, positions).
        """
        return self._get_kernel(t).mask_infeasible_logits(logits, xt, t)

    def corrupt(self, x0: Tensor, t: Tensor, rng: RandomStream) -> Tensor:
        clean = _flatten_x0(x0)
        xt = self._get_kernel(t).draw_forward(clean, 0 * t, t, rng.uniform(clean.shape, x0.device))
        return xt.reshape(x0.shape).masked_fill(x0 == PAD, PAD)

    def denoiser(
        self, network: Network, condition: NetworkCondition | None = None
    ) -> Denoiser[Tensor]:
        def predict_logits(xt: Tensor, t: Tensor) -> Tensor:
            predictor = self._create_predictor(network, condition, xt.shape)
            return predictor(flatten_examples(xt), t).view(*xt.shape, -1)

        return predict_logits

    def compute_prior_term(self, x0: Tensor) -> Tensor:
        divergences = self.kernel.compute_prior_divergence(_flatten_x0(x0))
        return divergences.where(flatten_examples(x0) != PAD, 0).sum(1)

    def compute_step_term(
        self, prediction: Tensor, x0: Tensor, xt: Tensor, s: Tensor, t: Tensor
    ) -> Tensor:
        terms = [
            self._sum_terms(prediction[chunk].double(), x0[chunk], xt[chunk], s[chunk], t[chunk])[0]
            for chunk in self.kernel.split_batch(flatten_examples(x0))
        ]
        return torch.cat(terms)

    def estimate_term_sizes(self) -> Tensor:
        """Weigh steps by the information that they remove, plus a constant that bounds 1/p."""
        information_loss = self.kernel.estimate_information_loss()
        return 1 + (information_loss / information_loss.mean()).nan_to_num(0)

    def compute_training_weights(self) -> Tensor:
        if self.single_term:
            return super().compute_training_weights()
        return self.estimate_term_sizes()

    def _compute_loss(self, inputs: ScoringInputs) -> Tensor:
        """Estimate L_vb - L_T + λ Σ_t E[-log p̃(x_0 | x_t)], in nats for each scored token."""
        predictor, x0, is_scored = self._prepare_scoring(inputs, is_training=True)
        losses = self._compute_losses(predictor, x0, is_scored, inputs.rng)
        return losses.sum() / is_scored.sum().clamp(min=1) * self.loss_scale

    def _compute_bound(self, inputs: ScoringInputs, *, exact: bool, calls: int) -> Bound:
        self._validate_data(inputs.x0)
        return super()._compute_bound(inputs, exact=exact, calls=calls)

    def _prepare_scoring(
        self, inputs: ScoringInputs, *, is_training: bool = False
    ) -> tuple[Predictor, Tensor, Tensor]:
        """Validate `inputs`. Return the predictor, the flat x_0, and which tokens to score."""
        x0 = inputs.x0
        self._validate_data(x0, checks_range=not is_training or is_eager_on_cpu(x0))
        predictor = self._create_predictor(inputs.network, inputs.condition, x0.shape)
        predictor = replace(predictor, keeps_mode=is_training)
        is_scored = x0 != PAD if inputs.mask is None else (x0 != PAD) & inputs.mask
        return predictor, flatten_examples(x0), flatten_examples(is_scored)

    @torch.no_grad()
    def estimate_prefix_nll(
        self,
        network: Network,
        x0: Tensor,
        condition: NetworkCondition | None,
        *,
        prefix_length: int,
        calls: int,
    ) -> Tensor:
        """Estimate -log p(x0[:prefix_length] | the row's length), shape (batch,).

        Args:
            x0: Shape (batch, positions). After the prefix, only its padding matters.
            calls: The most network calls to spend on the chain rule. With fewer than one for each
                token, the tokens that share a call count as independent.
        """
        is_prefix = torch.arange(x0.shape[1], device=x0.device) < prefix_length
        inputs = ScoringInputs(network, x0, condition, is_prefix.expand(x0.shape), RandomStream(0))
        return self._estimate_prefix_nll(inputs, min(calls, prefix_length)).cpu().double()

    def _estimate_prefix_nll(self, inputs: ScoringInputs, calls: int) -> Tensor:
        """Multiply the tokens' marginals, which the network predicts from pure noise.

        Without a mask, no input shows the network some tokens and hides the rest.
        """
        predictor, x0, is_prefix = self._prepare_scoring(inputs)
        if self.kernel.steps == 1:  # One step of BERT's noise does not reach the prior.
            return x0.new_zeros(len(x0))
        noise = self.kernel.draw_prior(inputs.rng.uniform((1, x0.shape[1]), x0.device))
        t = self.times[-1].expand(len(x0))
        return predictor.compute_nll(x0, noise.where(x0 != PAD, PAD), t, is_prefix).sum(1)

    def plan_sampling(
        self: Self, config: SamplerConfig, shape: Sequence[int], *, is_filling: bool
    ) -> SamplingPlan:
        require(not callable(config.sampler), "A categorical `sampler` is a name, not a function.")
        default_name = self.default_sampler or next(iter(self.samplers))
        name = default_name if config.sampler is None else str(config.sampler)
        require_choice("sampler", name, self.samplers)
        option_names = [field.name for field in fields(self.samplers[name])]
        require(
            is_filling or name == "gibbs" or config.resamples is None,
            f"`resamples={config.resamples}` applies only when filling gaps.",
        )
        description = f"the {name} sampler of a CategoricalDiffusion"
        config.allow_only("sampler", "steps", "guidance", *option_names, context=description)
        options = {key: vars(config)[key] for key in config.list_given() if key in option_names}
        sampler = self.samplers[name](**options)
        default_step_count = sampler.choose_step_count(self.kernel, math.prod(shape))
        step_count = default_step_count if config.steps is None else config.steps
        require(step_count >= 1, f"`steps={step_count}`: sampling needs at least one step.")
        guidance = 1.0 if config.guidance is None else config.guidance

        @torch.no_grad()
        def run_sampler(network: Network, inputs: SamplingInputs) -> Iterator[Tensor]:
            known, gaps = self._prepare_filling(inputs)
            condition = None if inputs.condition is None else inputs.condition.to(inputs.device)
            predictor = self._create_predictor(network, condition, inputs.shape)
            denoiser = GuidedDenoiser(predictor, guidance, inputs.classifier)
            context = CategoricalSamplerContext(
                denoiser, known, gaps, step_count, inputs.rng, inputs.device
            )
            for x in sampler(self, context):
                yield x.reshape(inputs.shape)
            denoiser.validate_draws()

        return SamplingPlan(f"{name} sampler, up to {step_count} steps", run_sampler)

    def _choose_hybrid_weight(self) -> float:
        """Return the default of `hybrid`."""
        return 0.0

    def _validate_options(self) -> None:
        """Raise an InputError for the constructor's options that the subclass does not support."""

    def _compute_losses(
        self, predictor: Predictor, x0: Tensor, is_scored: Tensor, rng: RandomStream
    ) -> Tensor:
        """Return each example's loss, summed over its scored tokens, from one drawn step."""
        distribution = self.step_distribution
        # The stream's keys may be on a device while the kernel needs its times on the host.
        quantiles = rng.low_discrepancy(len(x0)).to(distribution.boundaries.device)
        t = torch.searchsorted(distribution.boundaries, quantiles) + 1
        xt = self.corrupt(x0, t, rng).where(is_scored, x0)
        losses = self._compute_step_losses(predictor, x0, xt, t, is_scored)
        if self.single_term:
            return losses
        return losses / distribution.probabilities[t - 1].to(x0.device)

    def _compute_step_losses(
        self, predictor: Predictor, x0: Tensor, xt: Tensor, t: Tensor, is_scored: Tensor
    ) -> Tensor:
        """Return each example's L_{t-1} + λ · cross-entropy, summed over its scored tokens."""
        raise NotImplementedError

    def _compute_divergence(
        self, logits: Tensor, x0: Tensor, xt: Tensor, s: Tensor, t: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each position's KL and cross-entropy, for flat inputs with no padding."""
        return self._get_kernel(t).compute_divergence(logits, x0, xt, s, t)

    def _sum_terms(
        self, prediction: Tensor, x0: Tensor, xt: Tensor, s: Tensor, t: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each example's KL and cross-entropy, summed over its tokens except padding."""
        kl, nll = self._compute_divergence(
            _flatten_logits(prediction, xt), _flatten_x0(x0), self._flatten_xt(xt, t), s, t
        )
        is_token = flatten_examples(x0) != PAD
        return kl.where(is_token, 0).sum(1), nll.where(is_token, 0).sum(1)

    def _get_kernel(self, t: Tensor) -> Kernel:
        """Return the kernel that takes these times. The one on the host is faster on a CPU."""
        return self.kernel if is_eager_on_cpu(t) else self._device_kernel

    def _flatten_xt(self, xt: Tensor, t: Tensor) -> Tensor:
        """Flatten x_t. Padding becomes a state that symbol 0 can reach, so no 0/0 arises."""
        xt = flatten_examples(xt)
        is_padding = xt == PAD
        if is_eager_on_cpu(xt) and not is_padding.any():
            return xt
        median = torch.full_like(xt, 0.5, dtype=torch.float64)
        reachable = self._get_kernel(t).draw_forward(0 * xt, 0 * t, t, median)
        return reachable.where(is_padding, xt)

    def _create_predictor(
        self, network: Network, condition: NetworkCondition | None, shape: Sequence[int]
    ) -> Predictor:
        if condition is not None:
            is_scalar = isinstance(condition, Tensor) and condition.ndim == 0
            count = 0 if is_scalar else len(condition)
            if count != shape[0]:
                raise InputError(f"{shape[0]} examples need as many conditions, not {count}.")
        is_logistic = self.output == "logistic"
        return Predictor(network, condition, self.kernel, tuple(shape[1:]), is_logistic)

    def _prepare_filling(self, inputs: SamplingInputs) -> tuple[Tensor, Tensor]:
        """Validate `inputs`. Return `known` and `gaps`, flat. By default, no token is known."""
        shape = inputs.shape
        require(shape and min(shape) >= 1, f"Cannot sample an empty batch of shape {shape}.")
        require(inputs.noise is None, "`noise` does not apply to a CategoricalDiffusion.")
        require(inputs.avoid is None, "`avoid` does not apply to a CategoricalDiffusion.")
        require(
            (inputs.known is None) == (inputs.gaps is None),
            "Give both `known` and `gaps`, or neither.",
        )
        known = torch.tensor(0) if inputs.known is None else inputs.known.cpu()
        gaps = torch.tensor(True) if inputs.gaps is None else inputs.gaps.cpu()
        gaps = broadcast_mask(gaps, shape, "gaps")
        known = broadcast_argument(known, shape, "known").masked_fill(gaps, 0)
        self._validate_data(known)
        return flatten_examples(known), flatten_examples(gaps)

    def _validate_data(self, x: Tensor, *, checks_range: bool = True) -> None:
        require(x.dtype == torch.long, f"Categorical data must be int64, not {x.dtype}.")
        if x.ndim == 0 or x.numel() == 0:
            raise InputError(f"A batch of shape {tuple(x.shape)} holds no examples.")
        if checks_range:
            low, high = map(int, x.aminmax())
            require(
                low >= PAD and high < self.kernel.symbols,
                f"Symbols must be in 0..{self.kernel.symbols - 1}, or {PAD} for padding, "
                f"but the data spans {low}..{high}.",
            )


def _flatten_x0(x0: Tensor) -> Tensor:
    """Flatten x_0. Padding becomes symbol 0."""
    return flatten_examples(x0).clamp(min=0)


def _flatten_logits(logits: Tensor, x: Tensor) -> Tensor:
    """Flatten the positions, and discard the network's output where `x` is padding."""
    logits = logits.reshape(len(x), -1, logits.shape[-1])
    is_padding = flatten_examples(x) == PAD
    if is_eager_on_cpu(x) and not is_padding.any():
        return logits
    return logits.masked_fill(is_padding[..., None], 0)


def _unflatten_distributions(distributions: Tensor, x: Tensor) -> Tensor:
    """Give distributions the shape of `x`, with zeros at its padding."""
    return distributions.reshape(*x.shape, -1).masked_fill(x[..., None] == PAD, 0)
