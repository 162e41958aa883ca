"""Defer the signals that stop a program."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def capture_stop_signals() -> Iterator[list[int]]:
    """Yield a list that collects SIGINT and SIGTERM. A repeated signal raises KeyboardInterrupt."""
    received: list[int] = []

    def record_signal(number: int, _: object) -> None:
        if number in received:
            raise KeyboardInterrupt
        received.append(number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {number: signal.signal(number, record_signal) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
