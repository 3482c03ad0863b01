"""Neural rewards, against rewards that are known and against finite differences."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import regime_jax as rj
from regime_jax._core.distinct import distinct_rows
from tests.simulators import RewardedCart
from tests.studies import read_rows, type_answers

KEY = jax.random.key(0)
MDP = rj.envs.garnet(jax.random.key(1), dimension=3).mdp


def bowl(features):
    """No linear reward comes near it, since it is the same for φ and −φ."""
    return 2 * features[..., 0] * features[..., 1] - features[..., 2] ** 2


TRUTH = MDP.with_features(bowl(MDP.features)[..., None])
TASK = rj.Task(MDP, lambda state, action: bowl(MDP.features[state, action]))


def true_gap(policy):
    return rj.gap(TRUTH, jnp.ones(1), policy)


def init_quadratic(key, inputs):
    size = len(inputs)
    return {"form": 0.3 * jax.random.normal(key, (size, size)), "power": 1, "act": jnp.asarray}


def apply_quadratic(parameters, inputs):
    return parameters["act"](inputs @ parameters["form"] @ inputs) ** parameters["power"]


QUADRATIC = rj.NeuralReward(init_quadratic, apply_quadratic, optimizer=optax.adam(0.1))


def labelled(learner, rounds, state=None):
    state = learner.init(KEY) if state is None else state
    for _ in range(rounds):
        state, queries = learner.ask(KEY, state, 32)
        labels = rj.Teacher()(jax.random.fold_in(KEY, state.rounds), queries, TASK.theta)
        state = learner.tell(state, queries, labels)
    return state, queries


@pytest.fixture(scope="module")
def own():
    learner = rj.Learner(MDP, rj.Config(labels=256, reward=QUADRATIC))
    return learner, *labelled(learner, 6)


def test_the_default_network_learns_what_a_linear_fit_cannot(tmp_path):
    result = rj.run(KEY, TASK, rj.Config(labels=128, reward="neural"))
    states, features = np.arange(len(MDP.features)), np.reshape(MDP.features, (-1, 3))
    best_linear = np.linalg.lstsq(features, bowl(features))[0]
    assert true_gap(result.policy) < 0.1 < 0.4 < true_gap(rj.plan(MDP, best_linear))
    rj.save(tmp_path / "result.npz", result)
    network = rj.load(tmp_path / "result.npz").network
    assert np.corrcoef(network(features), bowl(features))[0, 1] > 0.85
    # The policy is the optimal one for the reward that the network gives.
    learned = MDP.with_features(network(MDP.features[states])[..., None])
    assert rj.gap(learned, jnp.ones(1), result.policy) < 0.03
    rj.plots.save(rj.plots.run_report(TASK, result), tmp_path / "reward.png")


def test_the_users_own_network_recovers_its_parameters(own):
    learner, state, queries = own
    outcome = learner.result(KEY, state)
    form = outcome.network.parameters["form"]
    assert form[0, 1] + form[1, 0] == pytest.approx(2, abs=0.7)
    assert true_gap(outcome.policy) < 0.05
    # Questions keep the world's own features, for people and teachers.
    assert queries.first.features.shape == (32, 8, 3) and queries.differences.shape == (32, 3)


def test_features_are_the_networks_derivatives(own):
    network, rows = own[1].network, np.reshape(MDP.features, (-1, 3))[:5]
    for column in range(3):
        moved = (
            dataclasses.replace(network, shifts=network.shifts + side * network.basis[:, column])
            for side in (0.01, -0.01)
        )
        up, down = ([apply_quadratic(x.parameters, row) for row in rows] for x in moved)
        expected = np.subtract(up, down) / 0.02
        assert network.features(rows)[:, column] == pytest.approx(expected, abs=2e-3)


def test_the_stopping_rule_and_pick_pairs_work_on_a_network(own):
    learner, late, queries = own
    early = labelled(learner, 1)[0]
    left = [rj.remaining_value(KEY, x.model, learner.posterior(x)) for x in (early, late)]
    assert 0 <= left[1].expected < left[0].expected / 3
    pool = late.model.describe(MDP, queries.first).totals()
    assert pool == pytest.approx(
        np.sum(np.array(late.network.features(queries.first.features)), 1), abs=1e-4
    )
    picks = rj.pick_pairs(KEY, pool, pairs=4, posterior=learner.posterior(late))
    assert np.all(picks[:, 0] != picks[:, 1])


def test_a_saved_state_goes_on_as_before(own, tmp_path):
    learner, state, _ = own
    rj.save(tmp_path / "state.npz", state)
    loaded = rj.load(tmp_path / "state.npz")
    with pytest.raises(ValueError, match="using"):
        loaded.network(np.zeros(3))
    again, expected = (learner.ask(KEY, x, 32)[1].differences for x in (loaded, state))
    assert np.array_equal(again, expected)
    with pytest.raises(ValueError, match="another kind of reward"):
        rj.Learner(MDP).result(KEY, loaded)


def test_an_ensemble_is_the_mean_of_its_members_and_asks_where_they_disagree():
    learner = rj.Learner(MDP, rj.Config("disagreement", 256, reward=QUADRATIC))
    state, queries = labelled(learner, 3)
    outcome, rows = learner.result(KEY, state), np.reshape(MDP.features, (-1, 3))[:9]
    members = [[apply_quadratic(x, row) for row in rows] for x in outcome.network.parameters]
    assert len(members) == 3
    assert outcome.network(rows) == pytest.approx(np.mean(members, 0), abs=1e-4)
    first, second = (state.model.describe(MDP, x).totals() for x in (queries.first, queries.second))
    asked, shuffled = (jax.nn.sigmoid(x - first).std(1).mean() for x in (second, second[::-1]))
    assert asked > 1.5 * shuffled and true_gap(outcome.policy) < 0.15


def test_a_study_trains_a_network_on_observations_and_actions(tmp_path):
    rj.study.new(tmp_path, env=RewardedCart, horizon=12, episodes=96, pairs=16, reward="neural")
    for last in (False, False, True):
        answers = {}
        for row in read_rows(tmp_path / "queries.csv"):
            sides = rj.study.trajectories(tmp_path, row["id"])
            costs = {
                x: sum(abs(o["state"][0] - 1) for o in sides[x]["observations"]) for x in sides
            }
            answers[row["id"]] = min(costs, key=costs.get)
        rj.study.import_answers(tmp_path, type_answers(tmp_path, answers))
        if not last:
            rj.study.next_round(tmp_path, pairs=16)
    report, env, policy = rj.study.fit(tmp_path), RewardedCart(), rj.study.load_policy(tmp_path)
    assert report.neural and report.picture and np.isnan(report.held_out_accuracy)
    observation, _ = env.reset(seed=0)
    for step in range(12):
        observation, reward, *_ = env.step(policy(observation, step))
    assert reward > -0.35


@given(st.lists(st.integers(0, 5), min_size=12, max_size=12))
def test_distinct_rows_give_every_row_back(picks):
    rows = jnp.array([[0, 0], [1, 0], [0, 1], [-1, 0], [0, -1], [1, 1.0]])[np.array(picks)]
    table, places = distinct_rows(rows, 6)
    assert np.array_equal(table[places], rows)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rj.NeuralReward(init_quadratic), "both init and apply"),
        (lambda: rj.NeuralReward(optimizer="adam"), "optax optimizer"),
        (lambda: rj.Config(reward="nueral"), "Did you mean 'neural'"),
        (lambda: rj.Learner(MDP, rj.Config("regime-action", reward="neural")), "takes no"),
        (
            lambda: rj.Learner(
                rj.envs.from_gymnasium("FrozenLake-v1").mdp, rj.Config(reward="neural")
            ),
            "depend on each step's outcome",
        ),
        (
            lambda: rj.Learner(
                MDP, rj.Config(labels=256, reward=rj.NeuralReward(init_quadratic, lambda _, x: x))
            ).init(KEY),
            "one number for a step",
        ),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
