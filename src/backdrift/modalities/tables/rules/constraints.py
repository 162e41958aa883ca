"""The user's own rules. An expression is parsed and interpreted here, never run as code."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import pairwise

import numpy as np
import pandas as pd

from backdrift.data.tables.table import Table
from backdrift.data.tables.table_files import read_table
from backdrift.modalities.tables.columns.types import (
    UNSEEN,
    CategoryColumn,
    ModeledColumn,
    NumberColumn,
)
from backdrift.modalities.tables.columns.values import (
    convert_to_numbers,
    get_placeholder_index,
    is_numeric,
)
from backdrift.modalities.tables.rules.base import Rule
from backdrift.runtime.errors import InputError, require

MAX_TOKENS = 300
UNKNOWN = 0.5
"""The truth value of a comparison with a missing cell, between false (0) and true (1)."""

_QUOTED = r"`[^`]*`|'[^']*'|\"[^\"]*\""
_DATE = r"\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d(?::\d\d)?)?"
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?!\w)"
_KEYWORDS = ("and", "or", "not", "in", "is", "if", "then")
_ALIASES = frozendict({"=": "==", "<>": "!=", "missing": "None"})
_ARITHMETIC = frozendict(
    {ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide}
    | {ast.Mod: np.mod}
)
_ACCEPTED_SIGNS = frozendict(
    {ast.Eq: (0,), ast.NotEq: (-1, 1), ast.Lt: (-1,), ast.LtE: (-1, 0), ast.Gt: (1,)}
    | {ast.GtE: (0, 1)}
)


@dataclass(frozen=True, eq=False)
class ConstraintRule(Rule):
    """An expression that is never false. As in SQL, a missing cell makes a comparison unknown.

    Attributes:
        expression: `text` in Python's syntax, in which `c0` is the first of `names`.
        is_definition: Whether it has the form `c0 == arithmetic on other columns`.
    """

    expression: str
    is_definition: bool
    remainders = (0.0,)

    def is_satisfied(self, columns: Sequence[ModeledColumn], values: np.ndarray) -> np.ndarray:
        truth = self._create_interpreter(columns, values).evaluate_condition(
            _parse_expression(self.expression)
        )
        return np.broadcast_to(truth > 0, len(values))

    def compute_base(self, columns: Sequence[ModeledColumn], values: np.ndarray) -> np.ndarray:
        """Return the right side of a definition, to the decimal places of the left side."""
        node = _parse_expression(self.expression)
        target = columns[self.find_indices(columns)[0]]
        assert isinstance(node, ast.Compare) and isinstance(target, NumberColumn)
        base = self._create_interpreter(columns, values).evaluate_number(node.comparators[0])
        return np.round(base, target.marginal.decimals) if target.marginal.step else base

    def _create_interpreter(
        self, columns: Sequence[ModeledColumn], values: np.ndarray
    ) -> _Interpreter:
        indices = self.find_indices(columns)
        return _Interpreter(self.text, [columns[index] for index in indices], values[:, indices])


def parse_constraint(text: str, columns: Sequence[ModeledColumn]) -> ConstraintRule:
    """Return the rule for an expression such as `if payment = 'cash' then tip = 0`."""
    tokens, names = _tokenize_constraint(text, columns)
    require(names, f"The constraint {text!r} names no column.")
    require(len(tokens) <= MAX_TOKENS, f"A constraint is past the limit of {MAX_TOKENS} tokens.")
    if tokens[0] == "if" and tokens.count("then") == 1:
        tokens = ["not (", *(") or (" if token == "then" else token for token in tokens[1:]), ")"]
    if tokens[-2:] == ["==", f"c{len(names) - 1}"] and _is_arithmetic(tokens[:-2]):
        tokens = [tokens[-1], "==", *tokens[:-2]]
    order = list(dict.fromkeys(token for token in tokens if re.fullmatch(r"c\d+", token)))
    names = [names[int(token[1:])] for token in order]
    tokens = [f"c{order.index(token)}" if token in order else token for token in tokens]
    target = next(column for column in columns if column.name == names[0])
    is_definition = (
        tokens[:2] == ["c0", "=="]
        and tokens.count("c0") == 1
        and len(names) > 1
        and isinstance(target, NumberColumn)
        and _is_arithmetic(tokens[2:])
    )
    try:
        _parse_expression(expression := " ".join(tokens))
    except SyntaxError:
        raise _create_syntax_error(text) from None
    return ConstraintRule(text, tuple(names), expression, is_definition)


def _is_arithmetic(tokens: Sequence[str]) -> bool:
    return all(re.fullmatch(rf"c\d+|{_NUMBER}|[-+*/%()]", token) for token in tokens)


def _tokenize_constraint(
    text: str, columns: Sequence[ModeledColumn]
) -> tuple[list[str], list[str]]:
    """Return Python tokens for `text`, and the column names that `c0`, `c1`, ... stand for."""
    header = Table({column.name: np.empty(0) for column in columns})
    labels = {value for c in columns if isinstance(c, CategoryColumn) for value in c.values}
    known = sorted((name for name in header.cells if name[:1].isalpha()), key=len, reverse=True)
    name_patterns = (rf"{re.escape(name)}(?!\w)" for name in known)
    pattern = "|".join([_QUOTED, *name_patterns, _DATE, _NUMBER, r"\w+|[<>=!]=|<>|\S"])
    tokens: list[str] = []
    names: list[str] = []
    for token in re.findall(pattern, text):
        is_quoted = len(token) > 1 and token[0] in "`'\""
        word = token[1:-1] if is_quoted else token
        is_name = header.has_column(word) and not (token[0] == "'" and word in labels)
        if re.fullmatch(_NUMBER, token):
            tokens.append(repr(float(token)))
        elif not is_name and token.lower() in (*_KEYWORDS, *_ALIASES):
            tokens.append(_ALIASES.get(token.lower(), token.lower()))
        elif re.fullmatch(r"[<>=!]=|\W", token):
            tokens.append(token if token in "<=>==!=+-*/%()[]," else "?")
        elif not is_name and (
            (is_quoted and token[0] != "`")
            or word in labels
            or re.fullmatch(rf"(?i){_DATE}|true|false", word)
        ):
            tokens.append(repr(word))
        else:
            name = header.find_name(word)
            if name not in names:
                names.append(name)
            tokens.append(f"c{names.index(name)}")
    return tokens, names


@lru_cache
def _parse_expression(expression: str) -> ast.expr:
    return ast.parse(expression, mode="eval").body


def _create_syntax_error(text: str) -> InputError:
    return InputError(
        f"The constraint {text!r} is not a condition. Use comparisons, + - * / %, and, or, not, "
        "in (...), is missing, and if ... then ..."
    )


@dataclass(frozen=True)
class _Interpreter:
    """Evaluates the permitted syntax nodes on the columns that a constraint names."""

    text: str
    columns: list[ModeledColumn]
    values: np.ndarray

    def evaluate_condition(self, node: ast.expr) -> np.ndarray:
        match node:
            case ast.BoolOp(operator, operands):
                combine = np.minimum if isinstance(operator, ast.And) else np.maximum
                return reduce(combine, map(self.evaluate_condition, operands))
            case ast.UnaryOp(ast.Not(), operand):
                return 1 - self.evaluate_condition(operand)
            case ast.Compare(ast.Name(name), [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]):
                index = int(name[1:])
                is_missing = self.columns[index].is_gap(self.values[:, index])
                return np.asarray((is_missing == isinstance(op, ast.Is)).astype(float))
            case ast.Compare(left, [ast.In() | ast.NotIn() as op], [right]):
                options = right.elts if isinstance(right, ast.Tuple | ast.List) else [right]
                truths = (self._compare_operands(left, ast.Eq(), option) for option in options)
                truth = reduce(np.maximum, truths, np.zeros(1))
                return truth if isinstance(op, ast.In) else 1 - truth
            case ast.Compare(left, operators, others):
                pairs = zip(pairwise([left, *others]), operators, strict=True)
                return reduce(
                    np.minimum, (self._compare_operands(a, op, b) for (a, b), op in pairs)
                )
        raise _create_syntax_error(self.text)

    def evaluate_number(self, node: ast.expr) -> np.ndarray:
        match node:
            case ast.Constant(float(number)):
                return np.array(number)
            case ast.Constant(str(text)):
                try:
                    return np.array(pd.Timedelta(text).total_seconds())
                except ValueError:
                    message = f"{text!r} in the constraint {self.text!r} is not a duration."
                    raise InputError(message) from None
            case ast.Name(name):
                column = self.columns[int(name[1:])]
                message = f"The constraint {self.text!r} needs numbers in column {column.name!r}."
                require(is_numeric(column), message)
                return convert_to_numbers(column, self.values[:, int(name[1:])])
            case ast.UnaryOp(ast.USub(), operand):
                return -self.evaluate_number(operand)
            case ast.BinOp(left, operator, right) if type(operator) in _ARITHMETIC:
                operands = self.evaluate_number(left), self.evaluate_number(right)
                with np.errstate(all="ignore"):
                    result = _ARITHMETIC[type(operator)](*operands)
                return np.asarray(np.where(np.isfinite(result), result, np.nan))
        raise _create_syntax_error(self.text)

    def _compare_operands(self, left: ast.expr, operator: ast.cmpop, right: ast.expr) -> np.ndarray:
        if type(operator) not in _ACCEPTED_SIGNS:
            raise _create_syntax_error(self.text)
        is_equality = isinstance(operator, ast.Eq | ast.NotEq)
        first = self._evaluate_operand(left, right, is_equality)
        second = self._evaluate_operand(right, left, is_equality)
        if first.dtype == object or second.dtype == object:
            message = f"The constraint {self.text!r} compares text with a number."
            require(first.dtype == second.dtype, message)
            signs = np.asarray(first != second).astype(int)
        else:
            tolerance = 1e-9 + 1e-12 * np.maximum(abs(first), abs(second))
            if is_equality:
                tolerance += max(self._get_rounding(left, right), self._get_rounding(right, left))
            signs = np.sign(first - second) * (abs(first - second) > tolerance)
        truth = np.isin(signs, _ACCEPTED_SIGNS[type(operator)])
        return np.where(pd.isna(first) | pd.isna(second), UNKNOWN, truth)

    def _get_column(self, node: ast.expr) -> ModeledColumn | None:
        return self.columns[int(node.id[1:])] if isinstance(node, ast.Name) else None

    def _get_rounding(self, node: ast.expr, other: ast.expr) -> float:
        """Return the error that a column has if it stores the rounded result of `other`."""
        column = self._get_column(node)
        if (
            isinstance(column, NumberColumn)
            and column.marginal.step
            and isinstance(other, ast.BinOp)
        ):
            return 0.5 * 10.0**-column.marginal.decimals
        return 0.0

    def _evaluate_operand(self, node: ast.expr, other: ast.expr, is_equality: bool) -> np.ndarray:
        """Return numbers or text. A quoted value is read as a cell of the column `other`."""
        if isinstance(node, ast.Name):
            column = self.columns[int(node.id[1:])]
            values = self.values[:, int(node.id[1:])]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            if (other_column := self._get_column(other)) is None:
                return self.evaluate_number(node)
            column = other_column
            values = column.read(read_table({column.name: [node.value]}), ())
            if isinstance(column, CategoryColumn) and values[0] in (
                UNSEEN,
                get_placeholder_index(column),
            ):
                raise InputError(f"Column {column.name!r} has no common value {node.value!r}.")
        else:
            return self.evaluate_number(node)
        if is_numeric(column):
            return convert_to_numbers(column, values)
        message = f"The constraint {self.text!r} orders the text in column {column.name!r}."
        require(is_equality, message)
        return np.where(column.is_gap(values), np.array(None), column.format(values))
