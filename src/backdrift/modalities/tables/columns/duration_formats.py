"""Parse and format the durations of a column."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

_DURATION = re.compile(r"-?\d+ days?,? \+?\d\d?:\d\d:\d\d(\.\d+)?|\d+:\d\d:\d\d")


@dataclass(frozen=True)
class DurationFormat:
    """Durations in seconds, written as pandas writes them or else as hours:minutes:seconds."""

    has_days: bool = True
    hour_digits: int = 2

    @classmethod
    def infer(cls, texts: Sequence[str]) -> Self | None:
        """Return the format that all `texts` have, if they are durations."""
        if not all(map(_DURATION.fullmatch, texts)):
            return None
        if any("day" in text for text in texts):
            return cls()
        return cls(False, min(2, *(text.index(":") for text in texts)))

    def parse(self, texts: Sequence[str]) -> np.ndarray:
        """Return float64 seconds, with NaN for any text in another format."""
        durations = [text if _DURATION.fullmatch(text) else None for text in texts]
        return np.asarray(pd.to_timedelta(durations, errors="coerce").total_seconds())

    def format(self, values: np.ndarray) -> list[str]:
        """Return the text of each finite number of seconds."""
        if self.has_days:
            return list(map(str, pd.to_timedelta(np.round(values * 1e6), unit="us")))
        return [
            f"{seconds // 3600:0{self.hour_digits}}:{seconds // 60 % 60:02}:{seconds % 60:02}"
            for seconds in map(round, values.tolist())
        ]
