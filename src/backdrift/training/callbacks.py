"""What happens beside training: logs and previews."""

from collections.abc import Callable
from pathlib import Path

from torch import nn
lazy from torch.utils.tensorboard import SummaryWriter

from backdrift.runtime.logging import logger
from backdrift.serialization.history import ValidationRecord
from backdrift.serialization.run_directory import LOG_SUFFIX, RunDirectory

PREVIEW_COUNT = 5
MIN_PREVIEW_EXAMPLES = 2000
"""Before so many examples have been seen, a preview would cost more than the training."""


class Callback:
    """Observes a `Trainer`, in the main process only."""

    def on_start(self, step: int, progress: float) -> None:
        """Called before the first step, with the steps and the budget that are already spent."""

    def on_report(self, step: int, training_loss: float) -> None:
        """Called a few times a second."""

    def on_validation(self, record: ValidationRecord, progress: float, network: nn.Module) -> None:
        """Called after each validation of `network`, the EMA."""

    def on_stop(self) -> None:
        """Called when training ends, for any reason."""


class ConsoleLogger(Callback):
    """Logs one line for each validation."""

    def on_validation(self, record: ValidationRecord, progress: float, network: nn.Module) -> None:
        line = f"{min(progress, 1):4.0%}  step {record.step}  {record.seconds:.0f} s"
        if record.training_loss is not None:
            line += f"  loss {record.training_loss:.4f}"
        if record.validation_loss is not None:
            line += f"  held-out {record.validation_loss:.4f}"
        logger.info(line)


class TensorBoardLogger(Callback):
    """Writes the losses to the run's logs/."""

    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory

    def on_start(self, step: int, progress: float) -> None:
        path = str(self.directory.create_subdirectory("logs"))
        self.writer = SummaryWriter(path, purge_step=step + 1, filename_suffix=LOG_SUFFIX)

    def on_report(self, step: int, training_loss: float) -> None:
        self.writer.add_scalar("loss/train", training_loss, step)

    def on_validation(self, record: ValidationRecord, progress: float, network: nn.Module) -> None:
        if record.validation_loss is not None:
            self.writer.add_scalar("loss/valid", record.validation_loss, record.step)

    def on_stop(self) -> None:
        self.writer.close()


class PreviewWriter(Callback):
    """Saves samples in the run's previews/, at each fifth of the budget.

    Args:
        directory: The run.
        batch_size: That of training.
        write_samples: Saves a network's samples under a path that still lacks its suffix.
    """

    def __init__(
        self,
        directory: RunDirectory,
        batch_size: int,
        write_samples: Callable[[nn.Module, Path], None],
    ) -> None:
        self.directory = directory
        self.batch_size = batch_size
        self.write_samples = write_samples
        self.interval_index = 0

    def on_start(self, step: int, progress: float) -> None:
        self.interval_index = int(PREVIEW_COUNT * progress)

    def on_validation(self, record: ValidationRecord, progress: float, network: nn.Module) -> None:
        previous_index = self.interval_index
        self.interval_index = int(PREVIEW_COUNT * progress)
        is_affordable = record.step * self.batch_size >= MIN_PREVIEW_EXAMPLES
        if is_affordable and self.interval_index > previous_index:
            stem = self.directory.create_subdirectory("previews") / f"step-{record.step:09}"
            self.write_samples(network, stem)
