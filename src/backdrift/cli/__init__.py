"""The command line: parse, call, print."""

import logging
import os
import sys
from contextlib import nullcontext, redirect_stdout

from backdrift.cli.commands import app
from backdrift.cli.flags import replace_parameters_with_flags
from backdrift.runtime.errors import InputError, TrainingError
from backdrift.runtime.escaping import escape_control_characters
from backdrift.runtime.logging import is_secondary_process, logger

_PATH_ERRORS = (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError)


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Bad input exits with 2, and any other expected failure with 1."""
    for name in ("DIFFUSERS_VERBOSITY", "TRANSFORMERS_VERBOSITY"):
        os.environ.setdefault(name, "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logger.addFilter(_name_flags)
    try:
        with redirect_stdout(None) if is_secondary_process() else nullcontext():
            app(arguments, prog_name="backdrift")
    except (InputError, TrainingError, OSError) as error:
        message = replace_parameters_with_flags(f"Error: {error}", app)
        print(escape_control_characters(message), file=sys.stderr)
        sys.exit(2 if isinstance(error, (InputError, *_PATH_ERRORS)) else 1)
    finally:
        logger.removeFilter(_name_flags)


def _name_flags(record: logging.LogRecord) -> bool:
    record.msg = replace_parameters_with_flags(str(record.msg), app)
    return True
