"""Every kernel and both reverse steps against dense maths over all sequences."""

import itertools
import math

import pytest
import torch
from categorical.enumeration import (
    CASES,
    K,
    LookupNetwork,
    N,
    assert_frequencies,
    compute_kl,
    create_random_tensor,
    get_sequence_index,
    list_sequences,
)
from torch.testing import assert_close

from backdrift.categorical import PAD, Absorbing, Autoregressive, Bert, CategoricalDiffusion
from backdrift.categorical.draws import draw_from_logits
from backdrift.runtime.randomness import RandomStream

for_each_kernel = pytest.mark.parametrize("name", CASES)
for_each_reverse = pytest.mark.parametrize("reverse", ["mixture", "joints"])
DATA = list_sequences(K)


def assert_equal(actual, expected):
    assert_close(actual, expected, atol=1e-10, rtol=0)


def list_reachable_pairs(chain, t):
    """Return every pair (x_0, x_t) that can occur, and q(x_t | x_0)."""
    probabilities = chain.compute_forward(0, t)[chain.data]
    clean, noisy = probabilities.nonzero().T
    return DATA[clean], chain.all[noisy], probabilities[clean, noisy]


def fill_times(time, x):
    return torch.full((len(x),), time)


def sum_bound_terms(process, chain, network):
    """Add up the process's own terms, averaging over every x_t instead of drawing one."""
    total = process.compute_prior_term(DATA)
    for t in range(1, chain.steps + 1):
        x0, xt, probabilities = list_reachable_pairs(chain, t)
        prediction = process.denoiser(network)(xt, fill_times(t, xt))
        terms = process.compute_step_term(
            prediction, x0, xt, fill_times(t - 1, xt), fill_times(t, xt)
        )
        total = total.index_add(0, get_sequence_index(x0, K), probabilities * terms)
    return total


@for_each_kernel
def test_marginal_and_posterior_follow_from_the_matrices(name):
    kernel, chain = CASES[name]
    process = CategoricalDiffusion(kernel)
    for s, t in itertools.combinations(range(chain.steps + 1), 2):
        x0, xt, _ = list_reachable_pairs(chain, t)
        marginal = process.marginal(x0, fill_times(t, x0))
        posterior = process.posterior(x0, xt, fill_times(s, x0), fill_times(t, x0))
        for n in range(N):
            i = x0[:, n]
            k = xt[:, n]
            assert_equal(marginal[:, n], chain.multiply_steps(0, t, n)[i])
            joint = chain.multiply_steps(0, s, n)[i] * chain.multiply_steps(s, t, n).T[k]
            assert_equal(posterior[:, n], joint / chain.multiply_steps(0, t, n)[i, k, None])


@for_each_kernel
@for_each_reverse
def test_reverse_step_kl_and_gradient_match_enumeration(name, reverse):
    kernel, chain = CASES[name]
    process = CategoricalDiffusion(kernel, reverse=reverse)
    for s, t in itertools.combinations(range(chain.steps + 1), 2):
        x0, xt, _ = list_reachable_pairs(chain, t)
        indices = create_random_tensor(len(x0)).argsort()[:12]
        x0 = x0[indices]
        xt = xt[indices]
        logits = create_random_tensor(*x0.shape, K).requires_grad_()
        times = (fill_times(s, x0), fill_times(t, x0))
        steps = [
            chain.compute_position_reverse(logits[b, n], xt[b, n], s, t, n, reverse)
            for b, n in itertools.product(range(len(x0)), range(N))
        ]
        step = torch.stack(steps).view(*x0.shape, -1)
        assert_equal(process.reverse_distribution(logits, xt, *times), step)
        posterior = process.posterior(x0, xt, *times)
        expected = compute_kl(posterior, step.where(posterior > 0, 1)).sum(1)
        term = process.compute_step_term(logits, x0, xt, *times)
        assert_equal(term, expected)
        cross_entropy = -(posterior * step.where(posterior > 0, 1).log()).sum()
        assert_equal(*(torch.autograd.grad(y, logits)[0] for y in (term.sum(), cross_entropy)))


@for_each_kernel
@for_each_reverse
def test_terms_sum_to_the_elbo_and_bound_the_nll(name, reverse):
    kernel, chain = CASES[name]
    network = LookupNetwork(chain.states)
    total = sum_bound_terms(CategoricalDiffusion(kernel, reverse=reverse), chain, network)
    assert_equal(total, chain.compute_bound(network, reverse))
    likelihood = chain.compute_model_distribution(network, reverse, range(chain.steps, -1, -1))[
        chain.data
    ]
    assert (total >= -likelihood.log() - 1e-10).all()


@for_each_kernel
@for_each_reverse
def test_bound_and_loss_are_unbiased(name, reverse):
    kernel, chain = CASES[name]
    process = CategoricalDiffusion(kernel, reverse=reverse, hybrid=0, continuous=False)
    network = LookupNetwork(chain.states)
    x0 = DATA[5].expand(3000, -1)
    expected = chain.compute_bound(network, reverse)[5]
    bound = process.bound(network, x0[:1000], seed=0)
    assert abs(bound.total.mean() - expected) <= 4 * bound.total.std() / 1000**0.5 + 1e-10
    loss = process.loss(network, x0, seed=0)
    assert N * loss == pytest.approx(float(expected - bound.prior[0]), rel=0.06)


@for_each_kernel
@for_each_reverse
def test_sampler_frequencies_match_the_enumerated_model(name, reverse):
    kernel, chain = CASES[name]
    process = CategoricalDiffusion(kernel, reverse=reverse)
    network = LookupNetwork(chain.states)
    grids = [range(chain.steps, -1, -1)] + ([[3, 1, 0]] if chain.steps == 3 else [])
    for times in grids:
        x = process.sample(network, (10_000, N), sampler="ancestral", steps=len(times) - 1, seed=0)
        assert_frequencies(
            x, chain.compute_model_distribution(network, reverse, times), chain.states
        )


@for_each_kernel
def test_forward_and_reverse_draws_match_enumeration(name):
    kernel, chain = CASES[name]
    process = CategoricalDiffusion(kernel)
    network = LookupNetwork(chain.states)
    t = min(2, chain.steps)
    rng = RandomStream(0)
    x0 = DATA[5].expand(10_000, -1)
    xt = process.corrupt(x0, fill_times(t, x0), rng)
    reached = chain.compute_forward(0, t)[chain.data[5]]
    assert_frequencies(xt, reached, chain.states)
    prediction = process.denoiser(network)(xt, fill_times(t, x0))
    times = fill_times(t, x0)
    logits = process.compute_mixture_logits(prediction, xt, times)
    drawn_x0 = draw_from_logits(logits, rng.uniform(xt.shape))
    xs = kernel.draw_posterior(drawn_x0, xt, times - 1, times, rng.uniform(xt.shape))
    assert_frequencies(
        xs, reached @ chain.compute_reverse(network, t - 1, t, "mixture"), chain.states
    )


@pytest.mark.parametrize("name", ["uniform", "ordinal", "mask"])
def test_hybrid_loss_adds_the_cross_entropy_of_every_step(name):
    kernel, chain = CASES[name]
    network = LookupNetwork(chain.states)
    x0 = DATA[5].expand(20_000, -1)
    expected = 0
    for t in range(1, chain.steps + 1):
        log_p = network(chain.all, fill_times(t / chain.steps, chain.all), None).log_softmax(-1)
        nll = -log_p[:, range(N), DATA[5]] * (chain.all == K if name == "mask" else 1)
        expected += chain.compute_forward(0, t)[chain.data[5]] @ nll.sum(1)
    plain, hybrid = (
        CategoricalDiffusion(kernel, hybrid=weight, continuous=False).loss(network, x0, seed=0)
        for weight in (0, 0.5)
    )
    assert N * (hybrid - plain) == pytest.approx(0.5 * float(expected), rel=0.03)


def test_bert_bound_is_the_cross_entropy_of_all_positions_plus_a_constant():
    _, chain = CASES["bert"]
    process = CategoricalDiffusion(Bert(K))
    network = LookupNetwork(K + 1)
    log_p = network(chain.all, fill_times(1.0, chain.all), None).log_softmax(-1)
    nll = -log_p[:, range(N), DATA].sum(-1).T
    expected = (chain.compute_forward(0, 1)[chain.data] * nll).sum(1)
    assert_equal(
        sum_bound_terms(process, chain, network) - process.compute_prior_term(DATA), expected
    )


class CausalNetwork:
    """Logits at n are an arbitrary function of the tokens before n."""

    def __init__(self, causal):
        self.causal = causal
        self.calls = 0
        self.table = create_random_tensor(4**4, K)

    def __call__(self, x, time, condition):
        self.calls += 1
        return torch.stack(
            [self.table[get_sequence_index(x[:, :n] + 1, K + 1)] for n in range(x.shape[1])], 1
        )


def hide_masks(network):
    """Hide the masks, which a causal network's outputs of interest never depend on."""

    def call(x, time, condition):
        return network(x.clamp(max=K - 1), time, condition)

    call.causal = network.causal
    return call


@pytest.mark.parametrize("causal", [True, False])
def test_autoregressive_bound_is_the_exact_likelihood(causal):
    process = CategoricalDiffusion(Autoregressive(K, 4))
    network = CausalNetwork(causal)
    x0 = list_sequences(K, 4)
    bound = process.bound(hide_masks(network), x0)
    assert bound.calls == network.calls == (1 if causal else 4)
    chain_rule = -network(x0, None, None).log_softmax(-1).gather(2, x0[..., None])[..., 0]
    assert_equal(bound.total, chain_rule.sum(1))
    assert_equal(bound.reconstruction, chain_rule[:, -1])
    probabilities = (-bound.total).exp()
    assert probabilities.sum() == pytest.approx(1, abs=1e-12)
    assert_frequencies(process.sample(hide_masks(network), (10_000, 4), seed=0), probabilities, K)
    if causal:
        assert_equal(process.loss(network, x0), chain_rule.mean())


def compute_mean_nll_by_count(network, x0, time=0.0):
    """Return the mean, over sets of k masked positions, of their summed nll; k = 1..N."""
    masks = list_sequences(2, len(x0)).bool()
    log_p = network(x0.where(~masks, K), fill_times(time, masks), None).log_softmax(-1)
    nll = (-log_p[:, range(len(x0)), x0] * masks).sum(1)
    return torch.stack([nll[masks.sum(1) == k].mean() for k in range(1, len(x0) + 1)])


def test_absorbing_bound_is_a_reweighted_masked_language_model_loss():
    kernel, chain = CASES["mask"]
    network = LookupNetwork(K + 1, timeless=True)
    steps = kernel.steps
    weights = [
        sum(
            math.comb(N, k) * (t / steps) ** k * (1 - t / steps) ** (N - k) / t
            for t in range(1, steps + 1)
        )
        for k in range(1, N + 1)
    ]
    weights = torch.tensor(weights, dtype=torch.float64)
    expected = torch.stack([weights @ compute_mean_nll_by_count(network, x0) for x0 in DATA])
    assert_equal(sum_bound_terms(CategoricalDiffusion(kernel), chain, network), expected)


@pytest.mark.parametrize("exact", [False, True])
def test_continuous_bound_is_the_integral_over_time_and_reports_its_variance(exact):
    network = LookupNetwork(K + 1, length=3)
    x0 = torch.tensor([2, 0, 1])
    steps = 6
    mask_rate = (torch.arange(600.0).double()[:, None] + 0.5) / 600
    k = torch.arange(1, 4)
    weights = torch.tensor([3, 3, 1]) * mask_rate ** (k - 1) * (1 - mask_rate) ** (3 - k) / 600
    expected = sum(
        part.sum(0) @ compute_mean_nll_by_count(network, x0, t / steps)
        for t, part in enumerate(weights.chunk(steps), 1)
    )
    process = CategoricalDiffusion(Absorbing(K, steps))
    batch = x0.expand(4000, -1)
    bound = process.bound(network, batch, exact=exact, calls=12, seed=0)
    assert abs(bound.total.mean() - expected) < 4 * bound.total.std() / 4000**0.5
    assert 0.8 < bound.variance.mean() / bound.total.var() < 2
    assert 3 * process.loss(network, batch, seed=0) == pytest.approx(float(expected), rel=0.04)


def test_default_masked_sampler_draws_the_model_averaged_over_orders():
    network = LookupNetwork(K + 1, length=3, timeless=True)
    x0 = list_sequences(K, 3)
    probabilities = 0
    for order in itertools.permutations(range(3)):
        xt = torch.full_like(x0, K)
        probability = 1 / 6
        for n in order:
            probability = (
                probability * network(xt, None, None)[:, n].softmax(-1)[range(27), x0[:, n]]
            )
            xt[:, n] = x0[:, n]
        probabilities = probabilities + probability
    samples = CategoricalDiffusion(Absorbing(K)).sample(network, (20_000, 3), seed=0)
    assert_frequencies(samples, probabilities, K)


@for_each_kernel
@for_each_reverse
def test_network_output_at_padding_is_ignored(name, reverse):
    kernel, _ = CASES[name]
    process = CategoricalDiffusion(kernel, reverse=reverse)
    table = create_random_tensor(K + 1, K).requires_grad_()

    def network(x, time, condition):
        return table[x].masked_fill(x[..., None] == PAD, math.nan)

    short = DATA[:, :1]
    padded = torch.cat([short, torch.full_like(short, PAD)], 1)
    losses = [process.loss(network, x, seed=0) for x in (short, padded)]
    assert_equal(*losses)
    assert_equal(*(torch.autograd.grad(loss, table)[0] for loss in losses))
    assert_equal(*(process.bound(network, x, seed=0).total for x in (short, padded)))
    samples = process.sample(network, padded.shape, known=padded, gaps=padded != PAD, seed=0)
    assert (samples[:, 1] == PAD).all()
    assert samples[:, :1].equal(process.sample(network, short.shape, seed=0))
