"""Turn `where` into the values and intervals that samples are conditioned on."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd

from backdrift.data.tables.table import Table
from backdrift.data.tables.table_files import read_table
from backdrift.modalities.base import Where
from backdrift.modalities.tables.columns.marginal import Marginal
from backdrift.modalities.tables.columns.types import (
    UNSEEN,
    CategoryColumn,
    Column,
    ModeledColumn,
    NumberColumn,
)
from backdrift.modalities.tables.columns.values import (
    convert_to_numbers,
    is_numeric,
    select_modeled,
)
from backdrift.runtime.errors import InputError, require

MAX_COMBINATIONS = 100_000
MAX_LISTED_VALUES = 30

COMPARISONS: Mapping[str, np.ufunc] = frozendict(
    {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal, "!=": np.not_equal}
)


@dataclass(frozen=True)
class Interval:
    """The values of a number column from `low` to `high`, both included."""

    marginal: Marginal
    low: float
    high: float

    def compute_probability(self) -> float:
        """Return the interval's probability under the marginal."""
        return float(np.ptp(self._compute_limits()))

    def compute_quantiles(self, fractions: np.ndarray) -> np.ndarray:
        """Return quantiles of the marginal, restricted to the interval."""
        start, end = self._compute_limits()
        return self.marginal.compute_quantiles(start + (end - start) * fractions).clip(
            self.low, self.high
        )

    def _compute_limits(self) -> tuple[float, float]:
        below, within = self.marginal.locate_cells(np.array([self.low, self.high]))
        return below[0], below[1] + within[1]


@dataclass(frozen=True)
class Conditions:
    """By index in a Dataset's columns: the distinct values allowed, or else an interval."""

    allowed: dict[int, np.ndarray]
    intervals: dict[int, Interval]

    def is_satisfied(self, values: np.ndarray) -> np.ndarray:
        """Return one boolean for each row of `values`."""
        result = np.ones(len(values), bool)
        for index, allowed in self.allowed.items():
            result &= pd.Index(values[:, index]).isin(allowed)
        for index, interval in self.intervals.items():
            result &= (interval.low <= values[:, index]) & (values[:, index] <= interval.high)
        return result


def parse_conditions(
    where: Where, columns: Sequence[Column], missing_markers: Collection[str]
) -> Conditions:
    """Return the conditions of `where`. Equalities on one column are alternatives.

    Args:
        where: A value or a list of alternatives under each label, or texts such as "age>=30".
    """
    columns_by_name = {column.name: column for column in columns}
    header = Table({name: np.empty(0) for name in columns_by_name})
    triples: Sequence[tuple[object, str, object]]
    if isinstance(where, Mapping):
        triples = [(label, "=", given) for label, given in where.items()]
    else:
        texts = [where] if isinstance(where, str) else where
        triples = [split_condition(text, header) for text in texts]
    modeled = select_modeled(columns)
    values: dict[int, list[float]] = {}
    comparisons: dict[int, list[tuple[str, float]]] = {}
    for label, operator, given in triples:
        column = columns_by_name[header.find_name(label)]
        if not isinstance(column, NumberColumn | CategoryColumn):
            raise InputError(f"`where` cannot set the {column.kind} column {column.name!r}.")
        index = modeled.index(column)
        if operator != "=":
            bound = _parse_bound(column, operator, str(given), missing_markers)
            comparisons.setdefault(index, []).append((operator, bound))
            continue
        alternatives = list_alternatives(given)
        require(alternatives, f"`where` has no value for column {column.name!r}.")
        values.setdefault(index, []).extend(
            _parse_value(column, v, missing_markers) for v in alternatives
        )
    allowed = {index: np.unique(listed) for index, listed in values.items()}
    intervals = {}
    for index, bounds in comparisons.items():
        column = modeled[index]
        if isinstance(column, CategoryColumn):
            options = allowed.get(index, np.arange(len(column.values), dtype=float))
            allowed[index] = _filter_values(column, options, bounds)
        elif index in allowed:
            allowed[index] = _filter_values(column, allowed[index], bounds)
        else:
            intervals[index] = _create_interval(column, bounds)
    require(
        math.prod(map(len, allowed.values())) <= MAX_COMBINATIONS,
        f"`where` is past the limit of {MAX_COMBINATIONS:,} combinations of values.",
    )
    return Conditions(allowed, intervals)


def list_alternatives(given: object) -> list[object]:
    """Return the items of a list, or a single value as a list."""
    is_list = pd.api.types.is_list_like(given)
    return list(given) if is_list and isinstance(given, Iterable) else [given]


def split_condition(text: str, header: Table) -> tuple[str, str, str]:
    """Split at the first operator that follows a column's name: a value may be "<=50K"."""
    matches = list(re.finditer(r"[<>!]?=|[<>]", text)) if isinstance(text, str) else []
    require(matches, f"The condition {text!r} must have the form NAME=VALUE or NAME>=VALUE.")
    match = next((m for m in matches if header.has_column(text[: m.start()].strip())), matches[0])
    return text[: match.start()].strip(), match[0], text[match.end() :].strip()


def _parse_bound(
    column: ModeledColumn, operator: str, given: str, missing_markers: Collection[str]
) -> float:
    """Return the right side of a comparison: a category's index for "!=", else a quantity."""
    if operator == "!=":
        require(
            isinstance(column, CategoryColumn), f"!= needs a category, not column {column.name!r}."
        )
        return _parse_value(column, given, missing_markers)
    require(is_numeric(column), f"{operator} needs numbers or dates, not column {column.name!r}.")
    if isinstance(column, CategoryColumn):
        bound = float(pd.to_numeric(given, errors="coerce"))
    else:
        (bound,) = column.read(read_table({column.name: [given or "NA"]}), missing_markers)
    require(np.isfinite(bound), f"{given!r} is not a bound for column {column.name!r}.")
    return bound


def _filter_values(
    column: ModeledColumn, values: np.ndarray, bounds: list[tuple[str, float]]
) -> np.ndarray:
    for operator, bound in bounds:
        operands = values if operator == "!=" else convert_to_numbers(column, values)
        values = values[COMPARISONS[operator](operands, bound)]
    require(len(values), f"No value of column {column.name!r} satisfies `where`.")
    return values


def _create_interval(column: NumberColumn, bounds: list[tuple[str, float]]) -> Interval:
    marginal = column.marginal
    low = marginal.low
    high = marginal.high
    for operator, bound in bounds:
        direction = 1 if operator.startswith(">") else -1
        limit = marginal.round_to_grid(np.array([bound]))
        if not COMPARISONS[operator](limit, bound):
            limit = marginal.round_to_grid(
                limit + direction * (marginal.step or abs(np.spacing(limit)))
            )
        if direction > 0:
            low = max(low, limit[0])
        else:
            high = min(high, limit[0])
    first, last = column.format(np.array([marginal.low, marginal.high]))
    require(
        low <= high,
        f"No value of column {column.name!r} satisfies `where`. The range is empty or outside "
        f"the data, which runs from {first} to {last}.",
    )
    return Interval(marginal, low, high)


def _parse_value(column: ModeledColumn, given: object, missing_markers: Collection[str]) -> float:
    table = read_table({column.name: [given]})
    (value,) = column.read(table, missing_markers)
    message = f"Column {column.name!r} never has the value {table.cells[column.name][0]!r}."
    if isinstance(column, CategoryColumn):
        listed = ", ".join(column.values[:MAX_LISTED_VALUES])
        require(value != UNSEEN and not np.isnan(value), f"{message} It has: {listed}")
    elif np.isnan(value):
        require(column.missing_text is not None, message)
    else:
        limits = np.array([column.marginal.low, column.marginal.high])
        low, high = column.format(limits)
        require(
            limits[0] <= value <= limits[1],
            f"{message} That is outside the data, which runs from {low} to {high}.",
        )
        if column.is_integer:
            require(value % 1 == 0, f"Column {column.name!r} holds whole numbers.")
    return float(value)


def weigh_combinations(
    columns: Sequence[ModeledColumn],
    conditions: Mapping[int, np.ndarray],
    draw_pilot: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """Return each combination of allowed values as a row, and the probability of each.

    Args:
        conditions: `Conditions.allowed`.
        draw_pilot: Given a row and a mask of its free columns, returns many sampled rows.

    Returns:
        Rows of shape (combinations, len(columns)), with 0 in free columns, and probabilities.
    """
    options = [conditions.get(index, np.zeros(1)) for index in range(len(columns))]
    rows = np.array(list(product(*options)))
    varied = [index for index, values in enumerate(options) if len(values) > 1]
    weights = np.ones(len(rows))
    for index in varied:
        weights *= _get_frequencies(columns[index], rows[:, index])
    weights /= weights.sum()
    has_frequencies = all(_has_frequencies(columns[index], options[index]) for index in varied)
    if varied and (len(conditions) > 1 or not has_frequencies):
        # Joint frequencies come from the model. Marginal ones count as one more row.
        is_free = np.array([len(conditions.get(index, ())) != 1 for index in range(len(columns))])
        pilot = draw_pilot(rows[0], is_free)
        keys = np.nan_to_num(np.r_[rows[:, varied], pilot[:, varied]], nan=np.inf)
        codes = np.unique(keys, axis=0, return_inverse=True)[1]
        weights += np.bincount(codes[len(rows) :], minlength=len(codes))[codes[: len(rows)]]
    return rows, weights / weights.sum()


def _has_frequencies(column: ModeledColumn, values: np.ndarray) -> bool:
    return (
        column.counts is not None
        if isinstance(column, CategoryColumn)
        else not np.isnan(values).any()
    )


def _get_frequencies(column: ModeledColumn, values: np.ndarray) -> np.ndarray:
    if isinstance(column, CategoryColumn):
        return np.asarray(np.array(column.counts or [1] * len(column.values))[values.astype(int)])
    return column.marginal.locate_cells(values)[1]
