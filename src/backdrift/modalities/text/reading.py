"""Turn text into datasets of symbols, and fit a codec to it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from backdrift.categorical import PAD
from backdrift.data.cache import concatenate_to_memmap
from backdrift.data.dataset import MAX_CHUNK_VALUES, Dataset
from backdrift.data.sources import Source
from backdrift.data.text.sequence_dataset import SequenceDataset
from backdrift.data.text.text_files import Texts, read_texts
from backdrift.data.text.vocabulary import Characters, Tokens, Vocabulary
from backdrift.data.windows import compute_window_lengths, create_scoring_dataset, pad_windows
from backdrift.modalities.text.codec import DEFAULT_WINDOW_LENGTH, MAX_LENGTH, TextCodec
from backdrift.runtime.errors import require
from backdrift.runtime.logging import logger
from backdrift.settings import Settings

D3PM_WINDOW_LENGTH = 256


def read_for_training(
    source: Source, settings: Settings, validation_source: Source | None
) -> tuple[TextCodec, Dataset]:
    """Return a new codec and the training data. Its alphabet also covers `validation_source`."""
    texts = read_texts(source, settings.kind, settings.column)
    strings = texts.iterate_strings()
    if validation_source is not None:
        validation_texts = read_texts(validation_source, settings.kind, settings.column)
        strings = chain(strings, validation_texts.iterate_strings())
    tokenizer = settings.tokenizer
    vocabulary = Tokens.from_pretrained(tokenizer) if tokenizer else Characters.fit(strings)
    window = settings.window
    if settings.preset == "d3pm" and texts.form == "text":
        window = window or D3PM_WINDOW_LENGTH
    return _fit_codec(texts, vocabulary, window, settings.column, max_length=None)


def read_for_tuning(
    codec: TextCodec, source: Source, settings: Settings
) -> tuple[TextCodec, Dataset]:
    """Return the codec and the data to tune on. A pretrained network fixes only the vocabulary."""
    column = settings.column or codec.column
    if codec.max_length is not None:
        texts = read_texts(source, settings.kind, column)
        return _fit_codec(texts, codec.vocabulary, settings.window, column, codec.max_length)
    settings.reject(["window"], "when tuning a run, which fixes it")
    kind = choose_kind(codec)
    require(
        settings.kind in (None, kind),
        f"`kind={settings.kind!r}` contradicts the model to tune, which has `kind={kind!r}`.",
    )
    codec = replace(codec, column=column)
    return codec, read_dataset(codec, source)


def read_dataset(codec: TextCodec, source: Source, split: str = "test") -> Dataset:
    """Return rows of symbols, shape (count, width), with the names of their records."""
    texts = read_texts(source, choose_kind(codec, split), codec.column)
    return _build_dataset(codec, texts, *_encode_texts(texts, codec.vocabulary))


def read_with_context(codec: TextCodec, source: Source) -> Dataset:
    """Like `read_dataset`, but slide the window by half over one long text, as sampling does."""
    if not codec.is_running_text or codec.length % 2:
        return read_dataset(codec, source)
    texts = read_texts(source, choose_kind(codec), codec.column)
    symbols, lengths = _encode_texts(texts, codec.vocabulary)
    if len(lengths) > 1 or len(symbols) <= codec.length:
        return _build_dataset(codec, texts, symbols, lengths)
    dataset = create_scoring_dataset(_build_rows(codec, symbols, lengths), len(symbols))
    if (names := _read_names(texts)) is None:
        return dataset
    scored_lengths = compute_window_lengths(lengths - codec.length, dataset.context_length)
    return replace(
        dataset, names=_name_windows(names, lengths, np.r_[codec.length, scored_lengths])
    )


def choose_kind(codec: TextCodec, split: str = "test") -> str | None:
    """Return the `kind` as which a model reads a source; None leaves it to the source."""
    if not codec.is_running_text:
        return "lines"
    return None if codec.max_length and split == "test" else "text"


def _fit_codec(
    texts: Texts,
    vocabulary: Vocabulary,
    window: int | None,
    column: str | None,
    max_length: int | None,
) -> tuple[TextCodec, Dataset]:
    symbols, lengths = _encode_texts(texts, vocabulary)
    limit = max_length or MAX_LENGTH
    longest = int(lengths.max())
    if texts.form == "text":
        length = window or min(DEFAULT_WINDOW_LENGTH, limit)
        if longest < length:
            length = longest
            logger.info(f"The text is short, so the window is {length} {vocabulary.unit}.")
    else:
        require(window is None, f"`window={window}` applies only to running text.")
        # Held-out sequences may be longer than any here.
        margin = 0 if lengths.min() == longest else longest // 2 + 2
        length = max(longest, min(longest + margin, limit))
    require(
        0 < length <= limit,
        f"A sequence of {length:,} {vocabulary.unit} is past the limit of {limit:,}. "
        "Split it, or read it as running text with a smaller `window`.",
    )
    codec = TextCodec(vocabulary, texts.form, length, column=column, max_length=max_length)
    return codec, _build_dataset(codec, texts, symbols, lengths)


def _build_dataset(
    codec: TextCodec, texts: Texts, symbols: np.ndarray, lengths: np.ndarray
) -> Dataset:
    """Return the result of `_encode_texts` as rows, each with a name if `texts` has names."""
    rows = _build_rows(codec, symbols, lengths)
    names = _read_names(texts)
    if len(rows) == len(lengths):
        return SequenceDataset(rows, names=names)
    if names is None:
        return Dataset(rows)
    window_lengths = compute_window_lengths(lengths, codec.length)
    return SequenceDataset(rows, names=_name_windows(names, lengths, window_lengths))


def _read_names(texts: Texts) -> np.ndarray | None:
    if texts.iterate_names is None:
        return None
    # With a fixed width, every name would take the memory of the longest.
    names = np.array(list(texts.iterate_names()), dtype=np.dtypes.StringDType())
    return names if names.any() else None


def _name_windows(names: np.ndarray, lengths: np.ndarray, window_lengths: np.ndarray) -> np.ndarray:
    """Return `NAME:FIRST-LAST` for each window, or `NAME` for one that is a whole record.

    Args:
        names: The name of each record.
        lengths: The number of symbols in each record.
        window_lengths: The lengths of consecutive windows that cover each record in turn.
    """
    record_ends = lengths.cumsum()
    window_ends = window_lengths.cumsum()
    records = record_ends.searchsorted(window_ends)
    lasts = window_ends - (record_ends - lengths)[records]
    window_names = [
        name if window_length == length else f"{name}:{last - window_length + 1}-{last}"
        for name, length, window_length, last in zip(
            names[records], lengths[records], window_lengths, lasts, strict=True
        )
    ]
    return np.array(window_names, dtype=names.dtype)


def _encode_texts(texts: Texts, vocabulary: Vocabulary) -> tuple[np.ndarray, np.ndarray]:
    """Return all symbols, end to end, and how many each string has."""
    lengths = []

    def encode_chunks() -> Iterator[np.ndarray]:
        for rows in map(vocabulary.encode, texts.iterate_chunks()):
            lengths.append(np.array([len(row) for row in rows], dtype=np.int32))
            yield np.concatenate(rows)

    symbols = concatenate_to_memmap(encode_chunks())
    require(len(symbols), "The text holds no symbols.")
    return symbols, np.array([len(symbols)]) if texts.is_one_text else np.concatenate(lengths)


def _build_rows(codec: TextCodec, symbols: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the result of `_encode_texts` as padded windows or sequences: (count, width)."""
    if codec.is_running_text:
        lengths = compute_window_lengths(lengths, codec.length)
    for index in np.flatnonzero((lengths < 1) | (lengths > codec.length)):
        codec.validate_length(lengths[index], int(index))
    offsets = np.r_[0, lengths.cumsum()]
    width = int(lengths.max())
    chunk_size = 1 + MAX_CHUNK_VALUES // width

    def pad_chunk(start: int) -> np.ndarray:
        stop = min(start + chunk_size, len(lengths))
        return pad_windows(symbols[offsets[start] : offsets[stop]], lengths[start:stop], width, PAD)

    return concatenate_to_memmap(map(pad_chunk, range(0, len(lengths), chunk_size)))
