"""The recipes that image_training.py compares with: one on diffusers, and EDM on azula.

Both get AdamW with weight decay, warm-up, linear decay, clipping, an EMA, Backdrift's
allocator settings, and the fastest precision and memory layout on this device. Each is a Backdrift
network too, so that one sampler and one bound serve all. The defaults are the designs that did best
on Fashion-MNIST in trials of 45 to 130 s, which varied the widths, attention, the learning rate and
the batch size. A fourth level, which helps Backdrift, did not help diffusers on colour icons.
"""

import copy
import math
from itertools import product
from time import perf_counter

import numpy as np
import torch
from azula.denoise import KarrasDenoiser
from azula.nn.layers import SineEncoding
from azula.nn.unet import UNet
from azula.noise import VESchedule
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from backdrift import GaussianDiffusion, Model, Schedule
from backdrift.data.arrays.layout import Layout
from backdrift.gaussian import Levels
from backdrift.modalities.arrays.scaled_arrays import ScaledArrayCodec
from backdrift.run_config import ModelConfig
from backdrift.runtime.devices import choose_device, has_native_bfloat16, retain_freed_memory
from backdrift.serialization.history import TrainingHistory


class DiffusersBaseline(nn.Module):
    """A UNet2DModel that learns at uniform timesteps."""

    spacings = "karras", "trailing", "quadratic"

    def __init__(
        self,
        channels: int,
        predict: str = "v",
        widths: tuple[int, ...] = (16, 32, 64),
        attention: bool = False,
    ) -> None:
        super().__init__()
        self.predict = predict
        betas = "squaredcos_cap_v2" if predict == "v" else "linear"
        self.scheduler = DDPMScheduler(beta_schedule=betas)
        self.schedule = Schedule.from_betas(self.scheduler.betas)
        self.clock = "timestep"
        self.unet = UNet2DModel(
            in_channels=channels,
            out_channels=channels,
            block_out_channels=widths,
            layers_per_block=1,
            down_block_types=("DownBlock2D",) * len(widths),
            up_block_types=("UpBlock2D",) * len(widths),
            norm_num_groups=8,
            add_attention=attention,
        )

    def forward(self, x: Tensor, time: Tensor, condition: None = None) -> Tensor:
        return self.unet(x, time).sample.float()

    def compute_loss(self, x0: Tensor) -> Tensor:
        t = torch.randint(1000, (len(x0),), device=x0.device)
        noise = torch.randn_like(x0)
        target = self.scheduler.get_velocity(x0, noise, t) if self.predict == "v" else noise
        return mse_loss(self(self.scheduler.add_noise(x0, noise, t), t), target)


class _TimeConditionedUNet(nn.Module):
    def __init__(self, channels: int, widths: tuple[int, ...], blocks: int) -> None:
        super().__init__()
        self.time = nn.Sequential(SineEncoding(64, omega=100), nn.Linear(64, 64), nn.SiLU())
        depths = [blocks] * len(widths)
        self.unet = UNet(
            channels, channels, hid_channels=widths, hid_blocks=depths, mod_features=64
        )

    def forward(self, x: Tensor, log_sigma: Tensor) -> Tensor:
        return self.unet(x, self.time(log_sigma))


class AzulaBaseline(nn.Module):
    """azula's UNet and KarrasDenoiser, with EDM's log-normal noise (Karras et al. 2022).

    The denoiser takes data of unit variance, where EDM takes 0.5, so pixels and σ are doubled.
    """

    predict = "x0"
    clock = "log-snr"
    schedule = Schedule.geometric()
    spacings = ("karras",)

    def __init__(
        self,
        channels: int,
        widths: tuple[int, ...] = (32, 64, 64),
        blocks: int = 1,
        noise: tuple[float, float] = (-1.2, 1.2),
    ) -> None:
        super().__init__()
        self.noise = noise
        # With these ends, azula's time is log σ.
        self.denoiser = KarrasDenoiser(
            _TimeConditionedUNet(channels, widths, blocks), VESchedule(1, math.e)
        )

    def forward(self, x: Tensor, time: Tensor, condition: None = None) -> Tensor:
        signal = time.sigmoid().sqrt()[:, None, None, None]
        return self.denoiser(2 * x / signal, math.log(2) - time / 2).mean / 2

    def compute_loss(self, x0: Tensor) -> Tensor:
        log_sigma = torch.normal(*self.noise, (len(x0),), device=x0.device)
        return self.denoiser.loss(2 * x0, math.log(2) + log_sigma)


@retain_freed_memory()
def train_baseline(
    network_class: type[DiffusersBaseline | AzulaBaseline],
    images: np.ndarray,
    seconds: float,
    learning_rate: float,
    batch_size: int = 64,
    **design: object,
) -> Model:
    """Train a baseline. Finding its fastest mode is not counted in its time."""
    torch.manual_seed(0)
    device = choose_device(None)
    codec = ScaledArrayCodec.from_range(Layout.from_values(images), 0, 255)
    data = codec.encode(images).to(device)
    network = network_class(data.shape[1], **design).to(device)

    def run_steps(
        network: nn.Module, seconds: float, use_bfloat16: bool, layout: torch.memory_format
    ) -> int:
        parameters = list(network.to(memory_format=layout).parameters())
        optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.99), weight_decay=0.03, fused=True)
        ema = EMAModel(parameters, use_ema_warmup=True, power=0.6, foreach=True)
        steps = 0
        start = perf_counter()
        while (progress := (perf_counter() - start) / seconds) < 1:
            steps += 1
            with torch.autocast(device.type, torch.bfloat16, use_bfloat16):
                loss = network.compute_loss(data[torch.randint(len(data), (batch_size,))])
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            factor = min(1, steps / 50, (1 - progress) / 0.7)
            optimizer.param_groups[0]["lr"] = learning_rate * factor
            optimizer.step()
            optimizer.zero_grad()
            ema.step(parameters)
        ema.copy_to(parameters)
        return steps

    def count_trial_steps(mode: tuple[bool, torch.memory_format]) -> int:
        trial = copy.deepcopy(network)
        run_steps(trial, 0.01, *mode)  # The first step builds kernels.
        return run_steps(trial, seconds / 300 + 0.7, *mode)

    layouts = torch.contiguous_format, torch.channels_last
    modes = product({False, has_native_bfloat16(device)}, layouts)
    mode = max(modes, key=count_trial_steps)
    history = TrainingHistory(step=run_steps(network, seconds, *mode))
    process = GaussianDiffusion(
        network.schedule, network.predict, levels=Levels.of_bits(8), clip=True, clock=network.clock
    )
    config = ModelConfig(codec, process, network=None, compatibility_id="")
    return Model(config, network.eval(), history)
