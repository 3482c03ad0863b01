"""Doing a run's work in batches: what must not depend on it, and what it must not cost."""

import copy
import dataclasses
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import regime_jax as rj
from regime_jax._core import deferring
from regime_jax._core.linalg import low_rank_update
from regime_jax._core.padding import room_for
from regime_jax.design import pair_search
from regime_jax.design.pool import target_gain
from regime_jax.mdp import rollouts
from regime_jax.mdp.sampling import draw
from regime_jax.reward import prior
from tests import examples, transcription

KEY = jax.random.key(0)
SEEDS = st.integers(0, 2**31)


@given(SEEDS, st.sampled_from([1, 3, 9]))
def test_the_update_for_one_row_or_many_gives_the_new_inverse(seed, count):
    random = np.random.default_rng(seed)
    factor, rows = np.eye(5) + 0.2 * random.normal(size=(5, 5)), random.normal(size=(count, 5))
    updated = np.asarray(jax.jit(low_rank_update)(factor, rows @ factor)[0])
    expected = np.linalg.inv(np.linalg.inv(factor @ factor.T) + rows.T @ rows)
    assert_allclose(updated @ updated.T, expected, atol=2e-5)


@given(SEEDS, st.sampled_from([1, 5, 37]))
def test_draws_have_their_probabilities_and_never_an_impossible_outcome(seed, size):
    random = np.random.default_rng(seed)
    weights = random.random(size) * (random.random(size) < 0.6) + np.eye(size)[seed % size]
    chances = jnp.asarray(weights / weights.sum())
    drawn = jax.jit(jax.vmap(draw, (None, 0)))(chances, jnp.arange(4096) / 4096)
    assert_allclose(np.bincount(drawn, minlength=size) / 4096, chances, atol=3e-4)
    assert weights[drawn].all()


def test_batches_open_a_deep_lock():
    # Batches of an eighth of the episodes so far would make too few plans to reach the end.
    def gap(key):
        task = rj.envs.combination_lock(key, horizon=40, actions=8)
        model = rj.explore(key, task.mdp, episodes=1200).model
        return rj.gap(task.mdp, task.theta, rj.plan(model, task.theta))

    assert jax.lax.map(gap, jax.random.split(jax.random.key(11), 4)).max() < 1e-3


def test_a_batch_of_seeds_and_a_resumed_exploration_run_the_same_episodes():
    mdp, keys = rj.envs.garnet(KEY, states=200, horizon=5).mdp, jax.random.split(KEY, 3)
    together = jax.vmap(lambda key: rj.explore(key, mdp, episodes=700))(keys)
    for index, key in enumerate(keys):
        alone = rj.explore(key, mdp, episodes=267, resume=rj.explore(key, mdp, episodes=433))
        assert_array_equal(alone.trajectories.states, together.trajectories.states[index])
        assert_array_equal(alone.planner.counts, together.planner.counts[index])
    episodes = alone.trajectories
    counted = rj.model_from_trajectories(mdp.features, episodes.states, episodes.actions)
    assert_allclose(alone.model.transitions, counted.transitions, atol=1e-6)


@pytest.mark.parametrize("kind", ["dense", "sparse", "linear"])
@pytest.mark.parametrize("shape", [(3,), (4, 3)])
def test_a_batch_of_plans_has_the_features_of_the_transcribed_ones(kind, shape):
    features, measures, initial = examples.linear(1, dimension=3)
    table = features @ measures
    mdp = {
        "dense": lambda: rj.tabular_mdp(table, features, initial, 4),
        "sparse": lambda: rj.sparse_mdp(np.indices(table.shape)[2], table, features, initial, 4),
        "linear": lambda: rj.linear_mdp(features, measures, initial, 4),
    }[kind]()
    thetas = np.random.default_rng(0).normal(size=(20, *shape))
    for theta, found in zip(thetas, mdp.optimal_features(jnp.asarray(thetas)), strict=True):
        rewards = np.einsum("sad,hd->hsa", features, np.broadcast_to(theta, (4, 3)))
        policy = np.eye(table.shape[1])[transcription.q_values(table, rewards).argmax(-1)]
        expected = transcription.expected_features(table, features, initial, policy)
        assert_allclose(found, expected if len(shape) == 2 else expected.sum(0), atol=1e-5)


@pytest.mark.parametrize("batch", [20, 4096])
def test_every_plan_of_a_batch_keeps_its_mass_where_values_cancel(batch):
    features, measures, initial = examples.linear(1, dimension=3)
    table = features @ measures
    mdp = rj.sparse_mdp(np.indices(table.shape)[2], table, features, initial, 4)
    thetas = np.random.default_rng(0).normal(size=(40_960 // batch, batch, 4, 3))
    # The features sum to 1, so their expectations sum to the mass.
    assert_allclose(jax.lax.map(mdp.optimal_features, jnp.asarray(thetas)).sum(-1), 1, atol=1e-4)


def test_a_run_that_plans_each_policy_once_asks_what_the_plain_design_does():
    def plainly(key, knowledge, pairs):
        return rj.select_pairs(key, knowledge.model, pairs=pairs)

    def asked(method):
        learner = rj.Learner(mdp, rj.Config(method, labels=150, episodes=100))
        return learner.ask(KEY, learner.init(KEY), pairs=150)

    mdp = rj.envs.garnet(KEY).mdp
    (state, queries), (plain_state, plain) = asked("regime"), asked(plainly)
    assert_array_equal(queries.second.states, plain.second.states)
    assert_allclose(state.forecast.predicted, plain_state.forecast.predicted, atol=1e-4)


@pytest.mark.parametrize("size", [40, 400])
def test_picks_from_shortlists_are_nearly_those_of_an_exhaustive_greedy_search(size):
    random = np.random.default_rng(size)
    features, stakes = 0.05 * random.normal(size=(size, 5)), np.diag([1, 1, 0.5, 0.5, 0.2])
    none = jnp.zeros((0, 2), int)
    arguments = jnp.asarray(20 * features), prior((5,), 20.0), jnp.asarray(stakes), none
    picks = pair_search.greedy_pairs(KEY, *arguments, 100, target_gain)
    # At θ = 0, and with differences this small, every label has the information 1/4.
    differences, precision, shares = features - features[:, None], np.eye(5), []
    open_ = np.ones((size, size), bool)
    for first, second in picks.tolist():
        moved = differences @ np.linalg.inv(precision)
        gains = np.sum((moved @ stakes) ** 2, -1) / (4 + np.sum(moved * differences, -1))
        shares.append(gains[first, second] / gains[open_].max())
        open_[first, second] = open_[second, first] = False
        precision += np.outer(differences[first, second], differences[first, second]) / 4
    assert np.mean(shares) > (0.97 if size == 40 else 0.8)


def test_a_pool_beyond_the_shortlist_repeats_no_pair_until_all_have_come():
    features = np.random.default_rng(0).normal(size=(70, 3))
    picks = rj.pick_pairs(KEY, features, pairs=70 * 69 // 2)
    assert len({frozenset(pair) for pair in picks.tolist() if pair[0] != pair[1]}) == len(picks)


def test_a_sweep_for_cuda_has_no_eigendecomposition_and_no_qr():
    task = rj.envs.random_linear(KEY, states=12, dimension=3, horizon=3)
    config = rj.Config(labels=10, episodes=20)
    runs = jax.jit(jax.vmap(lambda key: rj.run(key, task, config).numbers()))
    traced = runs.trace(jax.random.split(KEY, 2))
    text = traced.lower(lowering_platforms=("cuda",)).as_text().lower()
    assert "cholesky" in text or "potrf" in text
    assert not any(name in text for name in ("syev", "eigh(", "geqrf", "@qr"))


@given(st.integers(0, 10**7))
def test_room_holds_the_rows_with_little_to_spare(rows):
    room = room_for(rows)
    assert rows <= room <= max(256, 2 * rows if rows <= 4096 else 1.25 * rows)
    assert room_for(room) == room


def labelled(rows, features):
    random = np.random.default_rng(0)
    differences = random.normal(size=(rows, features))
    return differences, 1.0 * (random.random(rows) < expit(differences[:, :3].sum(1)))


def test_one_more_label_compiles_nothing(compiled):
    differences, labels = labelled(200, 4)
    for count in range(5, 200, 13):
        data = differences[:count], labels[:count]
        rj.fit_reward(*data)
        asked = np.stack([np.arange(count), np.arange(count) + 1], 1)
        rj.pick_pairs(KEY, differences, pairs=2, posterior=rj.posterior(*data), asked=asked)
        if count == 5:
            compiled.clear()
    assert not compiled


@pytest.mark.parametrize("ridge", [None, 1.0])
def test_a_large_fits_later_fields_are_those_of_the_data_at_the_call(ridge):
    differences, labels = labelled(30_000, 20)
    differences = differences.astype(np.float32)
    expected = jax.jit(rj.fit_reward)(differences, labels, ridge=ridge)
    fits = [rj.fit_reward(differences, labels, ridge=ridge) for _ in range(4)]
    assert all(fit in deferring._makers for fit in fits)
    differences[:] = 0
    assert jax.jit(lambda: fits[3].rank)() == 20
    with jax.enable_x64():
        replaced = dataclasses.replace(fits[0])
    for fit in (replaced, pickle.loads(pickle.dumps(fits[1])), copy.copy(fits[2]), fits[3]):
        for ours, theirs in zip(jax.tree.leaves(fit), jax.tree.leaves(expected), strict=True):
            assert ours.dtype == theirs.dtype
            assert_allclose(ours, theirs, rtol=1e-3, atol=1e-5)
    # A float64 Newton step from θ, under the ridge that it reports, goes nowhere.
    rows, theta = labelled(30_000, 20)[0], np.asarray(fits[3].theta, float)
    chances = expit(rows @ theta)
    gradient = rows.T @ (chances - labels) + fits[3].ridge * theta
    assert np.abs(np.linalg.solve(rows.T * chances * (1 - chances) @ rows, gradient)).max() < 1e-4


def test_fits_that_are_kept_do_not_all_hold_their_data():
    data = labelled(30_000, 20)
    fits = [rj.fit_reward(*data, ridge=1.0) for _ in range(10)]
    assert sum(fit in deferring._makers for fit in fits) == deferring.MAX_WAITING
    last = weakref.ref(fits.pop())
    gc.collect()
    assert last() is None


@pytest.mark.parametrize("rewards", [3, 70])
def test_large_plans_are_shared_and_give_the_episodes_of_separate_ones(rewards, monkeypatch):
    monkeypatch.setattr(rollouts, "HELD", 0)
    monkeypatch.setattr(rj.MDP, "batch", 8)
    key, random = jax.random.key(2), np.random.default_rng(0)
    mdp = rj.envs.garnet(key).mdp
    policies = rj.OptimalFor(
        np.float32(random.normal(size=(rewards, 8)))[random.integers(rewards, size=300)]
    )
    shared = jax.jit(rollouts.run_distinct)(key, mdp, mdp, policies)
    separate = jax.jit(rollouts.run_policies)(key[None], mdp, mdp, policies)
    assert jax.tree.all(jax.tree.map(np.array_equal, shared, separate))
