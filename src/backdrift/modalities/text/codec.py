"""The codec for running text and for sequences of different lengths."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from backdrift.categorical import PAD
from backdrift.data.codec import Codec
from backdrift.data.text.text_formats import TextForm
from backdrift.data.text.vocabulary import Vocabulary
from backdrift.runtime.errors import InputError, require
from backdrift.runtime.randomness import RandomStream

DEFAULT_WINDOW_LENGTH = 128
MAX_LENGTH = 8192


@dataclass(frozen=True, eq=False)
class TextCodec(Codec):
    """Strings as rows of symbols, padded with PAD.

    Attributes:
        form: "text" is running text, cut into windows; "lines" and "fasta" are whole sequences.
        length: The length of a window, or of the longest sequence that the model takes.
        length_counts: For sequences, how often each length occurs: shape (1 + class_count,
            1 + length). Row 0 counts all examples.
        column: The column of a table that the text came from.
        max_length: A pretrained network's own limit, up to which tuning may change `length`.
    """

    vocabulary: Vocabulary
    form: TextForm
    length: int
    length_counts: Tensor | None = None
    column: str | None = None
    max_length: int | None = None

    def __post_init__(self) -> None:
        require(
            self.length <= MAX_LENGTH,
            f"The codec's length of {self.length:,} is past the limit of {MAX_LENGTH:,}.",
        )

    @property
    def is_running_text(self) -> bool:
        """Whether examples are windows of a longer text, rather than whole sequences."""
        return self.form == "text"

    @property
    def symbol_count(self) -> int:
        return len(self.vocabulary)

    @property
    def encoded_shape(self) -> tuple[int, ...]:
        return (self.length,)

    def describe(self) -> str:
        form = "text in windows of" if self.is_running_text else "sequences of up to"
        return f"{form} {self.length} {self.vocabulary.unit}, {self.symbol_count:,} distinct"

    def validate_length(self, length: int, index: int) -> None:
        """Refuse the sequence at `index` of the input unless `length` symbols fit in one row."""
        if not 1 <= length <= self.length:
            raise InputError(
                f"Sequence {index + 1} has {length} {self.vocabulary.unit}, "
                f"but the model takes 1 to {self.length}."
            )

    def encode(self, values: np.ndarray, rng: RandomStream | None = None) -> Tensor:
        width = (values != PAD).sum(1).max()
        return torch.from_numpy(values[:, :width].astype(np.int64))

    def decode(self, x: Tensor) -> list[str]:
        return [self.vocabulary.decode(row[row != PAD]) for row in x.cpu().numpy()]

    def count_dimensions(self, x: Tensor) -> Tensor:
        return (x != PAD).sum(1).cpu()

    @property
    def padding_value(self) -> int:
        return PAD

    def compute_length_log_prior(self) -> Tensor:
        """Return log p(n) for the lengths n = 1 to L, where p(n) = (c_n + 1/L) / (Σc + 1).

        The counts c are `length_counts[0]`, smoothed by one example spread over all L lengths.
        """
        assert self.length_counts is not None
        counts = self.length_counts[0, 1:].double()
        return ((counts + 1 / self.length) / (counts.sum() + 1)).log()

    def compute_encoding_cost(self, values: np.ndarray, x: Tensor) -> Tensor:
        """Return -log p(n) for each sequence's length n."""
        if self.length_counts is None:
            return super().compute_encoding_cost(values, x)
        return -self.compute_length_log_prior()[self.count_dimensions(x) - 1]
