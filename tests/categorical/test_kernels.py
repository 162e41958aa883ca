"""Schedules, closed forms, precision and size."""

import math

import pytest
import torch
from categorical.enumeration import (
    compute_kl,
    compute_rates,
    create_identity,
    create_ordinal_chain,
    create_random_tensor,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from backdrift.categorical import (
    Absorbing,
    Blend,
    CategoricalDiffusion,
    Embedding,
    GraphWalk,
    Kernel,
    Matrices,
    Ordinal,
    Uniform,
    cooccurrence_embeddings,
)
from backdrift.categorical.predictor import compute_logistic_logits
from backdrift.runtime.errors import InputError
from backdrift.runtime.randomness import RandomStream

properties = settings(derandomize=True, deadline=None, max_examples=25, database=None)
BUILDERS = [
    Uniform,
    Absorbing,
    Blend,
    Ordinal,
    lambda symbols, steps: Absorbing(symbols, steps, state=symbols // 2),
    lambda symbols, steps: Embedding(create_random_tensor(symbols, 3), steps, neighbours=2),
]
kernels = st.builds(
    lambda build, *size: build(*size),
    st.sampled_from(BUILDERS),
    st.integers(2, 20),
    st.integers(1, 30),
)


def compute_matrix(kernel, s, t):
    return kernel.row(torch.arange(kernel.states)[None], torch.tensor([s]), torch.tensor([t]))[0]


@properties
@given(kernels)
def test_default_schedules_reach_the_prior(kernel):
    reached = compute_matrix(kernel, 0, kernel.steps)
    assert_close(reached, kernel.prior.expand_as(reached), atol=1e-12, rtol=0)


@properties
@given(kernels, st.data())
def test_transitions_compose_and_columns_match_rows(kernel, data):
    s, u, t = sorted(data.draw(st.tuples(*[st.integers(0, kernel.steps)] * 3)))
    if s == kernel.steps or u == kernel.steps:
        s = 0
        u = 0
    jump = compute_matrix(kernel, s, t)
    assert (jump >= 0).all()
    assert_close(jump.sum(1), torch.ones(kernel.states).double())
    assert_close(compute_matrix(kernel, s, u) @ compute_matrix(kernel, u, t), jump)
    states = torch.arange(kernel.states)[None]
    assert_close(kernel.column(states, torch.tensor([s]), torch.tensor([t]))[0], jump.T)


@pytest.mark.parametrize("build", [Uniform, Blend, Absorbing, Ordinal])
@pytest.mark.parametrize("scale", [1, 30])
def test_float32_kl_matches_the_definition_at_a_thousand_steps(build, scale):
    kernel = build(40, 1000)
    t = torch.tensor([1, 2, 3, 30, 500, 999, 1000])
    process = CategoricalDiffusion(kernel)
    x0 = torch.arange(40).expand(7, -1)
    xt = process.corrupt(x0, t, RandomStream(0))
    logits = create_random_tensor(7, 40, 40) * scale
    step = process.reverse_distribution(logits, xt, t - 1, t)
    expected = compute_kl(process.posterior(x0, xt, t - 1, t), step)
    assert_close(Kernel.compute_divergence(kernel, logits, x0, xt, t - 1, t)[0], expected)
    single = logits.float().requires_grad_()
    actual = kernel.compute_divergence(single, x0, xt, t - 1, t)[0]
    assert torch.autograd.grad(actual.sum(), single)[0].isfinite().all()
    if build is Ordinal and scale > 1:  # Where float32 underflows, an upper bound takes over.
        assert actual.isfinite().all() and (actual > expected - 1e-3).all()
    else:
        assert_close(actual.double(), expected, atol=2e-6, rtol=1e-3)


@pytest.mark.parametrize("scale", [1, 5, 30])
@pytest.mark.parametrize("states", [64, 65])
def test_fused_table_kl_has_the_general_value_and_gradient(states, scale):
    kernel = (
        Ordinal(64, 20)
        if states == 64
        else Matrices((9 * create_random_tensor(20, 65, 65)).softmax(-1), 64)
    )
    t = torch.tensor([1, 2, 5, 12, 20])
    x0 = torch.arange(64).repeat(5, 2)
    uniform = RandomStream(0).uniform(x0.shape)
    xt = kernel.draw_forward(x0, 0 * t, t, uniform)
    assert xt.equal(Kernel.draw_forward(kernel, x0, 0 * t, t, uniform))
    logits = (scale * create_random_tensor(5, 128, 64)).float().requires_grad_()
    weights = create_random_tensor(2, 5, 128).float()
    results = []
    for divergence in type(kernel).compute_divergence, Kernel.compute_divergence:
        terms = torch.stack(divergence(kernel, logits, x0, xt, t - 1, t))
        results.append((terms, torch.autograd.grad(terms, logits, weights)))
    assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "build",
    [
        lambda f: Uniform(6, 10, "information", f),
        lambda f: Blend(6, 10, "information", f),
        lambda f: Absorbing(6, 10, "information", f, state=2),
        lambda f: Embedding(create_random_tensor(6, 3), 10, neighbours=3, frequencies=f),
    ],
)
def test_information_schedule_removes_information_linearly(build):
    frequencies = create_random_tensor(6).softmax(0)
    kernel = build(frequencies.tolist())
    rows = torch.stack([compute_matrix(kernel, 0, t)[:6] for t in range(11)])
    information = compute_kl(rows, (frequencies @ rows)[:, None]) @ frequencies
    assert_close(information / information[0], torch.linspace(1, 0, 11).double(), atol=0.03, rtol=0)


def test_information_schedule_of_a_mask_is_linear():
    kernel = Absorbing(4, 10, "information", [5, 1, 0, 2])
    assert_close(kernel.alphas, torch.linspace(1, 0, 11, dtype=torch.float64))


def test_cosine_schedule_is_not_squared():
    f = [math.cos((u + 0.008) / 1.008 * math.pi / 2) for u in (0, 0.5)]
    assert Uniform(2, 10, "cosine").alphas[5] == pytest.approx(f[1] / f[0])


def test_ordinal_linear_schedule_matches_the_paper():
    betas = torch.linspace(1e-4, 0.02, 5, dtype=torch.float64).tolist()
    steps = create_ordinal_chain(betas, 32).matrices[:, 0]
    assert_close(
        compute_matrix(Ordinal(32, 5, "linear"), 0, 5), torch.linalg.multi_dot(list(steps))
    )


@pytest.mark.parametrize("leak", [0, 0.1])
def test_sparse_walk_and_its_gradient_match_the_matrix_exponential(leak):
    graph = (torch.arange(150)[:, None] ** 2 + torch.tensor([1, 7, 40])) % 150
    kernel = GraphWalk(graph, [0, 1e-3, 4.0], leak)
    for t in 1, 2:
        expected = torch.linalg.matrix_exp(kernel.durations[t] * compute_rates(graph, leak))
        rows = create_identity(150).requires_grad_()
        weights = create_random_tensor(150, 150)
        walked = kernel.propagate(rows[None], torch.tensor([0]), torch.tensor([t]))[0]
        assert (walked >= 0).all()
        assert_close(walked, expected, atol=1e-12, rtol=0)
        assert_close(torch.autograd.grad(walked, rows, weights)[0], weights @ expected.T)


def test_cooccurrence_makes_interchangeable_symbols_neighbors():
    vowels = torch.randint(3, (200, 10), generator=torch.Generator().manual_seed(0))
    tokens = vowels + 3 * (torch.arange(10) % 2)
    tokens[0, 5:] = -1
    for width in 4, 64:
        graph = Embedding(cooccurrence_embeddings(tokens, 6, width), 4, neighbours=2).graph
        assert (graph // 3 == torch.arange(6)[:, None] // 3).all()


def test_logistic_output_matches_cdf_differences_and_is_finite_in_the_tails():
    output = torch.tensor([[0.3, 0.5], [-0.2, 2.0]]).double()
    xt = torch.tensor([2, 8])
    mean = output[:, :1] + torch.tensor([[2.5 / 4 - 1], [0]])
    mass = ((torch.linspace(-1, 1, 9) - mean) / (output[:, 1:] - 2).exp()).sigmoid().diff()
    assert_close(
        compute_logistic_logits(output, xt, 8).softmax(-1), mass / mass.sum(1, keepdim=True)
    )

    narrow = torch.tensor([1.5, -5.0], requires_grad=True)
    process = CategoricalDiffusion(Ordinal(64, 50), output="logistic")
    x0 = torch.arange(64).repeat(50).view(50, 1, 8, 8)
    loss = process.loss(lambda x, *_: narrow.expand(*x.shape, 2), x0, seed=0)
    assert loss.isfinite() and torch.autograd.grad(loss, narrow)[0].isfinite().all()


@pytest.mark.parametrize(
    "build",
    [
        lambda: Uniform(50_000),
        lambda: Absorbing(50_000),
        lambda: GraphWalk(torch.arange(8192).roll(1)[:, None], [0, 0.5, 2], 0.1),
    ],
)
def test_large_vocabularies_need_no_square_array(build):
    with torch.profiler.profile(profile_memory=True) as profile:
        process = CategoricalDiffusion(build())
        logits = torch.zeros(process.kernel.symbols, requires_grad=True)

        def network(x, time, condition):
            return logits.expand(*x.shape, -1)

        samples = process.sample(network, (2, 4), steps=2, seed=0)
        process.loss(network, samples, seed=0).backward()
        assert process.bound(network, samples, calls=4).total.isfinite().all()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 2**23


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Ordinal(4096), "GiB"),
        (lambda: Embedding(torch.zeros(100_000, 1)), "up to"),
        (lambda: Embedding(torch.eye(2).repeat(2, 1), neighbours=1, leak=0), "disconnected"),
        (lambda: Matrices([[[0.5, 0.6], [1, 0]]]), "sum to 1"),
        (lambda: Matrices(torch.eye(2)), "shape"),
        (lambda: Uniform(3, 2, [0.5]), "2 betas"),
        (lambda: Uniform(3, 2, [1, 0.5]), "below 1"),
        (lambda: Uniform(3, schedule="square"), "Choose from"),
        (lambda: Uniform(0), "one symbol"),
        (lambda: Absorbing(3, state=7), "absorbing state"),
    ],
)
def test_invalid_kernel_arguments_are_rejected(build, message):
    with pytest.raises(InputError, match=message):
        build()


def test_partly_stored_table_gives_identical_results_in_bounded_memory(monkeypatch):
    full = Ordinal(64, 50)
    matrix_bytes = 8 * 64**2
    monkeypatch.setattr("backdrift.categorical.matrices.MAX_STORED_BYTES", 13 * matrix_bytes)
    monkeypatch.setattr("backdrift.categorical.matrices.MAX_CACHE_BYTES", 2 * matrix_bytes)
    partial = Ordinal(64, 50)
    for t in torch.randperm(51, generator=torch.manual_seed(0)).tolist():
        assert torch.equal(partial.get_matrix(0, t), full.get_matrix(0, t))
    assert len(partial._stored) <= 13 and len(partial._recomputed) <= 2
    assert torch.equal(partial.estimate_information_loss(), full.estimate_information_loss())
