import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose, assert_array_equal

import regime_jax as rj
from tests import examples, transcription

KEY = jax.random.key(0)


def simulated_value(task, policy):
    returns = rj.rollout(KEY, task.mdp, policy, episodes=40_000).totals() @ task.theta
    return float(returns.mean()), float(returns.std()) / 200


def test_the_printed_algorithms_hold_on_sampled_states():
    features, measures, initial = examples.linear(0)
    table = jnp.asarray(features @ measures)
    environment = rj.simulator(
        lambda key: jax.random.choice(key, 8, p=jnp.asarray(initial)),
        lambda key, state, action: jax.random.choice(key, 8, p=table[state, action]),
        lambda state, action: jnp.asarray(features)[state, action],
        actions=3,
        horizon=4,
    )
    found = rj.explore(KEY, environment, episodes=60, bonus=0.8, ridge=1.0, rule="paper")
    states, actions = np.asarray(found.trajectories.states), np.asarray(found.trajectories.actions)
    for k in range(60):
        q = transcription.optimistic_q(features, states[:k], actions[:k], 4, 0.8, 1.0)
        rows = q[np.arange(4), states[k, :-1]]
        assert_allclose(rows[np.arange(4), actions[k]], rows.max(1), atol=2e-5)
    policy = rj.LogLinearPolicy(np.random.default_rng(0).normal(size=(4, 4)))
    tabulated = rj.action_probabilities(rj.linear_mdp(features, measures, initial, 4), policy)
    assert_allclose(
        rj.optimistic_features(found.model, policy, bonus=0.3),
        transcription.estimated_features(features, states, actions, np.asarray(tabulated), 0.3, 1),
        atol=1e-5,
    )


@pytest.mark.parametrize(("name", "limit"), [("continuous_linear", 0.02), ("puddle_world", 0.05)])
def test_a_plan_acts_well_on_states_it_never_saw(name, limit):
    task = rj.envs.load(name, jax.random.key(3))
    model = rj.explore(KEY, task.mdp, episodes=1100).model
    policy = rj.plan(model, task.theta)
    assert rj.gap(task.mdp, task.theta, policy) < limit
    mean, error = simulated_value(task, policy)
    # The grid of puddle_world is an approximation.
    slack = 0.03 if name == "puddle_world" else 0
    assert rj.value(task.mdp, task.theta, policy) == pytest.approx(mean, abs=4 * error + slack)


class Walker(NamedTuple):
    position: jax.Array
    clock: dict


def walk():
    """Each step costs 1 until position 1 is passed. Action 1 walks on, and action 0 back."""

    def step(key, state, action):
        moved = state.position + 0.3 * (2 * action - 1) + 0.05 * jax.random.normal(key)
        return Walker(jnp.maximum(moved, 0), {"steps": state.clock["steps"] + 1})

    def bumps(state, action):
        near = jnp.exp(-(((state.position - jnp.linspace(0, 1, 6)) / 0.2) ** 2))
        return jnp.outer(jax.nn.one_hot(action, 2), near).ravel()

    return rj.simulator(
        lambda key: Walker(jax.random.uniform(key, maxval=0.2), {"steps": jnp.int32(0)}),
        step,
        lambda state, action: jnp.ones(1),
        actions=2,
        horizon=8,
        terminal=lambda state: state.position > 1,
        basis=bumps,
    )


def test_a_pytree_state_with_an_end_runs_through_the_pipeline():
    result = rj.run(KEY, rj.Task(walk(), jnp.array([-1.0])), rj.Config(labels=40, episodes=300))
    assert result.value > -4
    assert np.isnan(result.gap) and result.random_value < -6
    assert not result.model_suspect


def test_a_pytree_state_can_be_saved_and_resumed(tmp_path):
    environment = walk()
    half = rj.explore(KEY, environment, episodes=20)
    rj.save(tmp_path / "half.npz", half)
    resumed = rj.explore(KEY, environment, episodes=20, resume=rj.load(tmp_path / "half.npz"))
    states = resumed.trajectories.states
    assert_array_equal(states.position[:20], half.trajectories.states.position)
    assert_array_equal(states.clock["steps"][:, -1], resumed.trajectories.active.sum(1))
    rebuilt = rj.model_from_trajectories(environment, states, resumed.trajectories.actions)
    assert_allclose(rebuilt.dynamics.measures, resumed.model.dynamics.measures, atol=1e-4)


def slider(basis=lambda aim: jax.nn.softmax(-((8 * aim - jnp.arange(9)) ** 2))):
    def step(key, state, action):
        return jnp.clip(state + 0.2 * (action - 1) + 0.02 * jax.random.normal(key), 0, 1)

    return rj.simulator(
        jax.random.uniform,
        step,
        Partial(_slider_features, jnp.ones(2)),
        actions=3,
        horizon=6,
        basis=lambda state, action: basis(state + 0.2 * (action - 1)),
    )


def _slider_features(units, state, action):
    return units * jnp.array([state, action != 1])


def test_a_features_units_do_not_matter():
    values, environment = [], slider()
    for units in np.array([[1.0, 1], [100, 1], [1e-3, 1000]]):
        scaled = dataclasses.replace(environment, features=Partial(_slider_features, units))
        task = rj.Task(scaled, np.array([1, -0.1]) / units)
        model = rj.explore(KEY, scaled, episodes=300).model
        values.append(simulated_value(task, rj.plan(model, task.theta))[0])
    assert min(values) > 4.4


def test_a_basis_that_gives_nan_does_not_pass():
    broken = slider(basis=lambda aim: jnp.sqrt(0.8 - aim)[None])
    with pytest.raises(ValueError, match="not finite"):
        rj.explore(KEY, broken, episodes=50)
    result = rj.run(KEY, rj.Task(broken, jnp.array([-1.0, 0])), rj.Config("uniform", 8, 50))
    assert np.isnan(result.value)
    assert result.model_suspect


def test_a_bad_simulator_is_refused():
    def make(step=lambda key, state, action: state, features=lambda state, action: state):
        return rj.simulator(lambda key: jnp.zeros(2), step, features, actions=2, horizon=3)

    with pytest.raises(ValueError, match="step must return a state like reset's"):
        make(step=lambda key, state, action: (state, 1.0))
    with pytest.raises(ValueError, match=r"features has shape \(\)"):
        make(features=lambda state, action: state[0])
    with pytest.raises(ValueError, match="no exact model"):
        rj.plan(make(), [1, 1])
