"""A U-Net for images and one-dimensional signals of any size, built to converge quickly.

Activations are channels-last, which suits both oneDNN and tensor cores. A signal is treated as an
image of height 1, whose kernels and patches also have height 1.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NotRequired, TypedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from backdrift.conditioning import NetworkCondition
from backdrift.conditioning.encoder import (
    FieldSpecs,
    count_joined_values,
    join_fields,
    select_specs,
)
from backdrift.networks.layers import (
    ACCELERATOR_SPEEDUP,
    ConditionEmbedding,
    embed_sinusoidal,
    normalize_features,
    zero_initialize,
)
from backdrift.runtime.errors import require

HEAD_WIDTH = 64
TEMPLATE_SIDE = 8
NOISE_VARIANCE_FLOOR = 1e-6
"""Bounds the gradients of the anchors."""


def _get_kernel_size(side: int, axes: int) -> tuple[int, int]:
    return (side if axes == 2 else 1, side)


def _create_convolution(
    in_channels: int, out_channels: int, axes: int, bias: bool = True, pointwise: bool = False
) -> nn.Conv2d:
    kernel_size = _get_kernel_size(1 if pointwise else 3, axes)
    return nn.Conv2d(in_channels, out_channels, kernel_size, padding="same", bias=bias)


def _pad_to_multiple(x: Tensor, multiples: tuple[int, int]) -> Tensor:
    extra_rows = -x.shape[2] % multiples[0]
    extra_columns = -x.shape[3] % multiples[1]
    return F.pad(x, (0, extra_columns, 0, extra_rows)) if extra_rows or extra_columns else x


def _crop_like(x: Tensor, reference: Tensor) -> Tensor:
    return x[:, :, : reference.shape[2], : reference.shape[3]]


def _normalize_channels(x: Tensor) -> Tensor:
    """Normalize each pixel over its channels: much cheaper than group norm in this layout."""
    return normalize_features(x.movedim(1, -1)).movedim(-1, 1)


def _pool_features(x: Tensor) -> Tensor:
    """Average the activated features over all positions, giving shape (batch, width)."""
    return F.silu(_normalize_channels(x)).mean(dim=(2, 3))


class _ResidualBlock(nn.Module):
    """Two convolutions on a residual branch, scaled and shifted in between by the context.

    A lean block has no normalization and a pointwise second convolution, and so half the cost.
    """

    def __init__(self, width: int, context_width: int, axes: int, lean: bool) -> None:
        super().__init__()
        self.lean = lean
        self.first = _create_convolution(width, width, axes, bias=False)
        self.modulation = nn.Linear(context_width, 2 * width)
        self.second = zero_initialize(
            _create_convolution(width, width, axes, bias=False, pointwise=lean)
        )

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        scale, shift = self.modulation(context)[:, :, None, None].chunk(2, dim=1)
        hidden = self.first(x if self.lean else _normalize_channels(x))
        residual: Tensor = self.second(F.silu(torch.addcmul(shift, hidden, 1 + scale)))
        return x + residual


class _Attention(nn.Module):
    """Self-attention between all pixels, on a residual branch."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.head_count = math.gcd(width, max(1, width // HEAD_WIDTH))
        self.inputs = nn.Linear(width, 3 * width, bias=False)
        self.output = zero_initialize(nn.Linear(width, width, bias=False))

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        pixels = x.movedim(1, -1)
        projected = self.inputs(pixels).flatten(1, 2).unflatten(2, (3, self.head_count, -1))
        # Normalized queries and keys bound the scores, which Muon would otherwise inflate.
        # Each has shape (batch, heads, pixels, head width).
        query, key, value = normalize_features(projected.permute(2, 0, 3, 1, 4)).unbind()
        attended = F.scaled_dot_product_attention(query, key, value)
        residual: Tensor = self.output(attended.transpose(1, 2).reshape(pixels.shape))
        return x + residual.movedim(-1, 1)


class _Stem(nn.Module):
    """Embed patches of the input together with their positions."""

    frequencies: Tensor

    def __init__(self, channels: int, width: int, patch: int, axes: int) -> None:
        super().__init__()
        self.patch_size = _get_kernel_size(patch, axes)
        self.pixels = _create_convolution(channels * math.prod(self.patch_size), width, axes)
        self.register_buffer("frequencies", torch.logspace(1, -7, 16, base=2), persistent=False)
        self.row = nn.Linear(2 * len(self.frequencies), width)
        self.column = nn.Linear(2 * len(self.frequencies), width)
        self.position = zero_initialize(nn.Linear(width, width, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        x = _pad_to_multiple(x, self.patch_size)
        patch_height, patch_width = self.patch_size
        row_count = x.shape[2] // patch_height
        column_count = x.shape[3] // patch_width
        x = x.reshape(*x.shape[:2], row_count, patch_height, column_count, patch_width)
        # (batch, rows, columns, channels × patch height × patch width)
        patches = x.permute(0, 2, 4, 1, 3, 5).flatten(3).contiguous()

        indices = torch.arange(max(row_count, column_count), device=x.device)
        sinusoids = embed_sinusoidal(indices, self.frequencies)
        grid = self.row(sinusoids[:row_count, None]) + self.column(sinusoids[:column_count])
        position: Tensor = self.position(F.silu(grid))
        embedded: Tensor = self.pixels(patches.movedim(-1, 1))
        return embedded + position.movedim(-1, 0)


class _Template(nn.Module):
    """Turn the context into a coarse feature map, which says where the condition puts what."""

    def __init__(self, context_width: int, width: int, axes: int) -> None:
        super().__init__()
        self.shape = (width, *_get_kernel_size(TEMPLATE_SIDE, axes))
        self.output = zero_initialize(nn.Linear(context_width, math.prod(self.shape), bias=False))

    def forward(self, features: Tensor, context: Tensor) -> Tensor:
        template = self.output(context).view(-1, *self.shape)
        return features + F.interpolate(template, features.shape[2:], mode="nearest")


class _Level(nn.ModuleList):
    """Layers that share a resolution, applied in order."""

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        for layer in self:
            x = layer(x, context)
        return x


def _create_levels(
    widths: Sequence[int], depths: Sequence[int], axes: int, lean: bool
) -> list[_Level]:
    """Return the blocks at each resolution, finest first. Only the finest can be lean."""
    require(
        len(widths) == len(depths),
        f"`widths={widths}` and `depths={depths}` must have the same length.",
    )
    return [
        _Level(_ResidualBlock(width, widths[-1], axes, lean and level == 0) for _ in range(depth))
        for level, (width, depth) in enumerate(zip(widths, depths, strict=True))
    ]


class _Encoder(nn.Module):
    """Blocks at successively halved resolutions; returns the features at each, finest first."""

    def __init__(
        self,
        widths: Sequence[int],
        depths: Sequence[int],
        attention: bool,
        axes: int,
        lean: bool = False,
    ) -> None:
        super().__init__()
        self.stride = _get_kernel_size(2, axes)
        self.shrink = nn.ModuleList(
            nn.Conv2d(fine, coarse, self.stride, self.stride) for fine, coarse in pairwise(widths)
        )
        levels = _create_levels(widths, depths, axes, lean)
        if attention:
            levels[-1].append(_Attention(widths[-1]))
        self.levels = nn.ModuleList(levels)

    def forward(self, x: Tensor, context: Tensor) -> list[Tensor]:
        features = [self.levels[0](x, context)]
        for level, downsample in enumerate(self.shrink, start=1):
            downsampled = downsample(_pad_to_multiple(features[-1], self.stride))
            features.append(self.levels[level](downsampled, context))
        return features


class _Upsample(nn.ConvTranspose2d):
    """A transposed convolution without overlap, as a pointwise one: three times faster on a CPU."""

    def forward(self, x: Tensor, output_size: list[int] | None = None) -> Tensor:
        assert self.bias is not None
        kernel_height, kernel_width = self.kernel_size
        weight = self.weight.permute(2, 3, 1, 0).reshape(-1, self.in_channels, 1, 1)
        patches = F.conv2d(x, weight, self.bias.repeat(kernel_height * kernel_width))
        patches = torch.unflatten(patches, 1, (kernel_height, kernel_width, self.out_channels))
        # (batch, rows × kernel height, columns × kernel width, channels)
        pixels = patches.permute(0, 4, 1, 5, 2, 3).flatten(3, 4).flatten(1, 2)
        return pixels.movedim(-1, 1)


class _Head(nn.Module):
    """Turn patch features into pixels, with a skip connection from each input pixel to its output.

    At low noise the target depends on differences far finer than bfloat16 features resolve: above
    all, on whether a pixel is within the noise of a value that the data often takes exactly, such
    as a black background. So each of the first `anchored_channels` has two such values, its
    anchors, and the features only predict a gate for each. The skip connection runs in float32. It
    predicts a velocity, which at low noise is also ε; a network trained on another target must
    learn to close the gates.
    """

    def __init__(
        self,
        anchored_channels: int,
        out_channels: int,
        width: int,
        patch: int,
        axes: int,
        lean: bool,
        anchors: Sequence[float] | None,
    ) -> None:
        super().__init__()
        self.patch_size = _get_kernel_size(patch, axes)
        self.anchored_channels = anchored_channels
        self.out_channels = out_channels
        patch_outputs = (out_channels + 2 * anchored_channels) * math.prod(self.patch_size)
        self.pixels = zero_initialize(
            _create_convolution(width, patch_outputs, axes, pointwise=lean)
        )
        values = torch.tensor(anchors or [-1.0] * anchored_channels + [1.0] * anchored_channels)
        self.anchors = nn.Parameter(values, requires_grad=anchored_channels > 0 and not anchors)

    def forward(self, features: Tensor, x: Tensor, time: Tensor) -> Tensor:
        patches = self.pixels(features).unflatten(1, (-1, *self.patch_size))
        # (batch, channels, rows × patch height, columns × patch width)
        pixels = patches.permute(0, 1, 4, 2, 5, 3).flatten(4, 5).flatten(2, 3)
        # With so few channels, arithmetic is several times faster along rows than across channels.
        pixels = _crop_like(pixels, x).contiguous().float()
        output, gates = torch.split(pixels, [self.out_channels, 2 * self.anchored_channels], dim=1)
        if not self.anchored_channels:
            return output
        correction = self._compute_correction(output, gates, x, time)
        unanchored_channels = self.out_channels - self.anchored_channels
        return output + F.pad(correction, (0, 0, 0, 0, 0, unanchored_channels))

    def _compute_correction(self, output: Tensor, gates: Tensor, x: Tensor, time: Tensor) -> Tensor:
        """Return Σ P(x0 = anchor) · (velocity if x0 = anchor, less `output`) over both anchors."""
        channels = self.anchored_channels
        time = time.view(-1, 1, 1, 1, 1)
        anchors = self.anchors.view(2, channels, 1, 1)
        alpha = time.sigmoid().sqrt()
        sigma = ((-time).sigmoid() + NOISE_VARIANCE_FLOOR).sqrt()
        # The noise, and the output's error, supposing that the clean pixel is exactly the anchor.
        # Negating the small tensors spares the backward pass from negating the large ones.
        scaled = x[:, None, :channels].contiguous() / sigma
        eps = scaled + anchors * (-alpha / sigma)
        error = alpha * scaled - output[:, None, :channels] + anchors * -(alpha**2 / sigma + sigma)
        # Bayes' rule: prior log-odds from the features, initially -2, plus the log-likelihood.
        log_odds = (4 * gates - 2).view_as(eps).add(eps * eps, alpha=-0.5)
        correction: Tensor = (log_odds.clamp_min(-30).sigmoid() * error).sum(1)
        return correction


class UNet(nn.Module):
    """A denoiser for images, or for signals with `axes=1`, of any size.

    Every output depends on the whole input: the pooled coarsest features modulate the decoder.
    `choose_unet_size` chooses the keyword-only arguments.

    Args:
        channels: Input channels. If some are side information, the noisy data comes first.
        out_channels: Output channels. The prediction comes first, then any extras.
        classes: Number of class labels; 0 for a network without labels.
        anchored: Whether the input has Gaussian noise, which the head can undo at exact values.
        anchors: Those values: one for each channel, then a second for each. By default they are
            learned, which is slower, and can converge to other values.
        fields: The condition's other fields, by name.
        widths: Features at each resolution, finest first. Each has half the side of the last.
        depths: Blocks at each resolution, in the encoder and again in the decoder.
        patch: Side of the patches that make up the finest resolution.
        attention: Whether the coarsest resolution has self-attention.
        lean: Whether the finest resolution has cheaper blocks, and the head a pointwise layer.
        axes: 2 for images, 1 for signals.
    """

    def __init__(
        self,
        channels: int,
        out_channels: int,
        classes: int = 0,
        anchored: bool = True,
        anchors: Sequence[float] | None = None,
        fields: FieldSpecs | None = None,
        *,
        widths: Sequence[int] = (32, 64),
        depths: Sequence[int] = (1, 1),
        patch: int = 2,
        attention: bool = False,
        lean: bool = False,
        axes: int = 2,
    ) -> None:
        super().__init__()
        self.axes = axes
        # Symbols are drawn from the output, and a draw that rounding alters changes all later ones.
        self.supports_bfloat16 = anchored
        context_width = widths[-1]
        stride = _get_kernel_size(2, axes)
        self.conditioning = ConditionEmbedding(context_width, classes, fields)
        self.channel_specs = select_specs(fields, "channels")
        input_channels = channels + count_joined_values(self.channel_specs)
        self.stem = _Stem(input_channels, widths[0], patch, axes)
        self.encoder = _Encoder(widths, depths, attention, axes, lean)
        has_template = fields and not self.channel_specs
        self.template = _Template(context_width, widths[0], axes) if has_template else None
        self.summary = zero_initialize(nn.Linear(context_width, context_width))
        self.grow = nn.ModuleList(
            _Upsample(coarse, fine, stride, stride) for fine, coarse in pairwise(widths)
        )
        self.decoder = nn.ModuleList(_create_levels(widths, depths, axes, lean))
        anchored_channels = min(channels, out_channels) if anchored else 0
        self.head = _Head(anchored_channels, out_channels, widths[0], patch, axes, lean, anchors)

    def forward(self, x: Tensor, time: Tensor, condition: NetworkCondition | None = None) -> Tensor:
        """Return the prediction in float32, with the size of `x` and `out_channels` channels.

        Args:
            x: Noisy data, shape (batch, channels, height, width) or (batch, channels, length).
            time: Log-SNR, shape (batch,).
            condition: As for `ConditionEmbedding.forward`.
        """
        if self.channel_specs:
            x = torch.cat([x, join_fields(condition, self.channel_specs, x)], dim=1)
        image = x if self.axes == 2 else x[:, :, None]
        context = self.conditioning(time, condition)
        features = self.stem(image)
        if self.template is not None:
            features = self.template(features, context)
        *skips, features = self.encoder(features, context)
        context = context + self.summary(_pool_features(features))
        features = self.decoder[-1](features, context)
        for level, skip in reversed(list(enumerate(skips))):
            features = _crop_like(self.grow[level](features), skip) + skip
            features = self.decoder[level](features, context)
        output: Tensor = self.head(features, image, time)
        return output if self.axes == 2 else output[:, :, 0]


class UNetClassifier(nn.Module):
    """The U-Net's encoder as a classifier of noisy data, for classifier guidance.

    Args:
        channels: Input channels.
        classes: Number of classes to predict.
        widths, depths, patch, attention, axes: As for `UNet`.
    """

    def __init__(
        self,
        channels: int,
        classes: int,
        *,
        widths: Sequence[int] = (32, 64),
        depths: Sequence[int] = (1, 1),
        patch: int = 2,
        attention: bool = False,
        axes: int = 2,
    ) -> None:
        super().__init__()
        self.axes = axes
        self.conditioning = ConditionEmbedding(widths[-1])
        self.stem = _Stem(channels, widths[0], patch, axes)
        self.encoder = _Encoder(widths, depths, attention, axes)
        self.head = nn.Linear(widths[-1], classes)

    def forward(self, x: Tensor, time: Tensor, condition: NetworkCondition | None = None) -> Tensor:
        """Return float32 logits, shape (batch, classes), for the arguments of `UNet.forward`.

        `condition` is ignored.
        """
        image = x if self.axes == 2 else x[:, :, None]
        features = self.encoder(self.stem(image), self.conditioning(time))[-1]
        logits: Tensor = self.head(_pool_features(features))
        return logits.float()


class UNetSize(TypedDict):
    """The size arguments of a `UNet`; without `lean`, also of a `UNetClassifier`."""

    widths: list[int]
    depths: list[int]
    patch: int
    attention: bool
    axes: int
    lean: NotRequired[bool]


def choose_unet_size(shape: Sequence[int], seconds: float, accelerated: bool) -> UNetSize:
    """Choose the size arguments of a `UNet` or `UNetClassifier` for a training budget.

    Args:
        shape: One example's shape, (channels, height, width) or (channels, length).
        seconds: Time allowed for training.
        accelerated: Whether training runs on a GPU.
    """
    channels, *sides = shape
    pixel_count = math.prod(sides)
    cpu_minutes = seconds / 60 * (ACCELERATOR_SPEEDUP if accelerated else 1)
    # The budget is 1 for a minute on 28×28 images with a small CPU. Tiny examples cost more than
    # their size suggests, because the optimizer's cost is fixed.
    budget = cpu_minutes * 28**2 / max(pixel_count, 20**2)
    patch = 2 if pixel_count <= 96**2 else 4
    if max(sides) <= 12 or channels > 8 or budget >= 1000:
        patch = 1
    # A step costs width², and extra budget is split between a larger width and more steps.
    max_width = 128 if budget < 1e5 else 192 if budget < 1e6 else 256
    width = min(16 * max(round(2 * budget**0.2), 2), max_width)
    # The finest width must exceed the values in a patch, or their noise cannot be predicted.
    width = max(width, 16 * math.ceil(1.5 * channels * patch ** len(sides) / 16))
    # Downsample until a few convolutions span the longest side.
    downsample_count = max(math.ceil(math.log2(max(sides) / patch / 8)), 1)
    return UNetSize(
        widths=[width] + [2 * width] * downsample_count,
        depths=[2 if budget >= 30 else 1] * downsample_count + [2 if budget >= 3 else 1],
        patch=patch,
        attention=budget >= 30,
        axes=len(sides),
    )


def add_full_resolution_level(size: UNetSize) -> UNetSize:
    """Replace 2×2 patches, which leave samples grainy, with a lean level at full resolution.

    A further coarse level then costs little, and gives better shapes. Any other `size` is returned
    unchanged.
    """
    if size["patch"] != 2 or size["axes"] != 2:
        return size
    widths = size["widths"]
    return size | {
        "widths": [32 * max(widths[0] // 64, 1), *widths, widths[-1]],
        "depths": [1, *size["depths"], 1],
        "patch": 1,
        "lean": True,
    }
