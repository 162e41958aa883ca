"""Count the samples that violate the rules of a table."""

import numpy as np

from backdrift.data.dataset import Values
from backdrift.evaluation.figures import Figure, Findings
from backdrift.modalities.tables.codec import TableCodec
from backdrift.modalities.tables.rules.discovery import discover_rules

MAX_RULES_IN_NOTE = 3


def check_rules(
    codec: TableCodec, samples: np.ndarray, real: np.ndarray, training: Values
) -> Findings:
    """Measure the violations of each rule, and of any.

    Args:
        samples: A Dataset's values, shape (rows, len(codec.modeled_columns)).
        real: The rows that give each figure's floor.
        training: The rows in which to discover rules, if the run has recorded none.
    """
    columns = codec.modeled_columns
    rules = discover_rules(columns, training[:]) if codec.rules is None else codec.rules
    any_sample_violation = np.zeros(len(samples), dtype=bool)
    any_real_violation = np.zeros(len(real), dtype=bool)
    figures = {}
    violated_rules = []
    for rule in rules:
        sample_violations = ~rule.is_satisfied(columns, samples)
        real_violations = ~rule.is_satisfied(columns, real)
        any_sample_violation |= sample_violations
        any_real_violation |= real_violations
        figures[f"rule_violations[{rule.describe()}]"] = Figure.from_mean(
            sample_violations, real_violations, "Fraction of rows that violate this rule."
        )
        if sample_violations.mean() > real_violations.mean():
            violated_rules.append(rule.describe())
    meaning = f"Fraction of rows that violate any of the {len(rules)} rules."
    total = Figure.from_mean(any_sample_violation, any_real_violation, meaning)
    note = (
        f"Rule violations: {total.value:.2%} of samples violate a rule of the real data, such as: "
        f"{'; '.join(violated_rules[:MAX_RULES_IN_NOTE])}."
    )
    return Findings({"rule_violations": total} | figures, [note] if violated_rules else [])
