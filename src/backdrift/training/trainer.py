"""The training loop: steps, validation, checkpoints and a clean stop."""

import math
import signal
import time
from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import fmean

import torch

from backdrift.run_config import RunConfig
from backdrift.runtime.devices import is_asynchronous
from backdrift.runtime.errors import TrainingError
from backdrift.runtime.logging import create_progress_bar
from backdrift.runtime.signals import capture_stop_signals
from backdrift.serialization.background_writer import BackgroundWriter
from backdrift.serialization.history import TrainingHistory, ValidationRecord
from backdrift.serialization.run_directory import Checkpoint, RunDirectory
from backdrift.training.batches import BatchLoader
from backdrift.training.budget import Budget
from backdrift.training.callbacks import Callback
from backdrift.training.loss_monitor import LossMonitor
from backdrift.training.objectives import Batch
from backdrift.training.train_state import TrainState

VALIDATION_FRACTIONS = (1 / 64, 1 / 32, 1 / 16, *(tenth / 10 for tenth in range(1, 10)))
"""The fractions of the budget at which to validate; dense early, where small data overfits."""

EARLY_VALIDATION_STEPS = (15, 20, 30, 40, 60)
"""Further validations for data that fits in one batch, which is memorized within tens of steps."""

MIN_VALIDATION_INTERVAL = 50
MAX_VALIDATION_INTERVAL = 20_000
CHECKPOINT_SECONDS = 120
REPORT_SECONDS = 0.25
REPORTED_LOSS_COUNT = 10
MAX_NONFINITE_STEPS = 10
MIN_QUEUED_STEPS = 2
MAX_QUEUED_STEPS = 128
MAX_QUEUED_SECONDS = 0.5
LOSS_RELATIVE_TOLERANCE = 0.003
"""Validation losses this close, relatively, are noise, and the later model wins."""


@dataclass
class Trainer:
    """Trains until the budget is spent. model.safetensors always holds the best EMA so far.

    Attributes:
        history: Where training stands.
        microbatch_count: The parts in which this process takes its share of a batch.
    """

    state: TrainState
    training_loader: BatchLoader
    validation_loader: BatchLoader
    budget: Budget
    directory: RunDirectory
    config: RunConfig
    history: TrainingHistory
    microbatch_count: int = 1
    callbacks: Sequence[Callback] = ()
    _losses: LossMonitor = field(default_factory=LossMonitor)
    _writer: BackgroundWriter = field(default_factory=BackgroundWriter)

    @property
    def progress(self) -> float:
        """The fraction of the budget that is spent."""
        return self.budget.compute_progress(self.history.step, self.history.seconds)

    def run(self) -> int | None:
        """Return the signal that stopped training, or None if the budget was spent."""
        with ExitStack() as stack:
            signals = stack.enter_context(capture_stop_signals())
            stack.enter_context(self._writer)
            if not self.history.step:  # It marks any model in the directory as this run's own.
                self._save_checkpoint()
            for callback in self.callbacks:
                callback.on_start(self.history.step, self.progress)
                stack.callback(callback.on_stop)
            self._run_steps(signals)
        self.state.distributed_context.wait_for_all()
        if self.progress >= 1:
            return None
        return signals[0] if signals else signal.SIGTERM

    def _run_steps(self, signals: Sequence[int]) -> None:
        batches = self._iterate_batches()
        start = self.history
        start_time = time.perf_counter()
        checkpoint_seconds = start.seconds
        report_seconds = -math.inf
        should_stop = False
        with create_progress_bar() as bar:
            task = bar.add_task("Training", total=1)
            while (progress := self.progress) < 1 and not should_stop:
                self._run_training_step(next(batches), self._choose_queue_length(start))
                elapsed = start.seconds + time.perf_counter() - start_time
                should_stop = self._advance_clock(elapsed, bool(signals))
                seconds = self.history.seconds
                if seconds - report_seconds > REPORT_SECONDS:
                    report_seconds = seconds
                    bar.update(task, completed=self.progress)
                    self._report_loss()
                if is_due := self._is_validation_due(progress):
                    self._run_validation()
                if is_due or should_stop or seconds - checkpoint_seconds > CHECKPOINT_SECONDS:
                    self._save_checkpoint()
                    checkpoint_seconds = seconds

    def _run_training_step(self, batches: Sequence[Batch], queue_length: int) -> None:
        """Queue the next step, and read the losses of all but the last `queue_length`."""
        step = self.history.step + 1
        self._seed_dropout(step)
        self._losses.add(self.state.run_step(batches, step, self.progress))
        self._read_losses(queue_length)

    def _advance_clock(self, seconds: float, is_signaled: bool) -> bool:
        """Count a step. Return whether to stop; every process gets the same time and answer."""
        seconds, should_stop = self.state.distributed_context.reduce([seconds, is_signaled], "MAX")
        records = self.history.validation_history
        self.history = TrainingHistory(self.history.step + 1, seconds, records)
        return bool(should_stop)

    def _iterate_batches(self) -> Iterator[list[Batch]]:
        context = self.state.distributed_context
        shard_count = context.world_size * self.microbatch_count
        batch_size = self.state.recipe.batch_size
        edges = [index * batch_size // shard_count for index in range(shard_count + 1)]
        shards = [range(*ends) for ends in pairwise(edges)][context.rank :: context.world_size]
        return self.training_loader.iterate_steps(self.history.step + 1, shards)

    def _seed_dropout(self, step: int) -> None:
        """Seed torch's own generator, from which a network's dropout draws."""
        seed = hash((self.training_loader.seed, step, self.state.distributed_context.rank)) % 2**32
        device = self.state.device
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        elif device.type != "cpu":
            torch.manual_seed(seed)

    def _choose_queue_length(self, start: TrainingHistory) -> int:
        """Return by how many steps the host may lead the device: few enough to keep the clock."""
        if not is_asynchronous(self.state.device):
            return 0
        seconds = self.history.seconds - start.seconds
        step_count = self.history.step - start.step - self._losses.pending_count
        queue_length = int(MAX_QUEUED_SECONDS * step_count / seconds) if seconds > 0 else 0
        return min(max(queue_length, MIN_QUEUED_STEPS), MAX_QUEUED_STEPS)

    def _read_losses(self, queue_length: int) -> None:
        if self._losses.read(queue_length) >= MAX_NONFINITE_STEPS:
            raise TrainingError(
                f"The loss was not finite for {MAX_NONFINITE_STEPS} steps, near step "
                f"{self.history.step}. {self.directory.path} keeps the last good state. To "
                "continue at a lower `learning_rate`, give it as the `base` of another run."
            )

    def _report_loss(self) -> None:
        if recent_losses := self._losses.values[-REPORTED_LOSS_COUNT:]:
            for callback in self.callbacks:
                callback.on_report(self.history.step, fmean(recent_losses))

    def _is_validation_due(self, previous_progress: float) -> bool:
        step = self.history.step
        is_small = len(self.training_loader.dataset) <= self.state.recipe.batch_size
        if is_small and len(self.validation_loader.dataset) and step in EARLY_VALIDATION_STEPS:
            return True
        records = self.history.validation_history
        interval = step - (records[-1].step if records else 0)
        progress = self.progress
        has_crossed = bisect(VALIDATION_FRACTIONS, previous_progress) < bisect(
            VALIDATION_FRACTIONS, progress
        )
        required_interval = MIN_VALIDATION_INTERVAL if has_crossed else MAX_VALIDATION_INTERVAL
        return progress >= 1 or interval >= required_interval

    def _run_validation(self) -> None:
        """Validate the EMA, and keep it as the model if it is the best so far."""
        loss = self.state.compute_validation_loss(self.validation_loader.iterate_validation())
        records = self.history.validation_history
        earlier_losses = [r.validation_loss for r in records if r.validation_loss is not None]
        best_loss = min(earlier_losses, default=math.inf)
        self._read_losses(queue_length=0)
        training_loss = fmean(self._losses.values) if self._losses.values else None
        self._losses.values.clear()
        seconds = round(self.history.seconds, 2)
        record = ValidationRecord(self.history.step, seconds, training_loss, loss)
        self.history = replace(self.history, validation_history=(*records, record))
        if loss is None or loss <= best_loss + LOSS_RELATIVE_TOLERANCE * abs(best_loss):
            self._save_model(loss)
        for callback in self.callbacks:
            callback.on_validation(record, self.progress, self.state.ema_network)

    def _save_model(self, validation_loss: float | None) -> None:
        if self.state.distributed_context.is_main_process:
            history = replace(self.history, validation_loss=validation_loss)
            weights = self.state.ema_network.state_dict()
            self._write(self.directory.write_model, Checkpoint(self.config, weights, history))

    def _save_checkpoint(self) -> None:
        if self.history.step and not self.history.validation_history:
            self._save_model(None)
        if self.state.distributed_context.is_main_process:
            checkpoint = Checkpoint(self.config, self.state.state_dict(), self.history)
            self._write(self.directory.write_checkpoint, checkpoint)

    def _write(self, write: Callable[[Checkpoint], None], checkpoint: Checkpoint) -> None:
        # On a CPU, another thread would only compete with training for the cores.
        if is_asynchronous(self.state.device):
            self._writer.submit(write, checkpoint)
        else:
            write(checkpoint)
