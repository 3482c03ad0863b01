import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import regime_jax as rj
from tests import examples, transcription

seeds = st.integers(0, 2**31)
KEY = jax.random.key(0)


@given(seeds, st.sampled_from([(), (3,)]))
def test_feature_expectations_match_the_transcription(seed, steps):
    transitions, features, initial = examples.tabular(seed, steps=steps)
    policy = examples.policy(seed, 3, 4, 3)
    mdp = rj.tabular_mdp(transitions, features, initial, 3)
    assert_allclose(
        rj.feature_expectations(mdp, rj.TabularPolicy(policy)),
        transcription.expected_features(transitions, features, initial, policy),
        atol=1e-5,
    )
    assert_allclose(mdp.transitions, transitions, atol=1e-6)
    assert_allclose(mdp.features, features, atol=1e-6)


@given(seeds)
def test_dense_sparse_and_linear_forms_agree(seed):
    features, measures, initial = examples.linear(seed)
    table = features @ measures
    # Every successor is listed twice, with half of its probability.
    lists = np.broadcast_to(np.tile(np.arange(8), 2), (8, 3, 16))
    forms = [
        rj.tabular_mdp(table, features, initial, 4),
        rj.sparse_mdp(lists, np.tile(table, 2) / 2, features, initial, 4),
        rj.linear_mdp(features, measures, initial, 4),
    ]
    theta = np.random.default_rng(seed).normal(size=(4, 4))
    best = initial @ transcription.q_values(table, np.einsum("sad,hd->hsa", features, theta))[
        0
    ].max(1)
    for mdp in forms:
        assert_allclose(rj.value(mdp, theta, rj.plan(mdp, theta)), best, atol=1e-5)


@given(seeds, st.sampled_from([(2,), (3, 2)]))
def test_the_plan_is_the_best_of_all_policies(seed, shape):
    arrays = examples.tabular(seed, states=2, actions=2, dimension=2, steps=(3,))
    theta = np.random.default_rng(seed).normal(size=shape)
    values = [
        np.sum(transcription.expected_features(*arrays, policy) * theta)
        for policy in transcription.deterministic_policies(3, 2, 2)
    ]
    mdp = rj.tabular_mdp(*arrays, 3)
    assert_allclose(rj.value(mdp, theta, rj.plan(mdp, theta)), max(values), atol=1e-5)
    assert rj.gap(mdp, theta, rj.plan(mdp, theta)) < 1e-4
    assert_allclose(rj.gap(mdp, theta, rj.uniform_policy(mdp)), 1, atol=1e-4)


def test_the_soft_plan_is_that_of_section_e8():
    transitions, features, initial = examples.tabular(0)
    theta, values, expected = np.array([1.0, -2.0, 0.5]), np.zeros(4), []
    for _ in range(3):
        weights = np.exp((features @ theta + transitions @ values) / 0.7)
        values = 0.7 * np.log(weights.sum(1))
        expected.insert(0, weights / weights.sum(1, keepdims=True))
    mdp = rj.tabular_mdp(transitions, features, initial, 3)
    assert_allclose(rj.plan(mdp, theta, temperature=0.7).probabilities, expected, atol=1e-5)
    traced = jax.jit(lambda heat: rj.plan(mdp, theta, temperature=heat))(0.0)
    assert_allclose(traced.probabilities, rj.plan(mdp, theta).probabilities)


def test_a_log_linear_policy_is_a_softmax():
    transitions, features, initial = examples.tabular(0)
    weights = np.random.default_rng(1).normal(size=(2, 3))
    odds = np.exp(np.einsum("sad,hd->hsa", features, weights))
    mdp = rj.tabular_mdp(transitions, features, initial, 2)
    table = rj.action_probabilities(mdp, rj.LogLinearPolicy(weights))
    assert_allclose(table, odds / odds.sum(-1, keepdims=True), atol=1e-6)


@pytest.mark.parametrize("form", ["dense", "sparse", "linear"])
def test_rollouts_follow_the_occupancies(form):
    features, measures, initial = examples.linear(1)
    table, policy = features @ measures, examples.policy(1, 3, 8, 3)
    mdp = {
        "dense": lambda: rj.tabular_mdp(table, features, initial, 3),
        "sparse": lambda: rj.sparse_mdp(np.indices(table.shape)[2], table, features, initial, 3),
        "linear": lambda: rj.linear_mdp(features, measures, initial, 3),
    }[form]()
    episodes = rj.rollout(KEY, mdp, rj.TabularPolicy(policy), episodes=40_000)
    seen = np.zeros((3, 8, 3))
    np.add.at(seen, (np.arange(3), episodes.states[:, :-1], episodes.actions), 1 / 40_000)
    assert_allclose(seen, transcription.occupancies(table, initial, policy), atol=0.008)
    assert_allclose(
        episodes.features, features[episodes.states[:, :-1], episodes.actions], atol=1e-6
    )


def test_nothing_accrues_after_the_end():
    # Action 0 moves along a chain whose third state is terminal; action 1 stays.
    transitions = np.stack([np.roll(np.eye(3), 1, 1), np.eye(3)], 1)
    transitions[2] = 0
    mdp = rj.tabular_mdp(transitions, np.ones((3, 2, 1)), [1, 0, 0], 5, terminal=[0, 0, 1])
    tables = np.broadcast_to(np.eye(2)[None, :, None, None], (1, 2, 5, 3, 2))
    queries = rj.collect(KEY, mdp, rj.Design(rj.TabularPolicy(jnp.asarray(tables)), mdp))
    assert queries.differences.tolist() == [[3]]
    assert queries.first.active.tolist() == [[True, True, False, False, False]]
    assert rj.value(mdp, [1], rj.TabularPolicy(tables[0, 0])) == 2


def test_constructors_work_under_jit_and_grad():
    transitions, features, initial = examples.tabular(0)
    policy = examples.policy(0, 2, 4, 3)

    def total(features):
        mdp = rj.tabular_mdp(transitions, features, initial, 2)
        return rj.value(mdp, jnp.ones(3), rj.TabularPolicy(policy))

    visits = transcription.occupancies(transitions, initial, policy).sum(0)
    assert_allclose(jax.jit(jax.grad(total))(features)[..., 0], visits, atol=1e-6)


def test_rounding_in_rows_is_accepted():
    thirds = np.full((3, 1, 3), 1 / 3, np.float32)
    over = np.array([[[0.1, 0.2, 0.7 + 2e-16]]] * 3)
    for table in (thirds, over):
        mdp = rj.tabular_mdp(table, np.ones((3, 1, 1)), thirds[0, 0], 2)
        assert_allclose(rj.value(mdp, [1.0], rj.uniform_policy(mdp)), 2, rtol=1e-6)


def changed(array, index, value):
    array = np.array(array)
    array[index] = value
    return array


P, F, INITIAL = examples.tabular(0)
PHI, MU, START = examples.linear(0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((changed(P, (2, 1), P[2, 1] * 0.9), F, INITIAL, 2), r"transitions\[2, 1\] sums to 0.9"),
        ((changed(P, (2, 1, 0), -0.1), F, INITIAL, 2), r"transitions\[2, 1, 0\] is -0.1"),
        ((changed(P, (0, 1, 3), np.nan), F, INITIAL, 2), r"transitions\[0, 1, 3\] is nan"),
        ((changed(P, (0, 1, 3), np.inf), F, INITIAL, 2), r"transitions\[0, 1, 3\] is inf"),
        ((P.swapaxes(0, 1), F, INITIAL, 2), r"\(3, 4, 4\).*\[S, A, S\] = \(4, 3, 4\)"),
        ((np.stack([P] * 3), F, INITIAL, 2), r"\[H, S, A, S\] = \(2, 4, 3, 4\)"),
        ((P, changed(F, (1, 1, 1), np.nan), INITIAL, 2), r"features\[1, 1, 1\] is nan"),
        ((P, F[..., 0], INITIAL, 2), r"features has shape \(4, 3\)"),
        ((P, F, INITIAL / 2, 2), "initial sums to 0.5"),
        ((P, F, INITIAL[:3], 2), r"initial has shape \(3,\)"),
        ((P, F, INITIAL, 0), "horizon must be at least 1"),
        ((P, F, INITIAL, 2.5), "horizon must be a whole number"),
        (("table", F, INITIAL, 2), "transitions must be an array of numbers"),
    ],
)
def test_a_bad_table_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        rj.tabular_mdp(*arguments)


def test_other_bad_input_is_refused():
    mdp = rj.tabular_mdp(P, F, INITIAL, 2)
    signed = np.array([[[2.0, -1.0]], [[0.5, 0.5]]])
    refusals = {
        "sums to 0.9": lambda: rj.linear_mdp(PHI, MU * 0.9, START, 2),
        "gives state 1 the probability -1": lambda: rj.linear_mdp(signed, np.eye(2), [1, 0], 2),
        r"measures has shape \(8, 4\)": lambda: rj.linear_mdp(PHI, MU.T, START, 2),
        r"successors\[0, 0, 0\] is 4": lambda: rj.sparse_mdp(np.full(P.shape, 4), P, F, INITIAL, 2),
        r"theta has shape \(2,\)": lambda: rj.plan(mdp, [1, 2]),
        r"theta\[1\] is nan": lambda: rj.plan(mdp, [1, np.nan, 0]),
        "temperature is -1": lambda: rj.plan(mdp, [1, 2, 3], temperature=-1),
        "policy.probabilities has shape": lambda: rj.value(mdp, [1, 2, 3], rj.TabularPolicy(P)),
        "above the limit of 8 GB": lambda: rj.rollout(
            KEY, mdp, rj.uniform_policy(mdp), episodes=10**9
        ),
        "key must be made by": lambda: rj.explore(0, mdp, episodes=1),
        "not Task": lambda: rj.plan(rj.Task(mdp, np.ones(3)), np.ones(3)),
    }
    for message, call in refusals.items():
        with pytest.raises(ValueError, match=message):
            call()
