"""Policy search: its policies, its processes, and whole runs against known optima."""

import dataclasses
import json
import os
from typing import NamedTuple

import cma
import gymnasium
import jax
import jax.numpy as jnp
import loky
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import regime_jax as rj
from regime_jax.exploration import evolution
from regime_jax.exploration.search import Moments
from regime_jax.worlds import processes
from tests.simulators import GatedLine
from tests.studies import read_rows, type_answers

KEY = jax.random.key(0)
GOAL = np.array([0.8, -0.6, 0.4, -0.8])
STEPS, SETTINGS = [0], {"pay": 1}


class Rover(gymnasium.Env):
    """Four pushes move four coordinates, from a random start. It is paid for nearing `GOAL`."""

    observation_space = spaces.Box(-np.inf, np.inf, (4,), float)
    action_space = spaces.Box(-0.3, 0.3, (4,), float)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-0.5, 0.5, 4)
        return self.place, {}

    def step(self, action):
        assert self.action_space.contains(action)
        STEPS[0] += 1
        self.place = self.place + action
        return self.place, -np.sum((self.place - GOAL) ** 2), False, False, {}


class Homebound(Rover):
    """It behaves otherwise in any process but the first."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed + os.getpid())


class Mindful(Rover):
    """It reads a global that is set after its module is imported."""

    def step(self, action):
        place, reward, *rest = super().step(action)
        return place, reward * SETTINGS["pay"], *rest


def rover_returns(policy, episodes=100):
    env, totals = Rover(), np.zeros(episodes)
    for seed in range(episodes):
        observation, _ = env.reset(seed=seed)
        for step in range(8):
            observation, reward, *_ = env.step(policy(observation, step))
            totals[seed] += reward
    return totals.mean()


def best_rover(observation, step):
    return np.clip(GOAL - observation, -0.3, 0.3)


def slider(**settings):
    def step(key, place, action):
        return place + action

    def features(place, action):
        return jnp.array([-jnp.sum((place + action - GOAL) ** 2), -jnp.sum(action**2)])

    def reset(key):
        return jax.random.uniform(key, (4,), minval=-0.5, maxval=0.5)

    bounds = (-0.3, np.full(4, 0.3))
    return rj.simulator(reset, step, features, actions=bounds, horizon=8, **settings)


def random_controllers(world, count, hidden=3):
    blank = rj.Controller.uniform(world, hidden)
    stack = jax.tree.map(lambda leaf: np.repeat(np.asarray(leaf)[None], count, 0), blank)
    weights = np.random.default_rng(0).normal(size=stack.weights.shape).astype(np.float32)
    return dataclasses.replace(stack, weights=weights, random=np.zeros(count, bool))


@given(st.integers(0, 1000), st.sampled_from([4, 40]))
def test_restandardising_changes_no_action(seed, horizon):
    random = np.random.default_rng(seed)
    world = dataclasses.replace(slider(), horizon=horizon, bounds=jnp.array([[-9.0], [9.0]]))
    policy = jax.tree.map(lambda leaf: jnp.asarray(leaf[0]), random_controllers(world, 1))
    other = policy.restandardised(*jnp.asarray([random.normal(size=4), random.uniform(0.2, 5, 4)]))
    point = random.normal(size=4) / 4
    assert other(point, 3) == pytest.approx(policy(point, 3), abs=1e-4)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4))
def test_moments_are_those_of_the_active_steps(lengths):
    random, moments, seen = np.random.default_rng(1), Moments(0.0, np.zeros(2), np.zeros(2)), []
    for length in lengths:
        states = np.c_[random.normal(100, 3, 7), np.full(7, 0.1)][None]
        moments = moments.after(rj.Trajectory(states, None, None, np.arange(6)[None] < length))
        seen.extend(states[0, :length, 0])
    assert moments.mean == pytest.approx([np.mean(seen), 0.1], rel=1e-5)
    assert moments.spread == pytest.approx([np.std(seen) or 1, 1], rel=1e-3)


def test_a_diverged_episode_moves_no_moment():
    states = np.array([[[1.0], [3], [np.nan], [1e30], [0]]])
    moments = Moments(0.0, np.zeros(1), np.zeros(1))
    moments = moments.after(rj.Trajectory(states, None, None, np.ones((1, 4), bool)))
    assert (moments.mean, moments.spread) == (2, 1)


def test_a_saved_state_of_an_adapted_environment_can_ask_again(tmp_path):
    task = rj.envs.from_brax(LikeBrax(), horizon=5)
    learner = rj.Learner(task.mdp, rj.Config(labels=16, planner=rj.PolicySearch(steps=5000)))
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(learner.init, KEY))
    rj.save(tmp_path / "state.npz", blank)
    asked = jax.eval_shape(lambda x: learner.ask(KEY, x, 4)[1], rj.load(tmp_path / "state.npz"))
    assert asked.first.actions.shape == (4, 5, 2)


def test_episodes_are_cut_only_where_their_beginnings_tell_their_returns():
    speeds = np.random.default_rng(0).normal(size=(24, 1))
    assert evolution._length(speeds * np.ones(1000)) == 125
    assert evolution._length(speeds * np.ones(150)) == 150
    assert evolution._length(speeds * (np.arange(1000) > 900)) == 1000
    assert evolution._length(np.zeros((24, 1000))) == 1000


@pytest.mark.skipif(loky.cpu_count() < 2, reason="there is one core")
@pytest.mark.parametrize("env", [Rover, Mindful, Homebound])
def test_other_processes_share_the_steps_and_change_nothing(env, monkeypatch):
    monkeypatch.setitem(SETTINGS, "pay", -2)
    task = rj.envs.from_gymnasium(env, horizon=8)
    keys, policies = jax.random.split(KEY, (2, 4)), random_controllers(task.mdp, 4)
    alone = task.mdp.run(keys, policies)
    rewards = task.theta(alone)
    task.theta.rewards.clear()
    monkeypatch.setattr(processes, "START_SECONDS", 0)
    monkeypatch.setattr(processes, "BATCH_SECONDS", 0)
    STEPS[0] = 0
    shared = task.mdp.run(keys, policies)
    assert jax.tree.all(jax.tree.map(np.array_equal, alone, shared))
    assert np.array_equal(task.theta(shared), rewards)
    assert (STEPS[0] < 64) == task.mdp.workers.usable == (env is not Homebound)


@pytest.mark.parametrize(
    ("observed", "actions", "planner"),
    [
        (6, spaces.Box(-1, 1, (3,)), "landmarks"),
        (7, spaces.Discrete(2), "search"),
        (2, spaces.Box(-1, 1, (4,)), "search"),
    ],
)
def test_the_default_planner_follows_the_stated_rule(observed, actions, planner):
    class Blank(gymnasium.Env):
        observation_space, action_space = spaces.Box(-1, 1, (observed,)), actions

        def reset(self, *, seed=None, options=None):
            return np.zeros(observed, np.float32), {}

        def step(self, action):
            return np.zeros(observed, np.float32), 0, False, False, {}

    chosen = rj.Learner(rj.envs.from_gymnasium(Blank, horizon=5).mdp).config.planner
    assert chosen == planner or (planner == "search" and isinstance(chosen, rj.PolicySearch))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"planner": "landmarks"}, "use search"),
        ({"temperature": 0.1}, "takes only 0"),
        ({"planner": rj.PolicySearch(steps=100)}, "1,024 steps"),
        ({"rule": "paper"}, "by policy search"),
        ({"planner": "serach"}, "Did you mean 'search'"),
    ],
)
def test_settings_that_search_cannot_take_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        rj.Learner(slider(), rj.Config(**settings))


def test_a_python_environment_is_learned_without_features_within_its_steps(tmp_path):
    task = rj.envs.from_gymnasium(Rover, horizon=8)
    config = rj.Config(labels=96, planner=rj.PolicySearch(steps=30_000))
    STEPS[0] = 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processes, "START_SECONDS", np.inf)
        result = rj.run(KEY, task, config)
    # Scoring runs 1,024 episodes of each of two policies.
    assert STEPS[0] - 2 * 1024 * 8 == result.steps_used <= 30_000
    rj.save(tmp_path / "policy.npz", result.policy)
    real, best = rover_returns(rj.load(tmp_path / "policy.npz")), rover_returns(best_rover)
    assert real == pytest.approx(float(result.value), abs=0.4) and not result.model_suspect
    assert best - real < 0.1 * (best - result.random_value)
    rj.plots.save(rj.plots.run_report(task, result), tmp_path / "reward.png")


def test_a_simulator_with_continuous_actions_is_one_jit_and_vmap():
    task = rj.Task(slider(), jnp.array([1.0, 0.0]))
    config = rj.Config(labels=16, rounds=2, planner=rj.PolicySearch(steps=80_000))
    results = jax.jit(jax.vmap(lambda key: rj.run(key, task, config)))(jax.random.split(KEY, 2))
    best = rover_returns(best_rover, 1000)
    assert np.all(best - results.value < 0.1 * (best - results.random_value))
    assert np.all(results.steps_used <= 80_000) and results.value[0] != results.value[1]


def test_an_outside_optimiser_plugs_in():
    budgets = []

    def evolve(key, returns, weights, episodes):
        budgets.append(episodes)
        strategy = cma.CMAEvolutionStrategy(weights, 0.3, {"seed": 1, "verbose": -9})
        for _ in range(episodes // strategy.popsize):
            candidates = strategy.ask()
            strategy.tell(candidates, list(-returns(candidates)))
        return strategy.mean

    task = rj.envs.from_gymnasium(Rover, horizon=8)
    planner = rj.PolicySearch(evolve, steps=30_000, hidden=0)
    result = rj.run(KEY, task, rj.Config(labels=96, planner=planner))
    best = rover_returns(best_rover)
    assert len(budgets) > 2 and result.steps_used <= 30_000
    assert best - result.value < 0.2 * (best - result.random_value)
    with pytest.raises(ValueError, match="the optimiser's result has shape"):
        rj.run(KEY, task, rj.Config(labels=96, planner=lambda *arguments: np.zeros(3)))


@jax.tree_util.register_pytree_node_class
class Told:
    """A planner that has been told the dynamics, and explores at random."""

    def __init__(self, mdp):
        self.mdp = mdp

    def explore(self, key, world, numbers):
        return self, rj.rollout(key, world, rj.uniform_policy(world), episodes=len(numbers))

    def absorb(self, world, episodes):
        return self

    def reserve(self, episodes):
        return self

    def model(self):
        return self.mdp

    def tree_flatten(self):
        return (self.mdp,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def test_the_users_own_planner_gives_the_model():
    mdp = rj.envs.garnet(KEY).mdp
    learner = rj.Learner(mdp, rj.Config("uniform", labels=4, episodes=2, planner=Told(mdp)))
    state, _ = learner.ask(KEY, learner.init(KEY))
    assert (
        np.array_equal(state.model.transitions, mdp.transitions) and state.dynamics.episodes == 10
    )


def test_search_obeys_masks_among_numbered_actions():
    task = rj.envs.from_gymnasium(GatedLine, horizon=3, features=lambda _, action: [action])
    result = rj.run(KEY, task, rj.Config(labels=32, rounds=2, planner=rj.PolicySearch(steps=3000)))
    assert result.value == 5


def test_a_study_searches_and_its_policy_steps_the_environment(tmp_path):
    planner = rj.PolicySearch(steps=30_000)
    rj.study.new(tmp_path, env=Rover, horizon=8, pairs=12, planner=planner)
    for _ in range(5):
        answers = {}
        for row in read_rows(tmp_path / "queries.csv"):
            sides = rj.study.trajectories(tmp_path, row["id"])
            costs = {x: np.sum((sides[x]["observations"][1:] - GOAL) ** 2) for x in sides}
            moves = np.diff(sides["left"]["observations"], axis=0)
            assert sides["left"]["actions"] == pytest.approx(moves, abs=1e-5)
            answers[row["id"]] = min(costs, key=costs.get)
        rj.study.import_answers(tmp_path, type_answers(tmp_path, answers))
        rj.study.next_round(tmp_path, pairs=12)
    report = rj.study.fit(tmp_path)
    assert report.value_gained > 0 and report.picture and not report.model_suspect
    assert rover_returns(rj.study.load_policy(tmp_path)) > -4
    assert json.loads((tmp_path / "study.json").read_text())["rounds"] == [12] * 6


def test_drivers_features_have_the_published_spread():
    world = rj.envs.driver(KEY).mdp
    totals = rj.rollout(KEY, world, rj.uniform_policy(world), episodes=50_000).totals()
    assert np.std(totals, 0) == pytest.approx(1, abs=0.02)


def test_drivers_optimum_is_above_every_random_drive():
    task = rj.envs.driver(jax.random.key(3))
    totals = rj.rollout(KEY, task.mdp, rj.uniform_policy(task.mdp), episodes=50_000).totals()
    assert np.linalg.norm(task.theta) == pytest.approx(1)
    assert 0 < task.optimal_value - np.max(totals @ task.theta) < 2


class Space(NamedTuple):
    low: float
    high: float
    shape: tuple


class LikeGymnax:
    """It pays its place, ends above 2.5, and then starts again by itself."""

    default_params = NamedTuple("Params", [("max_steps_in_episode", int)])(6)

    def action_space(self, params):
        return Space(0.0, 1.0, (1,))

    def reset(self, key, params):
        return jnp.zeros(1), {"place": 0.0}

    def step(self, key, state, action, params):
        place = state["place"] + action[0] + 0.1 * jax.random.uniform(key)
        after = jnp.where(place > 2.5, 0.0, place)
        return after[None], {"place": after}, place, place > 2.5, {}


class LikeBrax:
    action_size = 2

    class State(NamedTuple):
        obs: object
        reward: object
        done: object

    def reset(self, key):
        return self.State(jax.random.normal(key, (2,)), jnp.zeros(()), jnp.zeros(()))

    def step(self, state, action):
        return self.State(state.obs + action, jnp.sum(state.obs * action), jnp.zeros(()))


def test_a_gymnax_style_task_has_its_rewards_and_its_ends():
    task = rj.envs.from_gymnax(LikeGymnax())
    ran = rj.rollout(KEY, task.mdp, rj.uniform_policy(task.mdp), episodes=64)
    rewards, places = np.asarray(task.theta(ran)), np.asarray(ran.states.observation[..., 0])
    going = np.asarray(ran.active & ~ran.states.done[:, 1:])
    assert rewards[going] == pytest.approx(places[:, 1:][going], abs=1e-6)
    assert np.all(rewards[ran.active & ~going] > 2.5) and not rewards[~ran.active].any()
    assert task.mdp.horizon == 6 and (~ran.active).sum() > 0 and places[:, -1].min() > 0


def test_a_brax_style_task_has_its_rewards():
    task = rj.envs.from_brax(LikeBrax(), horizon=5)
    ran = rj.rollout(KEY, task.mdp, rj.uniform_policy(task.mdp), episodes=8)
    expected = np.sum(np.array(ran.states.observation[:, :-1] * ran.actions), -1)
    assert task.theta(ran) == pytest.approx(expected, abs=1e-5)
    assert not ran.states.leaves[1].any()
    assert -1 <= ran.actions.min() < -0.8 and 0.8 < ran.actions.max() <= 1
    with pytest.raises(ValueError, match="has no `action_space`"):
        rj.envs.from_gymnax(LikeBrax())
