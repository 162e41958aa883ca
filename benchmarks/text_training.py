"""Compare masked text training with an AdamW transformer with MDLM's loss (Sahoo et al. 2024).

The baseline has rotary positions, no time input, stratified times, logits at masked positions
only, warm-up, linear decay, clipping, an EMA, and bfloat16 where that is native. Its
size, batch and learning rate were chosen from six, in trials of 40 and 100 s on Shakespeare. Both
models see windows of 128 characters, and one estimator bounds both on the text's last tenth.
Backdrift's time is its whole `train` call. Without a file, the text is Python's own source.

    python benchmarks/text_training.py [FILE] [--seconds 160] [--speedups 8 5 3] [--plot PNG]
"""

import argparse
import sysconfig
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
from result_table import ResultTable
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import backdrift
from backdrift import Model
from backdrift.runtime.devices import has_native_bfloat16, retain_freed_memory
from backdrift.runtime.logging import logger
from backdrift.serialization.history import TrainingHistory

WINDOW = 128
HEAD_SIZE = 32


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.output = nn.Linear(width, width, bias=False)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, angle: Tensor, padding: Tensor | None) -> Tensor:
        # Each has shape (batch, heads, length, HEAD_SIZE).
        query, key, value = self.qkv(x).unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        cos = angle.cos().to(key.dtype)
        sin = angle.sin().to(key.dtype)
        query, key = (part * cos + part.roll(HEAD_SIZE // 2, -1) * sin for part in (query, key))
        if x.is_cpu and padding is None:  # There the fused kernel is slower.
            attended = (HEAD_SIZE**-0.5 * query @ key.mT).softmax(-1) @ value
        else:
            attention_mask = None if padding is None else ~padding[:, None, None]
            attended = F.scaled_dot_product_attention(query, key, value, attention_mask)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Baseline(nn.Module):
    def __init__(self, symbols: int, width: int, depth: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(symbols + 1, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, symbols))
        frequencies = torch.logspace(0, -3, HEAD_SIZE // 2)
        self.register_buffer(
            "angle", torch.arange(WINDOW)[:, None] * torch.cat([-frequencies, frequencies])
        )

    def compute_features(self, x: Tensor) -> Tensor:
        hidden = self.embedding(x.clamp(min=0))
        padding = x < 0 if x.min() < 0 else None
        for block in self.blocks:
            hidden = block(hidden, self.angle[: x.shape[1]], padding)
        return hidden

    def forward(self, x: Tensor, time: Tensor, condition: None = None) -> Tensor:
        return self.head(self.compute_features(x))


@retain_freed_memory()
def train_baseline(
    template: Model,
    text: str,
    seconds: float,
    width: int = 96,
    depth: int = 3,
    batch_size: int = 16,
    learning_rate: float = 2e-3,
) -> Model:
    """Train the baseline, with a Backdrift model's symbols."""
    torch.manual_seed(0)
    device = template.device
    mask_token = template.codec.symbol_count
    symbols = torch.from_numpy(template.codec.vocabulary.encode([text])[0].astype(np.int64))
    windows = symbols.to(device).unfold(0, WINDOW, 1)
    network = Baseline(mask_token, width, depth)
    parameters = list(network.to(device).parameters())
    optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.99), weight_decay=0.03, fused=True)
    ema = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(0.98))
    steps = 0
    start = perf_counter()
    while (progress := (perf_counter() - start) / seconds) < 1:
        steps += 1
        x0 = windows[torch.randint(len(windows), (batch_size,))]
        t = (torch.rand(()) + torch.arange(batch_size)).to(device) / batch_size * 0.999 + 0.001
        masked = torch.rand(x0.shape, device=device) < t[:, None]
        with torch.autocast(device.type, torch.bfloat16, has_native_bfloat16(device)):
            logits = network.head(
                network.compute_features(x0.masked_fill(masked, mask_token))[masked]
            )
        nll = F.cross_entropy(logits.float(), x0[masked], reduction="none")
        (nll / t[:, None].expand_as(x0)[masked]).sum().div(x0.numel()).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.param_groups[0]["lr"] = learning_rate * min(1, steps / 100, (1 - progress) / 0.7)
        optimizer.step()
        optimizer.zero_grad()
        ema.update_parameters(network)
    return Model(template.config, ema.module.eval(), TrainingHistory(step=steps))


def read_splits(path: Path | None) -> tuple[str, str]:
    """Return the text to train on, and its last tenth less any symbol that the rest lacks."""
    sources = [path] if path else sorted(Path(sysconfig.get_path("stdlib")).glob("[a-h]*.py"))
    text = "".join(source.read_text() for source in sources)
    split_index = len(text) * 9 // 10
    train = text[:split_index]
    test = text[split_index:]
    return train, "".join(filter(set(train).__contains__, test))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", type=Path, nargs="?")
    parser.add_argument("--seconds", type=float, default=160, help="the baseline's budget")
    parser.add_argument("--speedups", type=float, nargs="+", default=[8, 5, 3, 2])
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    logger.setLevel("WARNING")
    train, test = read_splits(arguments.path)
    table = ResultTable(
        arguments.path.stem if arguments.path else "Python", ["Bits/character"], "Steps"
    )
    # This first call imports what training needs, as the baseline's imports are not timed either.
    template = backdrift.train([train], kind="text", steps=1)
    for seconds in arguments.seconds / 4, arguments.seconds:
        model = train_baseline(template, train, seconds)
        bits = model.score([test]).bits_per_dim
        baseline = table.add_row("AdamW transformer", seconds, [bits], model.history.step)
    for speedup in arguments.speedups:
        start = perf_counter()
        model = backdrift.train(
            [train], kind="text", minutes=(arguments.seconds / speedup - 1) / 60
        )
        seconds = perf_counter() - start
        bits = model.score([test]).bits_per_dim
        table.add_row("Backdrift", seconds, [bits], model.history.step)
        if bits <= baseline.metrics[0]:
            break
    table.print_speedups("Backdrift", "the baseline", baseline)
    table.save_plot(arguments.plot)


if __name__ == "__main__":
    main()
