"""Read training losses some steps late, so that the device always has work queued."""

import math
from collections import deque

from torch import Tensor

from backdrift.runtime.transfers import PendingScalar


class LossMonitor:
    """A queue of losses on their way to the host.

    Attributes:
        values: The finite losses that have been read, oldest first.
    """

    def __init__(self) -> None:
        self.values: list[float] = []
        self._pending: deque[PendingScalar] = deque()
        self._nonfinite_count = 0

    @property
    def pending_count(self) -> int:
        return len(self._pending)

    def add(self, loss: Tensor) -> None:
        """Queue the scalar loss of a step."""
        self._pending.append(PendingScalar(loss))

    def read(self, queue_length: int) -> int:
        """Wait for all but the last `queue_length` losses; return how many in a row are NaN."""
        while len(self._pending) > queue_length:
            value = self._pending.popleft().read()
            if math.isfinite(value):
                self.values.append(value)
                self._nonfinite_count = 0
            else:
                self._nonfinite_count += 1
        return self._nonfinite_count
