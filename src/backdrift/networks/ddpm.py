"""The U-Net of Ho et al. 2020 (appendix B), for the `ddpm` preset."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from backdrift.conditioning import LABEL, NetworkCondition
from backdrift.conditioning.encoder import validate_field_names
from backdrift.networks.layers import embed_labels, embed_sinusoidal
from backdrift.runtime.errors import require

GROUP_COUNT = 32
BLOCKS_PER_LEVEL = 2
OUTPUT_INIT_GAIN = 1e-5


def _create_norm(width: int) -> nn.GroupNorm:
    return nn.GroupNorm(GROUP_COUNT, width, eps=1e-6)


class _Attention(nn.Module):
    """Single-head self-attention between all pixels, on a residual branch."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = _create_norm(width)
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        pixels = self.norm(x).flatten(2).mT
        attended = F.scaled_dot_product_attention(
            self.query(pixels), self.key(pixels), self.value(pixels)
        )
        residual: Tensor = self.output(attended)
        return x + residual.mT.reshape(x.shape)


class _ResidualBlock(nn.Module):
    """Two convolutions on a residual branch, followed by self-attention if `has_attention`."""

    def __init__(
        self, in_width: int, width: int, context_width: int, dropout: float, has_attention: bool
    ) -> None:
        super().__init__()
        self.first = nn.Sequential(
            _create_norm(in_width), nn.SiLU(), nn.Conv2d(in_width, width, 3, padding=1)
        )
        self.time = nn.Linear(context_width, width)
        self.second = nn.Sequential(_create_norm(width), nn.SiLU(), nn.Dropout(dropout))
        self.output = nn.Conv2d(width, width, 3, padding=1)
        self.skip = nn.Identity() if in_width == width else nn.Conv2d(in_width, width, 1)
        self.attention = _Attention(width) if has_attention else nn.Identity()

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        hidden = self.first(x) + self.time(context)[:, :, None, None]
        output: Tensor = self.attention(self.skip(x) + self.output(self.second(hidden)))
        return output


class DDPMUNet(nn.Module):
    """The paper's U-Net. The defaults give its CIFAR-10 network.

    Args:
        channels: Input channels.
        out_channels: Output channels: the prediction, then any learned variance.
        classes: Number of class labels; 0 for an unconditional network.
        width: Features at the finest resolution; a multiple of 32.
        multipliers: Each resolution's width, in units of `width`, finest first.
        attention_level: Index of the resolution with attention; 1 is 16×16 for 32×32 images.
        dropout: Dropout probability before the second convolution of each block.
    """

    def __init__(
        self,
        channels: int,
        out_channels: int,
        classes: int = 0,
        *,
        width: int = 128,
        multipliers: Sequence[int] = (1, 2, 2, 2),
        attention_level: int = 1,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        require(width % GROUP_COUNT == 0, f"`width={width}` must be a multiple of {GROUP_COUNT}.")
        self.width = width
        context_width = 4 * width

        def create_block(in_width: int, out_width: int, has_attention: bool) -> _ResidualBlock:
            return _ResidualBlock(in_width, out_width, context_width, dropout, has_attention)

        self.time = nn.Sequential(
            nn.Linear(width, context_width), nn.SiLU(), nn.Linear(context_width, context_width)
        )
        self.label = nn.Embedding(classes + 1, context_width) if classes else None
        self.stem = nn.Conv2d(channels, width, 3, padding=1)
        # The order of registration fixes the order of the parameters: down, up, middle.
        self.down = nn.ModuleList()
        self.up = nn.ModuleList()
        self.middle = nn.ModuleList()

        levels = [(level, width * multiplier) for level, multiplier in enumerate(multipliers)]
        skip_widths = [width]
        for level, level_width in levels:
            if level > 0:
                self.down.append(nn.Conv2d(skip_widths[-1], skip_widths[-1], 3, stride=2))
                skip_widths.append(skip_widths[-1])
            has_attention = level == attention_level
            for _ in range(BLOCKS_PER_LEVEL):
                self.down.append(create_block(skip_widths[-1], level_width, has_attention))
                skip_widths.append(level_width)

        hidden_width = skip_widths[-1]
        self.middle.append(create_block(hidden_width, hidden_width, has_attention=True))
        self.middle.append(create_block(hidden_width, hidden_width, has_attention=False))

        for level, level_width in reversed(levels):
            has_attention = level == attention_level
            for _ in range(BLOCKS_PER_LEVEL + 1):
                in_width = hidden_width + skip_widths.pop()
                self.up.append(create_block(in_width, level_width, has_attention))
                hidden_width = level_width
            if level > 0:
                self.up.append(nn.Conv2d(hidden_width, hidden_width, 3, padding=1))

        self.head_norm = _create_norm(hidden_width)
        self.output = nn.Conv2d(hidden_width, out_channels, 3, padding=1)
        self._initialize_parameters()

    def _initialize_parameters(self) -> None:
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                gain = OUTPUT_INIT_GAIN if name.endswith("output") else 1
                nn.init.xavier_uniform_(layer.weight, gain=gain)
                nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor, time: Tensor, condition: NetworkCondition | None = None) -> Tensor:
        """Return the prediction, shape (batch, out_channels, height, width).

        Args:
            x: Noisy images, shape (batch, channels, height, width).
            time: The timestep, counted from 0, shape (batch,).
            condition: Labels of shape (batch,), with `NO_LABEL` for none, or a `Condition` of them.
        """
        validate_field_names(condition, [] if self.label is None else [LABEL])
        frequencies = torch.logspace(0, -4, self.width // 2, device=x.device)
        context = self.time(embed_sinusoidal(time, frequencies))
        if self.label is not None:
            context = context + embed_labels(self.label, condition, time)
        context = F.silu(context)

        x = self.stem(x)
        skips = [x]
        for layer in self.down:
            if isinstance(layer, _ResidualBlock):
                x = layer(x, context)
            else:  # TensorFlow's "SAME" padding for a stride of 2.
                x = layer(F.pad(x, (x.shape[3] % 2, 1, x.shape[2] % 2, 1)))
            skips.append(x)
        for layer in self.middle:
            x = layer(x, context)
        for layer in self.up:
            if isinstance(layer, _ResidualBlock):
                x = layer(torch.cat([x, skips.pop()], dim=1), context)
            else:
                x = layer(F.interpolate(x, skips[-1].shape[2:]))
        output: Tensor = self.output(F.silu(self.head_norm(x)))
        return output
