"""Select the examples and the labels among the named arrays of an .npz file or a dict."""

from collections.abc import Sequence
from dataclasses import dataclass

from backdrift.runtime.errors import InputError

DATA_NAMES = ("images", "data", "x", "arr_0", "image", "img", "pixel_values", "inputs", "features")
ARCHIVE_LABEL_NAMES = ("labels", "y", "target")
"""Fixed, because a further name would change the labels of runs trained on an .npz file."""

LABEL_NAMES = (*ARCHIVE_LABEL_NAMES, "label", "targets")
VALIDATION_SPLITS = ("valid", "val")

_SPLITS = frozendict(
    train=("train",), valid=VALIDATION_SPLITS, test=("test", *VALIDATION_SPLITS, "train")
)
_SPLIT_NAMES = frozenset(_SPLITS["test"])


@dataclass(frozen=True)
class Keys[Key]:
    """The keys of one split.

    Attributes:
        unused: The keys that belong neither to it nor to another split's examples and labels.
    """

    data: Key
    labels: Key | None
    unused: list[Key]


def select_keys[Key](
    keys: Sequence[Key],
    split: str,
    description: object,
    label_names: tuple[str, ...] = LABEL_NAMES,
) -> Keys[Key]:
    """Find the examples and labels of a split, also under names such as x_train.

    Args:
        split: "train", "valid" or "test".
        description: What holds the keys, for an error message.
    """
    by_name = {str(key).lower(): key for key in keys}

    def find_key(names: tuple[str, ...], split_name: str) -> Key | None:
        for name in names:
            for candidate in (f"{name}_{split_name}", f"{split_name}_{name}", name):
                if candidate in by_name:
                    return by_name[candidate]
        return None

    present = (name for name in _SPLITS[split] if find_key(DATA_NAMES, name) is not None)
    split_name = next(present, "train")
    labels = find_key(label_names, split_name)
    data = find_key(DATA_NAMES, split_name)
    others = [key for key in keys if key != labels]
    if data is None and len(others) == 1:
        data = others[0]
    elif data is None and labels is not None and not others:
        data = labels
        labels = None
    elif data is None:
        raise InputError(
            f'{description} has the keys {list(keys)[:20]}. Name the examples "data", and any '
            'classes "labels". Pass a table as a DataFrame.'
        )
    names = DATA_NAMES + label_names
    unused = [key for key in keys if key not in (data, labels) and not _get_split(key, names)]
    return Keys(data, labels, unused)


def has_validation_split(keys: Sequence[object]) -> bool:
    """Return whether any key names the examples of a validation split, as x_val does."""
    return any(_get_split(key, DATA_NAMES) in VALIDATION_SPLITS for key in keys)


def reject_unused_keys(unused: Sequence[object], data_key: object, description: object) -> None:
    """Raise an InputError if `unused` names any array that would be dropped from the examples."""
    if unused:
        raise InputError(
            f"{description} holds {unused} beside {data_key!r}, but a model learns one array. "
            f"Pass {data_key!r} alone, or stack the arrays as channels of one."
        )


def _get_split(key: object, names: tuple[str, ...]) -> str | None:
    """Return the split in a key that joins one of `names` with a split."""
    text = str(key).lower()
    for split in _SPLIT_NAMES:
        if any(text in (f"{name}_{split}", f"{split}_{name}") for name in names):
            return split
    return None
