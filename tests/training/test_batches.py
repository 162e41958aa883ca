from itertools import islice

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from backdrift.data.arrays.layout import Layout
from backdrift.data.conditions import ConditionCodec
from backdrift.data.dataset import Dataset
from backdrift.modalities.arrays.scaled_arrays import ScaledArrayCodec
from backdrift.run_config import Recipe
from backdrift.training.batches import BatchLoader


@given(st.integers(1, 9), st.integers(0, 20), st.integers(1, 40))
def test_each_epoch_holds_every_example_once_wherever_a_run_resumes(size, more, resumed):
    total, values = size + more, np.arange(size + more, dtype=np.uint8)[:, None]
    codec = ScaledArrayCodec.from_range(Layout.from_values(values), 0, 255)

    def seen(first):
        batches = BatchLoader(
            codec, ConditionCodec(), Dataset(values), Recipe(size, 0), 0, torch.device("cpu")
        )
        steps = islice(batches.iterate_steps(first, [range(size)]), 61 - first)
        return codec.decode(torch.cat([part.x for (part,) in steps])).ravel()

    whole = seen(1)
    epochs = whole[: len(whole) // total * total].reshape(-1, total)
    assert (np.sort(epochs) == np.arange(total)).all()
    assert seen(resumed).tolist() == whole[(resumed - 1) * size :].tolist()
