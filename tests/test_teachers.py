"""The simulated teachers, against their definitions worked out in NumPy."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

import regime_jax as rj

KEY = jax.random.key(0)
THETA = np.array([1.0, -0.5])


def queries_of(first, second):
    def side(features):
        blank = np.zeros(features.shape[:2], int)
        return rj.Trajectory(blank, blank, jax.numpy.asarray(features, float), blank == 0)

    return rj.Queries(side(first), side(second), (second - first).sum(1))


FIRST, SECOND = np.random.default_rng(0).normal(size=(2, 20_000, 3, 2))
QUERIES = queries_of(FIRST, SECOND)
STEPS = (SECOND - FIRST) @ THETA
MARGINS = STEPS.sum(1)


@pytest.mark.parametrize(
    ("teacher", "settings", "chances"),
    [
        (rj.teachers.bradley_terry, {}, expit(MARGINS)),
        (rj.teachers.bradley_terry, {"inverse_temperature": 0.3}, expit(0.3 * MARGINS)),
        (rj.teachers.mistake, {}, 0.1 + 0.8 * expit(MARGINS)),
        (rj.teachers.myopic, {"discount": 0.5}, expit(STEPS @ [0.25, 0.5, 1])),
    ],
)
def test_labels_have_the_defined_chances(teacher, settings, chances):
    labels = np.asarray(teacher(KEY, QUERIES, THETA, **settings))
    for group in np.array_split(np.argsort(chances), 10):
        noise = np.sqrt(np.sum(chances[group] * (1 - chances[group])))
        assert abs(np.sum(labels[group] - chances[group])) < 4 * noise


def test_a_noiseless_teacher_prefers_the_higher_return_and_tosses_a_coin_for_twins():
    teacher = rj.Teacher(inverse_temperature=np.inf)
    np.testing.assert_array_equal(teacher(KEY, QUERIES, THETA), MARGINS > 0)
    assert teacher(KEY, queries_of(FIRST, FIRST), THETA).mean() == pytest.approx(0.5, abs=0.02)


@given(st.sampled_from([0.0, 0.5, 2.0]), st.sampled_from([-3.0, 0.0, 1.0]), st.booleans())
def test_faults_combine_as_skip_discount_sample_flip_tie(equal, skip, flips):
    teacher = rj.Teacher(np.inf, float(flips), equal, skip, 0.9)
    expected = ((STEPS @ [0.81, 0.9, 1] > 0) ^ flips).astype(float)
    expected[np.abs(MARGINS) < equal] = 0.5
    expected[np.maximum(FIRST.sum(1) @ THETA, SECOND.sum(1) @ THETA) < skip] = np.nan
    np.testing.assert_array_equal(teacher(KEY, QUERIES, THETA), expected)


def test_ties_and_skips_leave_the_other_labels_alone():
    plain = rj.teachers.bradley_terry(KEY, QUERIES, THETA)
    tied = rj.teachers.equal(KEY, QUERIES, THETA, threshold=1)
    skipped = rj.teachers.skip(KEY, QUERIES, THETA, threshold=0)
    np.testing.assert_array_equal(tied, np.where(np.abs(MARGINS) < 1, 0.5, plain))
    np.testing.assert_array_equal(skipped, np.where(np.isnan(skipped), np.nan, plain))
    assert np.isnan(skipped).mean() == pytest.approx(0.25, abs=0.02)


def test_teachers_map_over_their_settings():
    labels = jax.vmap(lambda rate: rj.Teacher(mistake=rate)(KEY, QUERIES, THETA))(
        np.array([0, 1.0])
    )
    np.testing.assert_array_equal(labels[0], 1 - labels[1])


@pytest.mark.parametrize(
    ("teacher", "theta", "message"),
    [
        (rj.Teacher(mistake=1.5), THETA, "mistake is 1.5"),
        (rj.Teacher(inverse_temperature=-1), THETA, "inverse_temperature is -1"),
        (rj.Teacher(skip=np.nan), THETA, "skip is nan"),
        (rj.Teacher(), np.ones(3), "theta has shape"),
    ],
)
def test_bad_teachers_are_refused(teacher, theta, message):
    with pytest.raises(ValueError, match=message):
        teacher(KEY, QUERIES, theta)
