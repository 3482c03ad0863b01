import gymnasium
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import regime_jax as rj
from tests import examples

KEY = jax.random.key(0)


def optimum(task):
    return rj.value(task.mdp, task.theta, rj.plan(task.mdp, task.theta))


@pytest.mark.parametrize(
    ("name", "horizon", "value"),
    [("FrozenLake-v1", None, 0.744190), ("CliffWalking-v1", 100, -13), ("Taxi-v4", None, 7.93)],
)
def test_gymnasium_optima(name, horizon, value):
    assert_allclose(optimum(rj.envs.from_gymnasium(name, horizon=horizon)), value, rtol=1e-5)


def test_a_plan_earns_its_value_in_gymnasium_itself():
    environment = gymnasium.make("FrozenLake-v1")
    task = rj.envs.from_gymnasium(environment)
    choices = np.argmax(rj.plan(task.mdp, task.theta).probabilities, -1)
    total = 0
    for seed in range(1000):
        state, _ = environment.reset(seed=seed)
        for step in range(100):
            state, reward, ended, _, _ = environment.step(int(choices[step, state]))
            total += reward
            if ended:
                break
    assert total / 1000 == pytest.approx(0.744, abs=0.045)


def test_a_labeller_sees_what_happened_on_frozen_lake():
    task = rj.envs.from_gymnasium("FrozenLake-v1")
    episodes = rj.rollout(KEY, task.mdp, rj.plan(task.mdp, task.theta), episodes=2000)
    returns = np.asarray(episodes.totals() @ task.theta)
    assert set(returns.tolist()) == {0, 1}
    assert returns.mean() == pytest.approx(0.744, abs=0.03)


@pytest.mark.parametrize(
    "features",
    [
        np.eye(64).reshape(16, 4, 64),
        lambda state, action, reached: [reached == 15, reached in (5, 7)],
    ],
)
def test_the_users_features_keep_the_values(features):
    task = rj.envs.from_gymnasium("FrozenLake-v1", features=features)
    assert_allclose(optimum(task), 0.744190, rtol=1e-4)


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (lambda: "Blackjack-v1", {"features": np.ones((2, 1))}, "no transition table.*function"),
        (lambda: "Nowhere-v0", {}, "cannot make 'Nowhere-v0'"),
        (lambda: "FrozenLake-v1", {"features": np.ones((16, 1))}, "not linear in features"),
    ],
)
def test_what_a_table_cannot_describe_is_refused(make, settings, message):
    with pytest.raises(ValueError, match=message):
        rj.envs.from_gymnasium(make(), **settings)


def test_the_shortest_time_limit_is_the_horizon():
    lake = gymnasium.make("FrozenLake-v1")
    for inner, horizon in ((lake, 100), (lake.unwrapped, 500)):
        assert (
            rj.envs.from_gymnasium(gymnasium.wrappers.TimeLimit(inner, 500)).mdp.horizon == horizon
        )


def test_the_built_in_tasks_are_as_defined():
    river = rj.envs.river_swim()
    assert_allclose(river.mdp.transitions[2, 1], [0, 0.05, 0.6, 0.35, 0, 0])
    assert_allclose(river.mdp.transitions[[0, 5], 1].sum(0), [0.4, 0.6, 0, 0, 0.4, 0.6])
    lock = rj.envs.combination_lock(KEY)
    assert optimum(lock) == 1
    assert_allclose(rj.value(lock.mdp, lock.theta, rj.uniform_policy(lock.mdp)), 4.0**-8, rtol=1e-5)
    garnet = rj.envs.garnet(KEY).mdp
    assert ((garnet.transitions > 0).sum(-1) == 3).all()
    assert_allclose(np.linalg.norm(garnet.features, axis=-1), 1, rtol=1e-5)
    grid = rj.envs.gridworld(KEY).mdp
    assert grid.features[:, 0].sum(0).tolist() == [27] + [2] * 11
    assert_allclose(grid.transitions[24, 0, [17, 31, 23, 25, 24]], [0.92] + [0.02] * 4, rtol=1e-5)


def test_a_task_is_read_from_npz(tmp_path):
    transitions, features, initial = examples.tabular(0)
    arrays = {"features": features, "initial": initial, "horizon": 3.0, "theta": [1, 0, -1]}
    path = str(tmp_path / "task.npz")
    np.savez(path, transitions=transitions, feature_names=["a", "b", "c"], **arrays)
    task = rj.envs.load(path, KEY)
    assert_allclose(task.mdp.transitions, transitions, atol=1e-6)
    assert (task.feature_names, task.mdp.horizon) == (("a", "b", "c"), 3)
    np.savez(path, successors=transitions.argmax(-1), **arrays)
    assert_allclose(rj.envs.load(path, KEY).mdp.transitions, np.eye(4)[transitions.argmax(-1)])
    for extra, message in [
        ({}, "exactly one of 'transitions'"),
        ({"transitions": transitions, "terminals": np.zeros(4)}, "Did you mean 'terminal'"),
        ({"transitions": np.array([{}], object)}, "cannot read"),
    ]:
        np.savez(path, **arrays, **extra)
        with pytest.raises(ValueError, match=message):
            rj.envs.load(path, KEY)
