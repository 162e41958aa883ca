"""Prompt a model with combinations of words that its training captions never had.

Each picture is a colored symbol, captioned as "a red seven". A fifth of the pairs of color and
symbol are withheld. Support vector machines, fitted to other real pictures, judge the samples.
"""

import argparse
import json
import string
import tempfile
from itertools import product
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont
from sklearn.datasets import load_digits
from sklearn.svm import SVC

import backdrift

SIDE = 16
DRAW_COUNT = 20
COLORS = {
    "red": (255, 40, 40),
    "green": (40, 220, 60),
    "blue": (70, 110, 255),
    "yellow": (255, 230, 40),
    "white": (255, 255, 255),
}
DIGIT_NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
FONT_NAMES = ["DejaVuSans", "DejaVuSans-Bold", "DejaVuSerif", "DejaVuSansMono", "STIXGeneralBol"]


def load_digit_shapes(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return handwritten digits (Alpaydin and Kaynak 1998) as intensities in [0, 1], with names."""
    digits = load_digits()
    images = (Image.fromarray(image.astype(np.float32) / 16) for image in digits.images)
    shapes = np.stack([image.resize((SIDE, SIDE), Image.Resampling.BICUBIC) for image in images])
    return shapes.clip(0, 1), np.array(DIGIT_NAMES)[digits.target]


def render_letter_shapes(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return capital letters in Matplotlib's fonts, at random sizes and angles, with names."""
    directory = Path(matplotlib.get_data_path(), "fonts", "ttf")
    letters = rng.choice(list(string.ascii_uppercase), 6000)
    shapes = []
    for letter in letters:
        font = ImageFont.truetype(directory / f"{rng.choice(FONT_NAMES)}.ttf", rng.uniform(46, 58))
        image = Image.new("L", (4 * SIDE, 4 * SIDE))
        center = tuple(2 * SIDE + rng.uniform(-3, 3, 2))
        ImageDraw.Draw(image).text(center, letter, fill=255, font=font, anchor="mm")
        shapes.append(image.rotate(rng.uniform(-10, 10)).reduce(4))
    return np.stack(shapes) / 255, np.char.add("letter ", letters)


def paint_shapes(shapes: np.ndarray, colors: np.ndarray) -> np.ndarray:
    pixels = shapes[..., None] * np.array([COLORS[color] for color in colors])[:, None, None]
    return pixels.round().astype(np.uint8)


def extract_shape(images: np.ndarray) -> np.ndarray:
    intensities = images.max(3).reshape(len(images), -1)
    return intensities / intensities.max(1, keepdims=True).clip(1)


def extract_color(images: np.ndarray) -> np.ndarray:
    totals = images.sum((1, 2))
    return totals / totals.max(1, keepdims=True).clip(1)


def write_captioned_images(directory: Path, images: np.ndarray, captions: list[str]) -> None:
    with (directory / "metadata.jsonl").open("w") as file:
        for index, (image, caption) in enumerate(zip(images, captions, strict=True)):
            Image.fromarray(image).save(directory / f"{index}.png")
            print(json.dumps({"file_name": f"{index}.png", "text": caption}), file=file)


def draw_picture(samples: np.ndarray, prompts: list[str], path: Path) -> None:
    figure = Figure((7, 2.2), dpi=100, layout="constrained")
    for axes, draws, prompt in zip(figure.subplots(2, 5).flat, samples, prompts, strict=False):
        axes.imshow(np.hstack(draws[:3]))
        axes.set_title(prompt, fontsize=9)
        axes.set_axis_off()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("symbols", choices=["digits", "letters"])
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--text-encoder")
    parser.add_argument("--picture", type=Path)
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    load_shapes = load_digit_shapes if arguments.symbols == "digits" else render_letter_shapes
    shapes, names = load_shapes(rng)
    colors = rng.choice(list(COLORS), len(names))
    images = paint_shapes(shapes, colors)
    pairs = product(enumerate(COLORS), enumerate(dict.fromkeys(names)))
    withheld = [(color, name) for (i, color), (j, name) in pairs if (i - j) % len(COLORS) == 0]
    is_withheld = np.array([pair in withheld for pair in zip(colors, names, strict=True)])
    is_for_judge = np.arange(len(names)) % 3 == 0
    shape_judge = SVC(C=10).fit(extract_shape(images[is_for_judge]), names[is_for_judge])
    color_judge = SVC(C=10).fit(extract_color(images[is_for_judge]), colors[is_for_judge])

    def measure_accuracy(pictures: np.ndarray, expected_colors, expected_names) -> float:
        has_shape = shape_judge.predict(extract_shape(pictures)) == expected_names
        return np.mean(
            has_shape & (color_judge.predict(extract_color(pictures)) == expected_colors)
        )

    rows = ~is_for_judge & ~is_withheld
    captions = [f"a {color} {name}" for color, name in zip(colors[rows], names[rows], strict=True)]
    with tempfile.TemporaryDirectory() as directory:
        write_captioned_images(Path(directory), images[rows], captions)
        model = backdrift.train(
            directory, minutes=arguments.minutes, text_encoder=arguments.text_encoder
        )
    rows = ~is_for_judge & is_withheld
    print("| Pictures of withheld combinations | Right color and symbol |\n|---|---|")
    print(f"| real | {measure_accuracy(images[rows], colors[rows], names[rows]):.1%} |")
    prompts = [f"a {color} {name}" for color, name in withheld]
    draw_count = DRAW_COUNT * len(DIGIT_NAMES) // len(prompts)
    for guidance in (1, 2):
        samples = model.sample(prompt=prompts, draws=draw_count, guidance=guidance, seed=0)
        accuracy = measure_accuracy(samples, *np.repeat(withheld, draw_count, axis=0).T)
        print(f"| guidance {guidance} | {accuracy:.1%} |")
    if arguments.picture:
        draw_picture(
            samples.reshape(len(prompts), -1, *images.shape[1:]), prompts, arguments.picture
        )


if __name__ == "__main__":
    main()
