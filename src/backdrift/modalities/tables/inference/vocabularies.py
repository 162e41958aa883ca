"""Recognize public categories, which describe no person however their rows repeat."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

MIN_KNOWN_FRACTION = 0.8
MAX_CHECKED_VALUES = 1000

_MONTH = (
    r"jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    r"|oct(ober)?|(nov|dec)(ember)?"
)
_WEEKDAY = r"(mon|fri|sun)(day)?|tue(s|sday)?|wed(nesday)?|thu(rs?|rsday)?|sat(urday)?"
_YEAR = r"(18|19|20)\d\d"
_PERIOD = rf"({_MONTH}|q[1-4]|h[12]|fy)"
_CALENDAR_VALUE = re.compile(
    rf"{_WEEKDAY}|{_PERIOD}( ?({_YEAR}|\d\d))?|{_YEAR} ?{_PERIOD}|(fy ?)?{_YEAR} ({_YEAR}|\d\d)"
)
_COUNTRY_ALIASES = (
    "Cabo Verde, Czechia, Great Britain, England, Ivory Coast, North Korea, Russian Federation, "
    "Scotland, South Korea, Timor-Leste, Türkiye, UAE, United Kingdom, United States of America, "
    "USA, Viet Nam, Wales"
)
_PUBLIC_HEADER = re.compile(
    r"\b(product|item|sku|brand|category|department|occupation|education|diagnosis|language"
    r"|country|region|state|province|county|city|capital|borough|zone|station|store|currency"
    r"|month|quarter|year|season|price)( (name|code|id|type|title|usd|eur|gbp))?$"
)


def has_public_header(header_words: str) -> bool:
    """Return whether `ColumnProfile.header_words` names a product, location, period or price."""
    return bool(_PUBLIC_HEADER.search(header_words))


def are_calendar_values(texts: Sequence[str]) -> bool:
    """Return whether the distinct `texts` are months, weekdays, quarters or year ranges."""
    return _is_mostly_true([bool(_CALENDAR_VALUE.fullmatch(t)) for t in _normalize_texts(texts)])


def is_public_vocabulary(texts: Sequence[str]) -> bool:
    """Return whether the distinct `texts` are calendar values, countries or their ISO codes."""
    is_country = [text in _load_countries() for text in _normalize_texts(texts)]
    return _is_mostly_true(is_country) or are_calendar_values(texts)


def _is_mostly_true(flags: Sequence[bool]) -> bool:
    return sum(flags) >= max(1, MIN_KNOWN_FRACTION * len(flags))


def _normalize_texts(texts: Sequence[str]) -> list[str]:
    """Return lower-case words without accents or punctuation, for the first `texts`."""
    decomposed = (unicodedata.normalize("NFKD", text) for text in texts[:MAX_CHECKED_VALUES])
    plain = (re.sub(r"[\u0300-\u036f]", "", text).replace("&", " and ") for text in decomposed)
    return [" ".join(re.findall(r"[^\W_]+", text.lower())) for text in plain]


@cache
def _load_countries() -> frozenset[str]:
    """Return the normalized names and two-letter codes of the time zone database's countries."""
    text = files("tzdata").joinpath("zoneinfo", "iso3166.tab").read_text(encoding="utf-8")
    names = _COUNTRY_ALIASES.split(", ")
    for line in text.splitlines():
        if not line.startswith("#"):
            names += re.split(r"[\t()]", line)  # "Myanmar (Burma)" gives both names.
    return frozenset(_normalize_texts(names)) - {""}
