"""Replay a function of tensors as a CUDA graph, once that is shown to equal calling it."""

import gc
import random
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from backdrift.runtime.logging import logger

VERIFIED_REPLAY_COUNT = 2
MAX_GRAPH_COUNT = 32

RELATIVE_TOLERANCE = 0.02
"""Of a replay's error, against the change that the eager call made. Stale inputs give about 1."""

ROUNDING_TOLERANCE = 1e-6


class CaptureError(RuntimeError):
    """A graph would not compute what the function does."""


class CudaGraphBackend:
    """The CUDA calls of capturing. Its graphs share one memory pool, and must run one at a time."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self.pool = torch.cuda.graph_pool_handle()

    def warm_up(self, function: Callable[[], Tensor]) -> None:
        """Run any lazy initialization on the stream that captures, then look for host waits."""
        current_stream = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(current_stream)
        try:
            with torch.cuda.stream(self.stream):
                function()
                # A wait during capture would also fail, but may leave CUDA in a bad state.
                with _forbid_synchronization():
                    function()
        finally:
            current_stream.wait_stream(self.stream)

    def capture(self, function: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """Return a function that replays `function`, and the tensor that each replay overwrites."""
        graph = torch.cuda.CUDAGraph()
        # In the default mode, any CUDA call of another thread, such as NCCL's, would abort it.
        capture = torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local")
        with _pause_garbage_collection(), capture:
            output = function()
        return graph.replay, output

    def get_rng_state(self) -> Tensor:
        return torch.cuda.get_rng_state(self.device)

    def set_rng_state(self, state: Tensor) -> None:
        torch.cuda.set_rng_state(state, self.device)


def create_graph_backend(device: torch.device) -> CudaGraphBackend | None:
    """Return the backend for `device`, or None if it has no graphs."""
    return CudaGraphBackend(device) if device.type == "cuda" else None


@dataclass
class _Graph:
    inputs: list[Tensor]
    replay: Callable[[], None]
    output: Tensor
    verified_count: int = 0

    def run(self, inputs: Sequence[Tensor]) -> Tensor:
        for static, tensor in zip(self.inputs, inputs, strict=True):
            static.copy_(tensor)
        self.replay()
        return self.output.clone()


class CapturedFunction:
    """Calls a function, or on CUDA replays one graph of it for each set of input shapes.

    The first two replays of a graph are compared with eager calls on the same inputs. If they
    differ, or capturing fails, the function runs eagerly from then on, with a message.

    Args:
        function: Takes pytrees of tensors, and returns a tensor.
        device: Where those tensors are.
        description: Names the function in that message.
        state: Every tensor that the function changes in place.
        eager_call_count: How often a set of shapes must occur before capturing it is worthwhile.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        device: torch.device,
        description: str,
        state: Sequence[Tensor] = (),
        eager_call_count: int = 0,
    ) -> None:
        self.function = function
        self.description = description
        self.state = [tensor.detach() for tensor in state]
        self.eager_call_count = eager_call_count
        self._backend = create_graph_backend(device)
        self._graphs: dict[Hashable, _Graph] = {}
        self._call_counts = Counter[Hashable]()

    def release(self) -> None:
        """Free the graphs and their memory now, and call the function eagerly from here on."""
        self._backend = None
        self._graphs.clear()

    def __call__(self, *arguments: object) -> Tensor:
        backend = self._backend
        if backend is None:
            return self.function(*arguments)
        leaves, _ = tree_flatten(arguments)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        signature = tuple((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves)
        graph = self._graphs.get(signature)
        if graph is not None and graph.verified_count >= VERIFIED_REPLAY_COUNT:
            return graph.run(tensors)
        self._call_counts[signature] += 1
        is_rare = self._call_counts[signature] <= self.eager_call_count
        if graph is None and (is_rare or len(self._graphs) >= MAX_GRAPH_COUNT):
            return self.function(*arguments)
        try:
            if graph is None:
                graph = self._graphs[signature] = self._capture(backend, arguments)
            return self._run_verified(backend, graph, arguments, tensors)
        except RuntimeError as error:
            reason = str(error).strip().partition("\n")[0]
        del graph
        self.release()
        # An error of the function's own is raised here, and not reported as one of capturing.
        output = self.function(*arguments)
        logger.info(f"Running {self.description} without a CUDA graph, which is slower: {reason}")
        return output

    def _capture(self, backend: CudaGraphBackend, arguments: tuple[object, ...]) -> _Graph:
        static_arguments = tree_map_only(Tensor, torch.clone, arguments)

        def call_function() -> Tensor:
            return self.function(*static_arguments)

        with self._restore_state(backend):
            backend.warm_up(call_function)
            host_rng_state = _get_host_rng_state()
            call_function()
            if host_rng_state != _get_host_rng_state():
                raise CaptureError("it draws random numbers on the host.")
            replay, output = backend.capture(call_function)
        leaves, _ = tree_flatten(static_arguments)
        return _Graph([leaf for leaf in leaves if isinstance(leaf, Tensor)], replay, output)

    def _run_verified(
        self,
        backend: CudaGraphBackend,
        graph: _Graph,
        arguments: tuple[object, ...],
        tensors: Sequence[Tensor],
    ) -> Tensor:
        """Return the result of a replay, or leave the state as it was and raise."""
        with self._restore_state(backend) as initial_state:
            expected = [self.function(*arguments), *map(torch.clone, self.state)]
        initial = [torch.zeros_like(expected[0]), *initial_state]
        with self._restore_state(backend, on_success=False):
            output = graph.run(tensors)
            triples = zip([output, *self.state], expected, initial, strict=True)
            if not torch.stack([_is_close(*triple) for triple in triples]).all():
                raise CaptureError("a replay differed from an eager call.")
        graph.verified_count += 1
        return output

    @contextmanager
    def _restore_state(
        self, backend: CudaGraphBackend, on_success: bool = True
    ) -> Iterator[list[Tensor]]:
        """Yield a copy of the state. Restore it, and the device's generator, afterwards."""
        copies = [tensor.clone() for tensor in self.state]
        rng_state = backend.get_rng_state()
        should_restore = True
        try:
            yield copies
            should_restore = on_success
        finally:
            if should_restore:
                backend.set_rng_state(rng_state)
                for tensor, saved in zip(self.state, copies, strict=True):
                    tensor.copy_(saved)


def _is_close(actual: Tensor, expected: Tensor, initial: Tensor) -> Tensor:
    def compute_norm(tensor: Tensor) -> Tensor:
        return tensor.nan_to_num(0, 0, 0).square().sum().sqrt()

    expected = expected.float()
    tolerance = RELATIVE_TOLERANCE * compute_norm(expected - initial.float())
    tolerance += ROUNDING_TOLERANCE * compute_norm(expected)
    is_finite_alike = (actual.isfinite() == expected.isfinite()).all()
    return is_finite_alike & (compute_norm(actual.float() - expected) <= tolerance)


def _get_host_rng_state() -> tuple[object, ...]:
    """Return the states of the global generators, whose draws a graph would freeze."""
    _, numpy_key, *numpy_position = np.random.get_state()
    torch_state = torch.get_rng_state().numpy().tobytes()
    return random.getstate(), np.asarray(numpy_key).tobytes(), numpy_position, torch_state


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Destroying an old graph during a capture would invalidate that capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # It announces that it is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
