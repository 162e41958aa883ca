"""Rewrite the library's messages, which name Python parameters, in terms of flags."""

import ast
import re
from functools import cache

from typer import Typer
from typer.main import get_group

_PARAMETER_PATTERN = re.compile(r"`(?P<name>\w+)(?:=(?P<value>[^`]*))?`")


def replace_parameters_with_flags(message: str, app: Typer) -> str:
    """Turn `batch_size=4` into --batch-size 4, and `overwrite=True` into --overwrite."""
    return _PARAMETER_PATTERN.sub(lambda match: _format_flag(match, app), message)


def _format_flag(match: re.Match[str], app: Typer) -> str:
    flag = _list_flags(app).get(match["name"])
    if flag is None:  # It is a key of the settings file, or Python's alone.
        return match[0]
    if match["value"] is None:
        return flag
    try:
        value = ast.literal_eval(match["value"])
    except ValueError, SyntaxError:
        return f"{flag} {match['value']}"
    match value:
        case True:
            return flag
        case dict():
            values = [f"{key}={item}" for key, item in value.items()]
        case list():
            values = value
        case _:
            values = [value]
    return " ".join(f"{flag} {item!r}" for item in values)


@cache
def _list_flags(app: Typer) -> dict[str | None, str]:
    """Return the flag of each parameter name, over all commands."""
    return {
        parameter.name: parameter.opts[0]
        for command in get_group(app).commands.values()
        for parameter in command.params
        if parameter.opts[0].startswith("-")
    }
