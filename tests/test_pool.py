"""Picking pairs from a pool, against exhaustive search in NumPy."""

import dataclasses
import itertools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import entr, expit

import regime_jax as rj
from regime_jax.design.mutual_information import mutual_information
from regime_jax.reward import prior

KEY = jax.random.key(0)
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(80)
SEEDS = st.integers(0, 1000)


def problem(seed, size=40, deviation=0.3):
    random = np.random.default_rng(seed)
    factor = deviation * (np.eye(4) + 0.3 * random.normal(size=(4, 4)))
    posterior = dataclasses.replace(
        prior((4,), 1.0), theta=jnp.asarray(random.normal(size=4)), factor=jnp.asarray(factor)
    )
    return random.normal(size=(size, 4)), posterior, factor


def averaged(function, features, posterior, factor):
    """The posterior mean of `function(the second's chance)` for every pair, by quadrature."""
    differences = features - features[:, None]
    deviations = np.linalg.norm(differences @ factor, axis=-1)
    margins = (differences @ np.asarray(posterior.theta))[..., None] + deviations[..., None] * NODES
    return function(expit(margins)) @ WEIGHTS / WEIGHTS.sum()


def test_the_first_pair_lowers_the_targets_variance_nearly_as_much_as_the_best():
    shares = []
    for seed in range(20):
        features, posterior, factor = problem(seed)
        targets, whitened = np.eye(2, 4), (features - features[:, None]) @ factor
        information = averaged(lambda chance: chance * (1 - chance), features, posterior, factor)
        covariances = whitened @ factor.T @ (targets[1] - targets[0])
        gains = covariances**2 * information / (1 + information * np.sum(whitened**2, -1))
        pair = rj.pick_pairs(KEY, features, pairs=1, posterior=posterior, targets=targets)[0]
        shares.append(gains[*pair] / gains.max())
    assert np.mean(shares) > 0.95


@pytest.mark.parametrize("deviation", [0.1, 1.0])
def test_mutual_information_is_near_the_exhaustive_maximum(deviation):
    def entropy(chance):
        return entr(chance) + entr(1 - chance)

    shares = []
    for seed in range(20):
        features, posterior, _ = case = problem(seed, deviation=deviation)
        gains = entropy(averaged(np.asarray, *case)) - averaged(entropy, *case)
        pair = mutual_information(KEY, rj.Knowledge(None, posterior, pool=2), 1).pick(features)[0]
        shares.append(gains[*pair] / gains.max())
    assert np.mean(shares) > 0.95


@given(SEEDS, st.sampled_from([0.0, 1.0]))
def test_every_pair_comes_once_before_any_comes_twice(seed, spread):
    features = spread * np.random.default_rng(seed).normal(size=(12, 3))
    asked = [[3, 1], [0, 7]]
    picks = rj.pick_pairs(jax.random.key(seed), features, pairs=70, asked=asked).tolist()
    pairs = [tuple(sorted(pair)) for pair in asked + picks]
    assert sorted(pairs[:66]) == list(itertools.combinations(range(12), 2))
    assert len(set(pairs[66:])) == 6
    assert all(first != second for first, second in pairs)


def test_labels_turn_the_questions_to_what_is_still_unknown():
    random = np.random.default_rng(0)
    features = random.normal(size=(300, 2, 1))
    differences = random.normal(size=(400, 2, 1)) * [[1], [0]]
    labels = random.random(400) < expit(2 * differences[:, 0, 0])
    picks = rj.pick_pairs(KEY, features, pairs=5, differences=differences, labels=labels)
    known, unknown = np.abs(features[picks[:, 1]] - features[picks[:, 0]]).mean(0)
    assert unknown > 3 * known


def test_a_batch_covers_every_direction():
    features = np.repeat(np.concatenate([np.eye(6), -np.eye(6)]), 10, 0)
    picks = rj.pick_pairs(KEY, features, pairs=6)
    assert np.linalg.matrix_rank(features[picks[:, 1]] - features[picks[:, 0]]) == 6


def test_the_features_units_do_not_matter():
    features = problem(0)[0]
    picks = [rj.pick_pairs(KEY, features * units, pairs=6) for units in (1, [2**-20, 1, 8, 2**20])]
    np.testing.assert_array_equal(*picks)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak memory as Linux gives it")
def test_a_pool_of_100_000_needs_under_a_gigabyte():
    script = """
import jax, numpy as np, regime_jax as rj
features = np.random.default_rng(0).normal(size=(100_000, 64))
picks = rj.pick_pairs(jax.random.key(0), features, pairs=32)
assert len({frozenset(pair) for pair in picks.tolist()}) == 32
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert int(done.stdout) < 10**6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"features": np.ones((1, 4))}, "2 or more"),
        ({"features": np.ones(4)}, "features has shape"),
        ({"features": np.full((3, 4), np.nan)}, r"features\[0, 0\] is nan"),
        ({"pairs": 0}, "pairs must be at least 1"),
        ({"targets": np.ones((2, 3))}, "targets has shape"),
        ({"asked": [[0, 40]]}, "from 0 to 39"),
        ({"labels": [1]}, "given together"),
        ({"differences": np.ones((1, 3)), "labels": [1]}, "differences has shape"),
        ({"differences": np.ones((1, 4)), "labels": [1], "posterior": problem(0)[1]}, "not both"),
        ({"posterior": prior((3,), 1.0)}, "posterior.theta has shape"),
    ],
)
def test_bad_input_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        rj.pick_pairs(KEY, **({"features": problem(0)[0], "pairs": 2} | settings))
