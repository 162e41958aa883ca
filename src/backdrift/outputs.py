"""Check where a model may write, and write there once, atomically."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, takewhile
from pathlib import Path

from backdrift.data.sources import Source, hash_path
from backdrift.modalities.base import AnyModality
from backdrift.run_config import TrainingConfig
from backdrift.runtime.distributed import DistributedContext
from backdrift.runtime.errors import InputError, require
from backdrift.runtime.logging import logger, suppress_logging
from backdrift.sampling.score_files import ScoreFile
from backdrift.serialization.output import is_unused, validate_output_path, write_atomically
from backdrift.serialization.run_directory import is_run_directory


@dataclass(frozen=True)
class OutputWriter:
    """Writes a model's results: only in the main process, and never over its training data."""

    modality: AnyModality
    training: TrainingConfig | None
    distributed_context: DistributedContext

    def check_path(self, path: str | Path, overwrite: bool, suffixes: tuple[str, ...]) -> Path:
        """Return the expanded path, or refuse it. The suffix "" allows a directory."""
        path = Path(path).expanduser()
        names = ", ".join(suffix or "a directory" for suffix in suffixes)
        suffix = "" if path.is_dir() else path.suffix.lower()
        require(suffix in suffixes, f"Cannot write these samples as {path}. Use one of: {names}.")
        validate_output_path(path, overwrite)
        require(
            not self._overlaps_training_data(path),
            f"{path} overlaps this model's training data. Choose another path.",
        )
        # Every process must have checked the path before the first one writes.
        self.distributed_context.wait_for_all()
        return path

    def write_parts[Part](
        self,
        parts: Iterable[Part],
        write: Callable[[Iterable[Part], Path], None],
        path: Path,
        overwrite: bool,
        permission_source: Path | None = None,
    ) -> None:
        """Call `write(parts, temporary_path)` for a `path` that `check_path` returned."""
        if not self.distributed_context.is_main_process:
            deque(parts, maxlen=0)
            return
        with write_atomically(
            path,
            overwrite=overwrite,
            is_directory=path.is_dir() or not path.suffix,
            permission_source=permission_source,
        ) as temporary_path:
            write(parts, temporary_path)
            written_names = {file.name for file in temporary_path.glob("*")}
        if kept_count := len({file.name for file in path.glob("[!.]*")} - written_names):
            logger.info(f"{path} also holds {kept_count:,} earlier files, which are unchanged.")

    def create_score_file(
        self, path: str | Path | None, overwrite: bool, inputs: list[Source]
    ) -> ScoreFile | None:
        """Validate `path`, and return the file if this process is the one that writes it."""
        if path is None:
            return None
        file = ScoreFile.from_path(path, overwrite, inputs)
        self.check_path(path, overwrite, (file.path.suffix.lower(),))
        return file if self.distributed_context.is_main_process else None

    def _overlaps_training_data(self, path: Path) -> bool:
        """Return whether `path` lies within the training data, contains it, or is a copy of it."""
        training = self.training
        if training is None:
            return False
        resolved = path.resolve()
        # A run may lie inside its data's directory, where readers skip it.
        parents = takewhile(lambda parent: not is_run_directory(parent), resolved.parents)
        related_paths = chain([resolved], parents, resolved.rglob("*"))
        path_hashes = set(training.path_hashes)
        if path_hashes and not path_hashes.isdisjoint(map(hash_path, related_paths)):
            return True
        if is_unused(path):
            return False
        with suppress_logging(), suppress(InputError):
            if not self.modality.may_be_training_data(path):
                return False
            fingerprint = self.modality.read(path, "train").compute_fingerprint()
            return fingerprint["values"] in training.fingerprint.values()
        return False
