import numpy as np
import pandas as pd
import pytest
import torch
from event_data import EVENT_SETTINGS, make_orders, make_purchases
from scipy.stats import norm

from backdrift.modalities.events import datasets
from backdrift.modalities.events.datasets import extract_examples, read_events
from backdrift.modalities.events.fitting import fit_codec
from backdrift.modalities.events.regression import MomentRegression
from backdrift.runtime.randomness import RandomStream
from backdrift.settings import Settings

ORDERS = make_orders()


@pytest.fixture(scope="module")
def codec():
    return fit_codec(ORDERS, Settings(**EVENT_SETTINGS))[0]


def create_examples(codec, frame):
    return extract_examples(codec, read_events(codec, frame)).values[:]


def test_static_columns_are_found(codec):
    assert set(codec.static_columns) == {"age", "region", "email"}


def test_examples_depend_on_neither_row_order_nor_chunks(codec, monkeypatch):
    frame = ORDERS.drop_duplicates(["customer", "time"], ignore_index=True)
    expected = create_examples(codec, frame)
    order = np.random.default_rng(0).permutation(len(frame))
    monkeypatch.setattr(datasets, "CHUNK_CELL_COUNT", 400)
    np.testing.assert_allclose(
        create_examples(codec, frame.take(order)), expected[order], atol=1e-9
    )


def test_example_ignores_the_cells_of_later_events(codec):
    frame = ORDERS.sort_values(["customer", "time"], ignore_index=True)
    is_last = ~frame.customer.duplicated(keep="last")
    changed = frame.copy()
    changed.loc[is_last, ["net", "total"]] += 5
    changed.loc[is_last, ["time", "shipped"]] += pd.Timedelta(days=7)
    original, result = (create_examples(codec, each) for each in (frame, changed))
    np.testing.assert_allclose(result[~is_last], original[~is_last], atol=1e-9)
    size = codec.summarizer.size
    np.testing.assert_allclose(result[:, -size:], original[:, -size:], atol=1e-9)


def test_second_event_probabilities_sum_to_one():
    """With a standard normal in the network's role, the costs must give a distribution of times."""
    days = np.random.default_rng(0).integers(0, 30, 400)
    frame = pd.DataFrame({"customer": np.arange(400) // 2, "time": days})
    codec, _ = fit_codec(frame, Settings(**EVENT_SETTINGS))
    later_days = np.arange(21, 30)
    times = np.column_stack([np.full_like(later_days, 20), later_days]).ravel()
    pairs = pd.DataFrame({"customer": np.arange(len(times)) // 2, "time": times})
    examples = create_examples(codec, pairs)[1::2].repeat(4000, axis=0)
    x = codec.encode(examples, RandomStream(0))
    log_densities = norm.logpdf(x[:, : codec.row_codec.number_count]).sum(1)
    weights = np.exp(log_densities - codec.compute_encoding_cost(examples, x).numpy())
    assert weights.reshape(len(later_days), -1).mean(1).sum() == pytest.approx(1, abs=0.03)


def test_sum_is_solved_for_a_term_if_the_time_is_its_total():
    frame = make_purchases(200).assign(time=lambda rows: rows.time.dt.day_of_year + 1000)
    frame["opened"] = frame.time - np.random.default_rng(0).choice([1, 2], len(frame))
    codec, _ = fit_codec(frame, Settings(**EVENT_SETTINGS))
    (derivation,) = codec.table.derivations
    assert derivation.rule.names == ("opened", "time")
    assert derivation.rule.weights == (1,)
    assert derivation.rule.remainders == (-2, -1)


def test_regression_recovers_a_linear_mean_and_scale():
    rng = np.random.default_rng(0)
    features = rng.uniform(-1, 1, (20_000, 1))
    targets = 0.5 - features + (0.8 + 0.3 * features) * rng.normal(size=features.shape)
    targets[::3] = np.nan
    moments = MomentRegression.fit(features, targets).predict_moments(torch.tensor([[-1.0], [1]]))
    np.testing.assert_allclose(torch.cat(moments, dim=1), [[1.5, 0.5], [-0.5, 1.1]], atol=0.04)
