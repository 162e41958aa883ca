"""A trained model: a codec, a process and a network, and what users do with them."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self, Unpack

import numpy as np
import pandas as pd
from PIL.Image import Image
from torch import Tensor, nn

from backdrift.data.codec import Samples
from backdrift.data.conditions import Label
from backdrift.data.dataset import Dataset, Values
from backdrift.data.sources import Source, as_path, validate_distinct_paths
from backdrift.data.text.mutant_files import read_mutants
from backdrift.gaussian import GaussianDiffusion
from backdrift.generation import join_samples
from backdrift.modalities.arrays import editing, summaries
from backdrift.modalities.arrays.modality import ArrayModality
from backdrift.modalities.arrays.pairs import ImagePairModality
from backdrift.modalities.arrays.summaries import Summary
from backdrift.modalities.base import FeatureExtractor, TaskOptions
from backdrift.modalities.registry import get_modality
from backdrift.modalities.series.modality import SeriesModality
from backdrift.modalities.series.tasks.forecasting import validate_quantiles
from backdrift.modalities.text.mutants import score_mutants
from backdrift.network_protocol import get_device
from backdrift.outputs import OutputWriter
from backdrift.pairing.datasets import read_conditions
from backdrift.pairing.request import Prompt, Request
from backdrift.planning import GenerationOptions, Planner, SampleOptions
from backdrift.pretrained.adapter import PretrainedNetwork
from backdrift.run_config import ModelConfig, describe_process
from backdrift.runtime.distributed import DistributedContext
from backdrift.runtime.errors import InputError, require
from backdrift.runtime.logging import create_progress_bar
from backdrift.runtime.randomness import Device, RandomStream
from backdrift.sampling.calibration import Calibration, Calibrator, validate_step_count
from backdrift.sampling.score_files import format_scores
from backdrift.sampling.scores import Score
from backdrift.sampling.solver_store import SolverStore
from backdrift.serialization.components import build, get_tag
from backdrift.serialization.history import TrainingHistory
from backdrift.serialization.output import write_atomically
from backdrift.serialization.run_directory import Checkpoint, RunDirectory, is_run_directory
lazy from backdrift.evaluation.comparison import EvaluatedModel
lazy from backdrift.evaluation.report import Report, validate_page_path

SUMMARY_DRAW_COUNT = 16
FORECAST_DRAW_COUNT = 100
CHART_SUFFIXES = (".png", ".svg", ".pdf")


class Model:
    """What `train` and `load` return.

    Attributes:
        config: Everything but the weights.
        network: Called as `network(x, time, condition)`.
        history: The training of these weights; None for a pretrained model.
        directory: The run directory, if there is one.
        codec: Converts between the user's data and tensors.
        process: Corrupts and denoises those tensors.
        modality: Reads, fills and writes this kind of data.
    """

    def __init__(
        self,
        config: ModelConfig,
        network: nn.Module,
        history: TrainingHistory | None = None,
        directory: Path | None = None,
    ) -> None:
        self.config = config
        self.network = network
        self.history = history
        self.directory = directory
        self.codec = config.codec
        self.process = build(config.process)
        self.modality = get_modality(config.codec, config.conditions.fields)
        self.distributed_context = DistributedContext()

    @property
    def labels(self) -> list[str]:
        """The names of the classes that the model can be asked for."""
        return list(self.config.conditions.labels)

    @property
    def conditions(self) -> dict[str, str]:
        """The name of each condition besides the label, with what it takes."""
        return {field.name: field.describe() for field in self.config.conditions.fields}

    @property
    def device(self) -> Device:
        """Where the network is."""
        return get_device(self.network)

    def with_network(self, network: nn.Module) -> Self:
        """Return the same model with other weights."""
        model = copy.copy(self)
        model.network = network
        return model

    def sample(
        self, n: int | None = None, *, draws: int | None = None, **options: Unpack[SampleOptions]
    ) -> Samples:
        """Draw samples, in the shape, type and units of the training data.

        Args:
            n: How many. By default, one for each condition; without any, 16.
            draws: How many for each condition, which are then consecutive.
            options: See `SampleOptions`.
        """
        return self._planner.plan_generation(n, draws, options).draw_all()

    def sample_to(
        self,
        path: str | Path,
        n: int | None = None,
        overwrite: bool = False,
        *,
        part_size: int | None = None,
        draws: int | None = None,
        **options: Unpack[SampleOptions],
    ) -> None:
        """Write samples as they are drawn, so that there may be more than memory holds."""
        generation = self._planner.plan_generation(n, draws, options)
        validate_distinct_paths(path, options.get("condition"), generation.request.paths)
        self._write(generation.iterate_parts(part_size), generation.count, path, overwrite)

    def stream(
        self,
        n: int | None = None,
        *,
        part_size: int | None = None,
        draws: int | None = None,
        **options: Unpack[SampleOptions],
    ) -> Iterator[Samples]:
        """Yield samples, at most `part_size` at a time. By default a part takes a few megabytes."""
        yield from self._planner.plan_generation(n, draws, options).iterate_parts(part_size)

    def sample_for_examples(
        self, examples: Dataset, draws: int = 1, **options: Unpack[SampleOptions]
    ) -> Samples:
        """Draw `draws` consecutive samples for each of `examples`, given its conditions."""
        if not examples.conditions:
            return self.sample(len(examples) * draws, **options)
        return self._planner.plan_generation(None, draws, options, examples.conditions).draw_all()

    def summarize(self, draws: int | None = None, **options: Unpack[SampleOptions]) -> Summary:
        """Return each condition's mean and standard deviation over `draws` arrays, or 16."""
        moments, _ = self._compute_moments(draws, options)
        means, stds = zip(*((mean[None], std[None]) for mean, std in moments), strict=True)
        return Summary(join_samples(means), join_samples(stds))

    def summarize_to(
        self,
        path: str | Path,
        draws: int | None = None,
        overwrite: bool = False,
        **options: Unpack[SampleOptions],
    ) -> None:
        """Write the result of `summarize` as an .npz file, or as images in mean/ and std/."""
        moments, request = self._compute_moments(draws, options)
        validate_distinct_paths(path, options.get("condition"), request.paths)
        suffixes = (".npz", "") if "" in self.modality.list_suffixes() else (".npz",)
        path = self._writer.check_path(path, overwrite, suffixes)
        write = partial(summaries.write_moments, self.modality.codec, request.file_stems)
        self._writer.write_parts(moments, write, path, overwrite)

    def forecast(
        self,
        history: Source,
        horizon: int,
        n: int = FORECAST_DRAW_COUNT,
        *,
        quantiles: Sequence[float] | None = None,
        out: str | Path | None = None,
        plot: str | Path | None = None,
        overwrite: bool = False,
        **options: Unpack[GenerationOptions],
    ) -> pd.DataFrame:
        """Draw the steps that follow each series of a history.

        Args:
            history: A table like the training data. Rows after a series' last value may give the
                columns that are known in advance.
            horizon: How many steps.
            n: How many joint draws of them.
            quantiles: Return these quantiles of the draws instead, such as [0.05, 0.5, 0.95].
            out: A .csv, .tsv or .parquet file to write the result to.
            plot: A .png, .svg or .pdf file to draw a fan chart in.
            overwrite: Replace those files if they exist.
            options: As for `sample`.

        Returns:
            The columns `draw` or `quantile`, any entity, the time and the values.
        """
        modality = self.modality
        if not isinstance(modality, SeriesModality):
            raise InputError(
                f"A model of {self.codec.describe()} cannot forecast. Train one on rows at regular "
                "times, with `time_column`."
            )
        validate_quantiles(quantiles)
        source = as_path(history)
        if out is not None:
            out = self._writer.check_path(out, overwrite, modality.list_suffixes())
            require(
                source is None or not out.exists() or not out.samefile(source),
                f"Writing {out} would replace the history. Choose another `out`.",
            )
        if plot is not None:
            plot = self._writer.check_path(plot, overwrite, CHART_SUFFIXES)
        self._planner.read_request(options)  # It refuses conditions, of which a series has none.
        require(not options.get("where"), "`where` does not apply to a forecast.")
        pipeline = self._planner.create_pipeline(options)
        forecast = modality.forecast(pipeline, history, horizon, n)
        frame = forecast.to_frame(quantiles)
        if plot is not None:
            self._writer.write_parts(
                [], lambda _, path: forecast.save_chart(path), plot, overwrite, source
            )
        if out is not None:
            self._write([frame], len(frame), out, overwrite, source)
        return frame

    def fill(
        self,
        data: Source,
        mask: Source | None = None,
        *,
        draws: int | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Samples:
        """Generate the gaps in some examples, and return the rest untouched.

        Args:
            data: Examples. A gap is NaN in an array, `[MASK]` in text, or an empty cell.
            mask: For images and arrays: white or true at further gaps.
            draws: For a table: return this many random completions. By default a cell gets its
                conditional mean or its mode.
            options: As for `sample`.
        """
        request, where = self._planner.read_request(options, data)
        require(
            not where, "`where` sets only conditions in `fill`. Write the values into the table."
        )
        task_options = self.modality.parse_options(TaskOptions(mask=mask, draws=draws))
        pipeline = request.attach_to(self._planner.create_pipeline(options))
        pipeline = self.modality.configure_pipeline(pipeline, request.columns)
        return self.modality.fill(
            pipeline, data, RandomStream(pipeline.seed, "codec"), task_options
        )

    def score(
        self,
        data: Source,
        *,
        condition: Source | None = None,
        exact: bool = False,
        seed: int = 0,
        batch_size: int | None = None,
        out: str | Path | None = None,
        overwrite: bool = False,
    ) -> Score:
        """Bound the likelihood of data, given its conditions but no labels.

        Args:
            data: Examples, in any form that training takes.
            condition: As for `train`, or one for all. The data's own columns give the others.
            exact: Sum every step. The default is an unbiased estimate from at most 32 calls;
                sequences take as many again for `per_example`.
            seed: Fixes the noise of the estimate.
            batch_size: The most examples in one network call.
            out: A .csv or .tsv file to write, with one row for each example.
            overwrite: Replace that file if it exists.
        """
        file = self._writer.create_score_file(out, overwrite, [data, condition])
        dataset = data
        if not isinstance(dataset, Dataset):
            dataset = self.modality.read_for_scoring(data, self.process)
            dataset = self.modality.extract_windows(
                read_conditions(self.config, self.modality, dataset, data, condition)
            )
        pipeline = replace(
            self._planner.create_pipeline({"seed": seed, "batch_size": batch_size}),
            load_condition=lambda rows, _: self.config.conditions.encode_fields(
                dataset.conditions, rows
            ),
        )
        score = self.modality.score(pipeline, dataset, exact)
        if file is not None:
            file.write(score.to_columns())
        return score

    def score_mutants(
        self,
        wild_type: str | Path,
        mutants: Source,
        *,
        condition: Source | None = None,
        batch_size: int | None = None,
        out: str | Path | None = None,
        overwrite: bool = False,
    ) -> np.ndarray:
        """Return each mutant's log-odds against the wild type, in nats. Higher is more likely.

        Args:
            wild_type: A sequence, or the path of a FASTA file.
            mutants: Strings such as "H1C" and "H1E:P2A", or a file or table that lists them.
                Positions count from 1.
            condition: One for all mutants.
            batch_size: The most positions in one network call.
            out: A .csv or .tsv file to write: the columns of `mutants`, and "log_odds".
            overwrite: Replace that file if it exists.
        """
        file = self._writer.create_score_file(out, overwrite, [mutants, wild_type, condition])
        table = read_mutants(mutants)
        request, _ = self._planner.read_request({"condition": condition})
        pipeline = request.attach_to(
            self._planner.create_pipeline({"seed": 0, "batch_size": batch_size})
        )
        log_odds = score_mutants(pipeline, wild_type, table.names)
        if file is not None:
            file.write(table.add_scores(format_scores(log_odds)))
        return log_odds

    def evaluate(
        self,
        data: Source,
        *,
        out: str | Path | None = None,
        overwrite: bool = False,
        train: Source | None = None,
        n: int | None = None,
        features: str | FeatureExtractor | None = None,
        target: str | None = None,
        horizon: int | None = None,
        **options: Unpack[SampleOptions],
    ) -> Report:
        """Compare samples with real data.

        Args:
            data: What the model trained on, whose held-out part is found again; or held-out data.
            out: An .html page to write.
            overwrite: Replace that page if it exists.
            train: The training data, for the memorization check, if `data` is not that.
            n: How many samples; at most half of `data`, whose other half gives each figure's floor.
            features: For images: a transformers vision model, "pixels" or a function.
            target: For a table: the column to predict; by default, the last column of categories.
            horizon: For a series: the steps of each forecast, whose draws `n` counts.
            options: As for `sample`, but `seed` is 0 by default, and `condition` is that of `data`.
        """
        task_options = self.modality.parse_options(
            TaskOptions(features=features, target=target, horizon=horizon)
        )
        seed = options.pop("seed", None) or 0
        condition = options.pop("condition", None)
        require(
            condition is None or not self.modality.has_grouped_rows,
            "`condition` does not apply to rows in time.",
        )
        is_fixed = options.get("prompt") is not None or bool(options.get("where"))
        require(condition is None or not is_fixed, "Give `condition`, or `prompt` and `where`.")

        def read_with_conditions(source: Source) -> Dataset:
            dataset = self.modality.read(source)
            return (
                dataset
                if is_fixed
                else read_conditions(self.config, self.modality, dataset, source, condition)
            )

        settings: dict[str, str | int] = {"seed": seed}
        settings |= {name: str(value) for name, value in options.items() if value is not None}
        options["seed"] = seed
        training = self.config.training
        model = EvaluatedModel(
            description=self.codec.describe(),
            process=self.process,
            history=self.history or TrainingHistory(),
            training_fingerprint=training.fingerprint if training else {},
            reader=self.modality,
            create_evaluator=lambda: self.modality.create_evaluator(task_options, self.device),
            condition_codec=self.config.conditions,
            read_with_conditions=read_with_conditions,
            sample=lambda examples, draws: self.sample_for_examples(examples, draws, **options),
            score=lambda dataset: self.score(dataset, seed=seed),
            describe_sampler=lambda examples: self._planner.plan_generation(
                None, None, options.copy(), examples.conditions
            ).describe_sampler(),
            create_pipeline=lambda: self._planner.create_pipeline(options),
            settings=settings,
            seed=seed,
        )
        page_path = None if out is None else validate_page_path(out, overwrite)
        report = self.modality.evaluate(model, data, train, n, task_options)
        if page_path is not None:
            report.write(page_path, overwrite, as_path(data))
        return report

    def calibrate(
        self, steps: int, *, condition: Source | None = None, guidance: float = 1.0, seed: int = 0
    ) -> Calibration:
        """Fit a solver, and keep it for `sample` if it beats the general one.

        Args:
            steps: Its network calls, from 2 to 20.
            condition: Typical conditions, which a model that takes any needs.
            guidance: The scale that it will sample with.
            seed: Fixes the start noises that it is fitted to.
        """
        process = self.process
        if not isinstance(process, GaussianDiffusion) or not self.modality.can_calibrate:
            raise InputError("calibrate needs a Gaussian model of images or arrays.")
        validate_step_count(process, steps)
        require(
            condition is not None or not self.conditions,
            f"The model takes the conditions {list(self.conditions)}. Give some as `condition`.",
        )
        request, _ = self._planner.read_request({"condition": condition})
        shape = self.codec.encoded_shape
        with create_progress_bar() as bar:
            bar.add_task("Calibrating", total=None)
            load_condition = partial(request.encode_evenly, shape=shape)
            calibrator = Calibrator(
                process, self.network, shape, len(self.labels), guidance, seed, load_condition
            )
            calibration = calibrator.fit(steps)
        if calibration.is_improvement:
            SolverStore(process, self.network, self.directory).save(calibration)
        return calibration

    def edit(
        self,
        data: Source,
        strength: float = 0.5,
        *,
        label: Label | None = None,
        condition: Source | None = None,
        prompt: Prompt | None = None,
        guidance: float = 1.0,
        steps: int = 30,
        seed: int | None = None,
    ) -> np.ndarray:
        """Noise examples part of the way, and denoise them again.

        Args:
            data: Images or arrays.
            strength: From 0, which changes nothing, to 1, which keeps nothing.
            label, condition, prompt, guidance, steps, seed: As for `sample`.
        """
        pipeline = self._planner.create_pipeline(
            {"label": label, "guidance": guidance, "steps": steps, "seed": seed}
        )
        request, _ = self._planner.read_request({"condition": condition, "prompt": prompt})
        return editing.edit_examples(request.attach_to(pipeline), self._read_values(data), strength)

    def invert(
        self,
        data: Source,
        *,
        label: Label | None = None,
        steps: int = 50,
        sampler: str = "multistep",
    ) -> Tensor:
        """Return the `noise` from which `sample`, with the same arguments, gives `data`."""
        require(label is not None or not self.labels, "This model has classes, so give a `label`.")
        pipeline = self._planner.create_pipeline(
            {"label": label, "steps": steps, "sampler": sampler, "seed": 0}
        )
        return editing.invert_examples(pipeline, self._read_values(data))

    def interpolate(
        self, first: Source, second: Source, n: int = 8, *, steps: int = 50
    ) -> np.ndarray:
        """Return `n` examples that lead from `first` to `second`, by way of their noises."""
        pipeline = self._planner.create_pipeline({"steps": steps, "seed": 0})
        start, end = (self._read_values(source) for source in (first, second))
        return editing.interpolate_examples(pipeline, start, end, n)

    def describe_sampler(self, **options: Unpack[SampleOptions]) -> str:
        """Name the sampler and the step count that `sample` uses with these options."""
        options["seed"] = 0
        return self._planner.plan_generation(None, None, options).describe_sampler()

    def check_output(self, path: str | Path, overwrite: bool = False) -> Path:
        """Refuse a path that `write` would refuse, before any work is spent on it."""
        return self._writer.check_path(path, overwrite, self.modality.list_suffixes())

    def write(
        self,
        samples: Samples,
        path: str | Path,
        overwrite: bool = False,
        *,
        permission_source: str | Path | None = None,
    ) -> None:
        """Save the result of `sample` or `fill`.

        Args:
            samples: That result.
            path: Its suffix names the format; with none, it is a directory.
            overwrite: Replace files of the same name. A directory keeps its other files.
            permission_source: An input file; a new output is no more readable than it.
        """
        source = None if permission_source is None else Path(permission_source).expanduser()
        self._write([samples], len(samples), path, overwrite, source)

    def picture(self, samples: np.ndarray) -> Image:
        """Draw images as a grid, which a notebook displays."""
        if not isinstance(self.modality, ArrayModality):
            raise InputError("Only images can be drawn.")
        return self.modality.draw_samples(samples)

    def save(self, path: str | Path) -> None:
        """Write a new directory that `load` opens. It cannot resume training."""
        path = Path(path).expanduser()
        history = self.history or TrainingHistory()
        with write_atomically(path, overwrite=False, is_directory=True) as temporary_path:
            directory = RunDirectory(temporary_path)
            directory.write_config(self.config)
            directory.write_model(Checkpoint(self.config, self.network.state_dict(), history))

    def export(self, path: str | Path, overwrite: bool = False) -> None:
        """Write a model that came from diffusers or transformers in that library's format."""
        if not isinstance(self.network, PretrainedNetwork):
            raise InputError(
                "Only a model from diffusers or transformers, or tuned from one, exports."
            )
        path = Path(path).expanduser()
        require(not is_run_directory(path), f"{path} is a run directory. Export to another.")
        with write_atomically(path, overwrite=overwrite, is_directory=True) as temporary_path:
            self.network.export(temporary_path, self.codec)

    def info(self) -> dict[str, object]:
        """Describe the data, the process, the network and the training."""
        network = self.config.network
        description: dict[str, object] = {
            "data": self.codec.describe(),
            "labels": self.labels,
            "conditions": [f"{name} ({text})" for name, text in self.conditions.items()],
            **describe_process(self.config.process),
            "network": "your own" if network is None else get_tag(network.constructor),
            "parameters": sum(parameter.numel() for parameter in self.network.parameters()),
        }
        if self.history and self.history.step:
            description["step"] = self.history.step
            description["seconds"] = self.history.seconds
            description["held_out"] = self.history.validation_loss
        return description

    def __repr__(self) -> str:
        return f"<Model of {self.codec.describe()}>"

    @property
    def _planner(self) -> Planner:
        return Planner(
            self.config,
            self.modality,
            self.process,
            self.network,
            self.directory,
            self.distributed_context,
        )

    @property
    def _writer(self) -> OutputWriter:
        return OutputWriter(self.modality, self.config.training, self.distributed_context)

    def _write(
        self,
        parts: Iterable[Samples],
        count: int,
        path: str | Path,
        overwrite: bool,
        permission_source: Path | None = None,
    ) -> None:
        def write_samples(parts: Iterable[Samples], temporary_path: Path) -> None:
            self.modality.write(parts, count, temporary_path)

        path = self.check_output(path, overwrite)
        self._writer.write_parts(parts, write_samples, path, overwrite, permission_source)

    def _compute_moments(
        self, draws: int | None, options: SampleOptions
    ) -> tuple[Iterator[tuple[np.ndarray, np.ndarray]], Request]:
        """Return each condition's mean and standard deviation, and the conditions."""
        require(isinstance(self.modality, ArrayModality), "Only images and arrays have a mean.")
        draws = SUMMARY_DRAW_COUNT if draws is None else draws
        require(draws >= 2, f"`draws={draws}` must be at least 2 to show any uncertainty.")
        generation = self._planner.plan_generation(None, draws, options)
        # Opposite noises cancel in the mean, which therefore needs far fewer draws.
        is_antithetic = isinstance(self.process, GaussianDiffusion) and generation.accept is None
        pipeline = replace(generation.pipeline, is_antithetic=is_antithetic)
        parts = replace(generation, pipeline=pipeline).iterate_parts(None)
        return summaries.iterate_moments(parts, draws), generation.request

    def _read_values(self, data: Source) -> Values:
        require(
            not isinstance(self.modality, ImagePairModality),
            "A model of image pairs changes an image by `sample(condition=...)` or `fill`.",
        )
        require(
            not self.modality.has_grouped_rows, "Only a model of images or arrays can edit them."
        )
        values: Values = self.modality.read(data).values
        return values
