"""The errors that users see as one message, with no traceback."""

import importlib
from collections.abc import Collection
from typing import Any

from backdrift.runtime.escaping import escape_control_characters


class InputError(ValueError):
    """Data or a setting cannot be used. The message names the cause."""

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())


class TrainingError(RuntimeError):
    """Training cannot go on. The run directory keeps its last good state."""


def require(condition: object, message: str) -> None:
    """Raise an InputError with this message unless the condition holds."""
    if not condition:
        raise InputError(message)


def require_choice(what: str, value: object, choices: Collection[str]) -> None:
    """Raise an InputError that lists the choices unless the value is one of them."""
    require(value in choices, f"Unknown {what} {value!r}. Choose from: {', '.join(choices)}.")


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        command = f'pip install ".[{extra}]"'
        raise InputError(
            f"This needs {module}. In Backdrift's directory, run: {command}"
        ) from error
