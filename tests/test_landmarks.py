"""The landmark planner's parts against exact answers, and the whole on JAX simulators."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.spatial import KDTree

import regime_jax as rj
from regime_jax._core.neighbours import Index
from regime_jax.exploration import transitions
from regime_jax.planning.landmarks import DISCOUNT

KEY = jax.random.key(0)
SEEDS = st.integers(0, 2**32 - 1)


@jax.jit
def nearest(points, used, queries):
    return jax.vmap(lambda query: Index.of(points, used).nearest(query, 6))(queries)


@given(SEEDS, st.sampled_from([3, 100, 700, 1024]))
def test_the_index_finds_nearly_all_of_the_true_neighbours(seed, count):
    random = np.random.default_rng(seed)
    points = random.normal(size=(1024, 3)) * random.choice([0.1, 1], (1024, 1))
    used, queries = random.permutation(1024) < count, random.normal(size=(200, 3))
    rows, squares = map(np.asarray, nearest(points, used, queries))
    exact = KDTree(points[used]).query(queries, 6)[0] ** 2
    assert used[rows[np.isfinite(squares)]].all()
    assert np.isclose(squares, exact, rtol=1e-3).mean() > 0.95
    assert_allclose(squares[:, 0], np.sum((points[rows[:, 0]] - queries) ** 2, 1), rtol=1e-3)


@given(SEEDS)
def test_local_weights_are_a_ridge_regressions_and_convex_ones_keep_the_mean(seed):
    random = np.random.default_rng(seed)
    offsets, prior = random.normal(size=(3, 16, 1)), random.dirichlet(np.full(16, 5.0))[:, None]
    rows = np.c_[np.ones(16), offsets[..., 0].T]
    ridge = transitions.SLOPE_RIDGE * np.sum(prior * offsets**2) * np.diag([0, 1, 1, 1])
    expected = np.linalg.solve(rows.T @ (prior * rows) + ridge, (prior * rows).T)[0]
    assert_allclose(
        jax.jit(transitions.regression_weights)(offsets, prior)[:, 0], expected, atol=1e-4
    )
    # A small step from the middle of the points must not be rounded away.
    offsets = offsets - np.sum(prior * offsets, 1, keepdims=True) + 0.1
    weights = np.asarray(jax.jit(transitions.convex_weights)(offsets, prior))
    assert weights.min() >= 0 and weights.sum() == pytest.approx(1, abs=1e-5)
    assert np.abs(np.sum(weights * offsets, 1)).max() < 0.01


@given(SEEDS)
def test_thinning_keeps_rare_places_and_rare_endings(seed):
    random = np.random.default_rng(seed)
    origins = np.r_[0.05 * random.normal(size=(1990, 2)), random.uniform(3, 30, (10, 2))]
    origins, ended = origins.astype(np.float32), np.arange(2000) == 0
    new = transitions.Transitions(origins, origins, origins, ended, None, np.ones(2000, bool))
    old = jax.tree.map(lambda leaf: jnp.zeros_like(leaf[:128]), new)
    kept = jax.jit(transitions.thinned)(jax.random.key(seed), old, new, jnp.ones(2))
    assert kept.used.all() and kept.ended.sum() == 1 and np.sum(kept.origins[:, 0] > 1) >= 9


def cart(features=None):
    """A cart with momentum that falls off at ±2."""

    def step(key, state, action):
        speed = 0.8 * state["speed"] + 0.1 * (action - 1) + 0.005 * jax.random.normal(key)
        return {"place": state["place"] + speed, "speed": speed}

    return rj.simulator(
        lambda key: {
            "place": jax.random.uniform(key, minval=-0.3, maxval=0.3),
            "speed": jnp.zeros(()),
        },
        step,
        features,
        actions=3,
        horizon=12,
        terminal=lambda state: jnp.abs(state["place"]) > 2,
    )


def near_the_dock(state, action):
    return jnp.exp(-2 * (state["place"] - 1) ** 2)


def dock_and_effort(state, action):
    return jnp.array([near_the_dock(state, action), action != 1])


@pytest.fixture(scope="module")
def explored():
    world = cart(dock_and_effort)
    return world, rj.explore(KEY, world, episodes=300)


def test_value_iteration_matches_a_float64_transcription(explored):
    model = jax.device_get(explored[1].model)
    rewards, values, advantages = model.features.astype(float) @ [1, -0.1], 0, []
    for _ in range(12):
        later = np.broadcast_to(values, len(rewards.T))[model.successors]
        scores = rewards + DISCOUNT * np.sum(model.probabilities * later, 0)
        values = scores.max(0)
        advantages.append((scores - values).T)
    assert_allclose(rj.plan(model, [1, -0.1]).advantages, advantages, atol=1e-4)
    assert model.probabilities.min() >= 0 and model.probabilities.sum(0).max() < 1 + 1e-5


def test_the_stages_work_on_landmarks_and_the_model_keeps_its_promise(explored, tmp_path):
    (world, found), theta = explored, np.array([1, -0.1])
    queries = rj.collect(KEY, world, rj.select_pairs(KEY, found.model, pairs=40))
    fit = rj.fit_reward(queries.differences, rj.teachers.bradley_terry(KEY, queries, theta))
    rj.save(tmp_path / "policy.npz", rj.plan(found.model, fit.theta))
    policy = rj.load(tmp_path / "policy.npz")
    real = rj.rollout(KEY, world, policy, episodes=500).totals().mean(0) @ theta
    assert real > 7
    assert rj.value(found.model, theta, policy) == pytest.approx(float(real), rel=0.05)
    assert [policy({"place": place, "speed": 0.0}) for place in (0.0, 1.7)] == [2, 0]
    with pytest.raises(ValueError, match="the observation has shape"):
        policy(np.zeros(3))


def test_a_whole_run_with_no_features_compiles_and_maps_over_seeds():
    task, config = rj.Task(cart(), near_the_dock), rj.Config(labels=32, episodes=200, rounds=4)
    results = jax.jit(jax.vmap(lambda key: rj.run(key, task, config)))(jax.random.split(KEY, 2))
    assert (results.value > 7).all() and (results.random_value < 3).all()
    assert np.isnan(results.gap).all() and not results.model_suspect.any()
    assert (results.value_error > 0).all() and (results.value_error < 0.05).all()


def test_a_model_that_promises_too_much_is_improved_by_its_trials(explored):
    world = explored[0]
    learner = rj.Learner(world, rj.Config(labels=40, episodes=300, rounds=1))
    state, queries = learner.ask(KEY, learner.init(KEY))
    state = learner.tell(state, queries, queries.differences[:, 0] > 0)
    # Every landmark is made to look as good as the dock, whatever is done there.
    wrong = dataclasses.replace(state.model, features=jnp.ones_like(state.model.features))
    misled = dataclasses.replace(state.dynamics, model=wrong)
    mended = learner.result(KEY, dataclasses.replace(state, dynamics=misled))
    stuck = dataclasses.replace(state, dynamics=dataclasses.replace(misled, planner=None))
    stuck = learner.result(KEY, stuck)
    assert stuck.model_suspect and stuck.model_error > 0.5 and not mended.model_suspect
    assert mended.trial.delivered.mean > 2 * stuck.trial.delivered.mean
    assert mended.dynamics.episodes > stuck.dynamics.episodes


def test_settings_of_the_ridge_model_choose_it_or_are_refused():
    with pytest.raises(ValueError, match="planned on landmarks"):
        rj.explore(KEY, cart(), episodes=5, rule="paper")
    with pytest.raises(ValueError, match="does not suit this world"):
        rj.Learner(rj.envs.river_swim().mdp, rj.Config(planner="landmarks"))
    for settings, planner in [({}, "landmarks"), ({"per_step": True}, "ridge")]:
        assert rj.Learner(cart(dock_and_effort), rj.Config(**settings)).config.planner == planner
