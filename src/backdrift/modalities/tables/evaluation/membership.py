"""Measure whether samples reveal which examples were in the training data."""

import math

import numpy as np
from scipy.stats import mannwhitneyu

from backdrift.data.dataset import Values, sample_examples
from backdrift.evaluation.evaluator import Evaluator, RealData
from backdrift.evaluation.figures import Figure, Findings
from backdrift.evaluation.memorization import find_nearest

DISTANCE_DECIMALS = 3
"""Distances are float32 differences of squares, so equal ones differ in later decimals."""
MIN_EXCESS_AUC = 0.05
MIN_EXCESS_STDERRS = 3


def check_membership(evaluator: Evaluator, samples: np.ndarray, real: RealData) -> Findings:
    """Return the AUC of telling training from held-out rows by their distance to `samples`."""

    def compute_distances(values: Values) -> np.ndarray:
        queries = evaluator.embed_items(sample_examples(values, evaluator.default_sample_count))
        return find_nearest(evaluator, queries, samples)[0].round(DISTANCE_DECIMALS)

    members = compute_distances(real.training)
    nonmembers = compute_distances(real.held_out)
    pair_count = len(members) * len(nonmembers)
    row_count = len(members) + len(nonmembers)
    auc = float(mannwhitneyu(nonmembers, members, method="asymptotic").statistic / pair_count)
    stderr = math.sqrt((row_count + 1) / (12 * pair_count))  # Under the null hypothesis.
    meaning = "AUC of telling training rows from held-out ones by their distance to the samples."
    figures = {"membership_auc": Figure(auc, stderr, 0.5, None, row_count, meaning)}
    note = f"Membership: the samples reveal which rows were in the training data (AUC {auc:.2f})."
    is_revealing = auc > 0.5 + MIN_EXCESS_AUC + MIN_EXCESS_STDERRS * stderr
    return Findings(figures, [note] if is_revealing else [])
