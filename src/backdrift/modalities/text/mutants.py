"""Score the mutants of a sequence by masked marginals (Meier et al. 2021)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from backdrift.categorical.autoregressive import Autoregression
from backdrift.categorical.masked import MaskedDiffusion
from backdrift.categorical.predictor import Predictor
from backdrift.data.text.mutant_files import (
    ALIGNMENT_GAP,
    Substitution,
    WildType,
    parse_mutant,
    read_wild_type,
)
from backdrift.modalities.text.codec import TextCodec
from backdrift.runtime.errors import InputError, require
from backdrift.sampling.pipeline import SamplingPipeline

CPU_BATCH_TOKENS = 1024
"""Larger batches are slower, since their activations leave the cache."""


@dataclass(frozen=True)
class _EncodedWildType:
    """A wild type as a model sees it.

    Attributes:
        residues: The letters that positions count, in upper case.
        columns: Each residue's index in `symbols`; None for an insertion in an alignment.
        symbols: The model's input, shape (length,).
        letter_symbols: The symbol of each letter that a mutant may have, by its upper case.
    """

    residues: str
    columns: list[int | None]
    symbols: np.ndarray
    letter_symbols: dict[str, int]


def score_mutants(
    pipeline: SamplingPipeline, wild_type: str | Path, mutants: Sequence[str]
) -> np.ndarray:
    """Return each mutant's log-odds against the wild type x, in nats: shape (len(mutants),).

        Σ_i log p(mutant_i | x with i masked) - log p(x_i | x with i masked)

    The sum is over the mutant's positions. Each distinct position takes one network pass.

    Args:
        pipeline: Supplies the model, the condition and the batch size.
        wild_type: A sequence, or the path of a FASTA file.
        mutants: Such as "H1C" and "H1E:P2A". Positions count residues from 1, and skip gaps.
    """
    codec = pipeline.codec
    process = pipeline.process
    if not isinstance(codec, TextCodec):
        raise InputError(f"`wild_type` needs a model of sequences, not of {codec.describe()}.")
    if not isinstance(process, MaskedDiffusion) or isinstance(process, Autoregression):
        raise InputError(
            "`wild_type` needs a model that predicts a masked position from both sides: one "
            "with `process='absorbing'`. With this model, score the whole mutated sequences."
        )
    require(
        not pipeline.has_condition_per_example, "All mutants share one condition, not one each."
    )
    encoded = _encode_wild_type(codec, read_wild_type(wild_type))
    parsed = [_parse_substitutions(name, index) for index, name in enumerate(mutants)]
    _validate_positions(encoded.residues, mutants, parsed)
    changes = [
        (index, *_encode_substitution(encoded, substitution, name))
        for index, (name, substitutions) in enumerate(zip(mutants, parsed, strict=True))
        for substitution in substitutions
        if substitution.replacement != substitution.original
    ]
    if not changes:
        return np.zeros(len(mutants))
    mutant_indices, columns, replacements = np.array(changes).T
    distinct_columns, rows = np.unique(columns, return_inverse=True)
    window_length = codec.max_length or codec.length
    logits = _predict_columns(pipeline, process, encoded.symbols, distinct_columns, window_length)
    log_odds = logits[rows, replacements] - logits[rows, encoded.symbols[columns]]
    return np.bincount(mutant_indices, log_odds, minlength=len(mutants))


def _find_alignment_length(codec: TextCodec) -> int | None:
    """Return the number of columns, if the training sequences were the rows of an alignment."""
    if codec.length_counts is None or not codec.vocabulary.can_encode(ALIGNMENT_GAP):
        return None
    lengths = codec.length_counts[0].nonzero()
    return int(lengths[0]) if len(lengths) == 1 else None


def _encode_wild_type(codec: TextCodec, wild_type: WildType) -> _EncodedWildType:
    vocabulary = codec.vocabulary
    alignment_length = _find_alignment_length(codec)
    residues = wild_type.text.replace(ALIGNMENT_GAP, "").upper()
    letters: list[str] = []
    columns: list[int | None] = []
    for letter in wild_type.text if alignment_length else residues:
        if letter.islower() and wild_type.has_insertions:
            columns.append(None)
            continue
        if letter != ALIGNMENT_GAP:
            columns.append(len(letters))
        letters.append(letter.upper())
    require(
        alignment_length in (None, len(letters)),
        f"The model was trained on an alignment of {alignment_length} columns, but `wild_type` "
        f"has {len(letters)}. Give its row of that alignment, with {ALIGNMENT_GAP!r} at gaps.",
    )
    require(
        codec.is_running_text or codec.max_length or len(letters) <= codec.length,
        f"`wild_type` has {len(letters):,} residues, but the model takes at most {codec.length:,}.",
    )
    # Upper case sorts first, and so has precedence in an alphabet with both cases.
    alphabet = {
        letter.upper(): letter
        for letter in sorted(vocabulary.characters, reverse=True)
        if (letter.isalpha() or (alignment_length and letter == ALIGNMENT_GAP))
        and letter.isascii()
        and vocabulary.can_encode(letter)
    }
    (symbols,) = vocabulary.encode(["".join(alphabet.get(letter, letter) for letter in letters)])
    require(
        len(symbols) == len(letters),
        "`wild_type` needs one token for each residue, but this model's tokenizer joins letters.",
    )
    encoded_letters = vocabulary.encode(list(alphabet.values()))
    letter_symbols = {
        letter: int(row[0]) for letter, row in zip(alphabet, encoded_letters, strict=True)
    }
    return _EncodedWildType(residues, columns, symbols, letter_symbols)


def _parse_substitutions(name: str, index: int) -> list[Substitution]:
    substitutions = parse_mutant(name)
    if substitutions is None:
        raise InputError(
            f"Mutant {index + 1} is {name[:100]!r}. Write the wild type's letter, its position and "
            "the new letter, as in H1C or H1E:P2A. Insertions cannot be scored."
        )
    positions = {substitution.position for substitution in substitutions}
    require(len(positions) == len(substitutions), f"Mutant {name} changes one position twice.")
    return substitutions


def _validate_positions(
    residues: str, names: Sequence[str], mutants: Sequence[list[Substitution]]
) -> None:
    """Refuse the first mutant whose original letter is not the wild type's."""
    for name, substitutions in zip(names, mutants, strict=True):
        for original, position, _ in substitutions:
            if not 1 <= position <= len(residues):
                problem = f"its positions are 1 to {len(residues)}"
            elif residues[position - 1] != original:
                problem = f"position {position} is {residues[position - 1]}, not {original}"
            else:
                continue
            message = f"Mutant {name} does not fit the wild type: {problem}."
            if (offset := _find_offset(residues, mutants)) is not None:
                change = f"subtract {-offset} from" if offset < 0 else f"add {offset} to"
                message += f" Every mutant fits if you {change} its positions."
            raise InputError(message)


def _find_offset(residues: str, mutants: Sequence[list[Substitution]]) -> int | None:
    """Return the number whose addition makes every position fit, if there is exactly one."""
    sites = {(position, original) for mutant in mutants for original, position, _ in mutant}
    offsets = [
        offset
        for offset in range(1 - min(sites)[0], len(residues) - max(sites)[0] + 1)
        if all(residues[position + offset - 1] == original for position, original in sites)
    ]
    # A single site fits wherever its letter occurs, which is no evidence of an offset.
    return offsets[0] if len(offsets) == 1 and len(sites) > 1 else None


def _encode_substitution(
    wild_type: _EncodedWildType, substitution: Substitution, name: str
) -> tuple[int, int]:
    """Return the index in the model's input that changes, and its new symbol."""
    column = wild_type.columns[substitution.position - 1]
    if column is None:
        raise InputError(
            f"Mutant {name} changes position {substitution.position}, which is an insertion "
            "(lower case) in the alignment, so the model has no column for it."
        )
    if substitution.replacement not in wild_type.letter_symbols:
        raise InputError(
            f"Mutant {name} has {substitution.replacement!r}, which the model cannot score. "
            f"It knows {''.join(sorted(wild_type.letter_symbols))}."
        )
    return column, wild_type.letter_symbols[substitution.replacement]


@torch.no_grad()
def _predict_columns(
    pipeline: SamplingPipeline,
    process: MaskedDiffusion,
    symbols: np.ndarray,
    columns: np.ndarray,
    window_length: int,
) -> np.ndarray:
    """Mask each of `columns` in turn, and return its logits: shape (len(columns), symbol_count).

    In a sequence longer than `window_length`, the network sees the window centered on the column.
    """
    device = pipeline.device
    kernel = process.kernel
    network = pipeline.prepare_network("float32")
    length = min(window_length, len(symbols))
    if pipeline.batch_size is None and torch.device(device).type == "cpu":
        pipeline = replace(pipeline, batch_size=max(1, CPU_BATCH_TOKENS // length))
    windows = torch.tensor(symbols, dtype=torch.long).unfold(0, length, 1)
    starts = (columns - length // 2).clip(0, len(symbols) - length)
    t = kernel.find_time(torch.tensor([1 / length], dtype=torch.float64))

    def predict_batch(rows: slice) -> Tensor:
        xt = windows[starts[rows]]
        indices = torch.arange(len(xt)) * length + torch.from_numpy(columns[rows] - starts[rows])
        xt.view(-1)[indices] = kernel.absorbing_state
        condition = pipeline.select_condition(rows, len(columns))
        predictor = Predictor(network, condition, kernel, (length,), process.output == "logistic")
        return predictor(xt.to(device), t.expand(len(xt)), indices.to(device)).cpu()

    batches = pipeline.map_batches(predict_batch, len(columns), "Scoring")
    return torch.cat(list(batches)).double().numpy()
