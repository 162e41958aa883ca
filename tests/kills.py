"""Kill training at random moments, and check that it still ends where an unbroken run does.

The tests do a few kills. For many:

    python tests/kills.py 50
"""

import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch
from safetensors.torch import load_file
from toys import SMALL_TRANSFORMER, SMALL_UNET, load_final_state, make_shaded_images, make_vectors

import backdrift
from backdrift.runtime.logging import logger
from backdrift.training import trainer

JOBS = {
    "gaussian": (make_shaded_images()[0], {"network_size": SMALL_UNET}),
    "categorical": (["abc", "de", "fgha"] * 20, {"network_size": SMALL_TRANSFORMER}),
    "table": (pd.DataFrame(make_vectors(99)).assign(kind=list("abc") * 33), {}),
}


def train(job, out, started):
    torch.set_num_threads(1)
    logger.setLevel("WARNING")
    # Save at every step, so that many kills land inside a save.
    trainer.CHECKPOINT_SECONDS, trainer.MIN_VALIDATION_INTERVAL = 0, 1
    data, settings = JOBS[job]
    started.set()
    backdrift.train(data, out, steps=60, batch_size=8, **settings)


def kill_and_resume(job, directory, kills, seed=0):
    """Return how many of the kills killed_count a live process."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["backdrift.api.training", "torch._dynamo"])

    def run(name, timeout=None):
        started = context.Event()
        process = context.Process(target=train, args=(job, directory / name, started))
        process.start()
        assert started.wait(100)
        start = time.perf_counter()
        process.join(timeout)
        process.kill()
        process.join()
        assert process.exitcode in (0, -9)
        return time.perf_counter() - start, process.exitcode == -9

    seconds, rng = run("whole")[0], random.Random(seed)
    killed_count = sum(
        run("broken", rng.uniform(0, 1.5 * seconds / kills))[1] for _ in range(kills)
    )
    run("broken")
    for read in load_final_state, lambda run: load_file(run / "model.safetensors"):
        torch.testing.assert_close(
            read(directory / "broken"), read(directory / "whole"), rtol=0, atol=0
        )
    return killed_count


if __name__ == "__main__":
    total = trial = 0
    while total < int(sys.argv[1]):
        with tempfile.TemporaryDirectory() as scratch:
            total += kill_and_resume(list(JOBS)[trial % 3], Path(scratch), kills=4, seed=trial)
        trial += 1
    print(f"{total} kills in {trial} runs, each of which ended in the unbroken run's weights.")
