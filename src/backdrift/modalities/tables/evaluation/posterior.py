"""Compare draws for held-out conditions with the numbers that those conditions came with."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from backdrift.evaluation.evaluator import HeldOutPairs
from backdrift.evaluation.figures import Findings
from backdrift.evaluation.posterior import check_posterior
from backdrift.modalities.tables.codec import TableCodec

MAX_COLUMNS = 256
MAX_PAIRS = 250
DRAW_COUNT = 99


def check_number_columns(
    codec: TableCodec, pairs: HeldOutPairs, convert_samples: Callable[[pd.DataFrame], np.ndarray]
) -> Findings:
    """Test the posterior of the numbers that are never missing. No panel shows a real row."""
    examples = pairs.select_evenly(MAX_PAIRS)
    truth = examples.values[:]
    indices = [
        index
        for index, column in enumerate(codec.number_columns)
        if column.missing_text is None and np.isfinite(truth[:, index]).all()
    ][:MAX_COLUMNS]
    if not indices:
        return Findings()
    draws = convert_samples(pairs.draw(examples, DRAW_COUNT))[:, indices]
    return check_posterior(
        truth[:, indices],
        draws.reshape(len(truth), DRAW_COUNT, len(indices)),
        [codec.number_columns[index].name for index in indices],
        shows_real_data=False,
    )
