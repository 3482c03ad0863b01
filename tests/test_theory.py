import math

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import regime_jax as rj
from regime_jax import theory
from tests import examples, transcription

seeds = st.integers(0, 2**31)
KEY = jax.random.key(0)


def test_the_constants_are_the_papers():
    kappa = 2 + math.exp(2) + math.exp(-2)
    sizes = {"dimension": 3, "horizon": 4, "feature_bound": 2.0}
    bounds = {"theta_bound": 1.5, "accuracy": 0.5}
    labels = 64 * kappa**2 * 1.5**2 * 2**2 * 4**4 * 3**2 * math.log(10) / 0.25
    exploring = 4**8 * 1.5**2 * 2**4 * 3**4 * (7 + math.log(10)) / 0.25
    pairs = [
        (theory.kappa(1), kappa),
        (theory.design_ridge(horizon=4, feature_bound=2), 64),
        (theory.bonus(**sizes, episodes=100, constant=2), 48 * math.log(24_000) ** 0.5),
        (theory.policy_radius(dimension=4, horizon=3, actions=5, **bounds), 51 * math.log(5)),
        (
            theory.log_covering_number(**sizes, radius=5, log_resolution=math.log(0.1)),
            12 * math.log(1200),
        ),
        (
            theory.log_resolution(**sizes, **bounds, episodes=10),
            math.log(0.5 / (72 * 1.5 * 4 * 4 * math.sqrt(3**4 * 10**3))),
        ),
        (theory.model_accuracy(horizon=4, feature_bound=2, **bounds), 0.5 / (6 * 1.5 * 2 * 16)),
        (theory.theorem_1(**sizes, **bounds, reward_bound=1).labels, labels),
        (theory.theorem_3(**sizes, **bounds, advantage_bound=1).labels, labels / 16),
        (
            theory.theorem_4(**sizes, **bounds, reward_bound=1, log_covering=7).episodes,
            2 * labels + exploring,
        ),
    ]
    assert_allclose(*np.transpose(pairs), rtol=1e-5)


@given(seeds)
def test_lemma_1_bounds_the_designs_potential(seed):
    transitions, features, initial = examples.tabular(seed)
    bound = np.linalg.norm(features, axis=-1).max()
    ridge = float(theory.design_ridge(horizon=3, feature_bound=bound))
    mdp = rj.tabular_mdp(transitions, features, initial, 3)
    design = rj.select_pairs(KEY, mdp, pairs=60, per_step=True, ridge=ridge)
    covariance, potential = ridge * np.eye(9), 0
    for x in np.asarray(design.differences, float).reshape(60, 9):
        potential += x @ np.linalg.solve(covariance, x)
        covariance += np.outer(x, x)
    assert 0 < potential <= theory.elliptical_potential(dimension=9, steps=60)


@given(seeds)
def test_lemma_5_bounds_a_learned_models_occupancies(seed):
    transitions, _, initial = examples.tabular(seed)
    mdp = rj.tabular_mdp(transitions, np.eye(12).reshape(4, 3, 12), initial, 5)
    model = rj.explore(KEY, mdp, episodes=100).model
    policy = rj.TabularPolicy(examples.policy(seed, 5, 4, 3))
    true, learned = (np.asarray(rj.feature_expectations(each, policy)) for each in (mdp, model))
    row_errors = np.abs(model.transitions - transitions).sum(-1).ravel()
    accuracy = max((true @ row_errors).max(), np.abs(model.initial - initial).sum())
    assert (np.abs(true - learned).sum(1) <= np.arange(1, 6) * accuracy + 1e-5).all()


@given(seeds)
def test_lemma_10_gives_the_difference_of_two_values(seed):
    transitions, features, initial = examples.tabular(seed)
    mdp, theta = rj.tabular_mdp(transitions, features, initial, 4), np.array([1.0, -1.0, 0.5])
    old, new = examples.policy(seed, 4, 4, 3), examples.policy(seed + 1, 4, 4, 3)
    q = transcription.q_values(transitions, np.stack([features @ theta] * 4), old)
    reached = transcription.occupancies(transitions, initial, new).sum(-1)
    values = [rj.value(mdp, theta, rj.TabularPolicy(table)) for table in (old, new)]
    assert_allclose(
        values[1] - values[0], np.einsum("hs,hsa->", reached, q * (new - old)), atol=1e-5
    )


@given(seeds, st.floats(0.01, 10))
def test_lemma_14_bounds_the_widths_of_the_data(seed, ridge):
    mdp = rj.linear_mdp(*examples.linear(seed), 3)
    found = rj.explore(KEY, mdp, episodes=80, bonus=0.5, ridge=ridge, rule="paper")
    visited = (np.arange(3), found.trajectories.actions, found.trajectories.states[:, :-1])
    for squares in (found.model.widths**2, found.planner.state.squares):
        assert (np.asarray(squares)[visited].sum(0) <= 4 + 1e-2).all()
    assert_allclose(found.planner.state.squares, found.model.widths**2, rtol=5e-3)


@given(seeds, st.floats(0.05, 1))
def test_proposition_2_holds_for_the_log_linear_plan(seed, accuracy):
    mdp = rj.linear_mdp(*examples.linear(seed), 3)
    theta = np.random.default_rng(seed).uniform(size=(3, 4))
    radius = theory.policy_radius(
        dimension=4, horizon=3, actions=3, theta_bound=2, accuracy=accuracy
    )
    policy = rj.plan_log_linear(mdp, theta, radius=radius)
    assert np.linalg.norm(policy.weights, axis=1).max() <= radius * 1.00001
    assert rj.value(mdp, theta, rj.plan(mdp, theta)) - rj.value(mdp, theta, policy) <= accuracy


@pytest.mark.parametrize("bonus", [None, 1.0])
def test_a_small_radius_plan_is_the_best_on_a_fine_grid_of_the_class(bonus):
    mdp = rj.linear_mdp(*examples.linear(2, dimension=2), 2)
    model = rj.explore(KEY, mdp, episodes=10, bonus=0.5, ridge=1, rule="paper").model
    theta = np.array([0.3, -0.6])

    def worth(weights):
        policy = rj.LogLinearPolicy(weights)
        return rj.optimistic_value(model, theta, policy, bonus=bonus or 0)

    # The features sum to 1, so only the weights' component along (1, −1) matters.
    line = np.linspace(-2, 2, 41)
    grid = np.stack(np.meshgrid(line, line), -1).reshape(-1, 2, 1) * np.array([1, -1]) / 2**0.5
    policy = rj.plan_log_linear(model, theta, radius=2, bonus=bonus)
    assert worth(policy.weights) >= jax.vmap(worth)(grid).max() - 1e-3
