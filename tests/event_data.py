"""Simulated event tables."""

import numpy as np
import pandas as pd

EVENT_SETTINGS = {"kind": "events", "time_column": "time", "entity_column": "customer"}
OPENING_HOUR = 9
CLOSING_HOUR = 17


def make_purchases(entity_count=60, seed=0):
    """Return dated purchases. A customer's plan is constant, and sets the gaps and the amounts."""
    rng = np.random.default_rng(seed)
    counts = rng.geometric(0.4, entity_count).clip(max=6)
    customers = np.arange(entity_count).repeat(counts)
    is_weekly = (rng.random(entity_count) < 0.5)[customers]
    gaps = pd.Series(np.where(is_weekly, 7, 30))
    days = rng.integers(0, 100, entity_count)[customers] + gaps.groupby(customers).cumsum() - gaps
    return pd.DataFrame(
        {
            "customer": [f"C{index:05}" for index in customers],
            "time": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, unit="D"),
            "plan": np.where(is_weekly, "weekly", "monthly"),
            "amount": (np.where(is_weekly, 10, 40) + rng.normal(size=len(customers))).round(2),
        }
    )


def make_orders(entity_count=150, seed=0):
    """Return orders on business days in opening hours, with ties, sums and several identifiers."""
    rng = np.random.default_rng(seed)
    counts = rng.geometric(0.25, entity_count).clip(max=8)
    customers = np.arange(entity_count).repeat(counts)
    size = len(customers)
    day_indices = rng.integers(0, 120, size)
    minutes = rng.integers(OPENING_HOUR * 60, CLOSING_HOUR * 60, size)
    for index in np.flatnonzero(rng.random(size) < 0.3):
        day_indices[index] = day_indices[index - 1]
        minutes[index] = rng.choice([minutes[index - 1], minutes[index]])
    times = pd.bdate_range("2024-01-01", periods=120)[day_indices]
    times += pd.to_timedelta(minutes, unit="min")
    ages = np.where(rng.random(entity_count) < 0.2, np.nan, rng.integers(18, 80, entity_count))
    net = rng.lognormal(3, 0.5, size).round(2)
    tax = rng.lognormal(1, 0.5, size).round(2)
    return pd.DataFrame(
        {
            "order_id": [f"ORD-{number}" for number in rng.permutation(size) * 7 + 100_000],
            "customer": customers * 3 + 5000,
            "email": [f"user{index * 7919}@example.com" for index in customers],
            "time": times,
            "shipped": times + pd.to_timedelta(rng.integers(30, 600, size), unit="min"),
            "region": rng.choice(["north", "south", "east"], entity_count)[customers],
            "age": ages[customers],
            "channel": rng.choice(["web", "shop"], size),
            "net": net,
            "tax": tax,
            "total": (net + tax).round(2),
        }
    )
