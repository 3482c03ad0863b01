import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import regime_jax as rj
from tests import examples, transcription

KEY = jax.random.key(0)


def shares_of_the_optimum(candidates, chosen, ridge):
    """Each chosen difference's norm over the best one's, where `candidates(W)` gives the best."""
    covariance, shares = ridge * np.eye(chosen.shape[1]), []
    for difference in chosen:
        factor = np.linalg.cholesky(np.linalg.inv(covariance))
        shares.append(np.linalg.norm(difference @ factor) / candidates(factor))
        covariance += np.outer(difference, difference)
    return shares


def all_policy_features(arrays, horizon, per_step):
    policies = transcription.deterministic_policies(horizon, *arrays[1].shape[:2])
    points = np.array([transcription.expected_features(*arrays, policy) for policy in policies])
    return points.reshape(len(points), -1) if per_step else points.sum(1)


def diameter(points):
    squares = np.sum(points**2, 1)
    return np.sqrt(np.max(squares[:, None] + squares - 2 * points @ points.T))


@pytest.mark.parametrize("per_step", [False, True])
def test_the_search_reaches_the_enumerated_optimum(per_step):
    shares = []
    for seed in range(100, 110):
        arrays = examples.tabular(seed, states=3, actions=2, dimension=5)
        points = all_policy_features(arrays, 3, per_step)
        design = rj.select_pairs(
            KEY, rj.tabular_mdp(*arrays, 3), pairs=40, per_step=per_step, ridge=1
        )
        chosen = np.asarray(design.differences, float).reshape(40, -1)
        shares += shares_of_the_optimum(lambda factor, x=points: diameter(x @ factor), chosen, 1)
    assert np.mean(shares) > 0.99
    assert min(shares) > 0.9
    assert max(shares) < 1.0001


def test_the_log_linear_search_nears_the_optimum_of_all_policies():
    features, measures, initial = examples.linear(0, states=3, actions=2, dimension=3)
    points = all_policy_features((features @ measures, features, initial), 3, False)
    mdp = rj.linear_mdp(features, measures, initial, 3)
    design = rj.select_log_linear_pairs(KEY, mdp, pairs=20, radius=200, ridge=1)
    chosen = np.asarray(design.differences, float)
    assert (
        np.mean(shares_of_the_optimum(lambda factor: diameter(points @ factor), chosen, 1)) > 0.97
    )
    small = rj.select_log_linear_pairs(KEY, mdp, pairs=20, radius=0.5, ridge=1)
    assert np.linalg.norm(small.policies.weights, axis=-1).max() < 0.5001


def test_the_log_linear_search_can_use_algorithm_5():
    mdp = rj.linear_mdp(*examples.linear(0), 3)
    found = rj.explore(KEY, mdp, episodes=40, bonus=0.5, ridge=1, rule="paper")
    design = rj.select_log_linear_pairs(
        KEY, found.model, pairs=2, radius=5, bonus=0.2, per_step=True
    )
    data = (np.asarray(mdp.features, float), found.trajectories.states, found.trajectories.actions)
    first, second = (
        transcription.estimated_features(
            *map(np.asarray, data),
            np.asarray(rj.action_probabilities(mdp, rj.LogLinearPolicy(weights))),
            0.2,
            1,
        )
        for weights in design.policies.weights[0]
    )
    assert_allclose(design.differences[0], second - first, atol=1e-5)
    assert np.linalg.norm(second - first) > 0.5


def test_collected_differences_average_to_the_expected_ones():
    mdp = rj.tabular_mdp(*examples.tabular(0), 3)
    design = rj.select_pairs(KEY, mdp, pairs=6, per_step=True)
    realised = jax.vmap(lambda key: rj.collect(key, mdp, design).differences)(
        jax.random.split(KEY, 8000)
    )
    assert_allclose(realised.mean(0), design.differences, atol=0.07)


def test_a_shorter_design_is_a_prefix_and_units_do_not_matter():
    transitions, features, initial = examples.tabular(3, states=12, dimension=4)
    mdp = rj.tabular_mdp(transitions, features, initial, 5)
    long = rj.select_pairs(KEY, mdp, pairs=50).differences
    assert_allclose(rj.select_pairs(KEY, mdp, pairs=23).differences, long[:23], atol=1e-5)
    units = np.array([1024, 1, 1, 1 / 64])
    rescaled = rj.select_pairs(KEY, mdp.with_features(features * units), pairs=50).differences
    assert_allclose(rescaled / units, long, atol=1e-4)


def test_a_design_for_another_mdp_is_refused():
    design = rj.select_pairs(KEY, rj.tabular_mdp(*examples.tabular(0), 3), pairs=6, per_step=True)
    with pytest.raises(ValueError, match="the design's model has"):
        rj.collect(KEY, rj.tabular_mdp(*examples.tabular(0, states=5), 3), design)


def test_action_pairs_reach_the_enumerated_optimum():
    transitions, features, initial = examples.tabular(0, states=2, actions=3, dimension=3)
    mdp = rj.tabular_mdp(transitions, features, initial, 2)
    design = rj.actions.select_action_pairs(KEY, mdp, pairs=21, ridge=1)
    policies = list(transcription.deterministic_policies(2, 2, 3))
    for step in range(2):
        candidates = np.array([
            np.einsum("s,sa,sad->d", reached[step].sum(1), second[step] - first[step], features)
            for first in policies
            for reached in [transcription.occupancies(transitions, initial, first)]
            for second in policies
        ])  # fmt: skip
        shares = shares_of_the_optimum(
            lambda factor, x=candidates: np.linalg.norm(x @ factor, axis=1).max(),
            np.asarray(design.differences[step::2], float),
            1,
        )
        assert np.mean(shares) > 0.99
        assert max(shares) < 1.0001
    realised = jax.vmap(lambda key: rj.actions.collect_actions(key, mdp, design).differences)(
        jax.random.split(KEY, 4000)
    )
    assert_allclose(realised.mean(0), design.differences, atol=0.1)


def test_the_action_teacher_follows_the_optimal_advantage():
    transitions, features, initial = examples.tabular(0)
    mdp, theta = rj.tabular_mdp(transitions, features, initial, 3), np.array([0.5, -0.3, 0.2])
    queries = rj.actions.collect_actions(
        KEY, mdp, rj.actions.select_action_pairs(KEY, mdp, pairs=9)
    )
    rows = transcription.q_values(transitions, np.stack([features @ theta] * 3))[
        queries.steps, queries.states
    ]
    advantage = rows[np.arange(9), queries.second] - rows[np.arange(9), queries.first]
    labels = jax.vmap(lambda key: rj.actions.advantage_teacher(key, queries, mdp, theta))(
        jax.random.split(KEY, 10_000)
    )
    assert_allclose(labels.mean(0), 1 / (1 + np.exp(-advantage)), atol=0.02)
