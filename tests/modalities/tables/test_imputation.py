"""The best estimates of `fill`, which take one network call."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import backdrift
from backdrift.mixed import ESTIMATE_TIME, NORMAL_GRID, TableDiffusion
from backdrift.modalities.tables.columns.types import CategoryColumn
from backdrift.modalities.tables.tasks.imputation import _choose_category


@pytest.fixture(scope="module")
def model_and_table():
    """Return a model of a skewed number whose mean depends on a category, and its table."""
    rng = np.random.default_rng(0)
    is_large = rng.random(900) < 0.5
    table = pd.DataFrame(
        {
            "size": np.where(is_large, "large", "small"),
            "weight": (rng.exponential(10, 900) + 40 * is_large).round(2),
            "noise": rng.normal(size=900).round(2),
        }
    )
    incomplete = table.mask(rng.random(table.shape) < 0.2)
    return backdrift.train(incomplete, steps=150, min_count=1), incomplete


def test_number_gets_conditional_mean_and_not_median(model_and_table):
    model, incomplete = model_and_table
    filled = model.fill(incomplete.assign(weight=np.nan))
    means = filled.groupby(incomplete["size"]).weight.mean()
    np.testing.assert_allclose(means, incomplete.groupby("size").weight.mean(), atol=1.5)


def test_category_follows_number(model_and_table):
    model, _ = model_and_table
    rows = pd.DataFrame({"size": [None, None], "weight": [5.0, 60.0], "noise": [0.0, np.nan]})
    assert model.fill(rows)["size"].tolist() == ["small", "large"]


def test_estimates_do_not_depend_on_seed(model_and_table):
    model, incomplete = model_and_table
    pd.testing.assert_frame_equal(model.fill(incomplete, seed=0), model.fill(incomplete, seed=1))


def test_process_without_quantiles_averages_draws(model_and_table):
    model, _ = model_and_table
    process = TableDiffusion(model.codec.number_count, model.codec.category_counts)
    sampling_model = backdrift.Model(replace(model.config, process=process), model.network)
    rows = pd.DataFrame({"size": ["small", "large"], "weight": np.nan, "noise": 0.0})
    np.testing.assert_allclose(sampling_model.fill(rows, seed=0).weight, [10, 50], atol=6)


def test_missing_cells_are_neither_inputs_nor_targets():
    process = TableDiffusion(1, (3, 2), NORMAL_GRID[None], (0,), (0,))
    output = torch.ones(64, 6, requires_grad=True)

    def network(x, time, observed):
        if time[0] != ESTIMATE_TIME:
            return torch.zeros(len(x), 6)
        assert not observed.any()
        assert (x == torch.tensor([0, process.mask, process.mask])).all()
        return output

    process.loss(network, torch.tensor([[0.7, 0, 1]]).expand(64, -1), seed=0).backward()
    assert not output.grad.any()


@pytest.mark.parametrize(
    ("dtype", "probabilities", "expected"),
    [
        ("int64", [0.4, 0.25, 0.35], "2"),
        ("int64", [0.5, 0.01, 0.49], "1"),
        ("str", [0.4, 0.25, 0.35], "1"),
    ],
)
def test_numeric_category_gets_probable_value_nearest_to_mean(dtype, probabilities, expected):
    column = CategoryColumn("grade", dtype, None, ("1", "2", "3"))
    assert column.values[_choose_category(column, np.array([probabilities]))[0]] == expected


def test_placeholder_is_not_an_estimate():
    column = CategoryColumn("city", "str", None, ("Oslo", "Rome", "rare"), placeholder_index=2)
    assert _choose_category(column, np.array([[0.1, 0.2, 0.7]])).tolist() == [1]
