"""Train a diffusion model, or a classifier to guide one."""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Unpack

import numpy as np
import torch
from torch import Tensor, nn

from backdrift.api.loading import load
from backdrift.api.training_data import DataSources, collect_examples, prepare_training_data
from backdrift.conditioning import Condition
from backdrift.data.arrays import array_files
from backdrift.data.arrays.torch_datasets import is_torch_source
from backdrift.data.conditions import ConditionCodec
from backdrift.data.dataset import Dataset, Values
from backdrift.data.sources import Source
from backdrift.gaussian import GaussianDiffusion, with_analytic_variance
from backdrift.modalities.arrays.pairs import ImagePairModality
from backdrift.modalities.base import AnyModality
from backdrift.modalities.design import Design, Job
from backdrift.modalities.registry import fit_modality, get_modality
from backdrift.modalities.tuning import SETTINGS_FIXED_BY_MODEL, design_tuned_model
from backdrift.model import Model
from backdrift.networks.classifier import LabelLogProbability
from backdrift.pairing.datasets import attach_fields, get_text_column
from backdrift.pairing.fitting import fit_fields
from backdrift.pairing.selection import GivenFields, select_model_fields, select_training_fields
from backdrift.pretrained.masked_lm import load_token_embeddings
from backdrift.process import Chain
from backdrift.run_config import (
    ClassifierConfig,
    ModelConfig,
    NetworkConfig,
    Recipe,
    create_network,
)
from backdrift.runtime.errors import InputError, require
from backdrift.runtime.logging import logger, suppress_logging
from backdrift.runtime.randomness import RandomStream
from backdrift.sampling.calibration import AUTOMATIC_STEPS, Calibrator, estimate_calibration_cost
from backdrift.sampling.guidance import TrainedClassifier
from backdrift.sampling.solver_store import SolverStore
from backdrift.serialization.components import ComponentConfig
from backdrift.serialization.format_1 import compute_compatibility_id
from backdrift.settings import Settings, TrainOptions
from backdrift.training.budget import is_affordable
from backdrift.training.callbacks import PreviewWriter
from backdrift.training.objectives import ClassifierObjective
from backdrift.training.session import TrainingData, TrainingSession, open_session

PREVIEW_SAMPLE_COUNT = 16
MIN_VARIANCE_EXAMPLES = 32
MAX_VARIANCE_EXAMPLES = 1024
VARIANCE_VALUE_COUNT = 2**14
"""How many values estimate the error at each noise level, to about 1%."""

NOMINAL_STEPS_PER_SECOND = 40
"""Converts a budget in steps to one in time, by which a network's size is chosen."""

MAX_NOMINAL_STEPS = 20_000
MAX_CLASSIFIER_TIME = 30
"""Networks expect times of at most some tens, and timesteps run to 1,000."""


def train(
    data: Source,
    out: str | Path | None = None,
    *,
    valid: Source | None = None,
    labels: Source | None = None,
    condition: Source | None = None,
    valid_condition: Source | None = None,
    base: str | Path | Model | None = None,
    network: nn.Module | None = None,
    config: str | Path | None = None,
    overwrite: bool = False,
    **settings: Unpack[TrainOptions],
) -> Model:
    """Train a model, or resume the run in `out`.

    Args:
        data: An image directory, an .npy, .npz, text, FASTA or table file, an array or strings.
        out: The run directory. Without one, nothing is kept on disk.
        valid: Validation data; by default, a small fraction of `data`.
        labels: One class for each example; by default, an image directory's subdirectories.
        condition: What each example is generated from: an array, an image directory or a table,
            or a mapping of names to those. Files pair by name, and rows by order.
        valid_condition: The same for `valid`, unless that has its conditions or their file names.
        base: A model to tune.
        network: Your own, called as `network(x, time, condition)`. It is trained in place.
        config: A TOML file of settings.
        overwrite: Start again, even if `out` holds a run.
        settings: Such as `minutes`, `steps`, `process` and `seed`; see `TrainOptions`.

    Returns:
        The model with the EMA weights that did best on the validation data.
    """
    if isinstance(data, Iterator) and not is_torch_source(data):
        data = collect_examples(data)
    sources = DataSources(data, valid, labels, condition, valid_condition)
    _reject_own_directory(base, out, "base")
    with open_session(out, Settings.parse(config, settings), overwrite) as session:
        if session.checkpoint:
            model_config, training_data = _prepare_resumed_run(session, sources, base)
        elif base is None:
            model_config, training_data = _prepare_new_run(session, sources, network is not None)
        else:
            start = base if isinstance(base, Model) else load(base, network=network, device="cpu")
            model_config, training_data = _prepare_tuned_run(
                session, sources, start, _get_name(base)
            )
            network = copy.deepcopy(start.network) if start is base else start.network
        network = _create_seeded_network(model_config.network, network, session.settings.seed)
        return _train_model(session, Model(model_config, network), training_data)


def train_classifier(
    model: str | Path | Model,
    data: Source,
    out: str | Path,
    *,
    valid: Source | None = None,
    labels: Source | None = None,
    config: str | Path | None = None,
    overwrite: bool = False,
    **settings: Unpack[TrainOptions],
) -> TrainedClassifier:
    """Fit a classifier to a model's noisy inputs, for `sample(label=..., classifier=out)`.

    Args:
        model: The model to guide. The other arguments are those of `train`.

    Returns:
        A function `log_prob(x, time, labels)`, whose `labels` attribute names its classes and
        whose `guidance` attribute is its default scale.
    """
    parsed = Settings.parse(config, settings)
    parsed.reject(SETTINGS_FIXED_BY_MODEL | {"process", "predict", "weighting"}, "to a classifier")
    _reject_own_directory(model, out, "model")
    model = model if isinstance(model, Model) else load(model, device="cpu")
    process = model.process
    if not isinstance(process, Chain):
        raise InputError("A table takes no classifier. Fix its columns with `where` instead.")
    require(not model.modality.has_grouped_rows, "A model of rows in time takes no classifier.")
    with open_session(out, parsed, overwrite) as session:
        dataset = model.modality.read(data, "train")
        training_data = prepare_training_data(
            model.modality, dataset, DataSources(data, valid, labels)
        )
        _validate_classes(training_data)
        if session.checkpoint is None:
            run_config = _design_classifier(session, model, process, training_data)
        else:
            saved = session.checkpoint.config
            compatibility_id = model.config.compatibility_id
            if (
                not isinstance(saved, ClassifierConfig)
                or saved.compatibility_id != compatibility_id
            ):
                raise InputError(f"{out} is another model's run.")
            run_config = saved
        network = _create_seeded_network(run_config.network, None, session.settings.seed)
        objective = ClassifierObjective(network, process, run_config.step_weights)
        network.load_state_dict(session.train(run_config, training_data, objective).tensors)
        return TrainedClassifier(network, run_config)


def _prepare_new_run(
    session: TrainingSession, sources: DataSources, has_custom_network: bool
) -> tuple[ModelConfig, TrainingData]:
    settings = session.settings
    given: GivenFields = {}
    if settings.time_column is None:
        given = select_training_fields(sources.data, sources.condition, settings)
    else:
        require(
            sources.condition is None,
            "With `time_column`, conditions are columns of the data. Name them in "
            "`condition_columns`.",
        )

    def pair_images(dataset: Dataset) -> Mapping[str, Values]:
        images = {name: field for name, field in given.items() if field.may_hold_images}
        return attach_fields(dataset, sources.data, images).conditions

    modality, dataset = fit_modality(
        sources.data, settings, sources.validation, pair_images if given else None
    )
    create_fields = partial(fit_fields, modality, settings=settings)
    data = prepare_training_data(modality, dataset, sources, given, create_fields, settings.missing)
    require(
        settings.text_encoder is None
        or any(f.cell_type == "text" for f in data.condition_codec.fields),
        f"`text_encoder={settings.text_encoder!r}` needs a condition that is text.",
    )
    modality = get_modality(modality.codec, data.condition_codec.fields)
    job = replace(
        _create_job(session, data),
        has_custom_network=has_custom_network,
        embeddings=_load_embeddings(settings, modality),
    )
    design = modality.design_model(job)
    if has_custom_network:
        settings.reject(["network_size"], "to a network of your own")
        # Nothing is known of its tolerance for large steps, weight decay or low precision.
        cautious = replace(
            design.recipe, learning_rate=2e-3, weight_decay=0, bfloat16_devices=("cuda",)
        )
        design = Design(design.process, None, design.recipe if settings.preset else cautious)
    return _create_model_config(session, modality, data, design), data


def _prepare_tuned_run(
    session: TrainingSession, sources: DataSources, base: Model, base_name: str
) -> tuple[ModelConfig, TrainingData]:
    modality, dataset = base.modality.read_for_tuning(sources.data, session.settings)
    modality = modality.with_split_rule(dataset)
    unknown_columns = (
        set(session.settings.condition_columns or ()) - base.config.conditions.specs.keys()
    )
    require(not unknown_columns, f"The model to tune has no condition {sorted(unknown_columns)}.")
    data = _prepare_with_known_fields(modality, dataset, sources, base.config)
    new_labels = data.condition_codec.labels
    if not base.labels:
        require(
            sources.labels is None, "The model to tune has no classes. Train a classifier instead."
        )
        if new_labels:
            logger.info("The model to tune has no classes, so the data's labels are not used.")
    elif unknown := sorted(set(new_labels) - set(base.labels)):
        raise InputError(f"The model to tune has no class {unknown[0]!r}, only {base.labels}.")
    fields = base.config.conditions.fields
    conditions = ConditionCodec.fit(data.training, base.labels if new_labels else (), fields)
    data = replace(data, condition_codec=conditions)
    design = design_tuned_model(base.config, modality, _create_job(session, data))
    config = _create_model_config(session, modality, data, design)
    assert config.training is not None
    path_hashes = base.config.training.path_hashes if base.config.training else ()
    config = replace(
        config, training=replace(config.training, base=base_name, path_hashes=path_hashes)
    )
    if (
        config.codec.encoded_shape == base.codec.encoded_shape
    ):  # The base's classifiers still apply.
        config = replace(config, compatibility_id=base.config.compatibility_id)
    return config, data


def _prepare_resumed_run(
    session: TrainingSession, sources: DataSources, base: str | Path | Model | None
) -> tuple[ModelConfig, TrainingData]:
    assert session.checkpoint is not None
    config = session.checkpoint.config
    path = session.directory.path
    if not isinstance(config, ModelConfig):
        raise InputError(f"{path} holds a classifier. Choose another `out`.")
    assert config.training is not None
    if base is not None:
        require(
            _get_name(base) == config.training.base,
            f"{path} was not tuned from {_get_name(base)}. Choose another `out`, or pass "
            "`overwrite=True`.",
        )
    modality = get_modality(config.codec, config.conditions.fields)
    data = _prepare_with_known_fields(
        modality, modality.read(sources.data, "train"), sources, config
    )
    return config, replace(data, condition_codec=config.conditions)


def _prepare_with_known_fields(
    modality: AnyModality, dataset: Dataset, sources: DataSources, config: ModelConfig
) -> TrainingData:
    conditions = config.conditions
    missing = config.missing_markers
    column = get_text_column(modality)
    given = select_model_fields(
        conditions, sources.condition, "train", sources.data, column, missing
    )
    for name in conditions.fields_by_name:
        require(
            name in given or name in dataset.conditions,
            f"The model takes the condition {name!r}, so training needs it too. Pass `condition`.",
        )
    given = {name: given[name] for name in conditions.fields_by_name if name in given}
    return prepare_training_data(
        modality, dataset, sources, given, lambda _: conditions.fields, missing
    )


def _create_job(session: TrainingSession, data: TrainingData) -> Job:
    settings = session.settings
    if settings.minutes:
        seconds = 60 * settings.minutes
    else:
        default_steps = Recipe(batch_size=32, learning_rate=0).compute_default_steps(
            len(data.training)
        )
        seconds = (
            settings.steps or min(default_steps, MAX_NOMINAL_STEPS)
        ) / NOMINAL_STEPS_PER_SECOND
    device_type = session.choose_device(data.codec).type
    return Job(
        settings,
        data.training.values,
        data.condition_codec,
        seconds,
        device_type,
        condition_values=data.training.conditions,
    )


def _create_model_config(
    session: TrainingSession, modality: AnyModality, data: TrainingData, design: Design
) -> ModelConfig:
    _validate_flip(session.settings, modality)
    recipe = design.recipe
    if not recipe.condition_dropout or "label_dropout" in session.settings.model_fields_set:
        recipe = replace(recipe, condition_dropout=session.settings.label_dropout)
    codec = modality.finalize_codec(data.training, data.condition_codec)
    return ModelConfig(
        codec=codec,
        process=design.process,
        network=design.network,
        compatibility_id=compute_compatibility_id(codec, design.process),
        conditions=data.condition_codec,
        training=session.create_training_config(data, recipe),
    )


def _train_model(session: TrainingSession, model: Model, data: TrainingData) -> Model:
    """Train, then measure the reverse variances and fit a solver, where those apply."""
    assert model.config.training is not None
    batch_size = model.config.training.recipe.batch_size
    is_main_process = session.distributed_context.is_main_process

    def write_preview(network: nn.Module, stem: Path) -> None:
        # Samples that are not finite stop nothing.
        with suppress_logging(), suppress(InputError):
            steps = model.process.get_preview_step_count()
            examples = _select_examples(data, PREVIEW_SAMPLE_COUNT)
            samples = model.with_network(network).sample_for_examples(
                examples, steps=steps, length=model.modality.preview_length, seed=0
            )
            model.write(
                samples, stem.with_suffix(model.modality.list_suffixes()[0]), overwrite=True
            )

    calibration_cost = 0
    # A fitted solver suits one size, and paired images have any.
    if (
        not session.is_temporary
        and model.modality.can_calibrate
        and not isinstance(model.modality, ImagePairModality)
    ):
        calibration_cost = estimate_calibration_cost(model.process, model.codec.encoded_shape)
    best = session.train(
        model.config,
        data,
        model.modality.create_objective(model.network, model.process),
        [PreviewWriter(session.directory, batch_size, write_preview)],
        reserved_examples=calibration_cost,
    )
    assert isinstance(best.config, ModelConfig)
    model.network.load_state_dict(best.tensors)
    directory = None if session.is_temporary else session.directory.path
    trained = Model(best.config, model.network.eval(), best.history, directory)
    if _has_initial_variance(trained, model):
        config = replace(trained.config, process=_measure_variance(trained, data))
        trained = Model(config, trained.network, best.history, directory)
        if is_main_process:
            session.directory.write_model(replace(best, config=config))
    last_step = max(
        [best.history.step, *(record.step for record in best.history.validation_history)]
    )
    if is_affordable(calibration_cost, last_step * batch_size) and is_main_process:
        _calibrate_default_solver(trained, data)
    return trained


def _select_examples(data: TrainingData, count: int) -> Dataset:
    """Return `count` evenly spaced examples, which are held out if any are."""
    split = data.validation if len(data.validation) else data.training
    return split[np.arange(count) * len(split) // count]


def _has_initial_variance(trained: Model, initial: Model) -> bool:
    """Return whether the process has a variance table that is still the one it began with."""
    match trained.process, initial.process:
        case GaussianDiffusion(variance=Tensor() as now), GaussianDiffusion(
            variance=Tensor() as then
        ):
            return torch.equal(now, then)
    return False


def _measure_variance(model: Model, data: TrainingData) -> GaussianDiffusion:
    """Return the process with the reverse variances that minimize the validation bound."""
    assert isinstance(model.process, GaussianDiffusion)
    split = data.validation if len(data.validation) >= MIN_VARIANCE_EXAMPLES else data.training
    count = VARIANCE_VALUE_COUNT // math.prod(model.codec.encoded_shape)
    count = max(1, min(MAX_VARIANCE_EXAMPLES, count))
    indices = np.arange(count) * len(split) // count
    rng = RandomStream("variance")
    x0 = model.codec.encode(split.values[indices], rng).to(model.device)
    # As `score` does, it conditions on every field but the label.
    condition = model.config.conditions.encode_fields(split.conditions, indices)
    condition = None if condition is None else condition.to(model.device)
    return with_analytic_variance(model.process, model.network, x0, condition, seed=rng)


def _calibrate_default_solver(model: Model, data: TrainingData) -> None:
    """Give a newly trained model a solver as accurate as the default, in fewer steps."""
    assert isinstance(model.process, GaussianDiffusion)
    store = SolverStore(model.process, model.network, model.directory)
    if any(store.load_all(guidance=1.0)):
        return

    def load_condition(count: int) -> Condition | None:
        return model.config.conditions.encode_fields(_select_examples(data, count).conditions)

    shape = model.codec.encoded_shape
    calibrator = Calibrator(
        model.process, model.network, shape, len(model.labels), load_condition=load_condition
    )
    for calibration in map(calibrator.fit, AUTOMATIC_STEPS):
        if calibration.is_default:
            store.save(calibration)
            logger.info(f"Calibrated a solver of {calibration.steps} steps.")
            return


def _validate_flip(settings: Settings, modality: AnyModality) -> None:
    require(modality.can_flip or not settings.flip, "Only images can be flipped.")


def _validate_classes(data: TrainingData) -> None:
    labels = data.condition_codec.labels
    require(len(labels) > 1, "A classifier needs two classes or more: subdirectories or `labels`.")
    names = data.validation.labels
    require(
        not len(data.validation) or (names is not None and np.isin(names, labels).all()),
        "Every held-out example needs a class that the training data has.",
    )


def _design_classifier(
    session: TrainingSession, model: Model, process: Chain[object], data: TrainingData
) -> ClassifierConfig:
    _validate_flip(session.settings, model.modality)
    design = model.modality.design_classifier(process, _create_job(session, data))
    max_time = float(process.compute_network_time(process.times[1:], "cpu").abs().max())
    time_scale = min(1, MAX_CLASSIFIER_TIME / max_time)
    return ClassifierConfig(
        network=ComponentConfig(LabelLogProbability, inner=design.network, time_scale=time_scale),
        labels=data.condition_codec.labels,
        compatibility_id=model.config.compatibility_id,
        training=session.create_training_config(data, design.recipe),
        guidance=design.guidance,
        step_weights=design.step_weights,
    )


def _load_embeddings(settings: Settings, modality: AnyModality) -> Tensor | None:
    """Return the embeddings of an .npy file or of a pretrained model, if any are named."""
    name = settings.embeddings
    if name is None or settings.process != "embedding":
        return None
    if name.lower().endswith(array_files.SUFFIXES):
        return torch.tensor(array_files.read_array(name, "train").values).float()
    return load_token_embeddings(name, modality.codec)


def _create_seeded_network(
    config: NetworkConfig | None, custom_network: nn.Module | None, seed: int
) -> nn.Module:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed % 2**32)
        return create_network(config, custom_network)


def _get_name(model: str | Path | Model) -> str:
    return "a model" if isinstance(model, Model) else Path(model).name


def _reject_own_directory(
    model: str | Path | Model | None, out: str | Path | None, parameter: str
) -> None:
    directory = model.directory if isinstance(model, Model) else model
    if directory is not None and out is not None:
        require(
            Path(directory).expanduser().resolve() != Path(out).expanduser().resolve(),
            f"{out} is the directory of `{parameter}`, which training would replace. "
            "Choose another `out`.",
        )
