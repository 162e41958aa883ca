"""One call that trains into a run directory: locking, resuming and the trainer's set-up."""

import copy
import signal
import tempfile
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from backdrift.data.codec import Codec
from backdrift.data.conditions import ConditionCodec
from backdrift.data.dataset import Dataset
from backdrift.network_protocol import evaluation_mode
from backdrift.run_config import ClassifierConfig, ModelConfig, Recipe, RunConfig, TrainingConfig
from backdrift.runtime.cuda_graphs import MAX_GRAPH_COUNT
from backdrift.runtime.devices import (
    choose_device,
    disable_tf32,
    resolve_bfloat16,
    retain_freed_memory,
    use_deterministic_algorithms,
)
from backdrift.runtime.distributed import DistributedContext
from backdrift.runtime.errors import InputError, require
from backdrift.runtime.logging import logger
from backdrift.runtime.randomness import RandomStream
from backdrift.serialization.history import TrainingHistory
from backdrift.serialization.run_directory import Checkpoint, RunDirectory, is_run_directory
from backdrift.settings import ADJUSTABLE_SETTINGS, BUDGET_SETTINGS, Settings
from backdrift.training.batches import BatchLoader
from backdrift.training.budget import Budget
from backdrift.training.callbacks import Callback, ConsoleLogger, TensorBoardLogger
from backdrift.training.objectives import Batch, Objective
from backdrift.training.train_state import TrainState
from backdrift.training.trainer import Trainer

DEFAULT_SECONDS = 600
MAX_SUMMARY_LENGTH = 500


@dataclass(frozen=True)
class TrainingData:
    """The two splits of the data, and what a run records of them.

    Attributes:
        fingerprint, path_hashes: See `TrainingConfig`.
        validate_values: Refuses values that a torch dataset yields after its first pass.
    """

    codec: Codec
    condition_codec: ConditionCodec
    training: Dataset
    validation: Dataset
    fingerprint: dict[str, str]
    path_hashes: tuple[str, ...]
    validate_values: Callable[[np.ndarray], None]


@dataclass(frozen=True)
class TrainingSession:
    """Holds the lock of a run directory; see `open_session`.

    Attributes:
        checkpoint: The state to resume from, if there is one.
        is_temporary: Whether the directory is deleted when the session ends.
    """

    settings: Settings
    directory: RunDirectory
    distributed_context: DistributedContext
    checkpoint: Checkpoint | None
    is_temporary: bool

    def choose_device(self, codec: Codec) -> torch.device:
        """Return the device on which to train a model of this codec."""
        name = self.distributed_context.device or self.settings.device
        return choose_device(name, needs_float64=codec.symbol_count > 0)

    def create_training_config(self, data: TrainingData, recipe: Recipe) -> TrainingConfig:
        """Return a new run's record, with the user's settings on top of the recipe's."""
        names = {"batch_size", "learning_rate", "flip"}
        recipe = replace(recipe, **self.settings.model_dump(include=names, exclude_none=True))
        return TrainingConfig(recipe, self.settings.serialize(), data.fingerprint)

    def train(
        self,
        config: RunConfig,
        data: TrainingData,
        objective: Objective,
        callbacks: Sequence[Callback] = (),
        reserved_examples: int = 0,
    ) -> Checkpoint:
        """Train until the budget is spent, and return the best weights.

        Args:
            config: A new one, or the checkpoint's.
            data: Must match the config's fingerprint.
            objective: Its network is trained in place.
            callbacks: Run besides the loggers.
            reserved_examples: The cost, in training examples, of a job for which to leave time.
        """
        trainer = self._create_trainer(config, data, objective, callbacks, reserved_examples)
        try:
            return self._run_trainer(trainer, data)
        finally:
            trainer.state.release()

    def _run_trainer(self, trainer: Trainer, data: TrainingData) -> Checkpoint:
        is_main_process = self.distributed_context.is_main_process
        if self.checkpoint:
            trainer.state.load_state_dict(self.checkpoint.tensors)
            if is_main_process and not self.directory.has_intact_model():
                logger.info(f"Restoring the model in {self.directory.path} from its checkpoint.")
                weights = trainer.state.ema_network.state_dict()
                self.directory.write_model(Checkpoint(trainer.config, weights, trainer.history))
        self.distributed_context.wait_for_all()
        if trainer.progress >= 1:
            logger.info(f"{self.directory.path} is finished. More `steps` or `minutes` extend it.")
            return self.directory.read_model()
        if is_main_process:
            if not self.checkpoint:
                self.directory.clear()
            self.directory.write_config(trainer.config)
        _log_summary(trainer, data)
        with self._configure_torch(trainer.state.device):
            stop_signal = trainer.run()
        if stop_signal:
            self._handle_stop(stop_signal, trainer.history.step)
        return self._read_best_model(trainer.history)

    def _create_trainer(
        self,
        config: RunConfig,
        data: TrainingData,
        objective: Objective,
        callbacks: Sequence[Callback],
        reserved_examples: int,
    ) -> Trainer:
        settings = self.settings
        context = self.distributed_context
        training = config.training
        assert training is not None
        recipe = training.recipe
        require(
            training.fingerprint == data.fingerprint,
            f"The data differs from what {self.directory.path} was trained on. Choose another "
            "`out`, with `base` to start from its weights.",
        )
        shard_count = context.world_size * settings.accumulate
        require(
            recipe.batch_size >= shard_count,
            f"`batch_size={recipe.batch_size}` must be at least the process count times "
            f"`accumulate`, which is {shard_count}.",
        )
        path_hashes = tuple(sorted({*training.path_hashes, *data.path_hashes}))
        training = replace(training, settings=settings.serialize(), path_hashes=path_hashes)

        steps = settings.steps or recipe.steps
        seconds = settings.minutes and 60 * settings.minutes
        if not steps and not seconds:
            steps = recipe.compute_default_steps(len(data.training))
            seconds = DEFAULT_SECONDS

        device = self.choose_device(data.codec)
        is_supported = device.type in recipe.bfloat16_devices
        objective.prepare(device, resolve_bfloat16(settings.precision, is_supported, device))
        loader = BatchLoader(
            data.codec,
            data.condition_codec,
            data.training,
            recipe,
            settings.seed,
            device,
            data.validate_values,
        )
        budget = Budget(steps, seconds, reserved_examples / recipe.batch_size)
        # A network that does not fit the data fails here, before anything is overwritten, and a
        # lazy module gets its shapes.
        probe = loader.load_examples(np.zeros(2, int), RandomStream())
        with torch.no_grad(), evaluation_mode(objective.network):
            objective(probe)
        is_cuda = device.type == "cuda"
        use_compile = settings.compile
        if use_compile is None:
            use_compile = is_cuda and budget.pays_for_compiling
        state = TrainState(
            objective,
            recipe,
            context,
            use_compile=use_compile,
            is_deterministic=is_cuda and _has_deterministic_kernels(objective, probe),
        )
        callbacks = [ConsoleLogger(), TensorBoardLogger(self.directory), *callbacks]
        return Trainer(
            state=state,
            training_loader=loader,
            validation_loader=replace(loader, dataset=data.validation),
            budget=budget,
            directory=self.directory,
            config=replace(config, training=training),
            history=self.checkpoint.history if self.checkpoint else TrainingHistory(),
            microbatch_count=settings.accumulate,
            callbacks=callbacks if context.is_main_process else (),
        )

    @contextmanager
    def _configure_torch(self, device: torch.device) -> Iterator[None]:
        """Apply the process-wide settings of training, and restore them afterwards."""
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
            stack.enter_context(retain_freed_memory())
            if self.settings.precision == "float32":
                stack.enter_context(disable_tf32())
            if device.type == "cuda":
                # Unless the user asked to compile, a missing Triton or C compiler stops nothing.
                is_automatic = self.settings.compile is None
                stack.enter_context(
                    torch._dynamo.config.patch(
                        suppress_errors=is_automatic, recompile_limit=MAX_GRAPH_COUNT
                    )
                )
            yield

    def _handle_stop(self, stop_signal: int, step: int) -> None:
        if not self.is_temporary:
            logger.info(f"Saved at step {step}. The same command resumes.")
            raise KeyboardInterrupt
        if stop_signal != signal.SIGINT:
            raise SystemExit(128 + stop_signal)
        logger.info(f"Stopped at step {step}, with the best model so far.")

    def _read_best_model(self, final_history: TrainingHistory) -> Checkpoint:
        best = self.directory.read_model()
        if best.history.step == final_history.step:
            return best
        history = replace(best.history, validation_history=final_history.validation_history)
        best = replace(best, history=history)
        if self.distributed_context.is_main_process:
            self.directory.write_model(best)
        logger.info(f"Keeping step {history.step}, which did best on the held-out data.")
        return best


@contextmanager
def open_session(
    out: str | Path | None, settings: Settings, overwrite: bool
) -> Iterator[TrainingSession]:
    """Lock a run directory, or a temporary one, and find any checkpoint to resume from."""
    choose_device(settings.device)
    context = DistributedContext.from_environment(settings.device)
    require(
        context.world_size == 1 or out is not None, "Training in several processes needs `out`."
    )
    with ExitStack() as stack:
        path = stack.enter_context(tempfile.TemporaryDirectory()) if out is None else out
        directory = RunDirectory(Path(path).expanduser())
        directory.validate_usable()
        if context.is_main_process:
            stack.enter_context(directory.lock())
        checkpoint = None
        if is_run_directory(directory.path) and not overwrite:
            checkpoint = directory.read_checkpoint()
        require(
            checkpoint or overwrite or not directory.has_model(),
            f"{directory.path} has a model but no checkpoint to resume from. Give it as the `base` "
            "of another run, or start again with `overwrite=True`.",
        )
        if checkpoint and not checkpoint.history.step:
            checkpoint = None
        if checkpoint:
            settings = _merge_resumed_settings(settings, checkpoint, directory.path)
        context.wait_for_all()
        yield TrainingSession(settings, directory, context, checkpoint, is_temporary=out is None)


def _merge_resumed_settings(settings: Settings, checkpoint: Checkpoint, path: Path) -> Settings:
    """Take what was not given from the run, and refuse what contradicts it."""
    config = checkpoint.config
    if not isinstance(config, ModelConfig | ClassifierConfig) or config.training is None:
        raise InputError(f"The config in {path} is damaged: it has no record of training.")
    saved = Settings.model_validate(config.training.settings)
    saved_values, new_values = (
        each.model_dump(mode="json") | each.serialize() for each in (saved, settings)
    )
    for name in sorted(settings.model_fields_set - ADJUSTABLE_SETTINGS):
        old = saved_values[name]
        require(
            old == new_values[name],
            f"{path} was started with {name} = {'the default' if old is None else old}, not "
            f"{new_values[name]}. Choose another `out`, or start again with `overwrite=True`.",
        )
    has_new_budget = settings.steps or settings.minutes
    adjusted = ADJUSTABLE_SETTINGS if has_new_budget else ADJUSTABLE_SETTINGS - BUDGET_SETTINGS
    return saved.model_copy(update=settings.model_dump(include=set(adjusted)))


def _has_deterministic_kernels(objective: Objective, batch: Batch) -> bool:
    """Return whether a forward and backward pass run with deterministic algorithms only."""
    trial = objective.with_network(copy.deepcopy(objective.network))
    try:
        with use_deterministic_algorithms(), torch.random.fork_rng([batch.x.device]):
            trial(batch).backward()
    except RuntimeError as error:
        if "deterministic" not in str(error):
            raise
        logger.info("The network has no deterministic kernels, so runs with one seed will differ.")
        return False
    return True


def _log_summary(trainer: Trainer, data: TrainingData) -> None:
    recipe = trainer.state.recipe
    details = [f"{len(data.training):,} to train on", f"{len(data.validation):,} held out"]
    if labels := data.condition_codec.labels:
        details.append(f"{len(labels)} classes")
    if recipe.flip:
        details.append("flipped at random")
    logger.info(f"Data: {data.codec.describe()}; {', '.join(details)}.")
    if fields := data.condition_codec.fields:
        descriptions = [f"{field.name} ({field.describe()})" for field in fields]
        logger.info(f"Conditions: {textwrap.shorten(', '.join(descriptions), MAX_SUMMARY_LENGTH)}.")
    step = trainer.history.step
    action = f"Resuming at step {step}" if step else "Training"
    parameter_count = sum(parameter.numel() for parameter in trainer.state.network.parameters())
    precision = " in bfloat16" if trainer.state.objective.use_bfloat16 else ""
    logger.info(
        f"{action}: {parameter_count:,} parameters on {trainer.training_loader.device}{precision}, "
        f"batch {recipe.batch_size}, for {trainer.budget.describe()}."
    )
