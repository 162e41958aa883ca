"""Run a process's sampler for a model: in batches, with conditions and a progress bar."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from backdrift.conditioning import Condition, NetworkCondition, merge_conditions
from backdrift.data.codec import Codec
from backdrift.network_protocol import CapturedNetwork, Network, get_device, with_precision
from backdrift.process import Process, run_to_end
from backdrift.runtime.devices import is_asynchronous, measure_free_memory, retain_freed_memory
from backdrift.runtime.distributed import DistributedContext
from backdrift.runtime.errors import require
from backdrift.runtime.logging import create_progress_bar, logger
from backdrift.runtime.randomness import Device, RandomStream
from backdrift.sampler_config import SamplerConfig, SamplingInputs

BYTES_PER_VALUE = 8192
"""A generous estimate of the activations that one input value causes, with guidance."""

BYTES_PER_LOGIT = 128

CONDITION_VALUES_PER_VALUE = 16
"""So many values of a condition cause as many activations as one value of the data."""

MAX_CUDA_EXAMPLES = 2**14
"""Attention kernels launch at most 65,535 examples, and guidance doubles a batch."""

MAX_CUDA_VALUES = 2**22
"""Keeps activations within the 32-bit indices of cuDNN."""


class BatchLimits(NamedTuple):
    """The most examples, encoded values and logits in one batch."""

    examples: int
    values: int
    logits: int

    @classmethod
    def for_memory(cls, free_bytes: int) -> Self:
        """Return the limits for a GPU. Powers of two keep them alike from call to call."""
        usable_bytes = 1 << max(free_bytes.bit_length() - 1, 0)
        value_count = min(usable_bytes // BYTES_PER_VALUE, MAX_CUDA_VALUES)
        return cls(MAX_CUDA_EXAMPLES, value_count, usable_bytes // BYTES_PER_LOGIT)


CPU_BATCH_LIMITS = BatchLimits(examples=1024, values=2**16, logits=2**25)


@dataclass
class SamplingPipeline:
    """One request to a model. A modality's tasks call `generate` as often as they need.

    Attributes:
        batch_size: None chooses one that bounds both activations and logits.
        precision: None uses bfloat16 where the network and the device support it.
        condition: One for all examples, or one for each.
        load_condition: Returns further fields for some rows of a count of examples, on demand.
        condition_size: The number of values in one example's condition.
        shape: That of an encoded example, if it is not the codec's.
        wrap_network: Adapts the network to that shape.
        is_antithetic: Whether each odd example starts from minus the noise of the one before.
        classifier: Returns log p(label | x_t), to guide by.
        noise: x_T for each example, instead of a fresh draw.
        first: The index of the first example, if the work is a part of more.
        call_count: Calls of `generate` so far. Each draws noise of its own.
    """

    codec: Codec
    process: Process
    network: nn.Module
    distributed_context: DistributedContext
    seed: int
    sampler_config: SamplerConfig
    batch_size: int | None = None
    precision: str | None = None
    condition: Condition | None = None
    load_condition: Callable[[slice, int], Condition | None] | None = None
    condition_size: int = 0
    shape: tuple[int, ...] | None = None
    wrap_network: Callable[[Network], Network] | None = None
    is_antithetic: bool = False
    classifier: Network | None = None
    noise: Tensor | None = None
    first: int = 0
    call_count: int = 0
    _networks: dict[str | None, Network] = field(default_factory=dict)

    @property
    def device(self) -> Device:
        return get_device(self.network)

    @property
    def has_condition_per_example(self) -> bool:
        """Whether row i of every call to `generate` must be example i."""
        fields = {} if self.condition is None else self.condition.fields
        return any(len(present) > 1 for _, present in fields.values())

    def generate(
        self,
        count: int,
        *,
        known: Tensor | None = None,
        gaps: Tensor | None = None,
        avoid: Tensor | None = None,
        noise: Tensor | None = None,
    ) -> Tensor:
        """Return `count` encoded examples, on the CPU.

        The tensors have one row for each example; `SamplingInputs` describes them.
        """
        shape = (
            (self.shape or self.codec.encoded_shape) if known is None else tuple(known.shape[1:])
        )
        noise = noise if self.noise is None else self.noise
        if noise is not None:
            require(
                noise.shape == (count, *shape),
                f"`noise` has shape {tuple(noise.shape)}, not {(count, *shape)}.",
            )
        precision = self.get_precision(has_noise=noise is not None)
        network = self.prepare_network(precision)
        network = network if self.wrap_network is None else self.wrap_network(network)
        plan = self.process.plan_sampling(self.sampler_config, shape, is_filling=known is not None)
        device = self.device
        self.call_count += 1

        def sample_batch(rows: slice) -> Tensor:
            def select_rows(tensor: Tensor | None) -> Tensor | None:
                return None if tensor is None else tensor[rows].to(device)

            start_noise = select_rows(noise)
            if self.is_antithetic and start_noise is None:
                start_noise = self._draw_antithetic_noise(rows, shape)
            inputs = SamplingInputs(
                shape=(rows.stop - rows.start, *shape),
                rng=RandomStream(
                    self.seed, "sample", self.call_count, first=self.first + rows.start
                ),
                device=device,
                condition=self.select_condition(rows, count),
                classifier=self.classifier,
                known=select_rows(known),
                gaps=select_rows(gaps),
                noise=start_noise,
                avoid=select_rows(avoid),
            )
            return run_to_end(plan.run(network, inputs)).cpu()

        samples = torch.cat(list(self.map_batches(sample_batch, count, "Sampling")))
        if self.call_count == 1 and not self.first:
            logger.info(f"Used the {plan.description}, seed {self.seed}.")
        return samples

    def prepare_network(self, precision: str | None) -> Network:
        """Return the network to call. Copies of this pipeline share it, and so its graphs."""
        if precision not in self._networks:
            network = with_precision(self.network, precision, self.device)
            if is_asynchronous(torch.device(self.device)):
                network = CapturedNetwork(network, self.device)
            self._networks[precision] = network
        return self._networks[precision]

    def get_precision(self, has_noise: bool) -> str | None:
        """Return the requested precision. Given noise asks for one exact path, so for float32."""
        return self.precision or ("float32" if has_noise else None)

    def select_condition(self, rows: slice, count: int) -> NetworkCondition | None:
        """Return the network's third argument for some of `count` examples."""
        condition = self.select_rows(rows, count).condition
        return None if condition is None else condition.to(self.device).to_network_input()

    def select_rows(self, rows: slice, count: int) -> Self:
        """Return the pipeline for some of `count` examples, with all of their fields loaded."""
        condition = None if self.condition is None else self.condition.broadcast(count)[rows]
        if self.load_condition is not None:
            condition = merge_conditions(condition, self.load_condition(rows, count))
        return replace(
            self, condition=condition, load_condition=None, first=self.first + rows.start
        )

    def map_batches[Result](
        self, function: Callable[[slice], Result], count: int, description: str
    ) -> Iterator[Result]:
        """Yield `function(rows)` for each batch of `count` rows, in order.

        Distributed processes take turns, and each gets every result. A batch that exhausts the
        device's memory is halved.
        """
        context = self.distributed_context
        size = self._choose_batch_size() if self.batch_size is None else self.batch_size
        require(size >= 1, f"`batch_size={size}` must be at least 1.")
        size = max(1, min(size, math.ceil(count / context.world_size)))
        max_size = size
        with create_progress_bar() as bar:
            for first in bar.track(
                range(0, count, size * context.world_size), description=description
            ):
                start = first + context.rank * size
                stop = min(start + size, count)
                own_results = []
                while start < stop:
                    rows = slice(start, min(start + max_size, stop))
                    try:
                        with retain_freed_memory():
                            own_results.append(function(rows))
                        start = rows.stop
                    except torch.OutOfMemoryError:
                        if rows.stop - rows.start == 1:
                            raise
                        max_size = (rows.stop - rows.start) // 2
                for results in context.gather(own_results):
                    yield from results

    def _draw_antithetic_noise(self, rows: slice, shape: tuple[int, ...]) -> Tensor:
        indices = torch.arange(self.first + rows.start, self.first + rows.stop)
        rng = RandomStream(self.seed, "antithetic", indices=indices // 2)
        noise = rng.normal(torch.empty(len(indices), *shape, device=self.device))
        signs = (1 - 2 * (indices % 2)).view(-1, *[1] * len(shape))
        return noise * signs.to(noise)

    def _choose_batch_size(self) -> int:
        limits = CPU_BATCH_LIMITS
        device = torch.device(self.device)
        if device.type == "cuda":
            # Every process must choose alike.
            free_bytes = min(self.distributed_context.gather(measure_free_memory(device)))
            limits = BatchLimits.for_memory(free_bytes)
        value_count = math.prod(self.shape or self.codec.encoded_shape)
        logit_count = value_count * max(1, self.codec.symbol_count)
        value_count = max(value_count, self.condition_size // CONDITION_VALUES_PER_VALUE)
        return max(
            1, min(limits.examples, limits.values // value_count, limits.logits // logit_count)
        )
