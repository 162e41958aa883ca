"""Generate the text of each gap, given the text around it."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, batched
from typing import NamedTuple

import numpy as np

from backdrift.data.codec import Samples
from backdrift.data.sources import Source
from backdrift.data.text.vocabulary import Continuation, Vocabulary
from backdrift.modalities.text.codec import TextCodec
from backdrift.modalities.text.completion import GAP, complete_rows
from backdrift.modalities.text.reading import choose_kind
from backdrift.modalities.text.templates import Pieces, read_template
from backdrift.runtime.errors import require
from backdrift.sampling.pipeline import SamplingPipeline

MAX_DRAWS_PER_GAP = 16
_ENCODING_BATCH_SIZE = 4096


class _Gap(NamedTuple):
    """The symbol `row[position]`, and the known text between it and the previous gap."""

    row: np.ndarray
    position: int
    piece_before: str


def fill_texts(codec: TextCodec, pipeline: SamplingPipeline, source: Source) -> Samples:
    """Return strings, a file's records or a table, with one symbol in place of each `[MASK]`."""
    template = read_template(source, choose_kind(codec), codec.column)
    segments: list[Pieces] = []
    record_indices: list[int] = []
    for index, pieces in enumerate(template.records):
        for segment in _find_segments(codec, pieces):
            segments.append(segment)
            record_indices.append(index)
    rows = list(_encode_segments(codec.vocabulary, segments))
    if not codec.is_running_text:
        for row, index in zip(rows, record_indices, strict=True):
            codec.validate_length(len(row), index)
    gaps = [
        _Gap(row, int(position), piece)
        for row, pieces in zip(rows, segments, strict=True)
        for position, piece in zip(np.flatnonzero(row == GAP), pieces[:-1], strict=True)
    ]
    # A list of labels counts every record, so those with no gap must stay in the batch.
    if pipeline.has_condition_per_example:
        rows = _insert_empty_rows(rows, record_indices, len(template.records))
    return template.render(_draw_fills(codec, pipeline, rows, gaps, template.reserved))


def _draw_fills(
    codec: TextCodec,
    pipeline: SamplingPipeline,
    rows: Sequence[np.ndarray],
    gaps: Sequence[_Gap],
    reserved: frozenset[str],
) -> list[Continuation]:
    """Return the text of every gap in `rows`, in order.

    A gap is drawn again if it gets a `reserved` character, which would break the file's format, or
    a token that joins the word before a space.
    """
    fills = [Continuation("")] * len(gaps)
    pending = list(range(len(gaps)))
    for _ in range(MAX_DRAWS_PER_GAP):
        for index in pending:
            gaps[index].row[gaps[index].position] = GAP
        complete_rows(pipeline, rows, codec.length, keep_batch=pipeline.has_condition_per_example)
        for index in pending:
            fills[index] = _decode_gap(codec.vocabulary, gaps[index])
        pending = [
            index
            for index in pending
            if fills[index].joins_word or not reserved.isdisjoint(fills[index].text)
        ]
        if not pending:
            break
    for index in pending:
        text = fills[index].text
        require(
            reserved.isdisjoint(text),
            f"The model fills gap {index + 1} with {text!r}, which a record of this file "
            "cannot hold. Give the text as a CSV file or a list of strings.",
        )
    return fills


def _find_segments(codec: TextCodec, pieces: Pieces) -> Iterator[Pieces]:
    """Yield the parts of a record that have gaps, split at lines which the model cannot encode.

    A line with a gap always stays, so that `encode` refuses its unknown symbols by name.
    """
    if len(pieces) == 1:
        return
    if not codec.is_running_text or all(map(codec.vocabulary.can_encode, pieces)):
        yield pieces
        return
    can_encode = cache(codec.vocabulary.can_encode)
    segment: Pieces = []
    for piece_index, piece in enumerate(pieces):
        lines = re.split(r"([\r\n])", piece)
        context: list[str] = []
        for line_index, line in enumerate(lines):
            follows_gap = piece_index > 0 and line_index == 0
            precedes_gap = piece_index < len(pieces) - 1 and line_index == len(lines) - 1
            if follows_gap or precedes_gap or can_encode(line):
                context.append(line)
                continue
            if segment:
                yield [*segment, "".join(context)]
            segment = []
            context = []
        segment.append("".join(context))
    if len(segment) > 1:
        yield segment


def _encode_segments(vocabulary: Vocabulary, segments: Sequence[Pieces]) -> Iterator[np.ndarray]:
    """Yield the symbols of each segment, with GAP between its pieces."""
    for batch in batched(segments, _ENCODING_BATCH_SIZE, strict=False):
        texts: list[str] = []
        for pieces in batch:
            texts += [*map(vocabulary.trim_before_gap, pieces[:-1]), pieces[-1]]
        encoded = iter(vocabulary.encode(texts))
        for pieces in batch:
            parts = [next(encoded) for _ in pieces]
            gap_offsets = list(accumulate(map(len, parts[:-1])))
            yield np.insert(np.concatenate(parts), gap_offsets, GAP)


def _decode_gap(vocabulary: Vocabulary, gap: _Gap) -> Continuation:
    row, position, piece_before = gap
    last_symbol = row[max(0, position - 1) : position]
    # Between adjacent gaps the piece is empty, and the text before is the earlier gap's.
    text_before = piece_before or vocabulary.decode(last_symbol)
    return vocabulary.decode_continuation(text_before, last_symbol, row[position : position + 1])


def _insert_empty_rows(
    rows: Sequence[np.ndarray], record_indices: Sequence[int], record_count: int
) -> list[np.ndarray]:
    """Return one row for each record; that of a record with no gap is empty."""
    rows_by_record = dict(zip(record_indices, rows, strict=True))
    require(len(rows_by_record) == len(rows), "Text with unknown symbols takes only one `label`.")
    empty_row = np.zeros(0, np.int32)
    return [rows_by_record.get(index, empty_row) for index in range(record_count)]
