"""The commands. Each passes its options, under the same names, to the Python interface."""

import json
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import backdrift
from backdrift.cli import parameters
from backdrift.cli.flags import replace_parameters_with_flags
from backdrift.data.sources import validate_distinct_paths
from backdrift.runtime.errors import InputError, require
from backdrift.runtime.escaping import escape_control_characters

type Arguments = dict[str, Any]
"""A command's `locals()`, which have the names of the Python interface's keywords."""

app = Typer(
    help="Train, sample, score and inpaint diffusion models of images, text, tables and series.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_result(result: object) -> None:
    print(escape_control_characters(str(result)))


def _omit(arguments: Arguments, *names: str) -> Arguments:
    return {name: value for name, value in arguments.items() if name not in names}


def _parse_column_types(pairs: list[str] | None) -> dict[str, str] | None:
    for pair in pairs or ():
        require("=" in pair, f"Write {pair!r} as COLUMN=VALUE.")
    return dict(pair.split("=", 1) for pair in pairs) if pairs else None


def _parse_sources(texts: list[str] | None) -> str | dict[str, str] | None:
    """Return a single source as it is, and several by name: NAME= or else the file's stem."""
    if not texts or (len(texts) == 1 and ("=" not in texts[0] or Path(texts[0]).exists())):
        return texts[0] if texts else None
    sources: dict[str, str] = {}
    for text in texts:
        name, _, source = text.partition("=")
        if not source or Path(text).exists():
            name = Path(text).stem
            source = text
        require(
            name not in sources, f"`condition` has two sources named {name!r}. Use NAME=SOURCE."
        )
        sources[name] = source
    return sources


def _import_function(name: str | None) -> Callable[[object], object] | None:
    try:
        return None if name is None else pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import `accept={name!r}`: {error}") from error


@app.command()
def demo(out: parameters.Directory = "backdrift-demo", device: parameters.Device = None) -> None:
    """Learn handwritten digits; draw samples and an animation."""
    for path in backdrift.demo(out, device=device):
        _print_result(path)


@app.command()
def train(
    data: parameters.Data,
    out: parameters.Directory,
    steps: parameters.TrainingSteps = None,
    minutes: parameters.Minutes = None,
    seed: parameters.Seed = None,
    batch_size: parameters.BatchSize = None,
    accumulate: Annotated[
        int | None, Option(help="Take each batch in this many parts, to save memory.")
    ] = None,
    learning_rate: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    config: parameters.Config = None,
    kind: Annotated[
        str | None, Option(help="images, array, text, lines, table, series or events.")
    ] = None,
    column: Annotated[str | None, Option(help="The column of a table that holds the text.")] = None,
    condition: parameters.Condition = None,
    condition_columns: Annotated[
        list[str] | None,
        Option(
            "--condition-column",
            metavar="NAME",
            help="A column that is given, not generated. May be repeated.",
        ),
    ] = None,
    text_encoder: Annotated[
        str | None, Option(metavar="MODEL", help="Embed prompts with this frozen pretrained model.")
    ] = None,
    axes: Annotated[
        str | None, Option(help="Arrays: the axes of one example, such as TC, CYX or ZYX.")
    ] = None,
    size: Annotated[
        str | None, Option(metavar="HxW", help="Scale and crop images to this.")
    ] = None,
    process: Annotated[
        str | None,
        Option(help="gaussian, uniform, absorbing, ordinal, embedding, autoregressive or bert."),
    ] = None,
    predict: Annotated[str | None, Option(help="eps, x0, score, v or mean.")] = None,
    base: Annotated[str | None, Option("--from", metavar="MODEL", help="Tune this model.")] = None,
    preset: Annotated[str | None, Option(help="A paper's recipe: ddpm or d3pm.")] = None,
    tokenizer: Annotated[
        str | None, Option(help="Use this model's tokens, not characters.")
    ] = None,
    window: Annotated[
        int | None, Option(help="Symbols of running text, or steps of a series, seen at a time.")
    ] = None,
    types: Annotated[
        list[str] | None,
        Option(
            "--type",
            metavar="COLUMN=TYPE",
            help="number, category, date, identifier, text or a date's pattern. May be repeated.",
        ),
    ] = None,
    missing: Annotated[
        list[str] | None, Option(help="A cell that means a missing value. May be repeated.")
    ] = None,
    min_count: Annotated[
        int | None,
        Option(help="Table: keep a value only if this many subjects hold it. 1 keeps every value."),
    ] = None,
    time_column: Annotated[
        str | None, Option(help="Model a table's rows in time: as a series, or as events.")
    ] = None,
    entity_column: Annotated[
        str | None, Option(help="Table: the column that says whose row it is.")
    ] = None,
    constraints: Annotated[
        list[str] | None,
        Option(
            "--constraint",
            metavar="EXPRESSION",
            help="Table: a rule for every row, such as 'end >= start'. May be repeated.",
        ),
    ] = None,
    valid: parameters.Valid = None,
    valid_condition: Annotated[
        list[str] | None, Option(metavar="[NAME=]SOURCE", help="The conditions of --valid.")
    ] = None,
    labels: parameters.Labels = None,
    flip: parameters.Flip = None,
    device: parameters.Device = None,
    compile: Annotated[
        bool | None,
        Option("--compile/--no-compile", help="Use torch.compile. By default, for long GPU runs."),
    ] = None,
    overwrite: parameters.Overwrite = False,
) -> None:
    """Train a model. The same command again resumes it."""
    options = _omit(
        locals(),
        "types",
        "missing",
        "constraints",
        "condition",
        "valid_condition",
        "condition_columns",
    )
    backdrift.train(
        **options,
        condition=_parse_sources(condition),
        valid_condition=_parse_sources(valid_condition),
        condition_columns=list(filter(None, condition_columns)) if condition_columns else None,
        types=_parse_column_types(types),
        missing=missing or None,
        constraints=constraints or None,
    )
    _print_result(out)


@app.command()
def sample(
    model: parameters.Model,
    out: parameters.Output,
    n: Annotated[
        int | None, Option("-n", help="How many samples. By default 16, or one for each condition.")
    ] = None,
    condition: parameters.Condition = None,
    prompt: parameters.Prompt = None,
    where: parameters.Where = None,
    draws: Annotated[int | None, Option(help="How many samples for each condition.")] = None,
    summary: Annotated[
        bool, Option("--summary", help="Write the mean and the standard deviation of the draws.")
    ] = False,
    accept: Annotated[
        str | None,
        Option(metavar="MODULE:FUNCTION", help="Redraw the samples that this function rejects."),
    ] = None,
    seed: parameters.Seed = None,
    steps: parameters.DenoisingSteps = None,
    sampler: parameters.Sampler = None,
    batch_size: parameters.BatchSize = None,
    label: parameters.Label = None,
    guidance: parameters.Guidance = None,
    classifier: parameters.Classifier = None,
    eta: Annotated[float | None, Option(help="ddim: the fraction of fresh noise, 0 to 1.")] = None,
    spacing: Annotated[
        str | None, Option(help="Gaussian: karras, trailing, linspace, leading or quadratic.")
    ] = None,
    prefix: Annotated[str | None, Option(help="Text: how each sample starts.")] = None,
    length: Annotated[
        int | None, Option(help="Each sample's symbols of text, or steps of a series.")
    ] = None,
    temperature: parameters.Temperature = None,
    top_p: parameters.TopP = None,
    precision: parameters.Precision = None,
    device: parameters.Device = None,
    overwrite: parameters.Overwrite = False,
) -> None:
    """Draw samples."""
    options = _omit(locals(), "model", "out", "device", "overwrite", "n", "draws", "summary")
    options |= {"condition": _parse_sources(condition), "accept": _import_function(accept)}
    loaded = backdrift.load(model, device=device, distributed=True)
    if summary:
        require(n is None, "`summary=True` takes `draws`, not `n`.")
        loaded.summarize_to(out, draws, overwrite, **options)
    else:
        loaded.sample_to(out, n, overwrite, draws=draws, **options)
    _print_result(out)


@app.command()
def forecast(
    model: parameters.Model,
    history: Annotated[str, Argument(help="A table like the training data, up to the present.")],
    horizon: Annotated[int, Option(help="How many steps to forecast.")],
    out: Annotated[str, Option("--out", help="A .csv, .tsv or .parquet file.")],
    n: Annotated[int, Option("-n", help="How many joint draws.")] = 100,
    quantiles: Annotated[
        list[float] | None,
        Option("--quantile", help="Write this quantile, not the draws. May be repeated."),
    ] = None,
    plot: Annotated[
        str | None, Option(help="Draw a fan chart in this .png, .svg or .pdf file.")
    ] = None,
    seed: parameters.Seed = None,
    steps: parameters.DenoisingSteps = None,
    batch_size: parameters.BatchSize = None,
    device: parameters.Device = None,
    overwrite: parameters.Overwrite = False,
) -> None:
    """Draw the future of each series in a history."""
    options = _omit(locals(), "model", "device")
    options["quantiles"] = quantiles or None
    backdrift.load(model, device=device, distributed=True).forecast(**options)
    _print_result(out)


@app.command()
def score(
    model: parameters.Model,
    data: parameters.Data,
    condition: parameters.Condition = None,
    out: Annotated[str | None, Option(help="A .csv file with one row for each example.")] = None,
    wild_type: Annotated[
        str | None, Option(metavar="FASTA", help="DATA lists its mutants, such as H1C.")
    ] = None,
    exact: Annotated[bool, Option("--exact", help="Sum every step; slow.")] = False,
    as_json: parameters.Json = False,
    seed: Annotated[int, Option(help="Fixes the noise of the estimate.")] = 0,
    batch_size: parameters.BatchSize = None,
    device: parameters.Device = None,
    overwrite: parameters.Overwrite = False,
) -> None:
    """Bound the likelihood of data, in bits per dimension, or score mutants."""
    require(wild_type is None or out or as_json, "`wild_type` needs `out` or `as_json=True`.")
    options: Arguments = {"batch_size": batch_size, "out": out, "overwrite": overwrite}
    options["condition"] = _parse_sources(condition)
    loaded = backdrift.load(model, device=device, distributed=True)
    if wild_type is None:
        result = loaded.score(data, exact=exact, seed=seed, **options)
        _print_result(json.dumps(result.as_dict()) if as_json else result)
    else:
        log_odds = loaded.score_mutants(wild_type, data, **options)
        _print_result(json.dumps(log_odds.tolist()) if as_json else out)


@app.command()
def fill(
    model: parameters.Model,
    data: Annotated[
        str, Argument(metavar="INPUT", help="Images, an array, text with [MASK] or a table.")
    ],
    out: parameters.Output,
    mask: Annotated[str | None, Option(help="An image or .npy file, white or 1 at gaps.")] = None,
    condition: parameters.Condition = None,
    prompt: parameters.Prompt = None,
    where: parameters.Where = None,
    seed: parameters.Seed = None,
    steps: parameters.DenoisingSteps = None,
    sampler: parameters.Sampler = None,
    draws: Annotated[
        int | None,
        Option(help="Table or series: this many random completions, not the likeliest one."),
    ] = None,
    resamples: Annotated[int | None, Option(help="How often each step is taken.")] = None,
    batch_size: parameters.BatchSize = None,
    label: parameters.Label = None,
    guidance: parameters.Guidance = None,
    classifier: parameters.Classifier = None,
    temperature: parameters.Temperature = None,
    top_p: parameters.TopP = None,
    precision: parameters.Precision = None,
    device: parameters.Device = None,
    overwrite: parameters.Overwrite = False,
) -> None:
    """Generate the gaps in data, and keep the rest."""
    options = _omit(locals(), "model", "out", "device", "overwrite")
    options["condition"] = _parse_sources(condition)
    validate_distinct_paths(out, options["condition"])
    loaded = backdrift.load(model, device=device, distributed=True)
    loaded.check_output(out, overwrite)
    permission_source = data if Path(data).exists() else None
    loaded.write(loaded.fill(**options), out, overwrite, permission_source=permission_source)
    _print_result(out)


@app.command()
def evaluate(
    model: parameters.Model,
    data: Annotated[str, Argument(help="Real data: what the model trained on, or held-out data.")],
    out: Annotated[str, Option("--out", help="The .html page to write.")],
    as_json: parameters.Json = False,
    condition: parameters.Condition = None,
    train: Annotated[str | None, Option(help="The training data, if DATA is held out.")] = None,
    n: Annotated[int | None, Option("-n", help="How many samples to compare.")] = None,
    features: Annotated[
        str | None,
        Option(help="Images: a transformers vision model, or pixels. By default DINOv2."),
    ] = None,
    target: Annotated[str | None, Option(help="Table: the column to predict.")] = None,
    horizon: Annotated[int | None, Option(help="Series: the steps of each forecast.")] = None,
    seed: Annotated[int, Option(help="Fixes the random numbers.")] = 0,
    steps: parameters.DenoisingSteps = None,
    sampler: parameters.Sampler = None,
    guidance: parameters.Guidance = None,
    precision: parameters.Precision = None,
    device: parameters.Device = None,
    overwrite: parameters.Overwrite = False,
) -> None:
    """Compare samples with real data, on one page."""
    options = _omit(locals(), "model", "as_json", "device")
    options["condition"] = _parse_sources(condition)
    report = backdrift.load(model, device=device).evaluate(**options)
    if as_json:
        _print_result(json.dumps(report.as_dict()))
    else:
        _print_result(f"{replace_parameters_with_flags(str(report), app)}\n{out}")


@app.command()
def calibrate(
    model: parameters.Model,
    steps: Annotated[int, Option(help="The solver's network calls, 2 to 20.")],
    condition: parameters.Condition = None,
    guidance: Annotated[float, Option(help="The guidance that it will sample with.")] = 1.0,
    device: parameters.Device = None,
) -> None:
    """Fit a fast solver to a Gaussian model, for sample to use."""
    loaded = backdrift.load(model, device=device)
    _print_result(loaded.calibrate(steps, condition=_parse_sources(condition), guidance=guidance))


@app.command()
def train_classifier(
    model: parameters.Model,
    data: parameters.Data,
    out: parameters.Directory,
    steps: parameters.TrainingSteps = None,
    minutes: parameters.Minutes = None,
    seed: parameters.Seed = None,
    batch_size: parameters.BatchSize = None,
    config: parameters.Config = None,
    valid: parameters.Valid = None,
    labels: parameters.Labels = None,
    flip: parameters.Flip = None,
    device: parameters.Device = None,
    overwrite: parameters.Overwrite = False,
) -> None:
    """Fit a classifier to noisy data, to guide a model by."""
    backdrift.train_classifier(**locals())
    _print_result(out)


@app.command()
def export(
    model: parameters.Model, out: parameters.Directory, overwrite: parameters.Overwrite = False
) -> None:
    """Write a tuned checkpoint back in its own library's format."""
    backdrift.load(model, device="cpu").export(out, overwrite)
    _print_result(out)


@app.command()
def info(model: parameters.Model, as_json: parameters.Json = False) -> None:
    """Describe a model."""
    description = backdrift.load(model, device="cpu").info()
    if as_json:
        _print_result(json.dumps(description))
        return
    for name, value in description.items():
        if value is not None and value != []:
            text = f"{value:.4g}" if isinstance(value, float) else value
            _print_result(f"{name:<18}{', '.join(value) if isinstance(value, list) else text}")
