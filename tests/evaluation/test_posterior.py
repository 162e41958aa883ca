"""The posterior check, on exact and on deliberately wrong Gaussian posteriors."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from backdrift.evaluation import posterior
from backdrift.evaluation.posterior import check_posterior
from backdrift.runtime.errors import InputError

NAMES = ["mass", "radius", "age"]
POSTERIOR_STD = 0.6


@pytest.fixture(scope="class")
def without_charts():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("plot_corner", "plot_coverage", "plot_rank_histograms"):
            patch.setattr(posterior, name, lambda *_: "")
        yield


def simulate_pairs(seed=0, pair_count=400, draw_count=50, *, shift=0, width=1, correlation=0):
    """Return standard normal true values, and draws that by default follow the exact posterior."""
    rng = np.random.default_rng(seed)
    means = rng.normal(0, np.sqrt(1 - POSTERIOR_STD**2), (pair_count, 3))
    truth = rng.normal(means, POSTERIOR_STD)
    covariance = np.where(np.eye(3), 1, correlation)
    noise = rng.multivariate_normal(np.zeros(3), covariance, (pair_count, draw_count))
    return truth, means[:, None] + POSTERIOR_STD * (np.array(shift) + np.array(width) * noise)


@pytest.mark.usefixtures("without_charts")
class TestStatistics:
    @pytest.mark.parametrize("width", [0.5, 1, 2])
    def test_figures_match_their_closed_forms(self, width):
        figures = check_posterior(*simulate_pairs(0, 2000, 200, width=width), NAMES).figures
        interval = 2 * stats.norm.cdf(width * stats.norm.ppf(0.95)) - 1
        joint = stats.chi2.cdf(width**2 * stats.chi2.ppf(0.9, 3), 3)
        contraction = 1 - (width * POSTERIOR_STD) ** 2
        assert figures["90% interval coverage"].value == pytest.approx(interval, abs=0.02)
        assert figures["90% joint coverage"].value == pytest.approx(joint, abs=0.03)
        assert figures["posterior contraction"].value == pytest.approx(contraction, abs=0.05)

    @pytest.mark.parametrize(("pair_count", "draw_count"), [(5, 3), (100, 20)])
    @pytest.mark.parametrize("decimals", [0, 8])
    def test_exact_posterior_rarely_gets_a_warning(self, pair_count, draw_count, decimals):
        warning_count = 0
        for seed in range(150):
            truth, draws = simulate_pairs(seed, pair_count, draw_count)
            findings = check_posterior(truth.round(decimals), draws.round(decimals), NAMES)
            warning_count += bool(findings.warnings)
        assert warning_count <= stats.binom.isf(0.005, 150, posterior.FALSE_ALARM_RATE)

    @pytest.mark.parametrize(
        ("fault", "expected"),
        [
            ({"width": [1, 0.7, 1]}, "overconfident: its intervals are too narrow for 'radius'."),
            ({"width": [1.5, 1, 1]}, "underconfident: its intervals are too wide for 'mass'."),
            ({"shift": [0, 0, 0.4]}, "biased: its draws are too high for 'age'."),
            ({"shift": [-2, 0, -2]}, "biased: its draws are too low for 'mass', 'age'."),
            ({"correlation": 0.7}, "its correlations make it overconfident."),
        ],
    )
    def test_warning_names_the_fault(self, fault, expected):
        (warning,) = check_posterior(*simulate_pairs(**fault), NAMES).warnings
        assert warning.endswith(expected)

    def test_negligible_error_gets_no_warning_from_many_pairs(self):
        assert not check_posterior(*simulate_pairs(0, 30_000, 10, shift=0.05), NAMES).warnings

    def test_prior_is_calibrated_without_contraction(self):
        rng = np.random.default_rng(0)
        findings = check_posterior(rng.normal(size=(500, 3)), rng.normal(size=(500, 50, 3)), NAMES)
        assert not findings.warnings
        assert findings.figures["posterior contraction"].value == pytest.approx(0, abs=0.1)

    @settings(max_examples=10)
    @given(st.floats(1e-6, 1e6), st.floats(-100, 100))
    def test_figures_do_not_depend_on_units(self, scale, offset):
        pairs = simulate_pairs(pair_count=50, draw_count=39)  # No rank straddles a level.
        converted = [(values + offset) * [scale, 1, 1] for values in pairs]
        actual = check_posterior(*converted, NAMES).figures
        for name, expected in check_posterior(*pairs, NAMES).figures.items():
            assert actual[name].value == pytest.approx(expected.value)

    def test_invalid_input_is_rejected(self):
        truth, draws = simulate_pairs(pair_count=4)
        with pytest.raises(InputError, match=r"not \(3, 3\) and \(4, 50, 3\)"):
            check_posterior(truth[:3], draws, NAMES)
        with pytest.raises(InputError, match="two draws"):
            check_posterior(truth, draws[:, :1], NAMES)
        with pytest.raises(InputError, match="NaN"):
            check_posterior(truth * np.nan, draws, NAMES)


def test_charts_take_any_name_and_a_constant_dimension():
    truth, draws = simulate_pairs(pair_count=20)
    truth[:, 0] = 0.1
    draws[..., 0] = 0.1
    findings = check_posterior(truth, draws, [r"$\frac{$", "質量", "a\n" * 500])
    assert not findings.warnings
    assert len(findings.panels) == 3
    assert all(panel.picture.startswith("data:image/png") for panel in findings.panels.values())


def test_many_dimensions_give_a_short_warning_and_the_corner_plot_is_optional():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(50, 300))
    draws = rng.normal(3, size=(50, 10, 300))
    findings = check_posterior(truth, draws, list(map(str, range(300))), shows_real_data=False)
    assert findings.warnings[0].endswith("'4' and 295 more.")
    assert len(findings.panels) == 2
