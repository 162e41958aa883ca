"""The Gibbs sampler and the likelihood of a prefix, against a joint distribution's table."""

from itertools import product

import pytest
import torch
from torch.nn import functional as F

from backdrift.categorical import PAD, Absorbing, CategoricalDiffusion

SYMBOLS = 2
LENGTH = 3
SEQUENCES = torch.tensor(list(product(range(SYMBOLS), repeat=LENGTH)))
JOINT = torch.tensor([8.0, 1, 1, 4, 1, 2, 6, 1]) / 24
PROCESS = CategoricalDiffusion(Absorbing(SYMBOLS))


def predict_exactly(x, time, condition):
    is_consistent = ((x[:, None] == SEQUENCES) | (x[:, None] == SYMBOLS)).all(2)
    return torch.einsum("bs,spk->bpk", is_consistent * JOINT, F.one_hot(SEQUENCES).float()).log()


def compute_total_variation(samples):
    frequencies = (samples[:, None] == SEQUENCES).all(2).float().mean(0)
    return float((frequencies - JOINT).abs().sum() / 2)


def test_gibbs_keeps_the_distribution_of_an_exact_network():
    samples = PROCESS.sample(predict_exactly, (4000, LENGTH), sampler="gibbs", seed=0)
    assert compute_total_variation(samples) < 0.03


def test_gibbs_repairs_errors_made_with_many_masks():
    def network(x, time, condition):
        is_lone = (x == SYMBOLS).sum(1) == 1
        return predict_exactly(x, time, condition).where(
            is_lone[:, None, None], torch.eye(2)[1] * 3
        )

    shape = (4000, LENGTH)
    assert compute_total_variation(PROCESS.sample(network, shape, seed=0)) > 0.4
    repaired = PROCESS.sample(network, shape, sampler="gibbs", resamples=16, seed=0)
    assert compute_total_variation(repaired) < 0.04


@pytest.mark.parametrize(("steps", "expected_calls"), [(2, 2), (7, 7), (100, 16), (None, 16)])
def test_gibbs_keeps_known_tokens_and_its_step_count(steps, expected_calls):
    calls = []

    def network(x, time, condition):
        calls.append(x)
        return torch.zeros(*x.shape, SYMBOLS)

    known = torch.tensor([[0, 0, 0, 0, 1], [1, 0, 0, PAD, PAD]])
    gaps = known == 0
    options = {"known": known, "gaps": gaps, "sampler": "gibbs", "steps": steps}
    samples = PROCESS.sample(network, known.shape, seed=0, **options)
    calls_of_first_row = [x for x in calls if x[0, -1] != PAD]
    assert len(calls_of_first_row) == expected_calls
    assert torch.equal(samples[~gaps], known[~gaps])
    assert samples.max() < SYMBOLS


def test_prefix_nll_is_the_marginal_or_with_one_call_a_product_of_marginals():
    x = torch.tensor([[1, 1, 0], [1, 1, 1]])
    first, second = (SEQUENCES[:, :2] == 1).T
    expected = {8: JOINT[first & second].sum(), 1: JOINT[first].sum() * JOINT[second].sum()}
    for calls, probability in expected.items():
        nll = PROCESS.estimate_prefix_nll(predict_exactly, x, None, prefix_length=2, calls=calls)
        assert (-nll).exp().tolist() == pytest.approx([float(probability)] * 2)


def test_gibbs_sample_is_independent_of_the_other_rows():
    def network(x, time, condition):
        return torch.zeros(*x.shape, SYMBOLS)

    known = torch.tensor([[0] * 8 + [PAD] * 4, [0] * 12])
    alone, batched = (
        PROCESS.sample(network, rows.shape, known=rows, gaps=rows == 0, sampler="gibbs", seed=0)
        for rows in (known[:1, :8], known)
    )
    assert torch.equal(alone[0], batched[0, :8])
