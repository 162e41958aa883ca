"""Stop an untrusted config from asking for more memory than its weights account for."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor
from torch.nn.modules.module import register_module_parameter_registration_hook

from backdrift.runtime.errors import InputError, require

MAX_CONFIG_INTEGER = 2**20
MAX_CONFIG_BYTES = 2**26


def read_config_bytes(path: Path) -> bytes:
    require(path.stat().st_size <= MAX_CONFIG_BYTES, f"{path} is too large for a config.")
    return path.read_bytes()


def validate_sizes(tree: object, name: str = "") -> None:
    """Refuse any integer in a config that is past what a real model has."""
    if isinstance(tree, dict):
        for key, value in tree.items():
            validate_sizes(value, key)
    elif isinstance(tree, list | tuple):
        for value in tree:
            validate_sizes(value, name)
    elif isinstance(tree, int):
        require(
            abs(tree) <= MAX_CONFIG_INTEGER,
            f"{name} = {tree} is past the limit of {MAX_CONFIG_INTEGER:,}.",
        )


@contextmanager
def limit_parameter_count(directory: Path) -> Iterator[None]:
    """Refuse to build more parameters than the directory's weights could fill.

    A layer registers its parameters before it first writes to them, so they cost nothing yet.
    """
    # Tied weights are built twice and saved once, and libraries build a model, then load into it.
    remaining_count = (
        2**20 + 4 * sum(path.stat().st_size for path in directory.glob("*.safetensors")) // 2
    )

    def count_parameter(module: object, name: str, parameter: Tensor | None) -> None:
        nonlocal remaining_count
        remaining_count -= 0 if parameter is None else parameter.numel() + 64
        if remaining_count < 0:
            raise InputError(
                f"The config in {directory} asks for a larger network than its weights."
            )

    with register_module_parameter_registration_hook(count_parameter):
        yield
