from functools import partial

import pytest
import torch
from checkpoints import save_masked_lm
from simulated_graphs import KernelRecorder, simulate_cuda
from toys import SMALL_TRANSFORMER

import backdrift

LINES = ["the cat sat.", "the dogs sat."] * 4


# Dynamo reads .grad of intermediate tensors after a graph break.
@pytest.mark.filterwarnings("ignore:The .grad attribute:UserWarning")
@pytest.mark.parametrize("is_pretrained", [False, True])
def test_compile_covers_masked_text(tmp_path, monkeypatch, is_pretrained):
    calls = []

    def count_calls(graph, inputs):
        return lambda *arguments: calls.append(graph) or graph(*arguments)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=count_calls))
    save_masked_lm(tmp_path)
    options = {"base": tmp_path} if is_pretrained else {"network_size": SMALL_TRANSFORMER}
    model = backdrift.train(LINES, steps=4, batch_size=4, compile=True, **options)
    assert len(calls) >= 4
    assert "logits_at" not in vars(model.network)


def test_tokenizer_path_is_not_saved_and_run_resumes(tmp_path):
    save_masked_lm(tmp_path / "confidential/bert")
    options = {"tokenizer": str(tmp_path / "confidential/bert"), "network_size": SMALL_TRANSFORMER}
    for steps in (1, 2):
        backdrift.train(LINES, tmp_path / "run", steps=steps, **options)
    assert "confidential" not in (tmp_path / "run/config.json").read_text()


def test_masked_lm_reads_no_value_back_off_the_cpu(tmp_path, monkeypatch):
    save_masked_lm(tmp_path)
    model = backdrift.load(tmp_path)
    x = torch.tensor([[5, 6, 7], [6, 5, -1]])
    expected = model.network(x, torch.zeros(2))
    simulate_cuda(monkeypatch)
    with KernelRecorder():
        logits = model.network(x, torch.zeros(2))
    torch.testing.assert_close(logits, expected)
