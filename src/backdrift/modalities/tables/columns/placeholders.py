"""Generate the columns that the model does not learn: identifiers and free text."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from backdrift.modalities.tables.columns.types import Column, PlaceholderColumn
from backdrift.runtime.randomness import RandomStream


def add_placeholder_columns(
    columns: Sequence[Column], drawn: Mapping[str, pd.Series], rng: RandomStream
) -> dict[str, pd.Series]:
    """Return the samples of all `columns` by name, given those of the modeled ones in `drawn`."""
    count = len(next(iter(drawn.values())))
    return {
        c.name: _generate_series(c, count, rng)
        if isinstance(c, PlaceholderColumn)
        else drawn[c.name]
        for c in columns
    }


def _generate_series(column: PlaceholderColumn, count: int, rng: RandomStream) -> pd.Series:
    if column.kind == "text":
        return pd.Series([None] * count, dtype=column.dtype)
    key = (*rng.key, "identifier", column.name)
    draws = RandomStream(*key, first=rng.first).uniform((count, 2)).numpy()
    indices = rng.first + np.arange(count)
    values = np.empty(count, object)
    if column.patterns:
        offset = int(RandomStream(*key, "offset").uniform((1,)) * 2**52)
        choices = np.cumsum([p.weight for p in column.patterns])[:-1].searchsorted(draws[:, 0])
        for index, pattern in enumerate(column.patterns):
            values[choices == index] = pattern.generate_values(indices[choices == index], offset)
        if column.dtype != "string":
            values[:] = list(map(int, values))
    elif column.start is None:
        values[:] = [f"synthetic-{index + 1}" for index in indices]
    else:
        values[:] = column.start + indices
    values[draws[:, 1] < column.missing_rate] = None
    return pd.Series(values, dtype=object).astype(column.dtype)
