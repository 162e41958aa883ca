"""Read the glyphs of Noto Color Emoji (Google, OFL), as Debian's fonts-noto-color-emoji has it."""

import io
from pathlib import Path

import numpy as np
from fontTools.ttLib import TTFont
from PIL import Image

DEFAULT_SOURCE = Path("/usr/share/fonts/truetype/noto/NotoColorEmoji.ttf")


def read_split(split: str, source: Path = DEFAULT_SOURCE) -> np.ndarray:
    """Return 32×32 RGB images on white: a random fifth for "test", and the rest for "train"."""

    def decode_glyph(content: bytes) -> np.ndarray:
        glyph = Image.open(io.BytesIO(content)).convert("RGBA")
        opaque = Image.alpha_composite(Image.new("RGBA", glyph.size, "white"), glyph)
        return np.asarray(opaque.convert("RGB").resize((32, 32), Image.Resampling.LANCZOS))

    glyphs = TTFont(source)["CBDT"].strikeData[0].values()
    images = np.random.default_rng(0).permutation(
        [decode_glyph(glyph.imageData) for glyph in glyphs]
    )
    test, train = np.split(images, [len(images) // 5])
    return {"train": train, "test": test}[split]
