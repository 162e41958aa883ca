"""Generate the gaps in rows of symbols, which may be longer than the model's window."""

from collections.abc import Sequence

import numpy as np
import torch

from backdrift.categorical import PAD
from backdrift.data.windows import iterate_gap_windows, pad_windows
from backdrift.sampling.pipeline import SamplingPipeline

GAP = -2


def complete_rows(
    pipeline: SamplingPipeline, rows: Sequence[np.ndarray], window_length: int, *, keep_batch: bool
) -> None:
    """Replace every GAP in place.

    Args:
        rows: Arrays of symbols, each of shape (length,).
        window_length: The most symbols that the model takes at once.
        keep_batch: Whether row i must be example i of every call to `pipeline.generate`.
    """
    gap_indices = [np.flatnonzero(row == GAP) for row in rows]
    for batch in iterate_gap_windows(rows, gap_indices, window_length, keep_batch=keep_batch):
        # A network needs one symbol in every row, so a finished row gets a placeholder.
        windows = [window if len(window) else np.zeros(1, np.int32) for window in batch]
        lengths = np.array([len(window) for window in windows])
        padded = pad_windows(np.concatenate(windows), lengths, int(lengths.max()), PAD)
        known = torch.from_numpy(padded).long()
        gaps = known == GAP
        completed = pipeline.generate(len(windows), known=known.masked_fill(gaps, 0), gaps=gaps)
        for window, symbols in zip(windows, completed.numpy(), strict=True):
            window[:] = symbols[: len(window)]
