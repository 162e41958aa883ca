"""Log messages and progress bars, on standard error so that standard output holds only results."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from backdrift.runtime.escaping import escape_control_characters

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _ConsoleHandler(logging.Handler):
    """Print above any progress bar, and escape control characters in the user's text."""

    def emit(self, record: logging.LogRecord) -> None:
        _console.print(escape_control_characters(self.format(record)))


def is_secondary_process() -> bool:
    """Return whether torchrun started this process with a rank above 0."""
    return os.environ.get("RANK", "0") != "0" and "WORLD_SIZE" in os.environ


logger = logging.getLogger("backdrift")
logger.addHandler(_ConsoleHandler())
logger.propagate = False
if logger.level == logging.NOTSET:
    logger.setLevel(logging.WARNING if is_secondary_process() else logging.INFO)


@contextmanager
def suppress_logging() -> Iterator[None]:
    """Hide the messages and progress bars of a nested operation."""
    previous_level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(previous_level)


def create_progress_bar() -> Progress:
    """Return a bar with the remaining time. It shows only on a terminal or in a notebook."""
    is_interactive = _console.is_terminal or _console.is_jupyter
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=_console,
        transient=True,
        refresh_per_second=2,
        disable=not (is_interactive and logger.isEnabledFor(logging.INFO)),
    )
