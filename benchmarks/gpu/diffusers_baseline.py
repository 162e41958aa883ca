"""A diffusers `UNet2DModel` with a tuned training loop.

It predicts velocity on the cosine schedule, with bfloat16, channels-last tensors, data on the
device, fused AdamW, warm-up, linear decay, clipping and an EMA, and never reads the loss back.
Compiled, its forward and backward passes are also CUDA graphs.
"""

import copy
import time

import numpy as np
import torch
from diffusers import DDPMScheduler, DPMSolverMultistepScheduler, UNet2DModel
from frechet_distance import encode_images, flip_randomly
from torch.nn import functional as F

TIMESTEP_COUNT = 1000
SCHEDULE = {"beta_schedule": "squaredcos_cap_v2", "prediction_type": "v_prediction"}
STARTUP_STEPS = 3
"""These steps compile and capture, so the learning rate's schedule starts after them."""

WARMUP_STEPS = 100
DECAY_FRACTION = 0.7
EMA_POWER = 13
SAMPLING_STEPS = 30
SAMPLING_BATCH_SIZE = 1000


class DiffusersTrainer:
    """Trains and samples one network. With `is_small`, it is only large enough for a smoke test."""

    def __init__(self, images: np.ndarray, device: str, use_compile: bool, is_small: bool) -> None:
        torch.manual_seed(0)
        torch.backends.cudnn.benchmark = True
        self.data = encode_images(images, device)
        self.device = self.data.device
        self.is_cuda = self.device.type == "cuda"
        self.batch_size = 4 if is_small else 128
        levels = 1 if is_small else 3
        self.network = UNet2DModel(
            in_channels=self.data.shape[1],
            out_channels=self.data.shape[1],
            block_out_channels=(8,) if is_small else (64, 128, 128),
            layers_per_block=1 if is_small else 2,
            down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D")[:levels],
            up_block_types=("UpBlock2D", "AttnUpBlock2D", "UpBlock2D")[:levels],
            add_attention=not is_small,
            attention_head_dim=64,
            norm_num_groups=4 if is_small else 32,
        ).to(self.device, memory_format=torch.channels_last)
        self.initial_weights = copy.deepcopy(self.network.state_dict())
        self.ema_network = copy.deepcopy(self.network).eval().requires_grad_(False)
        alpha_bar = DDPMScheduler(TIMESTEP_COUNT, **SCHEDULE).alphas_cumprod
        self.alpha_bar = alpha_bar.to(self.device).view(-1, 1, 1, 1)
        self.compute_loss = self._compute_loss
        if use_compile:
            self.compute_loss = torch.compile(self._compute_loss, mode="reduce-overhead")

    def train(self, learning_rate: float, deadline: float, use_flip: bool) -> int:
        """Train from the initial weights until `time.perf_counter()` reaches `deadline`.

        Returns:
            The number of steps.
        """
        self.network.load_state_dict(self.initial_weights)
        self.ema_network.load_state_dict(self.initial_weights)
        parameters = list(self.network.parameters())
        ema_parameters = list(self.ema_network.parameters())
        optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.99), weight_decay=0.03, fused=True)
        step = 0
        progress = 0.0
        while progress < 1:
            step += 1
            torch.compiler.cudagraph_mark_step_begin()
            x0 = self.data[torch.randint(len(self.data), (self.batch_size,), device=self.device)]
            x0 = flip_randomly(x0) if use_flip else x0
            t = torch.randint(TIMESTEP_COUNT, (self.batch_size,), device=self.device)
            self.compute_loss(x0, t, torch.randn_like(x0)).backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            factor = min(1, step / WARMUP_STEPS, (1 - progress) / DECAY_FRACTION)
            optimizer.param_groups[0]["lr"] = learning_rate * factor
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                torch._foreach_lerp_(ema_parameters, parameters, 1 - (1 - 1 / step) ** EMA_POWER)
            now = time.perf_counter()
            if step <= STARTUP_STEPS:
                start_time = now
            else:
                progress = 1 if now >= deadline else (now - start_time) / (deadline - start_time)
        if self.is_cuda:
            torch.cuda.synchronize(self.device)
        return step

    @torch.no_grad()
    def sample(self, count: int) -> np.ndarray:
        """Draw uint8 images by DPM-Solver++, with the quadratic timesteps of Song et al. (2021)."""
        scheduler = DPMSolverMultistepScheduler(TIMESTEP_COUNT, **SCHEDULE)
        fractions = np.arange(SAMPLING_STEPS, 0, -1) / SAMPLING_STEPS
        timesteps = np.rint((TIMESTEP_COUNT - 1) * fractions**2).astype(int).tolist()
        noise = torch.randn(count, *self.data.shape[1:], device=self.device)
        batches = []
        for x in noise.split(SAMPLING_BATCH_SIZE):
            scheduler.set_timesteps(timesteps=timesteps)
            for t in scheduler.timesteps:
                with torch.autocast(self.device.type, torch.bfloat16, self.is_cuda):
                    velocity = self.ema_network(x, int(t)).sample
                x = scheduler.step(velocity.float(), t, x).prev_sample
            batches.append(x)
        pixels = ((torch.cat(batches).nan_to_num() + 1) * 127.5).round().clamp(0, 255)
        return pixels.byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()

    def _compute_loss(self, x0: torch.Tensor, t: torch.Tensor, eps: torch.Tensor) -> torch.Tensor:
        alpha = self.alpha_bar[t].sqrt()
        sigma = (1 - self.alpha_bar[t]).sqrt()
        with torch.autocast(self.device.type, torch.bfloat16, self.is_cuda):
            velocity = self.network(alpha * x0 + sigma * eps, t, return_dict=False)[0]
        return F.mse_loss(velocity.float(), alpha * eps - sigma * x0)
