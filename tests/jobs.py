"""Small training jobs, one for each default objective."""

import signal

import numpy as np
import pandas as pd
from event_data import EVENT_SETTINGS, make_purchases
from series_data import make_stores
from toys import SMALL_TRANSFORMER, SMALL_UNET, make_shaded_images, make_vectors

import backdrift
from backdrift.training.train_state import TrainState

LINES = ["ab" * count + "c" * suffix for count in (1, 2, 3, 9) for suffix in range(10)]
TABLE = pd.DataFrame(make_vectors(99)).assign(kind=list("abc") * 33)
TABLE.iloc[::9, 0] = np.nan
IMAGES = make_shaded_images(64, (8, 8, 3))[0]
UNET = {"network_size": SMALL_UNET}
TRANSFORMER = {"network_size": SMALL_TRANSFORMER}

JOBS = {
    "images": (
        IMAGES,
        {"labels": make_shaded_images(64)[1], "flip": True, **UNET},
    ),
    "lean-images": (make_shaded_images(64, (16, 16))[0], {}),
    "binary-images": (make_shaded_images(64)[0] % 2 * 255, UNET),
    "image-pairs": (IMAGES, {"condition": IMAGES[:, ::2, ::2], "size": 4, "flip": True, **UNET}),
    "prompts": (
        IMAGES,
        {"condition": {"text": ["a cat", "dog"] * 32, "kind": ["a", ""] * 32}, **UNET},
    ),
    "vectors": (make_vectors(), {}),
    "ordinal-images": (make_shaded_images()[0] // 32, {"process": "ordinal", **UNET}),
    "absorbing": (LINES, {"labels": np.arange(40) % 2, **TRANSFORMER}),
    "autoregressive": (LINES, {"process": "autoregressive", **TRANSFORMER}),
    "pairs": (
        pd.DataFrame({"prompt": LINES[::-1], "response": LINES, "size": np.arange(40) / 7}),
        {"column": "response", "condition_columns": ["prompt", "size"], **TRANSFORMER},
    ),
    "uniform": (LINES, {"process": "uniform", **TRANSFORMER}),
    "table": (TABLE, {}),
    "series": (
        make_stores(),
        {
            "time_column": "date",
            "entity_column": "store",
            "condition_columns": ["promotion"],
            "window": 10,
            "network_size": {"dropout": 0.0},  # Its noise differs between devices.
        },
    ),
    "events": (make_purchases(), EVENT_SETTINGS),
}


def train_job(name, out=None, **options):
    data, settings = JOBS[name]
    defaults = {"batch_size": 8, "precision": "float32", "device": "cpu"}
    return backdrift.train(data, out, **defaults | settings | options)


def patch_before_step(monkeypatch, action):
    """Call `action(step, batch)` before each step, and train on any batch that it returns."""
    run_step = TrainState.run_step

    def run_changed_step(self, batches, step, progress):
        return run_step(self, [action(step, batch) or batch for batch in batches], step, progress)

    monkeypatch.setattr(TrainState, "run_step", run_changed_step)


def interrupt_step_5(step, batch):
    if step == 5:
        signal.raise_signal(signal.SIGINT)
