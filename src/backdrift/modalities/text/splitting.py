"""Split running text into training and validation windows."""

from backdrift.categorical import PAD
from backdrift.data.cache import concatenate_to_memmap
from backdrift.data.dataset import Dataset, iterate_chunks
from backdrift.data.splits import compute_validation_size
from backdrift.data.windows import select_validation_blocks, view_sliding_windows
from backdrift.modalities.text.codec import TextCodec


def split_running_text(
    codec: TextCodec, dataset: Dataset, hold_out: bool
) -> tuple[Dataset, Dataset]:
    """Return a training window at every offset, and disjoint validation windows.

    Args:
        codec: Gives the window length, and the fewest windows from which some are held out.
        dataset: The disjoint windows of the whole text.
        hold_out: If false, there are no validation windows.
    """
    validation_size = compute_validation_size(len(dataset), codec.min_split_size) if hold_out else 0
    is_held_out = select_validation_blocks(len(dataset), validation_size)
    chunks = iterate_chunks(dataset[~is_held_out].values)
    symbols = concatenate_to_memmap(chunk[chunk != PAD] for chunk in chunks)
    return Dataset(view_sliding_windows(symbols, codec.length)), dataset[is_held_out]
