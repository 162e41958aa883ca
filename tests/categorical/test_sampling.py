"""Guidance, filling, the work that samplers skip, and faults seen in other libraries."""

import math

import pytest
import torch
from categorical.enumeration import (
    CASES,
    BayesDenoiser,
    K,
    LookupNetwork,
    N,
    assert_frequencies,
    create_random_tensor,
    create_vector,
    get_sequence_index,
    list_sequences,
)

from backdrift.categorical import (
    Absorbing,
    Autoregressive,
    CategoricalDiffusion,
    Ordinal,
    Uniform,
)
from backdrift.categorical.draws import draw_from_logits, draw_indices
from backdrift.categorical.tensors import CPU_CHUNK_ELEMENTS
from backdrift.runtime.errors import InputError
from backdrift.runtime.randomness import RandomStream

for_each_sampler = pytest.mark.parametrize(
    ("name", "sampler"),
    [(name, "ancestral") for name in CASES]
    + [("mask", "random"), ("mask", "confidence"), ("mask", "gibbs")],
)


def create_constant_network(logits):
    return lambda x, time, condition: logits.expand(*x.shape, -1)


@for_each_sampler
def test_sample_is_independent_of_batch(name, sampler):
    kernel, chain = CASES[name]
    process = CategoricalDiffusion(kernel)
    network = LookupNetwork(chain.states)
    known = torch.ones(24, N, dtype=torch.long)
    gaps = torch.ones(24, N, dtype=torch.bool)
    gaps[:6, 0] = False

    def sample(first, last):
        fill = {"known": known[first:last], "gaps": gaps[first:last]}
        seed = RandomStream(0, first=first)
        return process.sample(network, (last - first, N), sampler=sampler, seed=seed, **fill)

    whole = sample(0, 24)
    assert whole.equal(torch.cat([sample(0, 1), sample(1, 9), sample(9, 24)]))
    assert (whole[:6, 0] == 1).all()


@for_each_sampler
def test_both_guidance_types_apply_to_every_sampler(name, sampler):
    process = CategoricalDiffusion(CASES[name][0])
    labels = torch.full((400,), 2)

    def network(x, time, condition):
        favored = torch.full((len(x),), -1) if condition is None else condition
        return (torch.arange(K) == favored[:, None, None]).double().expand(-1, N, -1)

    def classifier(one_hot, time, condition):
        return one_hot[torch.arange(len(one_hot)), :, condition].sum(1)

    def sample(**options):
        return process.sample(network, (400, N), sampler=sampler, seed=0, **options)

    assert sample(condition=labels, guidance=0).equal(sample())
    assert sample(condition=labels, guidance=0, classifier=classifier).equal(sample())
    for kind in {}, {"classifier": classifier}:
        counts = [(sample(condition=labels, guidance=g, **kind) == 2).sum() for g in (0, 1, 3)]
        # The sparse kernel's first step changes every symbol, which misleads this classifier.
        assert counts[0] < counts[1] < counts[2] or (name == "matrices-sparse" and kind)
        fill = {"known": torch.tensor([0, 0]), "gaps": torch.tensor([False, True])}
        assert (sample(condition=labels, guidance=3, **kind, **fill)[:, 0] == 0).all()


@pytest.mark.parametrize("kind", ["free", "classifier"])
def test_guided_steps_follow_schiff_et_al(kind):
    kernel, chain = CASES["matrices"]
    plain = LookupNetwork(K)
    labeled = LookupNetwork(K, seed=1)
    slope = create_random_tensor(N, K)
    gamma = 2.0
    probabilities = torch.kron(chain.prior, chain.prior)
    for t in 3, 2, 1:
        step = chain.compute_reverse(plain, t - 1, t, "mixture")
        if kind == "free":
            step = chain.compute_reverse(labeled, t - 1, t, "mixture") ** gamma * step ** (
                1 - gamma
            )
        else:  # The classifier is linear, so its Taylor expansion is exact.
            step = step * (gamma * slope[range(N), chain.all].sum(1)).exp()
        probabilities = probabilities @ (step / step.sum(1, keepdim=True))

    def network(x, time, condition):
        if condition is None:
            return plain(x, time, None)
        return labeled(x, time, None).where(condition[:, None, None] >= 0, plain(x, time, None))

    samples = CategoricalDiffusion(kernel).sample(
        network,
        (10_000, N),
        condition=torch.zeros(10_000, dtype=torch.long),
        guidance=gamma,
        classifier=None if kind == "free" else lambda one_hot, *_: (one_hot * slope).sum((1, 2)),
        seed=0,
    )
    assert_frequencies(samples, probabilities, K)


def test_masked_guidance_is_exact_with_and_without_logits_at():
    kernel = Absorbing(3)
    ideal = BayesDenoiser(kernel, [[0], [1], [0], [1]], [3, 1, 2, 4], labels=[0, 0, 1, 1])

    def selective_network(x, time, condition):
        raise AssertionError("The full output is not needed.")

    selective_network.logits_at = lambda x, time, condition, where: ideal(x, time, condition)[where]
    options = {"condition": torch.zeros(10_000, dtype=torch.long), "guidance": 2.0, "seed": 0}
    process = CategoricalDiffusion(kernel)
    samples = process.sample(ideal, (10_000, 1), **options)
    assert_frequencies(samples, create_vector(0.9, 0.1, 0), 3)
    assert samples.equal(process.sample(selective_network, (10_000, 1), **options))
    assert process.loss(selective_network, samples, seed=0) == process.loss(ideal, samples, seed=0)
    assert process.bound(selective_network, samples[:9]).total.isfinite().all()


def test_sequential_unmasking_is_exact_and_parallel_unmasking_is_not():
    kernel = Absorbing(2)
    process = CategoricalDiffusion(kernel)
    ideal = BayesDenoiser(kernel, [[0, 1, 0, 1], [1, 0, 1, 0]], [7, 3])
    probabilities = torch.zeros(16, dtype=torch.float64).index_put(
        [get_sequence_index(ideal.data, 2)], create_vector(0.7, 0.3)
    )
    assert_frequencies(process.sample(ideal, (4000, 4), seed=0), probabilities, 2)
    assert len(process.sample(ideal, (4000, 4), steps=1, seed=0).unique(dim=0)) == 16
    greedy = process.sample(ideal, (4000, 4), sampler="confidence", seed=0)
    assert (greedy[:, 0] == 0).double().mean() > 0.9


def test_masked_filling_draws_from_the_true_conditional():
    kernel = Absorbing(2)
    weights = create_random_tensor(8).softmax(0)
    ideal = BayesDenoiser(kernel, list_sequences(2, 3).tolist(), weights.tolist())
    fill = {"known": torch.tensor([0, 1, 0]), "gaps": torch.tensor([True, False, True])}
    samples = CategoricalDiffusion(kernel).sample(ideal, (10_000, 3), seed=0, **fill)
    conditional = weights * (ideal.data[:, 1] == 1)
    assert_frequencies(samples, conditional / conditional.sum(), 2)


def test_resampling_reduces_filling_bias():
    kernel = Uniform(2, 20)
    ideal = BayesDenoiser(kernel, [[0, 0], [1, 1]], [1, 1])
    fill = {"known": torch.tensor([1, 0]), "gaps": torch.tensor([False, True])}

    def measure_error_rate(resamples):
        x = CategoricalDiffusion(kernel).sample(
            ideal, (1000, 2), resamples=resamples, seed=0, **fill
        )
        return (x[:, 1] == 0).double().mean()

    assert measure_error_rate(1) > 0.1
    assert measure_error_rate(8) < measure_error_rate(1) / 2.5


def test_unchanged_rows_and_steps_skip_the_network():
    network = LookupNetwork(K + 1)
    CategoricalDiffusion(Absorbing(K)).sample(network, (50, N), sampler="ancestral", steps=1000)
    assert network.row_count <= 50 * N

    timeless = LookupNetwork(K, timeless=True)
    process = CategoricalDiffusion(Uniform(K, 100))
    cached_samples = process.sample(timeless, (20, N), seed=0)
    assert timeless.row_count < 20 * 100 / 4
    assert cached_samples.equal(process.sample(lambda *inputs: timeless(*inputs), (20, N), seed=0))


def test_rare_symbols_are_drawn_at_their_true_rate():
    logits = torch.full((262_145,), -20.5, dtype=torch.float64).index_fill(0, torch.tensor(0), 0)
    uniform = (torch.arange(100_000, dtype=torch.float64) + 0.5) / 100_000
    tail = uniform[-40:]
    assert draw_indices(logits.softmax(0), uniform[-41]) == 0
    assert (draw_from_logits(logits.bfloat16().expand(40, -1), tail) > 0).sum() == 33


def test_float64_work_does_not_grow_with_the_batch():
    logits = torch.zeros(256, 20_000, dtype=torch.bfloat16)
    uniform = torch.rand(256).double()
    with torch.profiler.profile(profile_memory=True) as profile:
        drawn = draw_from_logits(logits, uniform)
    assert max(event.self_cpu_memory_usage for event in profile.events()) <= 8 * CPU_CHUNK_ELEMENTS
    assert drawn.equal((uniform * 20_000).long())


@pytest.mark.parametrize("kernel", [Absorbing(27), Autoregressive(27, 12)])
def test_uniform_predictor_scores_log_vocabulary_size(kernel):
    x0 = torch.arange(24).view(2, 3, 2, 2)
    bound = CategoricalDiffusion(kernel).bound(
        create_constant_network(torch.zeros(27).bfloat16()), x0
    )
    assert (bound.total / 12 / math.log(2)).tolist() == pytest.approx([4.755] * 2, abs=1e-3)


@pytest.mark.parametrize("kernel", [Absorbing(4), Uniform(4, 8), Ordinal(4, 8)])
def test_banned_symbols_never_appear_and_leave_the_loss_finite(kernel):
    logits = torch.tensor([0, 1, -math.inf, 2], requires_grad=True)
    process = CategoricalDiffusion(kernel)
    network = create_constant_network(logits)
    samples = process.sample(network, (200, 3), seed=0)
    assert samples.unique().tolist() == [0, 1, 3]
    loss = process.loss(network, samples, seed=0)
    assert loss.isfinite() and torch.autograd.grad(loss, logits)[0].isfinite().all()


@pytest.mark.parametrize("kernel", [Absorbing(3), Uniform(3, 1)])
def test_temperature_and_top_p_shape_the_prediction(kernel):
    process = CategoricalDiffusion(kernel)
    network = create_constant_network(create_vector(0.3, 0.1, 0.6).log())
    sharpened = process.sample(network, (10_000, 1), temperature=0.5, seed=0)
    assert_frequencies(sharpened, create_vector(9, 1, 36) / 46, 3)
    assert_frequencies(
        process.sample(network, (10_000, 1), top_p=0.7, seed=0), create_vector(1, 0, 2) / 3, 3
    )


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        (Uniform(3, 4), {"steps": 5}, "has 4 steps"),
        (Uniform(3, 4), {"sampler": "confidence"}, "Choose from: ancestral"),
        (Absorbing(3), {"steps": 0}, "at least one step"),
        (Absorbing(3), {"temperature": 0}, "temperature=0"),
        (Absorbing(3), {"top_p": 0}, "top_p"),
        (Absorbing(3), {"guidance": 2}, "needs a condition"),
        (Absorbing(3), {"condition": torch.zeros(3)}, "as many conditions"),
        (Absorbing(3), {"known": torch.zeros(2).long()}, "both"),
        (Absorbing(3), {"known": torch.zeros(5).long(), "gaps": torch.ones(2) > 0}, "does not fit"),
        (Absorbing(3), {"known": torch.tensor([3, 0]), "gaps": torch.arange(2) > 0}, "0..2"),
        (Absorbing(4), {}, "network returned"),
        (Autoregressive(3, 1), {}, "exceed"),
        (Autoregressive(3, 2), {"steps": 1}, "a step for each token"),
        (
            Autoregressive(3, 2),
            {"known": torch.zeros(2).long(), "gaps": torch.arange(2) < 1},
            "continue a prefix",
        ),
    ],
)
def test_invalid_sampling_arguments_are_rejected(kernel, options, message):
    with pytest.raises(InputError, match=message):
        CategoricalDiffusion(kernel).sample(
            create_constant_network(torch.zeros(3)), (2, 2), **options
        )


@pytest.mark.parametrize("logit", [math.nan, -math.inf])
def test_invalid_logits_are_reported(logit):
    with pytest.raises(InputError, match="NaN"):
        CategoricalDiffusion(Absorbing(3)).sample(
            create_constant_network(torch.full((3,), logit)), (2, 2)
        )
