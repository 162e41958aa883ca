"""Keep users' text from acting as terminal commands."""

import re

# C0 and C1 controls except tab and newline, bidirectional overrides, and undecodable path bytes.
_CONTROL_CHARACTER = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def escape_control_characters(text: str) -> str:
    """Return `text` with Python escapes for the characters that a terminal would act on."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)
