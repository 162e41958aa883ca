import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from backdrift.runtime.randomness import RandomStream, as_stream


@given(seed=st.integers(0, 2**70), first=st.integers(0, 9))
def test_noise_is_independent_of_batch(seed, first):
    whole, part = RandomStream(seed), RandomStream(seed, first=first)
    for _ in range(2):
        assert torch.equal(
            whole.normal(torch.empty(10, 3))[first], part.normal(torch.empty(1, 3))[0]
        )
    assert whole.low_discrepancy(10)[first] == part.low_discrepancy(1)[0]


def test_draws_have_the_right_distributions_and_are_uncorrelated():
    rng = RandomStream(0)
    first, second = rng.normal(torch.empty(300, 300)), rng.normal(torch.empty(300, 300))
    assert stats.kstest(first.flatten(), "norm").pvalue > 0.01
    assert stats.kstest(rng.uniform((300, 300)).flatten(), "uniform").pvalue > 0.01
    for x, y in [(first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])]:
        assert (x * y).mean().abs() < 0.012


def test_seeds_that_differ_only_past_32_bits_differ():
    assert RandomStream(1).uniform((1,)) != RandomStream(1 + 2**32).uniform((1,))


def test_spread_leaves_no_large_gap():
    assert RandomStream(3).low_discrepancy(64).sort().values.diff().max() < 2 / 64


def test_default_seed_comes_from_torch_generator():
    torch.manual_seed(0)
    first, second = as_stream(None).uniform((1,)), as_stream(None).uniform((1,))
    torch.manual_seed(0)
    assert as_stream(None).uniform((1,)) == first != second


@given(indices=st.lists(st.integers(0, 9), min_size=1))
def test_indices_select_the_noise_of_those_examples(indices):
    selected = RandomStream(0, indices=torch.tensor(indices)).uniform((len(indices), 3))
    assert torch.equal(selected, RandomStream(0).uniform((10, 3))[indices])
