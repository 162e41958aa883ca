"""Write files in order, on another thread, while training continues."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from types import TracebackType
from typing import Self

from backdrift.serialization.run_directory import Checkpoint

MAX_PENDING_WRITES = 2


class BackgroundWriter:
    """A context manager that has finished every write when it exits.

    The error of a failed write is raised by a later `submit`, or on exit.
    """

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._pending: list[Future[None]] = []

    def submit(self, write: Callable[[Checkpoint], None], checkpoint: Checkpoint) -> None:
        """Copy the checkpoint's tensors to the host now, and call `write` on the copy later."""
        while self._pending and (
            self._pending[0].done() or len(self._pending) >= MAX_PENDING_WRITES
        ):
            self._pending.pop(0).result()
        tensors = {name: tensor.to("cpu", copy=True) for name, tensor in checkpoint.tensors.items()}
        self._pending.append(self._executor.submit(write, replace(checkpoint, tensors=tensors)))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._executor.shutdown()
        for future in self._pending:
            future.result()
