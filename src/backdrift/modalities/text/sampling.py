"""Draw new strings, perhaps after a prefix or longer than the model's window."""

import numpy as np

from backdrift.modalities.text.codec import DEFAULT_WINDOW_LENGTH, TextCodec
from backdrift.modalities.text.completion import GAP, complete_rows
from backdrift.modalities.text.lengths import draw_lengths
from backdrift.runtime.errors import require
from backdrift.runtime.randomness import RandomStream
from backdrift.sampling.pipeline import SamplingPipeline

MAX_SAMPLE_LENGTH = 2**24
MAX_SAMPLED_SYMBOLS = 2**30


def sample_texts(
    codec: TextCodec,
    pipeline: SamplingPipeline,
    count: int,
    rng: RandomStream,
    *,
    prefix: str,
    length: int | None,
) -> list[str]:
    """Return `count` new strings.

    Args:
        rng: Draws the lengths of sequences.
        prefix: The start of every string, which is kept verbatim.
        length: The number of symbols in each string, including the prefix. By default sequences
            draw it, given the condition and the prefix, and running text fills one window.
    """
    vocabulary = codec.vocabulary
    (prefix_symbols,) = vocabulary.encode([vocabulary.trim_before_gap(prefix)])
    prefix_length = len(prefix_symbols)
    if length is not None:
        _validate_sample_length(codec, length, prefix_length, count)
        lengths = [length] * count
    elif codec.length_counts is None:
        # A pretrained model of whole sequences takes far more symbols than a usual one has.
        window = codec.length if codec.is_running_text else min(codec.length, DEFAULT_WINDOW_LENGTH)
        lengths = [max(window, prefix_length + window // 2)] * count
    else:
        lengths = draw_lengths(codec, pipeline, count, prefix_symbols, rng)
    rows = [
        np.pad(prefix_symbols, (0, row_length - prefix_length), constant_values=GAP)
        for row_length in lengths
    ]
    complete_rows(pipeline, rows, codec.length, keep_batch=True)
    continuations = (
        vocabulary.decode_continuation(prefix, prefix_symbols[-1:], row[prefix_length:])
        for row in rows
    )
    return [continuation.append_to(prefix) for continuation in continuations]


def _validate_sample_length(codec: TextCodec, length: int, prefix_length: int, count: int) -> None:
    min_length = max(1, prefix_length)
    max_length = MAX_SAMPLE_LENGTH if codec.is_running_text else codec.length
    unit = codec.vocabulary.unit
    require(length >= min_length, f"`length={length}` must be at least {min_length}.")
    require(length <= max_length, f"`length={length}` is past the limit of {max_length:,} {unit}.")
    require(
        count * length <= MAX_SAMPLED_SYMBOLS,
        f"{count:,} samples with `length={length}` are past the limit of "
        f"{MAX_SAMPLED_SYMBOLS:,} {unit} in memory at once. Draw fewer samples.",
    )
