"""Runs that are killed, or shared among processes. Each of these starts the command line."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from kills import JOBS, kill_and_resume
from toys import load_final_state, make_vectors

import backdrift


@pytest.mark.parametrize("job", JOBS)
def test_killed_run_resumes_to_identical_weights(tmp_path, job):
    assert kill_and_resume(job, tmp_path, kills=3) >= 1


def run_in_two_processes(*arguments):
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
    command = sys.executable, *launcher, "--nproc-per-node", "2", *arguments
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_two_processes_train_resume_sample_and_score_as_one_does(tmp_path):
    rng = np.random.default_rng(0)
    lines = ["abc"[: rng.integers(1, 4)] * rng.integers(1, 4) for _ in range(50)]
    data, config = tmp_path / "lines.txt", tmp_path / "float32.toml"
    data.write_text("\n".join(lines))
    # Too narrow for Muon, whose bfloat16 iteration would amplify rounding.
    config.write_text(
        'precision = "float32"\nkind = "lines"\nbatch_size = 7\nlearning_rate = 1e-3\n'
        "[network_size]\nwidth = 8\ndepth = 2\nattention = 0"
    )
    one, two = tmp_path / "one", tmp_path / "two"
    for steps in (4, 8):
        backdrift.train(data, one, config=config, steps=steps)
    backdrift.train(data, two, config=config, steps=4, accumulate=3)
    printed = run_in_two_processes(
        "-m", "backdrift", "train", data, "--out", two, "--config", config, "--steps", 8
    )
    assert printed.strip() == str(two)
    torch.testing.assert_close(load_final_state(two), load_final_state(one), atol=1e-5, rtol=1e-3)

    model = backdrift.load(two)
    run_in_two_processes(
        "-m", "backdrift", "sample", two, "-n", 9, "--seed", 1, "--out", tmp_path / "a.txt"
    )
    assert (tmp_path / "a.txt").read_text().split() == model.sample(9, seed=1)
    assert run_in_two_processes("-m", "backdrift", "score", two, data).strip() == repr(
        model.score(data)
    )


TRAIN_WITH_UNUSED_PARAMETER = """
import functools, sys, numpy, torch, backdrift

class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)

    def forward(self, x, time, condition):
        return self.used(x)

torch.backends.mps.is_available = functools.cache(lambda: True)  # As on macOS.
data = numpy.random.default_rng(0).normal(size=(50, 2))
model = backdrift.train(data, sys.argv[1], network=Network(), steps=3)
sys.stdout.write(f"rank={torch.distributed.get_rank()},step={model.history.step} ")
"""


def test_two_processes_get_distinct_ranks_and_accept_an_unused_parameter(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN_WITH_UNUSED_PARAMETER)
    output = run_in_two_processes(tmp_path / "train.py", tmp_path / "run")
    assert sorted(output.split()) == ["rank=0,step=3", "rank=1,step=3"]


def test_training_preserves_accelerator_state():
    try:
        accelerator = Accelerator(mixed_precision="bf16", cpu=True)
        assert backdrift.train(make_vectors(), steps=2).history.step == 2
        assert accelerator.mixed_precision == "bf16"
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
