"""The remaining value, against closed forms and against the true loss in simulation."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

import regime_jax as rj
from regime_jax.reward import prior

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 64)


def belief(mean, deviation):
    """A normal posterior that owes nothing to its prior."""
    wide = prior((len(mean),), 1 / deviation)
    return dataclasses.replace(wide, theta=jnp.asarray(mean), ridge=0 * wide.ridge)


@given(st.sampled_from([0.0, 0.3, 1.0]), st.sampled_from([0.5, 2.0]))
def test_two_candidates_match_the_normal_loss_function(margin, deviation):
    posterior = belief([margin * deviation, 7.0], deviation)
    found = jax.vmap(rj.remaining_value, (0, None, None))(KEYS, np.eye(2, 2, -1), posterior)
    expected = norm.pdf(margin) - margin * norm.sf(margin)
    assert found.expected.mean() / deviation == pytest.approx(expected, abs=0.02)
    assert found.upper.mean() / deviation == pytest.approx(norm.ppf(0.9) - margin, abs=0.06)


def test_a_model_gives_what_its_policies_give_as_candidates():
    features = np.random.default_rng(0).normal(size=(1, 3, 2))
    mdp = rj.tabular_mdp(np.ones((1, 3, 1)), features, [1.0], 4)
    posterior = belief([0.2, -0.1], 0.5)
    planned, listed = (rj.remaining_value(KEY, each, posterior) for each in (mdp, 4 * features[0]))
    assert planned.expected == pytest.approx(float(listed.expected), rel=1e-4)
    assert planned.upper == pytest.approx(float(listed.upper), rel=1e-4)


def test_nothing_remains_with_one_candidate():
    assert rj.remaining_value(KEY, np.ones((1, 2)), belief([1.0, 1.0], 1.0)).upper == 0


def test_the_bound_holds_and_falls_as_labels_arrive():
    def one(key):
        keys = jax.random.split(key, 5)
        options, theta = jax.random.normal(keys[0], (50, 24)), jax.random.normal(keys[1], (24,)) / 2
        differences = jax.random.normal(keys[2], (400, 24))
        labels = jax.random.bernoulli(keys[3], jax.nn.sigmoid(differences @ theta))

        def after(count):
            known = jnp.where(jnp.arange(400) < count, labels, jnp.nan)
            posterior = rj.posterior(differences, known, scale=1.0)
            returns = options @ theta
            loss = returns.max() - returns[jnp.argmax(options @ posterior.theta)]
            return loss, rj.remaining_value(keys[4], options, posterior).upper

        return jax.lax.map(after, jnp.array([12, 100, 400]))

    losses, bounds = jax.lax.map(one, jax.random.split(KEY, 300))
    assert np.all((losses <= bounds).mean(0) >= 0.85)
    assert np.all(bounds.mean(0)[1:] < 0.7 * bounds.mean(0)[:-1])


@pytest.mark.parametrize(
    ("options", "posterior", "message"),
    [
        (np.ones((4, 3)), belief([0.0, 0.0], 1.0), "posterior.theta has shape"),
        (np.ones((0, 2)), belief([0.0, 0.0], 1.0), "options has shape"),
        (np.ones((4, 2)), np.zeros(2), "must be a Posterior"),
    ],
)
def test_bad_input_is_refused(options, posterior, message):
    with pytest.raises(ValueError, match=message):
        rj.remaining_value(KEY, options, posterior)
