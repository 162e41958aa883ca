"""Small simulated series."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter

import backdrift

SMALL_NETWORK = {"width": 16, "depth": 2, "denoiser_width": 16}


def simulate_noise(count, persistence=0.7, seed=0):
    return lfilter([1], [1, -persistence], np.random.default_rng(seed).normal(size=count))


def make_series(count=200, frequency="D", start="2021-01-04", **options):
    times = pd.date_range(start, periods=count, freq=frequency, **options)
    return pd.DataFrame({"date": times, "load": (20 + simulate_noise(count)).round(2)})


def make_stores(store_count=8, day_count=60):
    """Return counts with zeros, a state, a promotion that is known in advance, and a region."""
    rng = np.random.default_rng(0)
    frames = []
    for index in range(store_count):
        length = day_count - 2 * index
        promotion = rng.random(length) < 0.3
        frame = pd.DataFrame({"store": f"shop-{index}", "date": make_series(length).date})
        frame["sales"] = rng.poisson(1 + index + 10 * promotion) * (rng.random(length) < 0.8)
        frame["weather"] = np.where(simulate_noise(length, 0.9, index) > 0, "dry", "wet")
        frames.append(frame.assign(promotion=promotion.astype(int), region="ab"[index % 2]))
    return pd.concat(frames, ignore_index=True)


def train_series(data, out=None, **options):
    """By default take one tiny step, which leaves the linear model."""
    defaults = {"time_column": "date", "steps": 1, "batch_size": 8, "network_size": SMALL_NETWORK}
    return backdrift.train(data, out, **defaults | options)
