"""The constructor, the loss mask, conditions and sampler options."""

import copy
import inspect
import pickle

import pytest
import torch
from categorical.enumeration import CASES, K, LookupNetwork, N, compute_kl
from torch.testing import assert_close

from backdrift.categorical import (
    D3PM,
    Absorbing,
    Autoregression,
    Autoregressive,
    CategoricalDiffusion,
    ContinuousMaskedDiffusion,
    MaskedDiffusion,
    Ordinal,
    Uniform,
)
from backdrift.conditioning import NO_LABEL, Condition
from backdrift.runtime.errors import InputError
from backdrift.sampler_config import SamplerConfig

X0 = torch.tensor([1, 2])


@pytest.mark.parametrize(
    ("kernel", "continuous", "implementation"),
    [
        (Ordinal(K, 4), True, D3PM),
        (Absorbing(K, state=1), True, D3PM),
        (Absorbing(K), True, ContinuousMaskedDiffusion),
        (Absorbing(K), False, MaskedDiffusion),
        (Autoregressive(K, N), True, Autoregression),
    ],
)
def test_constructor_chooses_an_implementation_that_survives_copying(
    kernel, continuous, implementation
):
    process = CategoricalDiffusion(kernel=kernel, continuous=continuous, loss_scale=2).to("cpu")
    network = LookupNetwork(kernel.states)
    expected = process.loss(network, X0[None], seed=0)
    for clone in (copy.copy(process), copy.deepcopy(process), pickle.loads(pickle.dumps(process))):
        assert type(clone) is implementation and isinstance(clone, CategoricalDiffusion)
        assert clone.loss(network, X0[None], seed=0) == expected


def test_signature_lists_the_documented_parameters():
    expected = "kernel reverse output hybrid continuous single_term loss_scale default_sampler"
    assert " ".join(inspect.signature(CategoricalDiffusion).parameters) == expected


@pytest.mark.parametrize("scored", [0, 1])
@pytest.mark.parametrize("name", CASES)
def test_loss_mask_gives_the_enumerated_bound_given_clean_context(name, scored):
    kernel, chain = CASES[name]
    network = LookupNetwork(chain.states)
    expected = 0
    for t in range(1, chain.steps + 1):
        marginal = chain.multiply_steps(0, t, scored)[X0[scored]]
        for state in marginal.nonzero()[:, 0]:
            xt = X0.index_fill(0, torch.tensor(scored), state)
            logits = network(xt[None], torch.tensor([t / chain.steps]), None)[0, scored]
            model = chain.compute_position_reverse(logits, state, t - 1, t, scored, "mixture")
            joint = (
                chain.multiply_steps(0, t - 1, scored)[X0[scored]]
                * chain.multiply_steps(t - 1, t, scored)[:, state]
            )
            expected += marginal[state] * compute_kl(joint / joint.sum(), model)

    def check_context(x, time, condition):
        assert (x[:, 1 - scored] == X0[1 - scored]).all()
        return network(x, time, condition)

    process = CategoricalDiffusion(kernel, hybrid=0, continuous=False)
    loss_mask = torch.arange(N) == scored
    loss = process.loss(check_context, X0.expand(3000, -1), seed=0, loss_mask=loss_mask)
    assert float(loss) == pytest.approx(float(expected), rel=0.06)


def test_loss_mask_in_continuous_time_is_the_nll_of_the_scored_tokens():
    network = LookupNetwork(K + 1, timeless=True)
    loss_mask = torch.tensor([[True, False], [False, True], [False, False]])
    log_p = network(X0.where(~loss_mask, K), None, None).log_softmax(-1)[:, range(N), X0]
    process = CategoricalDiffusion(Absorbing(K))
    loss = process.loss(network, X0.expand(3, -1), seed=0, loss_mask=loss_mask)
    assert_close(loss, -log_p[loss_mask].mean())


def test_loss_mask_with_a_causal_network_selects_terms():
    network = LookupNetwork(K + 1, timeless=True)
    network.causal = True
    process = CategoricalDiffusion(Autoregressive(K, N))
    loss = process.loss(network, X0[None], loss_mask=torch.tensor([False, True]))
    assert_close(loss, -network(X0[None], None, None)[0, 1].log_softmax(-1)[X0[1]])


@pytest.mark.parametrize(
    ("loss_mask", "message"), [(torch.ones(N), "boolean"), (torch.ones(3) > 0, "does not fit")]
)
def test_invalid_loss_mask_is_rejected(loss_mask, message):
    with pytest.raises(InputError, match=f"loss_mask.*{message}"):
        CategoricalDiffusion(Uniform(K)).loss(LookupNetwork(K), X0[None], loss_mask=loss_mask)


@pytest.mark.parametrize("guidance", [0, 1, 3])
@pytest.mark.parametrize("has_classifier", [False, True])
@pytest.mark.parametrize("kernel", [Absorbing(K), Uniform(K, 8)])
def test_condition_and_label_tensor_give_equal_results(kernel, has_classifier, guidance):
    def get_labels(condition):
        if isinstance(condition, Condition):
            values, present = condition.fields["class"]
            return values.where(present, NO_LABEL)
        return torch.tensor([NO_LABEL]) if condition is None else condition

    def network(x, time, condition):
        is_label = torch.arange(K) == get_labels(condition)[:, None, None]
        return is_label.double().expand(*x.shape, -1)

    def classifier(one_hot, time, condition):
        return one_hot[torch.arange(len(one_hot)), :, get_labels(condition)].sum(1)

    def compute_results(condition):
        gaps = torch.arange(4) >= torch.arange(30)[:, None] % 4
        samples = process.sample(
            network,
            gaps.shape,
            condition=condition,
            guidance=guidance,
            classifier=classifier if has_classifier else None,
            known=torch.tensor(0),
            gaps=gaps,
            seed=0,
        )
        bound = process.bound(network, samples, condition, exact=True, seed=0)
        return samples, bound.total, process.loss(network, samples, condition, seed=0)

    network.timeless = True
    process = CategoricalDiffusion(kernel)
    labels = torch.arange(30) % K
    condition = Condition.from_tensors(**{"class": labels})
    assert_close(compute_results(condition), compute_results(labels), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("kernel", "config", "description"),
    [
        (Absorbing(K), SamplerConfig(), "random sampler, up to 6 steps"),
        (Absorbing(K), SamplerConfig(sampler="ancestral"), "ancestral sampler, up to 256 steps"),
        (Autoregressive(K, 9), SamplerConfig(), "ancestral sampler, up to 6 steps"),
        (Uniform(K), SamplerConfig(steps=7), "ancestral sampler, up to 7 steps"),
    ],
)
def test_plan_describes_the_sampler(kernel, config, description):
    plan = CategoricalDiffusion(kernel).plan_sampling(config, (2, 3), is_filling=False)
    assert plan.description == description


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        (Uniform(K), {"eta": 1.0}, "eta"),
        (Uniform(K), {"noise": torch.zeros(2, N)}, "noise"),
        (Uniform(K), {"resamples": 2}, "only when filling"),
        (Absorbing(K), {"resamples": 2, "known": X0, "gaps": X0 > 1}, "resamples"),
    ],
)
def test_inapplicable_option_is_rejected(kernel, options, message):
    with pytest.raises(InputError, match=message):
        CategoricalDiffusion(kernel).sample(LookupNetwork(kernel.states), (2, N), **options)
