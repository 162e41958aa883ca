"""Choose the transition kernel of a categorical process."""

import math

import torch

from backdrift import categorical
from backdrift.data.codec import Codec
from backdrift.data.dataset import sample_examples
from backdrift.modalities.design import Job
from backdrift.runtime.errors import require
from backdrift.serialization.components import ComponentConfig

MAX_AUTOREGRESSIVE_LENGTH = 8192
MAX_EMBEDDING_SAMPLE_VALUES = 2**22

D3PM_SYMBOL_COUNT = 256
"""The paper's ordinal schedule is for this many symbols. With few, it adds almost no noise."""

MAX_PRIOR_BITS = 0.01
"""The most that x_T may diverge from the prior, in bits for each symbol."""

type KernelConfig = ComponentConfig[categorical.Kernel]

_SCHEDULED_KERNELS: frozendict[str, type[categorical.Kernel]] = frozendict(
    uniform=categorical.Uniform, absorbing=categorical.Absorbing, ordinal=categorical.Ordinal
)


def design_kernel(name: str, codec: Codec, job: Job) -> KernelConfig:
    """Return the kernel that the setting `process=name` stands for."""
    settings = job.settings
    if name != "embedding":
        settings.reject(["embeddings"], f"to the {name} process")
    if name in _SCHEDULED_KERNELS:
        return _design_scheduled_kernel(name, codec, job)
    settings.reject(["schedule"], f"to the {name} process")
    if name == "bert":
        return ComponentConfig(categorical.Bert, symbols=codec.symbol_count)
    if name == "embedding":
        return _design_embedding_kernel(codec, job)
    length = math.prod(codec.encoded_shape)
    require(
        length <= MAX_AUTOREGRESSIVE_LENGTH,
        f"Autoregression takes up to {MAX_AUTOREGRESSIVE_LENGTH:,} values, not {length:,}.",
    )
    return ComponentConfig(categorical.Autoregressive, symbols=codec.symbol_count, length=length)


def validate_prior_reached(config: KernelConfig) -> None:
    """Refuse a kernel whose x_T still depends on x_0, since sampling starts from the prior."""
    kernel = config.build()
    divergence = kernel.compute_prior_divergence(torch.arange(kernel.symbols)[None])
    bits = float(divergence.mean()) / math.log(2)
    require(
        bits <= MAX_PRIOR_BITS,
        f"With {kernel.symbols:,} symbols, this schedule ends {bits:.2f} bits from the prior, "
        "where sampling starts. Use the default schedule, or add steps or raise the betas.",
    )


def _design_scheduled_kernel(name: str, codec: Codec, job: Job) -> KernelConfig:
    symbol_count = codec.symbol_count
    arguments: dict[str, object] = {"symbols": symbol_count}
    if job.settings.preset == "d3pm":
        if name == "uniform":
            arguments["schedule"] = "cosine"
        elif name == "ordinal" and symbol_count >= D3PM_SYMBOL_COUNT:
            arguments["schedule"] = "linear"
        elif name == "absorbing" and len(codec.encoded_shape) > 1:
            arguments["state"] = symbol_count // 2
    if schedule := job.settings.schedule:
        arguments["schedule"] = schedule
        if not isinstance(schedule, str):
            arguments["steps"] = len(schedule)
    return ComponentConfig(_SCHEDULED_KERNELS[name], **arguments)


def _design_embedding_kernel(codec: Codec, job: Job) -> KernelConfig:
    """Find the neighbors and the schedule once, and save those rather than the embeddings."""
    example_count = max(1, MAX_EMBEDDING_SAMPLE_VALUES // job.values[0].size)
    x = codec.encode(sample_examples(job.values, example_count))
    embeddings = job.embeddings
    if embeddings is None:
        embeddings = categorical.cooccurrence_embeddings(x.flatten(0, -2), codec.symbol_count)
    require(
        embeddings.ndim == 2 and len(embeddings) == codec.symbol_count,
        f"`embeddings` needs a row for each of {codec.symbol_count} symbols, in sorted order, "
        f"but has shape {tuple(embeddings.shape)}.",
    )
    frequencies = x[x != categorical.PAD].bincount(minlength=codec.symbol_count) + 0.5
    kernel = categorical.Embedding(embeddings, frequencies=frequencies)
    durations = torch.as_tensor(kernel.durations)
    return ComponentConfig(
        categorical.GraphWalk, graph=kernel.graph, durations=durations, leak=kernel.leak
    )
