"""Environments that are stepped as Python."""

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import regime_jax as rj
from regime_jax.sweeps.fingerprint import fingerprints
from regime_jax.worlds.spaces import Spaces, entry_names, numbers, rebuilt
from tests import simulators
from tests.simulators import Corridor, Gated, GatedLine, GatedTable, RewardedCart

KEY = jax.random.key(0)
CONFIG = rj.Config(labels=24, episodes=200, rounds=3)

LEAVES = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-2, 2)),
    st.builds(spaces.MultiBinary, st.integers(1, 2)),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 3), min_size=1, max_size=2)),
    st.builds(
        spaces.Box,
        st.just(-1),
        st.just(2),
        st.sampled_from([(), (1,), (2, 1)]),
        st.sampled_from([np.float32, np.float64, np.int8]),
    ),
)
SPACES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, min_size=1, max_size=2).map(spaces.Tuple),
        st.dictionaries(st.sampled_from("ba"), inner, min_size=1).map(spaces.Dict),
    ),
    max_leaves=3,
)


@given(SPACES, LEAVES)
def test_observations_come_back_as_they_were_and_every_action_is_in_its_space(seen, actions):
    seen.seed(0)
    described, observation = Spaces.of(seen, actions), seen.sample()
    entries = described.entries(described.state(observation))
    again = rebuilt(described.observations, entries)
    assert seen.contains(again)
    assert_array_equal(spaces.flatten(seen, again), spaces.flatten(seen, observation))
    assert len(list(entry_names(described.observations))) == len(entries)
    choices = list(map(described.action, range(len(described.choices))))
    assert all(map(actions.contains, choices))
    assert len({tuple(numbers(described.actions, each)) for each in choices}) == len(choices)


@pytest.mark.parametrize(
    ("seen", "actions", "message"),
    [
        (spaces.Text(5), spaces.Discrete(2), r"observations include Text.*Wrap"),
        (spaces.Box(0, 255, (96, 96, 3), np.uint8), spaces.Discrete(2), r"Box.*27,648.*Wrap"),
        (spaces.Discrete(10**6), spaces.Discrete(2), r"Discrete\(1000000\).*Wrap"),
        (
            spaces.Discrete(2),
            spaces.Box(-1, 1, (6,)),
            r"Box\(-1.0, 1.0, \(6,\).*6 continuous.*Wrap",
        ),
        (spaces.Discrete(2), spaces.Box(-np.inf, np.inf, (1,)), "no bounds"),
        (spaces.Discrete(2), spaces.MultiBinary(20), r"MultiBinary\(20\).*Wrap"),
        (spaces.Box(0, 1, (600,)), spaces.Discrete(2), r"Box\(0.0, 1.0, \(600,\).*Wrap"),
        (spaces.Box(0, 1, (1,)), spaces.Discrete(100), r"Discrete\(100\).*Wrap"),
    ],
)
def test_a_space_that_cannot_be_used_is_named_with_what_to_do(seen, actions, message):
    env = Corridor()
    env.observation_space, env.action_space = seen, actions
    with pytest.raises(ValueError, match=message):
        rj.envs.from_gymnasium(env, horizon=3)


def real_return(env, policy, horizon, episodes=100):
    returns = np.zeros(episodes)
    for seed in range(episodes):
        observation, _ = env.reset(seed=seed)
        for step in range(horizon):
            observation, reward, ended, cut, _ = env.step(policy(observation, step))
            returns[seed] += reward
            if ended or cut:
                break
    return returns.mean(), returns.std() / episodes**0.5


@pytest.mark.parametrize("dock", [1.0, -0.7])
def test_a_run_learns_a_wish_and_reports_what_the_policy_really_earns(dock, tmp_path):
    task = rj.envs.from_gymnasium(lambda: RewardedCart(dock), horizon=12, optimal_value=0)
    result = rj.run(KEY, task, CONFIG)
    rj.save(tmp_path / "result.npz", result)
    mean, error = real_return(RewardedCart(dock), rj.load(tmp_path / "result.npz").policy, 12)
    assert result.value == pytest.approx(mean, abs=4 * np.hypot(error, result.value_error))
    assert (
        result.gap == pytest.approx(float(result.value / result.random_value)) and result.gap < 0.45
    )
    assert result.steps_used == 12 * result.episodes_used and not result.model_suspect
    figure = rj.plots.run_report(task, result)
    assert {"state[0]", "state[1]"} <= {panel.get_xlabel() for panel in figure.axes}
    seen = np.asarray(result.reward_map.seen)
    places, rewards = result.reward_map.observations[seen, 0], result.reward_map.rewards[seen, 2]
    assert np.corrcoef(rewards, -np.abs(places - dock))[0, 1] > 0.5


def test_the_environments_reward_reaches_the_learner_only_through_labels():
    def by_distance(key, queries, theta):
        return queries.second.states[:, -1, 0] > queries.first.states[:, -1, 0]

    first, second = (
        rj.run(KEY, task, CONFIG.replace(teacher=by_distance))
        for scale in (1, -3)
        for task in [rj.envs.from_gymnasium(lambda s=scale: RewardedCart(scale=s), horizon=12)]
    )
    assert_array_equal(first.policy.advantages, second.policy.advantages)
    assert second.value == pytest.approx(-3 * float(first.value)) and np.isnan(first.gap)


def test_a_sweep_of_a_python_environment_gives_runs_rows_and_summarises_their_value(tmp_path):
    env = {"name": "tests.simulators:RewardedCart", "horizon": 12}
    rj.sweep(out=tmp_path, seeds=1, env=env, config=CONFIG, progress=False)
    rows = rj.sweep(out=tmp_path, seeds=2, env=env, config=CONFIG, progress=False)
    task = rj.envs.from_gymnasium(RewardedCart, horizon=12)
    assert rows.value[1] == rj.run(jax.random.split(jax.random.key(1))[1], task, CONFIG).value
    assert rows.gap.isna().all() and not rows.failed.any()
    assert rj.sweeps.summarise(rows).value.item() == pytest.approx(rows.value.mean())


def test_a_sweep_knows_a_python_environment_by_its_code_and_not_by_its_state():
    def task(scale):
        env = gymnasium.wrappers.TransformReward(Corridor(), lambda reward: scale * reward)
        return rj.envs.from_gymnasium(env, horizon=12)

    used = task(1)
    rj.rollout(KEY, used.mdp, rj.uniform_policy(used.mdp))
    assert fingerprints({"": used}) == fingerprints({"": task(1)}) != fingerprints({"": task(2)})


def test_one_instance_is_never_copied_and_gives_the_same_episodes_as_many_copies():
    instance = Corridor()
    alone, many = (
        rj.rollout(KEY, world, rj.uniform_policy(world), episodes=40)
        for env in (instance, Corridor)
        for world in [rj.envs.from_gymnasium(env, features=simulators.corridor_features).mdp]
    )
    jax.tree.map(assert_array_equal, alone, many)
    assert instance.cell == alone.states[-1, -1] + 1 and "step" not in vars(instance)


@pytest.mark.parametrize("env", [Gated, GatedTable, GatedLine])
def test_an_action_mask_is_obeyed(env):
    task = rj.envs.from_gymnasium(env, horizon=3)
    result = rj.run(KEY, task, rj.Config(labels=60, episodes=48, rounds=2, pool=32))
    assert task.mdp.traced == (env is GatedTable)
    assert result.value == real_return(env(), result.policy, 3, 1)[0] == 5
    assert result.random_value == pytest.approx(2.5, abs=0.2)
    assert result.policy(env().reset()[0], 0, action_mask=[1, 1, 0]) != 2


@pytest.mark.parametrize(
    ("env", "features", "factor"),
    [
        (simulators.mirrored, None, -1),
        (simulators.doubled, None, 2),
        (Corridor, simulators.Scorer(coin=2).features, 1),
    ],
)
def test_features_are_those_of_the_layer_or_the_object_that_has_them(env, features, factor):
    world = rj.envs.from_gymnasium(env, features=features, horizon=12).mdp
    ran = rj.rollout(KEY, world, rj.uniform_policy(world), episodes=5)
    assert_array_equal(ran.features[..., -1], factor * (ran.actions - 1) * ran.active)


def test_a_table_that_omits_some_dynamics_gives_way_to_stepping():
    lake = gymnasium.wrappers.TransformReward(gymnasium.make("FrozenLake-v1"), lambda r: 10 * r)
    sticky = gymnasium.wrappers.StickyAction(gymnasium.make("Taxi-v4"), 0.2)
    for env in (lake, sticky, gymnasium.make("Taxi-v4", fickle_passenger=True)):
        assert not rj.envs.from_gymnasium(env).mdp.traced
    task, table = rj.envs.from_gymnasium(lake), rj.envs.from_gymnasium("FrozenLake-v1")
    ran = rj.rollout(KEY, task.mdp, rj.plan(table.mdp, table.theta), episodes=400)
    assert_allclose(task.theta(ran).sum(1).mean(), 7.44, atol=0.7)


def test_a_policy_that_is_not_told_the_step_does_not_put_off_its_goal():
    env = gymnasium.make("FrozenLake-v1", is_slippery=False)
    task = rj.envs.from_gymnasium(env)
    policy = rj.plan(task.mdp, task.theta)
    assert real_return(env, lambda observation, _: policy(observation), 6, 1)[0] == 1


@pytest.mark.parametrize(("optimum", "gap"), [(6, 1 / 3.5), (4, np.nan), (1, np.nan)])
def test_a_supplied_optimum_gives_a_gap_unless_it_is_beaten(optimum, gap):
    task = rj.envs.from_gymnasium(GatedTable, horizon=3, optimal_value=optimum)
    assert_allclose(rj.run(KEY, task, rj.Config(labels=60, episodes=48)).gap, gap, rtol=1e-4)


def test_a_new_tasks_teacher_labels_episodes_that_another_ran():
    first, second = (rj.envs.from_gymnasium(RewardedCart, horizon=12) for _ in range(2))
    ran = rj.rollout(KEY, first.mdp, rj.uniform_policy(first.mdp), episodes=3)
    assert_allclose(second.theta(ran), -np.abs(ran.states[:, 1:, 0] - 1))
