import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import regime_jax as rj
from tests import examples

KEY = jax.random.key(0)
TRANSITIONS, FEATURES, INITIAL = examples.tabular(0)
PHI, MU, START = examples.linear(0)
RANDOM = np.random.default_rng(0)
THETA, WEIGHTS = RANDOM.normal(size=3), RANDOM.normal(size=(3, 3))
STATES, ACTIONS = RANDOM.integers(8, size=(30, 4)), RANDOM.integers(3, size=(30, 3))
PAIRS = RANDOM.normal(size=(5, 2, 3, 3))


def tabular(transitions=TRANSITIONS, features=FEATURES):
    return rj.tabular_mdp(transitions, features, INITIAL, 3)


def soft_value(theta, features, transitions, temperature):
    mdp = tabular(transitions, features)
    return rj.value(mdp, THETA, rj.plan(mdp, theta, temperature=temperature))


def policy_features(weights, features, transitions):
    expected = rj.feature_expectations(tabular(transitions, features), rj.LogLinearPolicy(weights))
    return jnp.sum(jnp.sin(expected))


def linear_value(features, measures):
    mdp = rj.linear_mdp(features, measures, START, 3)
    return rj.value(mdp, np.arange(4), rj.plan(mdp, np.arange(4), temperature=0.5))


def ridge_model_value(features, ridge):
    model = rj.model_from_trajectories(features, STATES, ACTIONS, linear=True, ridge=ridge)
    return rj.value(model, np.arange(4), rj.plan(model, np.arange(4), temperature=0.5))


def explored_value(features, kind):
    table = PHI @ MU
    mdp = kind(features, MU, START, 3) if kind is rj.linear_mdp else kind(table, features, START, 3)
    # A bonus of 0 keeps the episodes from changing under a nudge.
    model = rj.explore(KEY, mdp, episodes=30, bonus=0).model
    return rj.value(model, np.arange(4), rj.plan(model, np.arange(4), temperature=0.5))


def explored_linear(features):
    return explored_value(features, rj.linear_mdp)


def explored_tabular(features):
    return explored_value(features, rj.tabular_mdp)


def information(weights, features):
    return rj.information(tabular(features=features), rj.LogLinearPolicy(weights), per_step=True)


def learned_value(features, theta, ridge, temperature):
    mdp = tabular()
    queries = rj.collect(KEY, mdp, rj.Design(rj.LogLinearPolicy(jnp.asarray(PAIRS.copy())), mdp))
    task = rj.Task(mdp, theta)
    return rj.learned_value(features, task, queries, ridge=ridge, temperature=temperature)


CASES = {
    soft_value: (THETA[::-1], FEATURES, TRANSITIONS, 0.5),
    policy_features: (WEIGHTS, FEATURES, TRANSITIONS),
    linear_value: (PHI, MU),
    ridge_model_value: (PHI, 0.3),
    explored_linear: (PHI,),
    explored_tabular: (PHI,),
    information: (PAIRS, FEATURES),
    learned_value: (FEATURES[..., :2], THETA, 0.7, 0.5),
}


def gradient(function, arguments):
    return jax.jit(jax.grad(function, range(len(arguments))))


@pytest.mark.parametrize("function", CASES)
def test_gradients_match_finite_differences_and_stay_finite_at_zero(function):
    with jax.enable_x64():
        arguments = [jnp.asarray(np.array(argument)) for argument in CASES[function]]
        exact, compiled = gradient(function, arguments)(*arguments), jax.jit(function)
        for index, argument in enumerate(arguments):
            nudge = 1e-6 * np.random.default_rng(index).normal(size=argument.shape)
            above, below = (
                compiled(*arguments[:index], argument + sign * nudge, *arguments[index + 1 :])
                for sign in (1, -1)
            )
            assert abs(above - below) > 1e-12
            assert_allclose(jnp.sum(exact[index] * nudge), (above - below) / 2, rtol=1e-4)
    # In float32, under vmap, beside a point whose features and weights are all zero.
    batch = [
        np.stack([point, point * (np.ndim(point) == 0 or point is TRANSITIONS or point is MU)])
        for point in CASES[function]
    ]
    for single, double in zip(jax.vmap(gradient(function, batch))(*batch), exact, strict=True):
        assert_allclose(single[0], double, rtol=2e-3, atol=2e-4)
        assert np.isfinite(single[1]).all()


def test_information_is_the_log_determinant():
    mdp = tabular()
    expected = jax.vmap(jax.vmap(lambda w: rj.feature_expectations(mdp, rj.LogLinearPolicy(w))))(
        PAIRS
    )
    x = np.asarray(expected[:, 1] - expected[:, 0], float).sum(1)
    ours = rj.information(mdp, rj.LogLinearPolicy(PAIRS), ridge=0.5)
    assert_allclose(ours, np.linalg.slogdet(x.T @ x + 0.5 * np.eye(3))[1], rtol=1e-5)


def test_a_run_is_differentiable_in_its_settings(float64):
    task = rj.Task(tabular(), THETA)
    config = rj.Config(labels=20, episodes=30, ridge=2.0, temperature=0.5, bonus=0.3)
    gap = jax.jit(jax.value_and_grad(lambda config: rj.run(KEY, task, config).gap))
    slopes = gap(config)[1]
    for name in ("ridge", "temperature"):
        above, below = (
            gap(config.replace(**{name: getattr(config, name) + step}))[0] for step in (1e-5, -1e-5)
        )
        assert_allclose(getattr(slopes, name), (above - below) / 2e-5, rtol=1e-4)
    assert np.isfinite(jax.tree.leaves(slopes)).all()
