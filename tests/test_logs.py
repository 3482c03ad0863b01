"""Logged episodes: pessimism about what they do not show, and logs as a world."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import regime_jax as rj
from regime_jax import cli
from tests.simulators import Corridor, Gated, RewardedCart, corridor_features
from tests.studies import read_rows, type_answers

KEY = jax.random.key(0)


@jax.jit
def gaps_of_logger_and_plan(seed, randomness):
    task = rj.envs.gridworld(jax.random.key(seed))
    best = rj.plan(task.mdp, task.theta).probabilities
    logger = rj.TabularPolicy((1 - randomness) * best + randomness / 5)
    logs = rj.rollout(jax.random.key(seed + 1), task.mdp, logger, episodes=200)
    model = rj.model_from_trajectories(task.mdp.features, logs.states, logs.actions)
    return [rj.gap(task.mdp, task.theta, x) for x in (logger, rj.plan(model, task.theta))]


@pytest.mark.parametrize("randomness", [0.0, 0.02, 0.2, 1.0])
def test_a_plan_from_logs_is_no_worse_than_their_policy(randomness):
    gaps = [gaps_of_logger_and_plan(seed, randomness) for seed in range(500, 540)]
    logger, planned = np.mean(gaps, 0)
    assert planned <= min(logger + 0.01, 0.06)


@pytest.mark.parametrize("shift", [0, -50, 50])
def test_an_untried_action_is_not_taken_for_what_it_seems_to_pay(shift):
    # In state 0, action 0 pays 1 and stays. Action 1 pays 1.1, and leads to a state that pays 0.
    features = np.array([[1, 1.1], [0, 0]])[..., None] + shift
    states, actions = np.zeros((1000, 21), int), np.zeros((1000, 20), int)
    model = rj.model_from_trajectories(features, states, actions)
    policy = rj.plan(model, [1.0])
    assert [policy(0, step) for step in range(20)] == [0] * 19 + [1]
    assert rj.value(model, [1.0], policy) == pytest.approx(20.1 + 20 * shift, abs=1e-2)
    covered = rj.coverage(model, policy)
    assert covered.untried == 0.5 and covered.uncovered < 1e-3
    trusting = rj.plan(rj.model_from_trajectories(features, states, actions, pessimism=None), [1.0])
    assert trusting(0) == 1 and rj.coverage(model, trusting).uncovered == pytest.approx(0.95)


@given(st.integers(0, 10_000))
def test_a_pessimistic_plan_is_that_of_a_float64_transcription(seed):
    random = np.random.default_rng(seed)
    states, actions = random.integers(5, size=(3, 7)), random.integers(3, size=(3, 6))
    features, counts, values = random.normal(size=(5, 3, 1)), np.zeros((5, 3, 5)), np.zeros(5)
    np.add.at(counts, (states[:, :-1], actions, states[:, 1:]), 1)
    model = jax.jit(rj.model_from_trajectories)(features, states, actions)
    alone, batch = rj.plan(model, [1.0]), model.plans(jnp.ones((8, 1)))
    for step in reversed(range(6)):
        scores = features[..., 0] + (counts @ values + values.min() / 4) / (counts.sum(2) + 1 / 4)
        values = scores.max(1)
        for table in (alone.probabilities[step], batch.probabilities[7, step]):
            assert np.sum(table * scores, 1) == pytest.approx(values, abs=1e-4)


def test_a_plan_from_near_expert_logs_of_a_simulator_with_a_basis_stays_near_them():
    task = rj.envs.puddle_world(KEY, tiles=6)
    expert = rj.plan(rj.explore(KEY, task.mdp, episodes=300).model, task.theta)
    logs = rj.rollout(KEY, task.mdp, expert, episodes=200)
    policy = rj.plan(rj.model_from_trajectories(task.mdp, logs.states, logs.actions), task.theta)
    real = rj.rollout(KEY, task.mdp, policy, episodes=2000).totals().mean(0) @ task.theta
    assert rj.value(task.mdp, task.theta, policy) == pytest.approx(float(real), abs=0.1)
    assert rj.gap(task.mdp, task.theta, policy) < rj.gap(task.mdp, task.theta, expert) + 0.03


def record(env, episodes, horizon, act=None):
    """Logs as a user would keep them. Observations of a dict are flattened."""
    logs = {"observations": [], "actions": [], "rewards": [], "terminated": []}
    env.action_space.seed(0)
    for seed in range(episodes):
        flat = lambda x: np.array(x["state"]) if isinstance(x, dict) else x  # noqa: E731
        seen, taken, paid = [flat(env.reset(seed=seed)[0])], [], []
        for _ in range(horizon):
            taken.append(env.action_space.sample() if act is None else act(seen[-1]))
            observation, reward, terminated, truncated, _ = env.step(taken[-1])
            seen.append(flat(observation))
            paid.append(reward)
            if terminated or truncated:
                break
        for column, value in zip(logs.values(), (seen, taken, paid, terminated), strict=True):
            column.append(np.array(value))
    return logs


@pytest.fixture(scope="module")
def carts():
    return record(RewardedCart(), 400, 12)


def cart_return(policy):
    env, total = RewardedCart(), 0
    for seed in range(20):
        observation, _ = env.reset(seed=seed)
        for step in range(12):
            observation, reward, *_ = env.step(np.float32(policy(observation["state"], step)))
            total += reward / 20
    return total


def test_a_policy_is_learned_from_continuous_logs_with_no_step(carts):
    task = rj.envs.from_logs(**carts)
    result = rj.run(KEY, task, rj.Config(labels=48, rounds=3))
    assert result.steps_used == result.episodes_used == 0 and np.isnan(result.value)
    assert cart_return(result.policy) > -6 and np.mean(np.sum(carts["rewards"], 1)) < -11
    assert result.model_error == result.coverage.uncovered < 0.3 and not result.model_suspect


def test_a_plan_stays_within_narrow_continuous_logs():
    random = np.random.default_rng(0)

    def expert(state):
        return np.float32([np.clip(3 * (1 - state[0]) - 8 * state[1] + random.normal(), -1, 1)])

    logs = record(RewardedCart(), 400, 12, expert)
    result = rj.run(KEY, rj.envs.from_logs(**logs), rj.Config(labels=48, rounds=3))
    assert cart_return(result.policy) > np.mean(np.sum(logs["rewards"], 1)) - 0.2
    assert result.coverage.untried > 0.02


class PaidCorridor(Corridor):
    def step(self, action):
        cell, _, *rest = super().step(action)
        return cell, 3.0 * (cell == 8) - 0.2, *rest


@pytest.mark.parametrize("method", ["regime", "adaptive", "mutual-information"])
def test_questions_are_chosen_among_finite_logs_and_scored_for_real(method):
    logs = record(PaidCorridor(), 300, 12)
    task = rj.envs.from_logs(**logs, features=corridor_features, score_on=PaidCorridor)
    asked = []

    def teacher(key, queries, theta):
        asked.append(queries)
        return rj.Teacher()(key, queries, theta)

    result = rj.run(KEY, task, rj.Config(method, 64, rounds=2, teacher=teacher))
    assert result.value > 1.5 and result.random_value < -1 and result.steps_used == 0
    for side in (asked[0].first, asked[-1].second):
        logged = logs["observations"][side.seed[0]]
        assert np.array_equal(side.states[0, : len(logged)] + 1, logged)


def test_an_episode_that_was_cut_off_teaches_its_steps_and_no_ending():
    logs = rj.envs.from_logs(
        [[0, 1, 1, 1], [0, 1, 1, 1], [0, 2]], [[0, 0, 0], [0, 0, 0], [1]], terminated=[0, 0, 0]
    ).mdp
    transitions = rj.Learner(logs).init(KEY).model.transitions
    assert transitions[0, 1, 2] == 1 and transitions[:3, :, 3].max() == 0
    assert logs.whole.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("column", "spoil", "message"),
    [
        ("observations", lambda x: x[:-1], "episode 7 has 12 actions .* after its last action"),
        ("observations", lambda x: x[:5], "episode 7 has 12 actions and 5 observations"),
        ("observations", lambda x: x[:, :1], r"episode 7 has observations of shape \(1,\)"),
        ("observations", lambda x: [*x[:-1], [1.0]], "episode 7's observations differ in shape"),
        ("observations", lambda x: x * np.nan, "episode 7's observations are not finite at step 0"),
        ("actions", lambda x: np.r_[x[:3], [[np.inf]], x[4:]], "episode 7's .* at step 3"),
        ("actions", lambda x: x[:0], "episode 7 has no actions"),
        ("rewards", lambda x: x[1:], "episode 7 has 12 actions, but rewards"),
        ("terminated", lambda x: np.ones(12), "episode 7's `terminated`"),
    ],
)
def test_a_faulty_episode_is_named(carts, column, spoil, message):
    logs = {name: list(values[:9]) for name, values in carts.items()}
    logs[column][7] = spoil(logs[column][7])
    with pytest.raises(ValueError, match=message):
        rj.envs.from_logs(**logs)


@pytest.mark.parametrize(
    ("states", "actions", "message"),
    [
        ([[0, 1, 0], [0, 1]], [[0, 0], [0]], "episode 1 has 1 steps"),
        ([[0, 1, 0], [0, 1]], [[0, 0], [0, 0]], "episode 1 .* after its last action"),
        (np.array([[0, 1, 0], [0, np.nan, 0]]), np.zeros((2, 2)), "episode 1's .* not finite"),
    ],
)
def test_both_ways_in_name_a_ragged_or_incomplete_episode(states, actions, message):
    with pytest.raises(ValueError, match=message):
        rj.model_from_trajectories(np.ones((2, 1, 1)), states, actions)
    with pytest.raises(ValueError, match=message.replace("1 has 1", "[01] has .")):
        rj.envs.from_logs(states, actions)


def test_logs_as_they_are_really_saved_give_the_same_world(carts):
    states, actions = np.arange(48).reshape(4, 12) % 7, np.arange(44).reshape(4, 11) % 12
    whole, floats = (rj.envs.from_logs(states * x, actions * x).mdp for x in (1, 1.0))
    assert floats.spaces.choices == whole.spaces.choices and floats.states == whole.states == 8
    held = [np.c_[x, np.full(12, 0.3)] for x in carts["actions"]]
    assert rj.envs.from_logs(carts["observations"], held).mdp.actions == 27
    with pytest.raises(ValueError, match="If each row is one step"):
        rj.envs.from_logs(np.random.default_rng(0).normal(size=(300, 2)), np.zeros((300, 1)))
    with pytest.raises(ValueError, match="episode 0 has an action that is outside its space"):
        rj.envs.from_logs(states, actions, score_on="FrozenLake-v1")


def test_logs_are_scored_within_an_environments_masks():
    task = rj.envs.from_logs([[0, 1, 2, 3]] * 2, [[2, 1, 2], [1, 1, 1]], score_on=Gated)
    real = task.environment
    assert (
        rj.rollout(KEY, real.mdp, rj.uniform_policy(real.mdp), episodes=32).actions[:, 1].max() == 1
    )


def test_a_network_is_refused_where_only_mean_features_are_known():
    logs = rj.envs.from_logs([[0, 1], [0, 2]], [[0], [0]], features=lambda *step: [step[-1]])
    outcomes = rj.envs.from_logs([[0, 1], [0, 2]], [[0], [0]], features=lambda a, b, after: [after])
    rj.Learner(logs.mdp, rj.Config(reward="neural"))
    with pytest.raises(ValueError, match="depend on each step's outcome"):
        rj.Learner(outcomes.mdp, rj.Config(reward="neural"))


def test_a_minari_data_set_gives_the_arrays_logs(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    logs, env = record(RewardedCart(), 5, 12), RewardedCart()
    buffers = [
        EpisodeBuffer(
            observations={"state": seen},
            actions=taken,
            rewards=list(paid),
            terminations=[False] * 12,
            truncations=[False] * 11 + [True],
        )
        for seen, taken, paid, _ in zip(*logs.values(), strict=True)
    ]
    own = {"observation_space": env.observation_space, "action_space": env.action_space}
    with pytest.warns(UserWarning):
        minari.create_dataset_from_buffers("cart/random-v0", buffers, **own)
    found, expected = rj.envs.load("minari:cart/random-v0", KEY), rj.envs.from_logs(**logs)
    assert jax.tree.all(jax.tree.map(np.array_equal, found.mdp.episodes, expected.mdp.episodes))
    assert np.array_equal(found.theta.rewards, logs["rewards"])


def test_a_file_of_logs_runs_from_the_command_and_in_a_sweep(tmp_path):
    logs, path = record(PaidCorridor(), 300, 12), tmp_path / "logs.npz"
    padded = {
        name: [np.pad(x, (0, 12 + (name == "observations") - len(x))) for x in logs[name]]
        for name in ("observations", "actions", "rewards")
    }
    np.savez(path, **padded, terminated=logs["terminated"], lengths=list(map(len, logs["actions"])))
    own = ["--features", "tests.simulators:corridor_features"]
    real = ["--score-on", "tests.test_logs:PaidCorridor"]
    command = ["run", "--env", str(path), "--labels", "64", *own]
    found = json.loads(CliRunner().invoke(cli.app, [*command, *real, "--json"]).stdout)
    assert found["value"] > 1.5 and found["steps_used"] == 0 and found["uncovered"] < 0.1
    assert "value   unknown" in CliRunner().invoke(cli.app, command).stdout
    env = {"name": str(path), "features": own[1], "score_on": real[1]}
    rows = rj.sweep({"seeds": 1, "env": env, "config": {"labels": 64}})
    assert rows["value"][0] == pytest.approx(found["value"])


def test_a_study_on_logs_keeps_no_reward_and_states_its_coverage(carts, tmp_path):
    logs = rj.envs.from_logs(carts["observations"], carts["actions"])
    with pytest.raises(ValueError, match="no rewards for a simulated teacher"):
        rj.run(KEY, logs, rj.Config(labels=48, rounds=3))
    rj.study.new(tmp_path, env=logs, pairs=16)
    for last in (False, False, True):
        answers = {}
        for row in read_rows(tmp_path / "queries.csv"):
            sides = rj.study.trajectories(tmp_path, row["id"])
            places = {name: side["log_index"][0] for name, side in sides.items()}
            assert np.array_equal(sides["left"]["actions"], carts["actions"][places["left"]])
            answers[row["id"]] = max(places, key=lambda x: carts["rewards"][places[x]].sum())
        rj.study.import_answers(tmp_path, type_answers(tmp_path, answers))
        if not last:
            rj.study.next_round(tmp_path, pairs=16)
    report = rj.study.fit(tmp_path)
    assert "The logs never try" in report.coverage and "the model's own" in report.advice
    assert cart_return(rj.study.load_policy(tmp_path)) > -6
    with pytest.raises(ValueError, match="logs cannot be explored"):
        rj.study.next_round(tmp_path, episodes=10)
