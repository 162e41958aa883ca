"""The metrics and checks of a table."""

from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse

from backdrift.data.dataset import Values, sample_examples
from backdrift.data.tables.table_files import read_table
from backdrift.evaluation.evaluator import CheckInputs, Embeddings, Evaluator, HeldOutPairs, Metric
from backdrift.evaluation.figures import Findings, ReportPanel
from backdrift.modalities.tables.codec import TableCodec
from backdrift.modalities.tables.columns.types import CategoryColumn
from backdrift.modalities.tables.columns.values import read_values
from backdrift.modalities.tables.evaluation.leaks import check_leaks
from backdrift.modalities.tables.evaluation.membership import check_membership
from backdrift.modalities.tables.evaluation.posterior import check_number_columns
from backdrift.modalities.tables.evaluation.quality import compute_shape_error, compute_trend_error
from backdrift.modalities.tables.evaluation.utility import compute_utility
from backdrift.modalities.tables.evaluation.violations import check_rules
from backdrift.runtime.errors import require, require_choice

MAX_SHOWN_ROWS = 8
MAX_SHOWN_COLUMNS = 40
MAX_DENSE_DIMENSIONS = 2000
LOGISTIC_SCALE = 1.7
"""sigmoid(1.7 x) approximates the normal distribution function."""


class TableEvaluator(Evaluator):
    """Compares rows as a Dataset holds them.

    Args:
        target: The column to predict; by default, the last one with several categories.
    """

    default_sample_count = 5000
    shows_real_data = False  # The report is shared with the synthetic table.

    def __init__(self, codec: TableCodec, target: str | None) -> None:
        self.codec = codec
        self.number_count = codec.number_count
        self.names = [column.name for column in codec.modeled_columns]
        if target is not None:
            require_choice("column", target, self.names)
            require(len(self.names) > 1, f"`target={target!r}` is the only modeled column.")
        elif len(self.names) > 1:
            categories = (
                column for column in codec.modeled_columns if isinstance(column, CategoryColumn)
            )
            varied = [c.name for c in categories if len(c.present_values) > 1]
            target = varied[-1] if varied else None
        self.target = target
        self.settings = {} if target is None else {"target": target}

    def convert_samples(self, samples: pd.DataFrame) -> np.ndarray:
        return read_values(
            read_table(samples), self.codec.modeled_columns, self.codec.missing_markers
        )

    def create_metrics(self, training: Values) -> dict[str, Metric]:
        shape_error = partial(compute_shape_error, number_count=self.number_count)
        metrics = {"shape_error": Metric("Mean error of each column's distribution.", shape_error)}
        if len(self.names) > 1:
            trend_error = partial(compute_trend_error, number_count=self.number_count)
            metrics["trend_error"] = Metric(
                "Mean error of the column pairs that are related in real data.",
                partial(trend_error, related_only=True),
            )
            metrics["trend_error_all_pairs"] = Metric(
                "Mean error of all column pairs.", partial(trend_error, related_only=False)
            )
        if self.target is not None:
            index = self.names.index(self.target)
            metrics["r2" if index < self.number_count else "accuracy"] = Metric(
                f"Of boosted trees fitted to samples, on real {self.target}.",
                partial(compute_utility, number_count=self.number_count, target=index),
            )
        return metrics

    def embed_items(self, items: np.ndarray) -> Embeddings:
        """Return each number's rank, from 0 to 1, and each symbol as a one-hot vector."""
        x = self.codec.encode(items)
        ranks = x[:, : self.number_count].mul(LOGISTIC_SCALE).sigmoid()
        symbols = x[:, self.number_count :].long()
        one_hot = [
            0.5**0.5 * sparse.eye_array(size + 1, format="csr", dtype=np.float32)[column.numpy()]
            for size, column in zip(self.codec.category_counts, symbols.T, strict=True)
        ]
        embeddings = sparse.hstack([sparse.csr_array(ranks.numpy()), *one_hot], format="csr")
        return embeddings.toarray() if embeddings.shape[1] < MAX_DENSE_DIMENSIONS else embeddings

    def run_checks(self, inputs: CheckInputs) -> Findings:
        """Check for membership inference, leaked values and violated rules."""
        real = inputs.real
        items = inputs.sample_items
        findings = Findings()
        if inputs.closest_distance is not None:
            findings = Findings({"closest_record_distance": inputs.closest_distance})
            findings = findings.merge(check_membership(self, items, real))
        if real.training_source is not None:
            findings = findings.merge(check_leaks(self.codec, real.training_source, inputs.samples))
        test_rows = sample_examples(inputs.test_values, len(items))
        return findings.merge(check_rules(self.codec, items, test_rows, real.training))

    def check_conditions(self, pairs: HeldOutPairs) -> Findings:
        return check_number_columns(self.codec, pairs, self.convert_samples)

    def create_panel(self, items: np.ndarray) -> ReportPanel:
        cells = {
            c.name: c.format(v)
            for c, v in zip(self.codec.modeled_columns, items[:MAX_SHOWN_ROWS].T, strict=True)
        }
        header = [column.name for column in self.codec.columns if column.name in cells][
            :MAX_SHOWN_COLUMNS
        ]
        return ReportPanel(
            rows=np.array([cells[name] for name in header]).T.tolist(), header=header
        )
