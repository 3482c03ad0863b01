import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import regime_jax as rj
from regime_jax._core.linalg import quadratic_form, rank_one_update
from tests import examples, transcription

KEY = jax.random.key(0)
FEATURES, MEASURES, INITIAL = examples.linear(0)
ONE_HOT = np.eye(24).reshape(8, 3, 24)


def linear_mdp():
    return rj.linear_mdp(FEATURES, MEASURES, INITIAL, 4)


def tabular_mdp():
    return rj.tabular_mdp(FEATURES @ MEASURES, FEATURES, INITIAL, 4)


def sparse_mdp():
    table = FEATURES @ MEASURES
    return rj.sparse_mdp(np.indices(table.shape)[2], table, FEATURES, INITIAL, 4)


def arrays(exploration):
    return np.asarray(exploration.trajectories.states), np.asarray(exploration.trajectories.actions)


def test_the_covariance_stays_accurate_on_rank_deficient_float32_updates():
    generator = np.random.default_rng(0)
    vectors = generator.normal(size=(20_000, 8)) @ np.linalg.qr(generator.normal(size=(16, 8)))[0].T
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)
    factor, _ = jax.lax.scan(rank_one_update, jnp.eye(16), vectors)
    probes = np.concatenate([vectors[:200], generator.normal(size=(200, 16))])
    inverse = np.linalg.inv(np.eye(16) + vectors.T.astype(float) @ vectors.astype(float))
    assert_allclose(
        quadratic_form(factor, probes), np.sum(probes @ inverse * probes, 1), rtol=0.005
    )


@pytest.mark.parametrize(
    ("make", "basis"), [(linear_mdp, FEATURES), (tabular_mdp, ONE_HOT), (sparse_mdp, ONE_HOT)]
)
def test_every_action_is_the_one_that_algorithm_4_takes(make, basis):
    # Past 512 episodes, so that the bonuses have been recomputed once.
    found = rj.explore(KEY, make(), episodes=600, bonus=0.8, ridge=1.0, rule="paper")
    states, actions = arrays(found)
    for k in [*range(60), *range(500, 600, 4)]:
        q = transcription.optimistic_q(basis, states[:k], actions[:k], 4, 0.8, 1.0)
        rows = q[np.arange(4), states[k, :-1]]
        assert_allclose(rows[np.arange(4), actions[k]], rows.max(1), atol=2e-5)


@pytest.mark.parametrize("bonus", [0.0, 0.3, 50.0])
def test_algorithm_5_matches_the_transcription(bonus):
    found = rj.explore(KEY, linear_mdp(), episodes=600, bonus=0.8, ridge=1.0, rule="paper")
    table = examples.policy(0, 4, 8, 3)
    policy, data = rj.TabularPolicy(table), (FEATURES, *arrays(found), table)
    # Large enough for the clips to bind.
    rewards = 2 * np.random.default_rng(0).normal(size=table.shape)
    assert_allclose(
        rj.optimistic_value(found.model, rewards, policy, bonus=bonus),
        transcription.algorithm_5(*data, rewards, bonus, 1.0),
        atol=1e-5,
    )
    expected = transcription.estimated_features(*data, bonus, 1.0)
    assert_allclose(rj.optimistic_features(found.model, policy, bonus=bonus), expected, atol=1e-5)
    if bonus == 0:
        assert_allclose(rj.feature_expectations(found.model, policy), expected, atol=1e-5)


def test_the_printed_bonus_explores_nothing():
    found = rj.explore(KEY, linear_mdp(), episodes=50, rule="paper")
    assert not found.trajectories.actions.any()


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("name", ["river_swim", "combination_lock"])
def test_300_episodes_serve_every_single_goal_reward(name, linear):
    def worst_gap(key):
        mdp = rj.envs.load(name, key, linear=linear, horizon=12 if name == "river_swim" else 8).mdp
        pairs = mdp.states * mdp.actions
        goals = jnp.eye(pairs).reshape(mdp.states, mdp.actions, pairs)
        truth, model = mdp.with_features(goals), rj.explore(key, mdp, episodes=300).model
        at_one_step = jnp.eye(mdp.horizon * pairs).reshape(-1, mdp.horizon, pairs)
        at_any_step = jnp.repeat(jnp.eye(pairs)[:, None], mdp.horizon, 1)
        return jax.vmap(
            lambda theta: rj.gap(truth, theta, rj.plan(model.with_features(goals), theta))
        )(jnp.concatenate([at_one_step, at_any_step])).max()

    assert jax.lax.map(worst_gap, jax.random.split(jax.random.key(7), 16)).max() < 0.1


@pytest.mark.parametrize(
    "make", [linear_mdp, sparse_mdp, lambda: rj.envs.continuous_linear(KEY, horizon=3).mdp]
)
def test_fifty_episodes_saved_and_fifty_more_are_a_hundred(make, tmp_path):
    mdp = make()
    rj.save(tmp_path / "half.npz", rj.explore(KEY, mdp, episodes=50))
    resumed = rj.explore(KEY, mdp, episodes=50, resume=rj.load(tmp_path / "half.npz"))
    whole = rj.explore(KEY, mdp, episodes=100)
    assert_array_equal(resumed.trajectories.actions, whole.trajectories.actions)
    for ours, theirs in zip(jax.tree.leaves(resumed), jax.tree.leaves(whole), strict=True):
        assert_allclose(ours, theirs, atol=1e-5)


def test_mixing_the_features_does_not_hinder_exploration():
    river = rj.envs.river_swim(horizon=12).mdp
    mixing = np.random.default_rng(4).normal(size=(12, 12))
    measures = np.linalg.solve(mixing, np.reshape(river.transitions, (12, 6)))
    mdp = rj.linear_mdp(mixing.reshape(6, 2, 12), measures, river.initial, 12)
    goals = np.linalg.inv(mixing).T
    for seed in range(4):
        model = rj.explore(jax.random.key(seed), mdp, episodes=300).model
        assert max(rj.gap(mdp, theta, rj.plan(model, theta)) for theta in goals) < 0.1


def test_resuming_on_another_mdp_or_with_other_settings_is_refused():
    half = rj.explore(KEY, linear_mdp(), episodes=50)
    for mdp, settings in [
        (tabular_mdp(), {}),
        (linear_mdp(), {"ridge": 3}),
        (linear_mdp(), {"rule": "paper"}),
    ]:
        with pytest.raises(ValueError, match="resume"):
            rj.explore(KEY, mdp, episodes=50, resume=half, **settings)


@given(st.integers(0, 2**31))
def test_a_model_from_trajectories_has_their_frequencies(seed):
    generator = np.random.default_rng(seed)
    states, actions = generator.integers(8, size=(6, 5)), generator.integers(3, size=(6, 4))
    counts = np.zeros((8, 3, 8))
    np.add.at(counts, (states[:, :-1], actions, states[:, 1:]), 1)
    counts += (counts.sum(-1, keepdims=True) == 0) * np.eye(8)[:, None]
    model = rj.model_from_trajectories(FEATURES, states, actions)
    assert_allclose(model.transitions, counts / counts.sum(-1, keepdims=True), atol=1e-6)
    assert_allclose(model.initial, np.bincount(states[:, 0], minlength=8) / 6, atol=1e-6)


@given(st.integers(0, 2**31))
def test_a_ridge_model_on_thin_data_keeps_its_mass_and_stays_bounded(seed):
    generator = np.random.default_rng(seed)
    states, actions = generator.integers(8, size=(3, 31)), generator.integers(3, size=(3, 30))
    features = examples.linear(seed)[0]
    model = rj.model_from_trajectories(
        features, states, actions, linear=True, stationary=False, ridge=1e-3
    )
    policy = rj.TabularPolicy(examples.policy(seed, 30, 8, 3))
    expected = rj.feature_expectations(model, policy)
    # The features sum to 1, so their expectations sum to the mass.
    assert_allclose(expected.sum(1), 1, atol=1e-3)
    assert jnp.abs(expected).max() < 100


def test_a_ridge_model_approaches_the_truth():
    mdp = linear_mdp()
    episodes = rj.rollout(KEY, mdp, rj.uniform_policy(mdp), episodes=20_000)
    model = rj.model_from_trajectories(FEATURES, episodes.states, episodes.actions, linear=True)
    assert_allclose(model.transitions, FEATURES @ MEASURES, atol=0.02)


def test_features_that_outcomes_decide_are_learned_and_not_copied():
    task = rj.envs.from_gymnasium("FrozenLake-v1", horizon=5)
    # The goal is six steps away, so no episode can have seen its reward.
    model = rj.explore(KEY, task.mdp, episodes=50).model
    assert task.mdp.features[..., 1].max() > 0.3
    assert model.features[..., 1].max() == 0
