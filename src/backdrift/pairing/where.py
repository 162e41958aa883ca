"""Turn `where` into the values from which each sample's fields are drawn."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from backdrift.data.conditions import ConditionCodec
from backdrift.data.fields.base import Field
from backdrift.data.fields.categories import CategoryField
from backdrift.data.fields.vectors import VectorField
from backdrift.data.tables.table import Table
from backdrift.modalities.base import Where
from backdrift.modalities.tables.tasks.conditions import (
    COMPARISONS,
    list_alternatives,
    split_condition,
)
from backdrift.runtime.errors import InputError, require
from backdrift.runtime.logging import logger

type Relations = Sequence[tuple[str, object]]
"""Pairs of an operator and its right side."""


@dataclass(frozen=True)
class Choice:
    """Prepared values of one field, each with its probability and its cell in a table."""

    values: np.ndarray
    probabilities: np.ndarray
    cells: pd.Series

    def draw_indices(self, uniform: np.ndarray) -> np.ndarray:
        """Return the index of one value for each number in `uniform`, from [0, 1)."""
        return np.asarray(self.probabilities.cumsum()[:-1].searchsorted(uniform, side="right"))


def parse_where(where: Where, codec: ConditionCodec) -> tuple[dict[str, Choice], Where]:
    """Return the choices for the fields that `where` names, and the rest of `where`."""
    header = Table({name: np.empty(0) for name in codec.fields_by_name})
    relations: dict[str, list[tuple[str, object]]] = {}
    remaining_where: Where
    if isinstance(where, Mapping):
        remaining_where = {
            name: value for name, value in where.items() if not header.has_column(str(name))
        }
        for name in (name for name in where if name not in remaining_where):
            relations[header.find_name(name)] = [("=", v) for v in list_alternatives(where[name])]
    else:
        remaining_where = []
        for text in [where] if isinstance(where, str) else where:
            name, operator, value = split_condition(text, header)
            if header.has_column(name):
                relations.setdefault(header.find_name(name), []).append((operator, value))
            else:
                remaining_where.append(text)
    fields = codec.fields_by_name
    return {
        name: _create_choice(fields[name], listed) for name, listed in relations.items()
    }, remaining_where


def _create_choice(field: Field, relations: Relations) -> Choice:
    require(relations, f"`where` has no value for {field.name!r}.")
    if isinstance(field, VectorField) and field.quantiles is not None:
        values = _select_numbers(field.name, field.quantiles.numpy(), relations)[:, None]
        is_whole = not (values % 1).any() and abs(values).max() < 2**53
        cells = pd.Series(values[:, 0], dtype=int if is_whole else float)
        weights = np.ones(len(values))
    elif isinstance(field, CategoryField):
        values = _select_categories(field, relations)
        cells = pd.Series(field.format_values(values))
        weights = np.array(field.counts)[values]
    else:
        require(
            field.cell_type == "text" and all(operator == "=" for operator, _ in relations),
            f"`where` cannot set {field.name!r} ({field.describe()}) that way. Use `condition`.",
        )
        texts = np.array([str(text) for _, text in relations], object)
        values = field.prepare(texts, strict=True)[:]
        cells = pd.Series(texts)
        weights = np.ones(len(values))
    return Choice(values, weights / weights.sum(), cells)


def _select_numbers(name: str, quantiles: np.ndarray, relations: Relations) -> np.ndarray:
    """Return the values that are listed, or else the training quantiles, within all bounds."""
    numbers = [(operator, _parse_number(name, given)) for operator, given in relations]
    values = np.array([number for operator, number in numbers if operator == "="] or quantiles)
    for operator, number in numbers:
        if operator != "=":
            values = values[COMPARISONS[operator](values, number)]
    usual_range = f"nearly all training values are from {quantiles[0]:g} to {quantiles[-1]:g}"
    require(len(values), f"No value of {name!r} meets `where`: {usual_range}.")
    if values.min() < quantiles[0] or values.max() > quantiles[-1]:
        logger.info(f"Samples may not meet so rare a value of {name!r}: {usual_range}.")
    return values


def _parse_number(name: str, given: object) -> float:
    try:
        number = float(given) if isinstance(given, bool | np.bool) else float(str(given))
    except ValueError:
        raise InputError(f"`where` gives {name!r} the value {given!r}, not a number.") from None
    require(np.isfinite(number), f"`where` gives {name!r} the value {number}.")
    return number


def _select_categories(field: CategoryField, relations: Relations) -> np.ndarray:
    operators = np.array([operator for operator, _ in relations])
    require(
        np.isin(operators, ("=", "!=")).all(),
        f"`where` takes only = and != for the category {field.name!r}.",
    )
    indices = field.prepare(np.array([given for _, given in relations], object), strict=True)
    require((indices >= 0).all(), f"`where` gives {field.name!r} an empty value.")
    allowed = indices[operators == "="] if "=" in operators else np.arange(len(field.categories))
    selected = np.setdiff1d(allowed, indices[operators == "!="])
    require(len(selected), f"No category of {field.name!r} meets `where`.")
    return selected
