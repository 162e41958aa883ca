"""The distribution function of a number column."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from backdrift.modalities.tables.columns.marginal import Marginal


@given(
    st.lists(st.tuples(st.integers(-30, 30), st.integers(0, 20)), min_size=1, max_size=200),
    st.sampled_from([1, 0.1, np.pi]),
)
def test_marginal_bin_probabilities_sum_to_one(pairs, scale):
    values, subjects = np.array(pairs).T
    marginal = Marginal.fit(values * scale, subjects, 5)
    assert (marginal.cdf.diff() > 0).all() and 0 < marginal.cdf[-1] < 1
    assert (values * scale).min() - 1e-9 <= marginal.low <= marginal.high
    edges = marginal.edges.numpy()
    below, within = marginal.locate_bins(edges[:-1] / 2 + edges[1:] / 2)
    np.testing.assert_allclose(np.r_[below, 1], np.r_[0, within.cumsum()], atol=1e-12)


def test_rare_number_between_spikes_is_as_likely_as_an_absent_one():
    values = np.r_[np.repeat([0, 2, 4, 6, 7], 100), np.full(20, 3)].astype(float)
    subjects = np.r_[np.arange(500), np.full(20, 500)]
    probabilities = Marginal.fit(values, subjects, 5).locate_cells(np.array([1.0, 3, 5, 2]))[1]
    assert probabilities[:3] == pytest.approx(probabilities[0])
    assert probabilities[3] == pytest.approx(100 / 520, abs=0.001)


@given(st.lists(st.integers(-50, 50), min_size=1, max_size=200))
def test_marginal_cell_probabilities_sum_to_one(values):
    marginal = Marginal.fit(np.array(values) / 10)
    grid = marginal.low + marginal.step * np.arange(-20_000, 20_000)
    assert marginal.locate_cells(grid)[1].sum() == pytest.approx(1, abs=1e-3)


def test_marginal_keeps_point_masses_and_smooths_unique_values():
    rng = np.random.default_rng(0)
    values = np.r_[np.zeros(900), rng.lognormal(10, 1, 100).round(2)]
    drawn = Marginal.fit(values).compute_quantiles(rng.uniform(0.001, 0.999, 20_000))
    assert (drawn == 0).mean() == pytest.approx(0.9, abs=0.01)
    assert np.isin(drawn[drawn > 0], values).mean() < 0.01
