"""Parse and format the dates and times of a column."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Self

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from backdrift.modalities.tables.columns.cells import format_type_options
from backdrift.runtime.errors import require

MAX_YEARS_AHEAD = 10
"""A two-digit year may lie this far in the future, as an expiry date does."""

_EPOCH = pd.Timestamp(0, unit="s", tz="UTC").as_unit("us")
_DATE_START = re.compile(r"\d{1,4}([-/. ])(\d\d?|[A-Za-z]{3,9})\1\d{1,4}")
_MONTH_AND_YEAR = re.compile(r"[A-Za-z]{3,9}(,? |[-/])\d{4}")
_NUMERIC_MONTH_AND_YEAR = re.compile(r"\d\d?([-/])(?:19|20)\d\d")
_CLOCK = re.compile(r"(.*?)\d\d?:\d\d(:\d\d)?(\.\d+)?(\s?[AaPp][Mm])?")
_DIRECTIVE = re.compile(r"%[dmHI]")
_DIGIT_PATTERNS = frozendict(
    {4: "%Y", 6: "%Y%m", 8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
)
_BIRTH_HEADER = re.compile(r"birth|(?<![a-z])(born|dob)", re.IGNORECASE)


@dataclass(frozen=True)
class DateFormat:
    """Dates and times, as seconds since 1970.

    Attributes:
        pattern: A strptime pattern, or "ISO8601".
        is_padded: Whether numbers below 10 start with a zero.
        fraction_digits: The decimal places of the seconds.
        unpadded_fields: If not `is_padded`, the letters of the directives with no leading zero.
        first_year: The first of the 100 years that %y stands for.
    """

    pattern: str
    is_padded: bool = True
    fraction_digits: int = 6
    unpadded_fields: str = "dmI"
    first_year: int = 1969

    @classmethod
    def infer(cls, texts: Sequence[str], name: str, first_year: int | None = None) -> Self | None:
        """Return the format that all `texts` have, if they are dates.

        Args:
            name: The column's name, for the InputError about an ambiguous order or century.
            first_year: For two-digit years. By default the values decide.
        """
        candidates = (cls(pattern) for pattern in _list_patterns(texts))
        fitting = [c for c in candidates if c._can_parse(texts[:20]) and c._can_parse(texts)]
        if not fitting:
            return None
        # Points between the parts are not written with the month first.
        fitting = [f for f in fitting if not f.pattern.startswith("%m.%d")] or fitting
        fitting = [f for f in fitting if f.pattern != "ISO8601"] or fitting
        first, *others = cls._resolve_year_position(fitting, texts)
        for other in others:
            require(
                np.array_equal(first.parse(texts), other.parse(texts)),
                f"The dates in column {name!r}, such as {texts[0]}, read both ways. Choose with "
                f"{format_type_options(name, first.pattern, other.pattern)}.",
            )
        return first._infer_style(texts, name, first_year)

    @classmethod
    def infer_from_digits(cls, texts: Sequence[str], is_declared: bool) -> Self | None:
        """Return the format of dates that have no separator, such as 20230415."""
        widths = {len(text.removesuffix(".0")) for text in texts}
        width = widths.pop()
        # Few or short numbers can look like dates by chance.
        is_evident = width > 4 and len(texts) >= (3 if width > 6 else 8)
        if widths or width not in _DIGIT_PATTERNS or not (is_declared or is_evident):
            return None
        found = cls(_DIGIT_PATTERNS[width])
        is_recent = all("1850" <= text[:4] <= "2100" for text in texts)
        return found if (is_declared or is_recent) and found._can_parse(texts) else None

    @classmethod
    def from_declaration(cls, declaration: str, texts: Sequence[str], name: str) -> Self:
        """Return the format for a declared type such as "%d/%m/%Y" or "%m/%d/%y from 1930"."""
        pattern, _, year = declaration.partition(" from ")
        require(
            re.fullmatch(r"([1-9]\d{3})?", year) and _is_valid_pattern(pattern),
            f"The type {declaration!r} of column {name!r} is not a strptime pattern.",
        )
        found = cls(pattern)
        if not found._can_parse(texts):
            return found
        return found._infer_style(texts, name, int(year) if year else None)

    @property
    def is_clock(self) -> bool:
        """Whether the values are times of day."""
        return self.pattern.startswith(("%H", "%I")) and "%d" not in self.pattern

    @property
    def is_integer(self) -> bool:
        """Whether the texts are whole numbers."""
        return self.pattern in _DIGIT_PATTERNS.values()

    def parse(self, texts: Sequence[str]) -> np.ndarray:
        """Return float64 seconds, with NaN for any text in another format."""
        if self.is_integer:  # A missing value turns a DataFrame's integers into floats.
            texts = [text.removesuffix(".0") for text in texts]
        times = pd.to_datetime(list(texts), format=self.pattern, errors="coerce", utc=True)
        if "%y" in self.pattern:
            centuries = -((times.year - self.first_year) // 100)
            for count in set(centuries.dropna()) - {0}:
                times = times.where(centuries != count, times + pd.DateOffset(years=100 * count))
        return np.asarray((times - _EPOCH).total_seconds())

    def format(self, values: np.ndarray) -> list[str]:
        """Return the text of each finite number of seconds."""
        pattern = "%Y-%m-%d %H:%M:%S.%f" if self.pattern == "ISO8601" else self.pattern
        # Marks show where to trim, since strftime has no portable way to.
        for letter in "" if self.is_padded else self.unpadded_fields:
            pattern = pattern.replace(f"%{letter}", f"<<%{letter}")
        texts = self.to_times(values).strftime(pattern.replace("%f", "%f>>")).tolist()
        trimmed = re.compile(rf"<<0?|\d{{{max(0, 6 - self.fraction_digits)}}}>>")
        return [trimmed.sub("", text) for text in texts]

    @staticmethod
    def to_times(values: np.ndarray) -> pd.DatetimeIndex:
        """Convert seconds since 1970 to UTC times."""
        return pd.to_datetime(np.round(values * 1e6), unit="us", utc=True)

    def _can_parse(self, texts: Sequence[str]) -> bool:
        return not np.isnan(self.parse(texts)).any()

    @classmethod
    def _resolve_year_position(cls, formats: list[Self], texts: Sequence[str]) -> list[Self]:
        """Choose between yy-mm-dd and a trailing year, if one end has the spread of days."""
        leading = [f for f in formats if f.pattern.startswith("%y")]
        trailing = [f for f in formats if f not in leading]
        if not leading or not trailing:
            return formats
        times = cls.to_times(leading[0].parse(texts))
        first_count = times.year.nunique()
        last_count = times.day.nunique()
        last_spans_month = last_count >= 15 and times.day.max() >= 28
        if last_spans_month:
            return leading if 2 * first_count <= last_count else formats
        is_day_first = first_count >= 2 * last_count or not leading[0].pattern.startswith("%y-%m")
        return trailing if is_day_first else formats

    def _infer_style(self, texts: Sequence[str], name: str, first_year: int | None) -> Self:
        """Add the century, and the details that matter only for writing."""
        examples = texts[:: 1 + len(texts) // 200]
        fraction_digits = max(map(len, re.findall(r":\d\d\.(\d+)", " ".join(examples))), default=6)
        found = replace(self, fraction_digits=fraction_digits)
        if "%y" in self.pattern:
            found = replace(found, first_year=first_year or found._find_first_year(texts, name))
        values = found.parse(examples)

        def count_matches(candidate: Self) -> int:
            return sum(map(str.__eq__, candidate.format(values), examples, strict=True))

        if count_matches(found) == len(examples) or not _DIRECTIVE.search(self.pattern):
            return found
        options = ("dmI", "dmHI", "HI", "d", "dm")
        variants = [replace(found, is_padded=False, unpadded_fields=letters) for letters in options]
        return max([found, *variants], key=count_matches)

    def _find_first_year(self, texts: Sequence[str], name: str) -> int:
        """Place two-digit years in one run that starts after their widest gap."""
        this_year = date.today().year
        if _BIRTH_HEADER.search(name):
            return this_year - 99
        years = np.unique(self.to_times(self.parse(texts)).year % 100)
        gaps = np.diff(years, prepend=years[-1] - 100)
        span = 100 - int(gaps.max())
        start = this_year - (this_year - int(years[gaps.argmax()])) % 100
        horizon = this_year + MAX_YEARS_AHEAD
        other_start = start + 100 if start + 100 + span <= horizon else start - 100
        declarations = (f"{self.pattern} from {year}" for year in (start, other_start))
        require(
            start + span <= horizon < start + 100 + span
            and (span < 90 or start + span <= this_year),
            f"The century of the dates in column {name!r}, such as {texts[0]}, is ambiguous. Give "
            f"the earliest year: {format_type_options(name, *declarations)}.",
        )
        return start - (99 - span) // 2


def _is_valid_pattern(pattern: str) -> bool:
    try:
        pd.to_datetime(["1"], format=pattern, errors="coerce")
    except ValueError, re.error:
        return False
    return True


def _list_patterns(texts: Sequence[str]) -> list[str]:
    """Return the strptime patterns that are worth trying on all `texts`."""
    with warnings.catch_warnings(action="ignore"):
        guesses = [
            guess_datetime_format(text, dayfirst=is_day_first and not text[:4].isdigit())
            for text in texts[:: max(1, len(texts) // 5)]
            for is_day_first in (False, True)
            if len(text) < 100
        ]
    patterns = [guess for guess in guesses if guess and re.search("%[mbB]", guess)]
    if start := _DATE_START.match(texts[0]):  # pandas guesses no two-digit year.
        clock = _find_clock_pattern(texts[0][start.end() :])
        orders = ("mdy", "dmy", "ymd", "mdY", "dmY") if start[2].isdigit() else ("dby", "dBy")
        if start[1] != " " or not start[2].isdigit():
            patterns += [start[1].join(f"%{letter}" for letter in o) + clock for o in orders]
    if month := _MONTH_AND_YEAR.fullmatch(texts[0]):
        patterns += [f"%b{month[1]}%Y", f"%B{month[1]}%Y"]
    if month := _NUMERIC_MONTH_AND_YEAR.fullmatch(texts[0]):
        patterns.append(f"%m{month[1]}%Y")
    if patterns or "-" in texts[0]:
        patterns.append("ISO8601")
    # With one offset throughout, it is formatting, and the local clock is what is modeled.
    offset = re.search(r"(Z|[-+]\d\d:?\d\d)$", texts[0])
    if offset and any("%z" in p for p in patterns) and all(t.endswith(offset[0]) for t in texts):
        patterns = [p.replace("%z", offset[0]) for p in patterns if p != "ISO8601"]
    if texts[0][:1].isdigit() and (clock := _find_clock_pattern(texts[0])).startswith("%"):
        patterns.append(clock)
    return [pattern for pattern in dict.fromkeys(patterns) if _is_valid_pattern(pattern)]


def _find_clock_pattern(text: str) -> str:
    if not (match := _CLOCK.fullmatch(text)):
        return ""
    gap, seconds, fraction, meridiem = match.groups()
    pattern = gap + ("%I:%M" if meridiem else "%H:%M")
    pattern += (":%S" if seconds else "") + (".%f" if fraction else "")
    return pattern + (meridiem[:-2] + "%p" if meridiem else "")
