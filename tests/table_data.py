"""Random columns and codec helpers for the tests of tables."""

import numpy as np
import pandas as pd

from backdrift.modalities.tables import fitting
from backdrift.settings import Settings

ROW_COUNT = 300
RNG = np.random.default_rng(0)
AMOUNTS = RNG.normal(100, 900, ROW_COUNT).round(2)
THOUSANDS = np.r_[RNG.integers(100, 999, 6), RNG.integers(1000, 90_000, ROW_COUNT - 6)]
TIMES = pd.Timestamp("2019-01-01") + pd.to_timedelta(RNG.integers(0, 2**21, ROW_COUNT), unit="min")
DAYS = TIMES.normalize()
BIRTHS = pd.Timestamp("1945-01-01") + pd.to_timedelta(RNG.integers(0, 20_000, ROW_COUNT), unit="D")
INDICES = RNG.integers(0, 60, ROW_COUNT)
UNIFORM_LONG = RNG.choice(9 * 10**6, ROW_COUNT, replace=False) + 10**6


def fit_codec(source, **settings):
    return fitting.fit_codec(source, Settings(min_count=1, **settings))


def reconstruct_frame(codec, dataset):
    return codec.decode(codec.encode(dataset.values))
