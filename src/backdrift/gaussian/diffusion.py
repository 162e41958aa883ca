"""The Gaussian diffusion process (Sohl-Dickstein et al. 2015; Ho et al. 2020)."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor
from torch.distributions import Normal

from backdrift.conditioning import NetworkCondition
from backdrift.gaussian import losses
from backdrift.gaussian.coefficients import combine_linearly, convert_like, expand_coefficient
from backdrift.gaussian.decoder import Levels, compute_log_density
from backdrift.gaussian.guidance import apply_classifier_free_guidance, apply_classifier_guidance
from backdrift.gaussian.inpainting import Inpainter
from backdrift.gaussian.predictions import TARGETS, Estimate
from backdrift.gaussian.sampler_selection import SelectedSampler, select_sampler
from backdrift.gaussian.schedules import (
    CLEAN,
    Schedule,
    compute_added_variance,
    compute_posterior_coefficients,
    interpolate_knots,
    scales,
)
from backdrift.gaussian.support import compute_posterior_mean
from backdrift.network_protocol import Network, in_evaluation_mode
from backdrift.process import Chain, Denoiser, ScoringInputs, validate_output_shape
from backdrift.runtime.devices import get_float64_device, is_eager_on_cpu
from backdrift.runtime.errors import InputError, require, require_choice
from backdrift.runtime.randomness import Device, RandomStream
from backdrift.sampler_config import SamplerConfig, SamplingInputs, SamplingPlan

MAX_NETWORK_LOG_SNR = 30.0


@dataclass(eq=False)
class GaussianDiffusion(Chain[Estimate]):
    """Diffusion that turns data of about unit variance into standard normal noise.

    Data has shape (batch, channels, ...). Times are log-SNRs: float64, on the device of `times`,
    with shape (batch,), or () if the batch shares one. Of two times, `s` is the less noisy.

    Args:
        schedule: The grid of noise levels.
        predict: What the network outputs: "eps", "x0", "score", "v" or "mean".
        variance: Of a reverse step: "small" (β̃), "large" (β), "learned" (the network doubles its
            output channels), or the table that `with_analytic_variance` measures.
        weighting: Of the loss: "simple", "min-snr" or "elbo" (the bound itself).
        levels: The values that integer data takes. Without them the bound is a density.
        clip: Clamp x̂_0 to the range of `levels`.
        clock: The time that the network sees: "log-snr", or "timestep" counted from 0.
        step_weights: How often training draws each of the T steps. By default equally, or for
            "elbo" by the expected size of each term.
        edge_weight: The weight, in a squared-error loss, of the squared differences between
            adjacent errors. The best denoiser stays the same, but fine detail is learned sooner.
        precondition: Give the network the skip connection and output scale that leave it a target
            of unit variance (Karras et al. 2022). `predict` then only weights the loss.
        decoder_variance: Of p(x_0 | x_1): "forward" (β_1), or "posterior" (β̃_2, as Ho et al.).
        support: The few values that the data takes; see `compute_posterior_mean`. It needs
            `precondition` and `support_log_prior`.
        support_log_prior: The log probabilities of those values, then of any other.
        solver_steps: Replaces the default step count of the multistep sampler.
    """

    schedule: Schedule
    predict: str = "v"
    _: KW_ONLY
    variance: str | Tensor = "small"
    weighting: str = "simple"
    levels: Levels | None = None
    clip: bool = False
    clock: str = "log-snr"
    step_weights: Tensor | None = None
    edge_weight: float = 0.0
    precondition: bool = False
    decoder_variance: str = "forward"
    support: Tensor | None = None
    support_log_prior: Tensor | None = None
    solver_steps: int | None = None

    def __post_init__(self) -> None:
        require_choice("prediction", self.predict, TARGETS)
        require_choice("weighting", self.weighting, losses.WEIGHTINGS)
        require_choice("clock", self.clock, ("log-snr", "timestep"))
        require_choice("decoder variance", self.decoder_variance, ("forward", "posterior"))
        if isinstance(self.variance, str):
            require_choice("variance", self.variance, ("small", "large", "learned"))
        require(self.edge_weight >= 0, f"`edge_weight={self.edge_weight}` must not be negative.")
        require(self.levels or not self.clip, "`clip=True` needs `levels`, which give the range.")
        require(
            self.support is None or (self.precondition and self.support_log_prior is not None),
            "`support` needs `support_log_prior` and `precondition=True`.",
        )
        self.times = self.schedule.times
        require(
            self.times[-1].isfinite() or self.predict not in ("eps", "score"),
            f"At zero terminal SNR, `predict={self.predict!r}` does not determine the data. "
            "Predict v or x0.",
        )

    def to(self, device: Device) -> Self:
        device = get_float64_device(device)
        process = self._map_value_tables(lambda table: table.to(device))
        process.schedule = Schedule(self.times.to(device))
        process.times = process.schedule.times
        process.step_distribution = self.step_distribution.to(device)
        if isinstance(self.variance, Tensor):
            process.variance = self.variance.to(device)
        return process

    def _map_value_tables(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return a shallow copy with `function` applied to the tables of the data's values."""
        process = copy.copy(self)
        if self.levels is not None:
            process.levels = self.levels.map_tensors(function)
        if self.support is not None:
            process.support = function(self.support)
        if self.support_log_prior is not None:
            process.support_log_prior = function(self.support_log_prior)
        return process

    # The distributions of single steps.

    def transition(self, xs: Tensor, s: Tensor, t: Tensor) -> Normal:
        """Return q(x_t | x_s) = N(√(1 - β) x_s, β), where β = 1 - ᾱ_t / ᾱ_s.

        With s = CLEAN it is the marginal q(x_t | x_0).
        """
        variance = compute_added_variance(s, t)
        mean = expand_coefficient((1 - variance).sqrt(), xs) * xs
        return _make_normal(mean, expand_coefficient(variance, xs))

    def corrupt(self, x0: Tensor, t: Tensor, rng: RandomStream) -> Tensor:
        eps = rng.normal(x0)
        return Estimate(x0.to(eps.dtype), eps, t).compute_state(t)

    def posterior(self, x0: Tensor, xt: Tensor, s: Tensor, t: Tensor) -> Normal:
        """Return q(x_s | x_t, x_0) = N(c_0 x_0 + c_t x_t, β̃) (Ho et al. 2020, eq. 6 and 7)."""
        c_0, c_t, variance = compute_posterior_coefficients(s, t)
        return _make_normal(combine_linearly(c_0, x0, c_t, xt), expand_coefficient(variance, xt))

    def reverse(self, estimate: Estimate, xt: Tensor, s: Tensor, t: Tensor) -> Normal:
        """Return p(x_s | x_t) = N(c_0 x̂_0 + c_t x_t, σ²), where `variance` chooses σ²."""
        c_0, c_t, small = compute_posterior_coefficients(s, t)
        mean = combine_linearly(c_0, estimate.x0, c_t, xt)
        return _make_normal(mean, self._compute_reverse_variance(estimate, s, t, c_0, small))

    def _compute_reverse_variance(
        self, estimate: Estimate, s: Tensor, t: Tensor, c_0: Tensor, small: Tensor
    ) -> Tensor:
        """Return σ², which broadcasts against the data, given the posterior's c_0 and β̃."""
        like = estimate.x0
        is_final = s == CLEAN
        if isinstance(self.variance, Tensor):
            log_error = interpolate_knots(-t, self.variance[0], self.variance[1])
            variance = expand_coefficient(small + c_0**2 * log_error.exp(), like)
            if self.levels is None or _is_all_false(is_final):
                return variance
            decoder_variance = self.levels.compute_decoder_variance(variance)
            return decoder_variance.where(expand_coefficient(is_final, like).bool(), variance)
        large = compute_added_variance(s, t)
        # β̃ is 0 on the final step, which no decoder can use, so β̃_2 replaces it.
        if not _is_all_false(is_final):
            second = compute_posterior_coefficients(self.times[1], self.times[2])[2]
            small = torch.where(is_final, second, small)
        if estimate.variance is not None:
            log_small = expand_coefficient(small.log(), like)
            log_large = expand_coefficient(large.log(), like)
            return torch.lerp(log_small, log_large, (estimate.variance + 1) / 2).exp()
        decoder_variance = small if self.decoder_variance == "posterior" else large
        variance = small if self.variance == "small" else large
        return expand_coefficient(torch.where(is_final, decoder_variance, variance), like)

    def reverse_step(
        self, prediction: Estimate, xt: Tensor, s: Tensor, t: Tensor, rng: RandomStream
    ) -> Tensor:
        """Draw from p(x_s | x_t). The final step returns its mean."""
        reverse = self.reverse(prediction, xt, s, t)
        return reverse.mean + expand_coefficient(s != CLEAN, xt) * reverse.stddev * rng.normal(xt)

    # From a network to a denoiser.

    def compute_network_time(self, t: Tensor, device: Device) -> Tensor:
        """Return times as the network sees them: finite, float32 and on its `clock`."""
        if self.clock == "timestep":
            return (self.schedule.compute_step(t) - 1).float().to(device)
        return t.clamp(-MAX_NETWORK_LOG_SNR, MAX_NETWORK_LOG_SNR).float().to(device)

    def _call_network(
        self, network: Network, condition: NetworkCondition | None, xt: Tensor, t: Tensor
    ) -> Tensor:
        time = self.compute_network_time(t, xt.device if t.ndim else t.device)
        if not t.ndim:
            time = torch.full((len(xt),), time.item(), dtype=torch.float32, device=xt.device)
        return network(xt, time, condition)

    def _predict_estimate(
        self, network: Network, condition: NetworkCondition | None, xt: Tensor, t: Tensor
    ) -> Estimate:
        """Convert the network's output to an unclipped Estimate."""
        output = self._call_network(network, condition, xt, t).to(xt.dtype)
        is_learned = isinstance(self.variance, str) and self.variance == "learned"
        channel_count = xt.shape[1] * (2 if is_learned else 1)
        validate_output_shape(output, (len(xt), channel_count, *xt.shape[2:]))
        value, variance = output.chunk(2, dim=1) if is_learned else (output, None)
        target = "v" if self.precondition else self.predict
        estimate = Estimate.from_target(target, value, xt, t, self.schedule)
        if self.support is not None and self.support_log_prior is not None:
            x0 = compute_posterior_mean(self.support, self.support_log_prior, estimate.x0, t)
            estimate = estimate.with_x0(x0)
        return replace(estimate, variance=variance)

    def denoiser(
        self, network: Network, condition: NetworkCondition | None = None
    ) -> Denoiser[Estimate]:
        return self.create_guided_denoiser(network, condition)

    def create_guided_denoiser(
        self,
        network: Network,
        condition: NetworkCondition | None = None,
        guidance: float = 1.0,
        classifier: Network | None = None,
        clip: bool | None = None,
    ) -> Denoiser[Estimate]:
        """Return `denoiser(xt, t)`, which runs `network` in evaluation mode, guides, then clips.

        Args:
            network: Called as `network(x, time, condition)`.
            condition: For the classifier if there is one, or else for the network.
            guidance: The scale γ: 0 is unconditional, 1 is plain conditional, more sharpens.
            classifier: Returns log p(condition | x_t), shape (batch,). Without it, guidance is
                classifier-free.
            clip: Overrides the process's own setting.
        """
        _validate_guidance(guidance)
        network = in_evaluation_mode(network)
        denoiser: Denoiser[Estimate]
        if classifier is not None:
            log_prob = partial(self._call_network, in_evaluation_mode(classifier), condition)
            unconditional = partial(self._predict_estimate, network, None)
            denoiser = apply_classifier_guidance(unconditional, log_prob, guidance)
        else:
            if guidance != 1:
                require(
                    condition is not None, f"`guidance={guidance}` needs a label or a classifier."
                )
                network = apply_classifier_free_guidance(network, guidance)
            denoiser = partial(self._predict_estimate, network, condition)
        if not (self.clip if clip is None else clip):
            return denoiser
        levels = self.levels or Levels.of_bits()

        def denoise_and_clip(xt: Tensor, t: Tensor) -> Estimate:
            estimate = denoiser(xt, t)
            return estimate.with_x0(levels.clip(estimate.x0))

        return denoise_and_clip

    # The terms of the bound.

    def compute_prior_term(self, x0: Tensor) -> Tensor:
        return self._compute_prior_terms(x0).flatten(1).sum(1)

    def _compute_prior_terms(self, x0: Tensor) -> Tensor:
        """Return (ᾱ_T x_0² - ᾱ_T - log(1 - ᾱ_T)) / 2 for each dimension."""
        alpha_bar = torch.sigmoid(self.times[-1])
        offset = alpha_bar + torch.log1p(-alpha_bar)
        return (convert_like(alpha_bar, x0) * x0**2 - convert_like(offset, x0)) / 2

    def compute_step_term(
        self, prediction: Estimate, x0: Tensor, xt: Tensor, s: Tensor, t: Tensor
    ) -> Tensor:
        return self._compute_step_terms(prediction, x0, s, t).flatten(1).sum(1)

    def _compute_step_terms(self, estimate: Estimate, x0: Tensor, s: Tensor, t: Tensor) -> Tensor:
        """Return (c_0² (x_0 - x̂_0)² / σ² + β̃ / σ² - 1 - log(β̃ / σ²)) / 2 for each dimension.

        Where s is CLEAN, return -log p(x_0 | x_1) instead.
        """
        c_0, _, small = compute_posterior_coefficients(s, t)
        variance = self._compute_reverse_variance(estimate, s, t, c_0, small)
        is_final = s == CLEAN
        # The means differ by c_0 (x_0 - x̂_0); subtracting them would lose that to rounding.
        mean_term = (expand_coefficient(c_0, variance) * (x0 - estimate.x0)) ** 2 / variance
        log_ratio = (variance / expand_coefficient(small.masked_fill(is_final, 1), variance)).log()
        terms = (mean_term + (log_ratio + torch.expm1(-log_ratio))) / 2
        if _is_all_false(is_final):
            return terms
        log_prob = self._compute_decoder_log_prob(x0, estimate.x0, variance).to(terms.dtype)
        return torch.where(expand_coefficient(is_final, terms).bool(), -log_prob, terms)

    def _compute_decoder_log_prob(self, x0: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """Return log p(x_0 | x_1) for each dimension."""
        if self.levels is None:
            return compute_log_density(_make_normal(mean, variance), x0)
        log_prob = self.levels.log_prob(x0, mean, variance.sqrt())
        if self.support_log_prior is None:
            return log_prob
        # Outside the support the error is as large as the noise, whatever the mean error is.
        noise_variance = convert_like(torch.sigmoid(-self.times[1]), x0)
        outside_std = self.levels.compute_decoder_variance(noise_variance).sqrt()
        log_outside = convert_like(self.support_log_prior[-1], x0)
        return torch.logaddexp(
            torch.log1p(-log_outside.exp()) + log_prob,
            log_outside + self.levels.log_prob(x0, mean, outside_std),
        )

    def estimate_term_sizes(self) -> Tensor:
        """Return the terms of a reference model whose error decays as on photographs."""
        s = self.times[1:-1]
        t = self.times[2:]
        sigma = torch.exp(-t / 2).clamp(max=1e3)
        error = (sigma**2 / (1 + sigma / 0.02) ** 0.75 / (1 + sigma)).sqrt()[:, None]
        zero = torch.zeros_like(error)
        terms = self.compute_step_term(Estimate(error, zero, t), zero, zero, s, t)
        # The reconstruction term is about one nat, or for a density says nothing of its noise.
        return torch.cat([terms.new_ones(1), terms])

    # Training.

    def compute_training_weights(self) -> Tensor:
        if self.step_weights is not None:
            return self.step_weights
        if self.weighting == "elbo":
            return self.estimate_term_sizes()
        return super().compute_training_weights()

    def _compute_loss(self, inputs: ScoringInputs) -> Tensor:
        """Return w(t) ‖v - v̂‖², or for "elbo" an unbiased estimate of the bound, per dimension."""
        steps, probabilities = self.step_distribution.draw(len(inputs.x0), inputs.rng)
        s = self.times[steps - 1]
        t = self.times[steps]
        eps = inputs.rng.normal(inputs.x0)
        x0 = inputs.x0.to(eps.dtype)
        xt = Estimate(x0, eps, t).compute_state(t)
        estimate = self._predict_estimate(inputs.network, inputs.condition, xt, t)

        def estimate_sum_of_steps(estimate: Estimate) -> Tensor:
            terms = self._compute_step_terms(estimate, x0, s, t)
            return terms / expand_coefficient(probabilities, terms)

        if self.weighting == "elbo":
            bound = self._compute_prior_terms(x0) + estimate_sum_of_steps(estimate)
            return losses.compute_masked_mean(bound, inputs.mask)
        a, b = scales(t)
        scale = losses.compute_velocity_weight(
            self.weighting, self.predict, t, self.schedule
        ).sqrt()
        error = combine_linearly(scale * a, estimate.eps - eps, -scale * b, estimate.x0 - x0)
        loss = losses.compute_squared_error(error, self.edge_weight, inputs.mask)
        if estimate.variance is None:
            return loss
        # The bound trains only the variance (Nichol and Dhariwal 2021, eq. 16).
        bound = estimate_sum_of_steps(replace(estimate, x0=estimate.x0.detach()))
        return loss + losses.HYBRID_WEIGHT * losses.compute_masked_mean(bound, inputs.mask)

    # Sampling.

    def plan_sampling(
        self, config: SamplerConfig, shape: Sequence[int], *, is_filling: bool
    ) -> SamplingPlan:
        if config.guidance is not None:
            _validate_guidance(config.guidance)
        # Samplers compute their coefficients on the host.
        process = self if self.times.is_cpu else self.to("cpu")
        is_multistep = not is_filling and config.sampler in (None, "multistep")
        if self.solver_steps and is_multistep and config.steps is None and config.timesteps is None:
            config = replace(config, steps=min(self.solver_steps, self.schedule.steps))
        selected = select_sampler(config, process.schedule, shape, is_filling=is_filling)
        return SamplingPlan(selected.description, partial(process._run_sampler, selected, config))

    @torch.no_grad()
    def _run_sampler(
        self,
        selected: SelectedSampler,
        config: SamplerConfig,
        network: Network,
        inputs: SamplingInputs,
    ) -> Iterator[Tensor]:
        x = inputs.noise
        if x is None:
            x = inputs.rng.normal(torch.empty(inputs.shape, device=inputs.device))
        require(x.shape == inputs.shape, f"`noise` has shape {tuple(x.shape)}, not {inputs.shape}.")
        x = x.to(inputs.device, torch.promote_types(x.dtype, torch.float32))
        sampler = selected.sampler
        condition = inputs.condition
        if isinstance(sampler, Inpainter):
            if inputs.known is None or inputs.gaps is None:
                raise InputError("Filling needs `known`, and `gaps`, a mask of what to generate.")
            sampler = sampler.with_known_values(inputs.known, inputs.gaps, x)
            condition = None if condition is None else sampler.expand_condition(condition)
        process = self._map_value_tables(partial(convert_like, like=x))
        guidance = 1.0 if config.guidance is None else config.guidance
        denoiser = process.create_guided_denoiser(
            network, condition, guidance, inputs.classifier, config.clip
        )
        yield from sampler(process, denoiser, x, selected.times, inputs.rng)


def _validate_guidance(guidance: float) -> None:
    require(math.isfinite(guidance), f"`guidance={guidance}` must be a finite number.")


def _is_all_false(mask: Tensor) -> bool:
    """Return whether `mask` is known to be all False without a read from the device."""
    return is_eager_on_cpu(mask) and not mask.any()


def _make_normal(mean: Tensor, variance: Tensor) -> Normal:
    return Normal(mean, variance.sqrt(), validate_args=False)
