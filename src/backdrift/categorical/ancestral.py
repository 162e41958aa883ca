"""The ancestral sampler for any kernel, with guidance and filling."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from backdrift.categorical.draws import compute_probabilities
from backdrift.categorical.guidance import GuidedDenoiser
from backdrift.categorical.kernel import Kernel
from backdrift.categorical.sampler import (
    CategoricalSampler,
    CategoricalSamplerContext,
    ReverseProcess,
    create_time_grid,
)
from backdrift.categorical.tensors import PAD
from backdrift.runtime.errors import require

DRAWS_PER_RESAMPLE = 3


@dataclass(frozen=True)
class AncestralSampler(CategoricalSampler[ReverseProcess[Kernel]]):
    """Follow the reverse chain from the prior, with the known tokens on their own forward path.

    Attributes:
        resamples: How often each step is taken when filling. The gaps see only a noisy copy of the
            known tokens, which biases them; repeating the step reduces that (Lugmayr et al. 2022).
    """

    resamples: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.resamples >= 1, f"`resamples={self.resamples}` must be at least 1.")

    def __call__(
        self, process: ReverseProcess[Kernel], context: CategoricalSamplerContext
    ) -> Iterator[Tensor]:
        kernel = process.kernel
        denoiser = context.denoiser
        rng = context.rng
        times = create_time_grid(kernel, context.step_count)[:, None].expand(-1, len(context.known))
        has_known_tokens = (~context.gaps & (context.known != PAD)).any(1, keepdim=True)
        repeat_count = self.resamples - 1 if has_known_tokens.any() else 0

        has_known_tokens = has_known_tokens.to(context.device)
        gaps = context.gaps.to(context.device)
        is_padding = (context.known == PAD).to(context.device)
        known = context.known.clamp(min=0).to(context.device)
        draw_uniform = partial(rng.uniform, known.shape, context.device)

        def take_step(xt: Tensor, s: Tensor, t: Tensor) -> Tensor:
            network_input = xt.masked_fill(is_padding, PAD)
            logits = denoiser.predict_logits(network_input, t)
            gradient = None
            if denoiser.classifier is not None:
                gradient = denoiser.compute_classifier_gradient(network_input, t)
            x0_uniform = draw_uniform()
            xs_uniform = draw_uniform()
            xs = torch.empty_like(xt)
            for chunk in kernel.split_batch(xt):
                step = (xt[chunk], s[chunk], t[chunk])
                gap_logits = logits[..., chunk, :, :].masked_fill(~gaps[chunk, :, None], 0)
                mixture_logits = process.compute_mixture_logits(gap_logits, xt[chunk], t[chunk])
                conditional = mixture_logits[0] if denoiser.predictor.is_paired else mixture_logits
                # To draw from a mixture of posteriors, draw x_0 first. Known tokens are their x_0.
                x0 = denoiser.draw_states(
                    conditional, x0_uniform[chunk], self.temperature, self.top_p
                )
                x0 = x0.where(gaps[chunk], known[chunk])
                xs[chunk] = kernel.draw_posterior(x0, *step, xs_uniform[chunk])
                if denoiser.predictor.is_paired or gradient is not None:
                    guided = self._compute_step_logits(denoiser, mixture_logits, *step)
                    if gradient is not None:
                        guided = guided + gradient[chunk]
                    guided_xs = denoiser.draw_states(guided, x0_uniform[chunk])
                    xs[chunk] = guided_xs.where(gaps[chunk], xs[chunk])
            return xs

        x = kernel.draw_prior(draw_uniform())
        x = x.where(gaps, kernel.draw_forward(known, times[-1], times[0], draw_uniform()))
        for t, s in pairwise(times):
            x = take_step(x, s, t)
            # A row's noise must not depend on whether other rows have known tokens.
            next_draw_count = rng.draw_count + DRAWS_PER_RESAMPLE * (self.resamples - 1)
            for _ in range(repeat_count):
                xt = kernel.draw_forward(x, s, t, draw_uniform())
                x = take_step(xt, s, t).where(has_known_tokens, x)
            rng.draw_count = next_draw_count
            yield x.masked_fill(is_padding, PAD)

    def _compute_step_logits(
        self, denoiser: GuidedDenoiser, mixture_logits: Tensor, xt: Tensor, s: Tensor, t: Tensor
    ) -> Tensor:
        """Return log p(x_s | x_t) under classifier-free guidance, from the mixture's logits."""

        def compute_log_mixture(logits: Tensor, top_p: float) -> Tensor:
            probabilities = compute_probabilities(logits, self.temperature, top_p)
            return denoiser.predictor.kernel.compute_mixture(probabilities, xt, s, t).log()

        if not denoiser.predictor.is_paired:
            return compute_log_mixture(mixture_logits, self.top_p)
        conditional = compute_log_mixture(mixture_logits[0], self.top_p)
        return denoiser.combine_logits(conditional, compute_log_mixture(mixture_logits[1], 1))
