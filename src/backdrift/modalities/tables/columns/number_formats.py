"""Parse and format the numbers of a column."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from backdrift.data.tables.formulas import CURRENCY_SYMBOL

_CURRENCY = re.compile(
    rf"[A-Z]{{0,3}}{CURRENCY_SYMBOL}|(kr|Kr|Rs|Fr|Rp)\.?|zł|Kč|Ft|lei|RM|USD|EUR|GBP|JPY|CHF|CNY"
    r"|INR|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|HUF|BRL|MXN|ZAR|KRW|RUB|TRY|SGD|HKD|AED"
)
_UNIT = re.compile(r"\s?(%|‰|°[CF]?)|\s[^\W\d_]{1,6}\.?")
_AFFIXES = re.compile(r"(\D*?)(?:(?<![A-Za-z])[.,])?\d(?:.*\d)?(?:\.$)?(\D*)", re.DOTALL)
_SIGNS = frozendict({"": 1, "+": 1, "-": -1, "−": -1, "–": -1, "()": -1})
_SIGN_CHARACTERS = re.compile(r"^'|[-+−–()]")
_SEPARATOR_PAIRS = (
    (".", ""),
    (",", ""),
    (",", "."),
    *((".", group_separator) for group_separator in ", \u00a0\u202f'’"),
    *((",", group_separator) for group_separator in " \u00a0\u202f'’"),
)
_PLAIN_DECIMAL = re.compile(r"-?\d+(?:\.\d+)?")
_INDIAN_GROUP = re.compile(r"\d,\d\d,\d")
_EXAMPLE_COUNT = 200
MIN_VALUES_TO_INFER_GROUPING = 20


@dataclass(frozen=True)
class NumberFormat:
    """Numbers such as 12.5, "1.234,50 €", ($12.00) or 7%.

    Attributes:
        group_separator: The character between thousands.
        decimal_places: The fewest decimal places that are written.
        negative_affixes: The text before and after a negative number's digits. None means a hyphen
            before `prefix`. Every style is read.
        has_indian_groups: Whether groups above the first have two digits, as in 12,34,567.
    """

    decimal_separator: str = "."
    group_separator: str = ""
    prefix: str = ""
    suffix: str = ""
    decimal_places: int = 0
    negative_affixes: tuple[str, ...] | None = None
    has_indian_groups: bool = False

    @classmethod
    def infer_all(cls, texts: Sequence[str], allow_any_affix: bool = False) -> list[Self]:
        """Return the formats that fit all `texts`: two if 1,234 or 1.234 is ambiguous.

        Args:
            allow_any_affix: Accept text around the digits that is no currency or unit.
        """
        affixes = _find_affixes(texts[:: 1 + len(texts) // _EXAMPLE_COUNT], allow_any_affix)
        if affixes is None:
            return []
        digits = "\n".join(texts)
        for affix in filter(None, affixes):
            digits = digits.replace(affix, "")
        formats: list[Self] = []
        for decimal_separator, group_separator in _SEPARATOR_PAIRS:
            if group_separator not in digits or (
                formats and decimal_separator not in digits and not group_separator
            ):
                continue
            candidate = cls(decimal_separator, group_separator, *affixes)
            if candidate._can_parse(texts[:_EXAMPLE_COUNT]) and candidate._can_parse(texts):
                formats.append(candidate._infer_style(texts, digits))
        is_ambiguous = (
            len(formats) > 1 and formats[0].decimal_separator == formats[1].group_separator
        )
        return formats[:2] if is_ambiguous else formats[:1]

    @property
    def is_amount(self) -> bool:
        """Whether the numbers have a currency or a percent sign."""
        affixes = self.prefix.strip(), self.suffix.strip()
        return "%" in affixes or any(map(_CURRENCY.fullmatch, affixes))

    def parse(self, texts: Sequence[str]) -> np.ndarray:
        """Return float64 numbers, with NaN for any text in another format."""
        is_plain = self.decimal_separator == "." and not (
            self.group_separator or self.prefix or self.suffix
        )
        if is_plain and all(map(_PLAIN_DECIMAL.fullmatch, texts)):  # The common case, faster.
            return np.fromiter(map(float, texts), np.float64, len(texts))
        return np.fromiter(self._iterate_values(texts), np.float64, len(texts))

    def format(self, values: np.ndarray) -> list[str]:
        """Return the text of each finite number."""
        return [self._format_value(value) for value in values.tolist()]

    def _can_parse(self, texts: Sequence[str]) -> bool:
        return not np.isnan(self.parse(texts)).any()

    def _format_value(self, value: float) -> str:
        if value and not 1e-12 < abs(value) < 1e21:
            return repr(value).replace(".", self.decimal_separator)
        digits = np.format_float_positional(abs(value), min_digits=self.decimal_places)
        whole, _, fraction = digits.partition(".")
        if self.has_indian_groups:
            whole = re.sub(r"(?<=\d)(?=(\d\d)*\d{3}$)", "_", whole)
        elif self.group_separator:
            whole = f"{int(whole):_}"
        number = whole.replace("_", self.group_separator) + (
            self.decimal_separator + fraction if fraction else ""
        )
        if value >= 0:
            return self.prefix + number + self.suffix
        before, after = self.negative_affixes or ("-" + self.prefix, self.suffix)
        return before + number + after

    def _iterate_values(self, texts: Sequence[str]) -> Iterator[float]:
        for match in map(self._compile_pattern().fullmatch, texts):
            if match is None:
                yield math.nan
                continue
            outer, inner, digits, inner_end, outer_end = match.groups()
            sign = _SIGNS.get(outer + inner + inner_end + outer_end, math.nan)
            yield sign * float(
                digits.replace(self.group_separator, "").replace(self.decimal_separator, ".")
            )

    def _compile_pattern(self) -> re.Pattern[str]:
        point = re.escape(self.decimal_separator)
        group = re.escape(self.group_separator)
        whole = r"\d+"
        if group:
            whole += rf"|[1-9]\d{{0,2}}(?:{group}\d{{3}})+"
        if self.group_separator == ",":
            whole += r"|[1-9]\d?(?:,\d\d)+,\d{3}"
        number = rf"(?:(?:{whole})(?:{point}\d*)?|{point}\d+)(?:[eE][-+]?\d+)?"
        prefix, suffix = map(_create_affix_pattern, (self.prefix, self.suffix))
        return re.compile(rf"'?([-+−–(]?){prefix}([-+−–(]?)({number})(\)?){suffix}([-)]?)")

    def _infer_style(self, texts: Sequence[str], digits: str) -> Self:
        """Add the details that matter only for writing. `digits` is `texts` without affixes."""
        fractions = re.findall(rf"\{self.decimal_separator}(\d*)", digits)
        decimal_places = min(map(len, fractions)) if len(fractions) == len(texts) else 0
        has_indian_groups = self.group_separator == "," and bool(_INDIAN_GROUP.search(digits))
        negative_affixes = None
        if example := next((text for text in texts if re.search(r"(?<![eE])[-−–(]", text)), None):
            match = _AFFIXES.fullmatch(example.removeprefix("'"))
            if match and match.groups() != ("-" + self.prefix, self.suffix):
                negative_affixes = match.groups()
        return replace(
            self,
            decimal_places=decimal_places,
            negative_affixes=negative_affixes,
            has_indian_groups=has_indian_groups,
        )


def _create_affix_pattern(affix: str) -> str:
    if not affix:
        return ""
    pattern = rf"(?:\s*{re.escape(affix.strip())}\s*)"
    # 5 beside $4 is an amount, but 0.05 beside 4% has another scale.
    return pattern + "?" if _CURRENCY.fullmatch(affix.strip()) else pattern


def _find_affixes(texts: Sequence[str], allow_any: bool) -> tuple[str, str] | None:
    """Return the text before and after the digits, without signs, or None if these are words."""
    prefix = ""
    suffix = ""
    for text in texts:
        if not (match := _AFFIXES.fullmatch(text)):
            return None
        prefix = prefix or _SIGN_CHARACTERS.sub("", match[1]).lstrip()
        suffix = suffix or _SIGN_CHARACTERS.sub("", match[2]).rstrip()
    is_known = (not prefix or _CURRENCY.fullmatch(prefix.strip())) and (
        not suffix or _CURRENCY.fullmatch(suffix.strip()) or _UNIT.fullmatch(suffix)
    )
    return (prefix, suffix) if is_known or allow_any else None


def resolve_grouping(
    formats: Sequence[NumberFormat],
    texts: Sequence[str],
    separator: str,
    table_decimal_separator: str | None,
) -> NumberFormat | None:
    """Choose between the decimal and the grouped reading of 1,234 or 1.234; None if ambiguous.

    Args:
        formats: Both readings, from `NumberFormat.infer_all`.
        separator: The file's separator.
        table_decimal_separator: That of the table's unambiguous columns, if they have one.
    """
    decimal, grouped = formats
    mark = decimal.decimal_separator
    values = grouped.parse(texts)
    unmarked_count = np.count_nonzero(values[values == decimal.parse(texts)])
    has_many = len(texts) - unmarked_count >= MIN_VALUES_TO_INFER_GROUPING
    # Decimals are written with a fixed number of places, or else with any number up to three.
    if unmarked_count and has_many and (mark == "," or separator == ";" or unmarked_count > 2):
        return grouped
    if table_decimal_separator is not None:
        return decimal if table_decimal_separator == mark else grouped
    if separator == ",":
        return decimal if mark == "." else grouped
    if mark == "." and separator != ";":
        return decimal
    return decimal if mark == "," and separator == ";" and not unmarked_count else None
