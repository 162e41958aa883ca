"""The arguments and options that several commands take."""

from typing import Annotated

from typer import Argument, Option

Model = Annotated[
    str,
    Argument(
        help="A run directory, a diffusers or transformers directory, or a Hugging Face name."
    ),
]
Data = Annotated[
    str, Argument(help="An image directory, or an .npy, .npz, .txt, FASTA, CSV or Parquet file.")
]
Directory = Annotated[str, Option("--out", help="The directory to write.")]
Output = Annotated[
    str,
    Option(
        "--out", help="A directory of PNGs, or a .png grid, .npy, .txt, .fasta, .csv or .parquet."
    ),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what --out holds.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1, mps... By default the fastest.")]
Precision = Annotated[
    str | None, Option(help="float32 or bfloat16. By default the fastest that is safe.")
]
Seed = Annotated[int | None, Option(help="Fixes the random numbers.")]
BatchSize = Annotated[int | None, Option(help="Examples at a time.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]

TrainingSteps = Annotated[int | None, Option(help="Train for this many steps.")]
Minutes = Annotated[float | None, Option(help="Train for this long. By default, up to 10 minutes.")]
Config = Annotated[str | None, Option(help="A TOML file of settings. Options here win.")]
Valid = Annotated[str | None, Option(help="Held-out data. By default a small fraction of DATA.")]
Labels = Annotated[str | None, Option(help="One class for each example: an .npy file, or lines.")]
Flip = Annotated[bool | None, Option("--flip/--no-flip", help="Mirror images at random.")]

DenoisingSteps = Annotated[int | None, Option(help="Denoising steps, each one network call.")]
Sampler = Annotated[
    str | None,
    Option(
        help="Gaussian: multistep, ddim, ancestral, langevin, predictor-corrector. "
        "Categorical: random, gibbs, ancestral, confidence."
    ),
]
Label = Annotated[str | None, Option(help="The class to generate.")]
Guidance = Annotated[
    float | None,
    Option(help="0 is unconditional, 1 plain; more sharpens. A classifier has its own default."),
]
Classifier = Annotated[str | None, Option(help="Guide by this directory from train-classifier.")]
Temperature = Annotated[float | None, Option(help="Categorical: below 1 sharpens each draw.")]
TopP = Annotated[float | None, Option(help="Categorical: draw from this much of the mass.")]

Condition = Annotated[
    list[str] | None,
    Option(
        metavar="[NAME=]SOURCE",
        help="What is given: an .npy file, an image directory or a table. May be repeated.",
    ),
]
Prompt = Annotated[str | None, Option(help="The text to generate from.")]
Where = Annotated[
    list[str] | None,
    Option(
        metavar="NAME=VALUE",
        help="Set a condition or a table's column, or bound it: NAME>=VALUE. May be repeated.",
    ),
]
