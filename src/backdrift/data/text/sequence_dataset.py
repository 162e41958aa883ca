"""The dataset whose rows a user compares with one another."""

from backdrift.data.dataset import Dataset


class SequenceDataset(Dataset):
    """Padded rows of symbols from separate records, as opposed to the windows of one long text.

    `score` gives them common random numbers, so that the difference between two is precise.
    """
