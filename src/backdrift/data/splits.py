"""Split a dataset into training and validation examples."""

import numpy as np

from backdrift.data.dataset import Dataset, Values, iterate_chunks, sample_examples

MAX_NATURAL_DUPLICATE_SIZE = 256
MIN_SPLIT_SIZE = 5


def compute_validation_size(total: int, min_size: int) -> int:
    """Return how many of `total` examples to hold out: enough to compare checkpoints.

    Args:
        total: The number of examples.
        min_size: The smallest `total` from which any are held out.
    """
    if total < min_size:
        return 0
    return max(min(total // 5, 2), min(total // 10, max(100, total // 40), 2000))


def hash_examples(values: Values) -> np.ndarray:
    """Return a 64-bit hash of each example."""
    multipliers = np.random.default_rng(0).integers(2**63, size=values[:1].nbytes, dtype=np.uint64)
    hashes = [
        chunk.reshape(len(chunk), -1).view(np.uint8) @ multipliers
        for chunk in iterate_chunks(values)
    ]
    return np.concatenate(hashes)


def group_duplicates(values: Values) -> np.ndarray:
    """Give each example an index that it shares only with its exact copies."""
    return np.unique(hash_examples(values), return_inverse=True)[1]


def has_natural_duplicates(values: Values) -> bool:
    """Return whether most examples are frequent ones, as with rolls of a die.

    To keep duplicates together would then hold out the rare examples, and only those.
    """
    if values[:1].size > MAX_NATURAL_DUPLICATE_SIZE:
        return False
    sizes = np.bincount(group_duplicates(sample_examples(values, 2000)))
    return bool(sizes[sizes > 10].sum() > sizes.sum() / 2)


def split_randomly(
    dataset: Dataset, groups: np.ndarray | None, min_size: int
) -> tuple[Dataset, Dataset]:
    """Return the training examples, and a fixed random subset for validation.

    Args:
        dataset: All examples.
        groups: An index for each example; a group stays on one side. None groups exact copies.
        min_size: The fewest examples from which some are held out.
    """
    if dataset.source and not dataset.source.is_reproducible:
        groups = np.arange(len(dataset))  # Groups by value would differ when the run resumes.
    groups = group_duplicates(dataset.values) if groups is None else groups
    sizes = np.bincount(groups)
    # Holding out a common example, or a rare class, would remove it from the model altogether.
    is_eligible = sizes <= max(1, len(dataset) // 200)
    if dataset.labels is not None:
        is_eligible[groups[np.unique(dataset.labels, return_index=True)[1]]] = False
    order = np.random.default_rng(0).permutation(len(sizes))
    candidates = order[is_eligible[order]]
    validation_size = compute_validation_size(len(dataset), min_size)
    is_held_out = np.isin(groups, candidates[sizes[candidates].cumsum() <= validation_size])
    return dataset[~is_held_out], dataset[is_held_out]
