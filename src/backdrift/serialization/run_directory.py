"""A run: config.json and model.safetensors, beside checkpoints, logs and previews."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from torch import Tensor

from backdrift.runtime.errors import InputError, require
from backdrift.runtime.logging import logger
from backdrift.serialization import format_1
from backdrift.serialization.components import CONSTANT_PREFIX, deserialize_config, serialize_config
from backdrift.serialization.history import TrainingHistory
from backdrift.serialization.limits import read_config_bytes, validate_sizes
from backdrift.serialization.output import remove_staging_data, write_atomically
from backdrift.serialization.tensor_files import DamagedFileError, load_tensors, save_tensors

FORMAT_VERSION = 2
GENERATOR = "backdrift"
KEPT_CHECKPOINT_COUNT = 2
LOG_SUFFIX = ".backdrift"

EMA_PREFIX = "average/"
"""In a checkpoint, starts the names of the EMA weights."""

_OWN_FILE_PATTERNS = frozendict(
    checkpoints=r"step-\d{9}\.safetensors",
    logs=rf"events\.out\.tfevents\..*{re.escape(LOG_SUFFIX)}",
    previews=r"step-\d{9}\.\w+",
    calibrations=r"[0-9a-f]{32}-.+-\d\d\.safetensors",
)
"""The names of the files that Backdrift writes, and so may delete, in each subdirectory."""


@dataclass(frozen=True)
class Checkpoint:
    """The contents of one safetensors file of a run, with the run's config.

    Attributes:
        config: A registered dataclass.
        tensors: A network's weights, or the whole training state.
    """

    config: object
    tensors: Mapping[str, Tensor]
    history: TrainingHistory


def is_run_directory(directory: Path) -> bool:
    """Return whether `directory` has a config.json that Backdrift wrote."""
    try:
        config = json.loads(read_config_bytes(directory / "config.json"))
    except OSError, ValueError, RecursionError:
        return False
    match config:
        case {"format_version": int(), "generator": generator}:
            return bool(generator == GENERATOR)
    return format_1.is_config(config)


@contextmanager
def report_damaged_config(directory: Path) -> Iterator[None]:
    """Turn the errors that an edited config causes into an InputError."""
    try:
        yield
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The config in {directory} is damaged: {error!r}") from error


@dataclass(frozen=True)
class RunDirectory:
    """Reads and writes the files of one run. Every write is atomic."""

    path: Path

    def validate_usable(self) -> None:
        """Refuse a path that holds anything but a run."""
        is_empty = not self.path.exists() or (
            self.path.is_dir() and all(child.name.startswith(".") for child in self.path.iterdir())
        )
        require(
            is_empty or is_run_directory(self.path),
            f"{self.path} exists and is not a run. Choose another `out`.",
        )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other trainers. The system releases the lock if this process dies."""
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise InputError(f"Another trainer is using {self.path}.") from None
        try:
            with lock:
                for name in ("config.json", "model.safetensors"):
                    remove_staging_data(self.path, name)
                for name in ("checkpoints", "previews"):
                    remove_staging_data(self.path / name, "step-")
                yield
        finally:
            if is_new and {path.name for path in self.path.iterdir()} <= {".lock"}:
                (self.path / ".lock").unlink(missing_ok=True)
                self.path.rmdir()

    def clear(self) -> None:
        """Remove what training wrote, and nothing else."""
        for name in _OWN_FILE_PATTERNS:
            for path in self._list_own_files(name):
                path.unlink()
        self._model_path.unlink(missing_ok=True)

    def create_subdirectory(self, name: str) -> Path:
        """Return the path of a subdirectory, which is created unless it exists."""
        (self.path / name).mkdir(exist_ok=True)
        return self.path / name

    def write_config(self, config: object) -> None:
        """Write config.json in the current format."""
        serialized = serialize_config(config, {})
        assert isinstance(serialized, dict)
        header = {"format_version": FORMAT_VERSION, "generator": GENERATOR}
        with write_atomically(self.path / "config.json") as temporary_path:
            temporary_path.write_text(json.dumps(header | serialized, indent=1))

    def has_model(self) -> bool:
        return self._model_path.exists()

    def has_intact_model(self) -> bool:
        try:
            load_tensors(self._model_path)
        except FileNotFoundError, DamagedFileError:
            return False
        return True

    def write_model(self, model: Checkpoint) -> None:
        """Replace the weights that `load` opens."""
        self._write(self._model_path, model)

    def read_model(self) -> Checkpoint:
        """Return the best weights or, if their file is damaged, the newest checkpoint's EMA."""
        require(
            is_run_directory(self.path),
            f"{self.path} is not a run directory: it has no Backdrift config.json.",
        )
        require(self.has_model(), f"{self.path} has not saved any weights yet.")
        try:
            return self._read(self._model_path)
        except DamagedFileError as error:
            checkpoint = self.read_checkpoint()
            if checkpoint is None or not checkpoint.history.step:
                raise
            logger.info(f"{error} Using the checkpoint of step {checkpoint.history.step}.")
            weights = {
                name.removeprefix(EMA_PREFIX): tensor
                for name, tensor in checkpoint.tensors.items()
                if name.startswith(EMA_PREFIX)
            }
            return Checkpoint(checkpoint.config, weights, checkpoint.history)

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Add a checkpoint, and delete all but the newest ones."""
        path = self.path / "checkpoints" / f"step-{checkpoint.history.step:09}.safetensors"
        self._write(path, checkpoint)
        paths = self._list_own_files("checkpoints")
        # Any later ones are damaged: the run would have resumed from them.
        kept_paths = [other for other in paths if other <= path][-KEPT_CHECKPOINT_COUNT:]
        for other in set(paths) - set(kept_paths):
            other.unlink()

    def read_checkpoint(self) -> Checkpoint | None:
        """Return the newest checkpoint that is intact."""
        for path in reversed(self._list_own_files("checkpoints")):
            try:
                return self._read(path)
            except DamagedFileError as error:
                logger.info(f"{error} Skipping it.")
        return None

    @property
    def _model_path(self) -> Path:
        return self.path / "model.safetensors"

    def _list_own_files(self, subdirectory: str) -> list[Path]:
        pattern = _OWN_FILE_PATTERNS[subdirectory]
        paths = (self.path / subdirectory).glob("*")
        return sorted(path for path in paths if re.fullmatch(pattern, path.name))

    def _write(self, path: Path, checkpoint: Checkpoint) -> None:
        tensors = dict(checkpoint.tensors)
        serialize_config(checkpoint.config, tensors)
        save_tensors(path, tensors, checkpoint.history.to_notes())

    def _read(self, path: Path) -> Checkpoint:
        raw_config = json.loads(read_config_bytes(self.path / "config.json"))
        version = raw_config.pop("format_version")
        require(
            version in (1, FORMAT_VERSION),
            f"{self.path} has format version {version}, and this Backdrift reads 1 to "
            f"{FORMAT_VERSION}. Upgrade Backdrift.",
        )
        validate_sizes([raw_config.get("network"), raw_config.get("process")])
        tensors, notes = load_tensors(path)
        with report_damaged_config(self.path):
            history = TrainingHistory.from_notes(notes)
            try:
                if version == 1:
                    raw_config = format_1.migrate_config(raw_config, tensors)
                raw_config.pop("generator", None)
                config = deserialize_config(raw_config, tensors)
            except KeyError as error:
                raise DamagedFileError(f"{path} is damaged: it lacks {error}.") from error
        state = {name: t for name, t in tensors.items() if not name.startswith(CONSTANT_PREFIX)}
        return Checkpoint(config, state, history)
