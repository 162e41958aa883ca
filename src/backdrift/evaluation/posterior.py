"""Check draws from a conditional model against the true values of held-out pairs.

Under the exact posterior a true value is one more draw, so its rank among the draws is uniform
(Talts et al. 2018, "Validating Bayesian inference algorithms with simulation-based calibration").
"""

import math
import zlib
from collections.abc import Sequence
from itertools import compress

import numpy as np
lazy from scipy import stats

from backdrift.evaluation.figures import Figure, Findings, ReportPanel
from backdrift.evaluation.posterior_charts import plot_corner, plot_coverage, plot_rank_histograms
from backdrift.runtime.errors import require

COVERAGE_LEVELS = (0.5, 0.9)
FALSE_ALARM_RATE = 0.01
"""The most often that an exact posterior gets any warning."""

MIN_RANK_ERROR = 0.03
"""Smaller errors get no warning. It equals a shift of 0.1 standard deviations, or 10% in width."""

MIN_DRAWS_PER_DIMENSION = 4
"""With fewer, the joint test ignores correlations, which it could not estimate."""

CORRELATION_RIDGE = 1e-6
MAX_LISTED_NAMES = 5


def check_posterior(
    truth: np.ndarray, draws: np.ndarray, names: Sequence[str], *, shows_real_data: bool = True
) -> Findings:
    """Measure whether posteriors are calibrated, and how much narrower they are than the prior.

    Args:
        truth: The true values of independent held-out pairs, shape (pairs, dimensions).
        draws: Samples given each pair's condition, shape (pairs, draws, dimensions).
        names: Of the dimensions.
        shows_real_data: Whether to include the corner plot, which marks one true value.

    Raises:
        InputError: If the shapes disagree, or a value is not finite.
    """
    truth = np.asarray(truth, dtype=np.float64)
    draws = np.asarray(draws, dtype=np.float64)
    _validate_inputs(truth, draws, names)
    # One fixed jitter would tilt the ranks of all tied data in the same direction.
    rng = np.random.default_rng(zlib.crc32(truth.tobytes()))
    pooled = np.concatenate([truth[:, None], draws], axis=1)
    ranks = _compute_ranks(pooled, rng)
    # The smallest central interval, or ellipsoid, that holds the truth has this probability.
    levels = np.abs(2 * ranks - 1)
    joint_levels = _compute_ranks(_compute_squared_distances(pooled), rng)
    panels = {
        "Posterior coverage": ReportPanel(plot_coverage(levels, joint_levels)),
        "Rank of the true value among the draws": ReportPanel(plot_rank_histograms(ranks, names)),
    }
    if shows_real_data:
        corner = plot_corner(truth[0], draws[0], names)
        panels["One posterior, with the true value in red"] = ReportPanel(corner)
    return Findings(
        _measure_coverage(levels, joint_levels) | _measure_contraction(truth, draws),
        _list_warnings(ranks, levels, joint_levels, names),
        panels=panels,
    )


def _validate_inputs(truth: np.ndarray, draws: np.ndarray, names: Sequence[str]) -> None:
    require(
        draws.ndim == 3 and truth.shape == draws.shape[::2] == (len(draws), len(names)),
        f"For {len(names)} `names`, `truth` must have shape (pairs, {len(names)}) and `draws` "
        f"(pairs, draws, {len(names)}), not {truth.shape} and {draws.shape}.",
    )
    require(
        truth.size and draws.shape[1] >= 2,
        f"`draws` has shape {draws.shape}, but needs a pair, two draws and a dimension.",
    )
    require(
        np.isfinite(truth).all() and np.isfinite(draws).all(),
        "`truth` and `draws` must not hold NaN or infinity.",
    )


def _compute_ranks(pooled: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the rank of index 0 on axis 1, as a fraction. Jitter makes it uniform despite ties."""
    below_count = (pooled < pooled[:, :1]).sum(1)
    tie_count = (pooled == pooled[:, :1]).sum(1)
    ranks: np.ndarray = (below_count + tie_count * rng.random(tie_count.shape)) / pooled.shape[1]
    return ranks


def _compute_squared_distances(pooled: np.ndarray) -> np.ndarray:
    """Return each point's squared Mahalanobis distance from its pair's mean: (pairs, points).

    The moments include the truth, which thus stays exchangeable with the draws.
    """
    _, point_count, dimension_count = pooled.shape
    offsets = pooled - pooled.mean(1, keepdims=True)
    deviations = offsets.std(1, keepdims=True)
    scores = offsets / np.where(deviations > 0, deviations, 1)
    weighted = scores
    if point_count >= MIN_DRAWS_PER_DIMENSION * dimension_count:
        correlations = scores.mT @ scores / point_count
        weighted = scores @ np.linalg.inv(
            correlations + CORRELATION_RIDGE * np.eye(dimension_count)
        )
    distances: np.ndarray = (weighted * scores).sum(2)
    # Equal points must stay tied, whatever the rounding of the matrix product.
    return np.where((pooled == pooled[:, :1]).all(2), distances[:, :1], distances)


def _measure_coverage(levels: np.ndarray, joint_levels: np.ndarray) -> dict[str, Figure]:
    figures = {}
    for level in COVERAGE_LEVELS:
        figures[f"{level:.0%} interval coverage"] = Figure.from_mean(
            (levels <= level).mean(1),
            level,
            f"How often the central {level:.0%} of the draws holds the true value. Less is "
            "overconfident.",
        )
        figures[f"{level:.0%} joint coverage"] = Figure.from_mean(
            joint_levels <= level,
            level,
            f"How often the ellipsoid around {level:.0%} of the draws holds all the true values.",
        )
    return figures


def _measure_contraction(truth: np.ndarray, draws: np.ndarray) -> dict[str, Figure]:
    """Return 1 - Var(posterior) / Var(prior), averaged over the dimensions that vary."""
    is_varying = np.ptp(truth, axis=0) > 0
    if not is_varying.any():
        return {}
    ratios = draws.var(1, ddof=1)[:, is_varying] / truth.var(0, ddof=1)[is_varying]
    contractions = 1 - ratios.mean(1)
    figure = Figure.from_mean(
        contractions,
        None,
        "The fraction of the prior's variance that the condition removes. At 0, the draws "
        "may be calibrated and still ignore the condition.",
    )
    return {"posterior contraction": figure}


def _list_warnings(
    ranks: np.ndarray, levels: np.ndarray, joint_levels: np.ndarray, names: Sequence[str]
) -> list[str]:
    """Test each dimension's location and width, then the joint shape, with Bonferroni's bound."""
    significance = FALSE_ALARM_RATE / (2 * len(names) + 1)
    # A uniform variable has mean 1/2 and variance 1/12.
    critical_error = stats.norm.isf(significance / 2) / math.sqrt(12 * len(ranks))
    threshold = max(critical_error, MIN_RANK_ERROR)
    location_errors = ranks.mean(0) - 0.5
    # A shift also moves the truth into the tails, which says nothing of the width.
    width_errors = np.where(np.abs(location_errors) > threshold, 0, levels.mean(0) - 0.5)
    faults = {
        "biased: its draws are too low": location_errors > threshold,
        "biased: its draws are too high": location_errors < -threshold,
        "overconfident: its intervals are too narrow": width_errors > threshold,
        "underconfident: its intervals are too wide": width_errors < -threshold,
    }
    warnings = [
        f"The posterior cannot be trusted. It is {fault} for {_join_names(names, is_faulty)}."
        for fault, is_faulty in faults.items()
        if is_faulty.any()
    ]
    joint_test = stats.kstest(joint_levels, "uniform")
    if not warnings and joint_test.pvalue < significance and joint_test.statistic > MIN_RANK_ERROR:
        fault = "underconfident" if joint_test.statistic_sign > 0 else "overconfident"
        warnings.append(
            "The joint posterior cannot be trusted, although no single dimension fails: its "
            f"shape or its correlations make it {fault}."
        )
    return warnings


def _join_names(names: Sequence[str], is_selected: np.ndarray) -> str:
    selected = [repr(str(name)) for name in compress(names, is_selected)]
    listed = ", ".join(selected[:MAX_LISTED_NAMES])
    omitted_count = len(selected) - MAX_LISTED_NAMES
    return f"{listed} and {omitted_count:,} more" if omitted_count > 0 else listed
