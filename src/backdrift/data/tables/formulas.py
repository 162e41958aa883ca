"""Escape the cells that a spreadsheet would run as formulas."""

import re

CURRENCY_SYMBOL = "[$¢-¥֏؋৳฿៛₠-⃀]"
_SIGNED_NUMBER = re.compile(
    rf"[-+]?([A-Z]{{0,3}}{CURRENCY_SYMBOL})?[\d.,' \u00a0\u202f]*([eE][-+]?\d+)?"
    rf"([%‰]|{CURRENCY_SYMBOL}|(?<=\d\s)[^\W\d_]{{1,6}}\.?)?"
)


def escape_formula(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would run as a formula."""
    is_formula = cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula and not _SIGNED_NUMBER.fullmatch(cell) else cell


def unescape_formula(cell: str) -> str:
    """Invert `escape_formula`."""
    return cell[1:] if cell.startswith("'") and escape_formula(cell[1:]) == cell else cell
