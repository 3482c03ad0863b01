"""The labelling loop, driven by hand."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import regime_jax as rj
from regime_jax.pipeline.rounds import round_keys

KEY = jax.random.key(0)
TASK = rj.envs.garnet(KEY, states=8, dimension=4, horizon=4)
CONFIG = rj.Config("adaptive", labels=24, episodes=50, rounds=3, pool=64)
LEARNER = rj.Learner(TASK.mdp, CONFIG)


@pytest.fixture(scope="module")
def asked():
    """A state with two rounds open, their queries, and their labels."""
    state, first = LEARNER.ask(KEY, LEARNER.init(KEY))
    state, second = LEARNER.ask(KEY, state)
    queries = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), first, second)
    return state, queries, np.asarray(rj.teachers.bradley_terry(KEY, queries, TASK.theta))


def one_round(state, _=None):
    key = jax.random.fold_in(KEY, 1)
    for_teacher = round_keys(key, state.rounds)[2]
    state, queries = LEARNER.ask(key, state)
    labels = rj.teachers.bradley_terry(for_teacher, queries, TASK.theta)
    return LEARNER.tell(state, queries, labels), None


def test_a_loop_by_hand_a_scan_and_run_agree(tmp_path):
    state = LEARNER.init(KEY)
    for _ in range(3):
        rj.save(tmp_path / "state.npz", one_round(state)[0])
        state = rj.load(tmp_path / "state.npz")
    scanned = jax.jit(lambda: jax.lax.scan(one_round, LEARNER.init(KEY), length=3)[0])()
    result = rj.run(KEY, TASK, CONFIG)
    for each in (state, scanned):
        assert_array_equal(each.answers.labels, result.labels)
        assert_allclose(LEARNER.result(KEY, each).theta, result.theta, atol=1e-4)
    assert (result.episodes_used, result.steps_used) == (50 + 3 * 64, 4 * (50 + 3 * 64))


@given(st.permutations(range(16)), st.integers(1, 15))
def test_answers_may_come_in_parts_late_and_in_any_order(asked, order, cut):
    state, queries, labels = asked
    order, whole = np.array(order), LEARNER.tell(state, queries, labels)
    early = LEARNER.tell(state, queries, np.where(np.isin(range(16), order[:cut]), labels, np.nan))
    rest = np.where(np.arange(16) >= cut, labels[order], np.nan)
    chex.assert_trees_all_equal(LEARNER.tell(early, queries[order], rest).answers, whole.answers)


def test_an_answer_told_again_replaces_and_rows_in_one_call_all_count(asked):
    state, queries, labels = asked
    corrected = LEARNER.tell(LEARNER.tell(state, queries, 1 - labels), queries, labels)
    chex.assert_trees_all_equal(corrected.answers, LEARNER.tell(state, queries, labels).answers)
    rows = np.r_[0:16, 0:6]
    answers = np.r_[labels, 1, 0, 1, 0.5, 1, 1]
    expected = rj.fit_reward(queries.differences[rows], answers, scale=state.model.feature_scale())
    theta = LEARNER.result(KEY, LEARNER.tell(state, queries[rows], answers)).theta
    assert_allclose(theta, expected.theta, atol=1e-3)
    assert LEARNER.tell(state, queries[3], 1).answers.labels[3] == 1


def test_open_questions_narrow_the_belief_as_their_information_says(asked):
    state, queries, _ = asked
    rows, scale = np.asarray(queries.differences, float), np.asarray(state.model.feature_scale())
    factor = state.answers.anticipated(LEARNER.posterior(state)).factor
    assert_allclose(
        factor @ factor.T, np.linalg.inv(np.diag(scale**2) + rows.T @ rows / 4), atol=1e-4
    )


def test_queries_from_another_state_and_bad_labels_are_refused(asked):
    state, queries, labels = asked
    other, _ = LEARNER.ask(jax.random.key(1), LEARNER.init(KEY))
    for wrong in (other, LEARNER.init(KEY)):
        with pytest.raises(ValueError, match="not asked in this state"):
            LEARNER.tell(wrong, queries[:8], labels[:8])
    with pytest.raises(ValueError, match="labels has shape"):
        LEARNER.tell(state, queries, labels[:3])
    with pytest.raises(ValueError, match="Recode any -1"):
        LEARNER.tell(state, queries, 2 * labels - 1)
    with pytest.raises(ValueError, match=r"Pass its \.mdp"):
        rj.Learner(TASK)


def test_room_grows_in_a_plain_call_and_is_flagged_under_jit(asked):
    full = LEARNER.ask(KEY, asked[0])[0]
    grown, queries = LEARNER.ask(KEY, full)
    assert [query.ids for query in queries] == list(range(24, 32))
    assert_array_equal(grown.answers.differences[24:32], queries.differences)
    outcome = LEARNER.result(KEY, jax.jit(LEARNER.ask)(KEY, full)[0])
    assert np.isnan(outcome.theta).all() and not outcome.fit.converged


def test_a_method_is_traced_once_however_many_rounds_follow():
    chex.clear_trace_counter()

    # Once to count its episodes, and once to run.
    @chex.assert_max_traces(n=2)
    def duel(key, knowledge, pairs):
        rewards = knowledge.posterior.sample(key, 2 * pairs).reshape(pairs, 2, -1)
        return rj.Design(rj.OptimalFor(rewards), knowledge.model)

    learner = rj.Learner(TASK.mdp, rj.Config(duel, labels=12, rounds=4, known_dynamics=True))
    state = learner.init(KEY)
    for _ in range(4):
        state = learner.tell(*learner.ask(KEY, state), np.ones(3))
    assert state.answers.asked == 12


def test_a_second_round_of_regime_goes_on_from_the_first():
    learner = rj.Learner(TASK.mdp, rj.Config(labels=64, known_dynamics=True))
    state = learner.init(KEY)
    # Comparisons that pin down all but the last weight leave only that to ask about.
    rows = 1e3 * jnp.eye(4)[:3]
    known = rj.Knowledge(TASK.mdp, state.posterior, rows, jnp.ones(3), opening=False)
    choice = learner.asking.chooser.choose(KEY, known, 1)
    chosen = np.diff(choice.features[choice.pairs[0], 3])[0]
    widest = [rj.value(TASK.mdp, x, rj.plan(TASK.mdp, x)) for x in (np.eye(4)[3], -np.eye(4)[3])]
    assert abs(chosen) == pytest.approx(float(sum(widest)), rel=0.01)


def test_a_designs_own_model_is_planned_on_in_run_as_in_collect():
    bandit = rj.tabular_mdp(np.ones((1, 2, 1)), [[[0.0], [1.0]]], [1.0], 1)
    design = rj.Design(
        rj.OptimalFor(jnp.array([[[-1.0], [1.0]]])), bandit.with_features([[[1], [0]]])
    )
    config = rj.Config(lambda *_: design, labels=1, known_dynamics=True)
    result = rj.run(KEY, rj.Task(bandit, np.ones(1)), config)
    assert result.differences.item() == rj.collect(KEY, bandit, design).differences.item() == -1


class Contrary(rj.Teacher):
    def __call__(self, key, queries, theta):
        return 1 - super().__call__(key, queries, theta)


class ContraryJudge(rj.Teacher):
    def judge(self, key, scores, perceived):
        return 1 - super().judge(key, scores, perceived)


def contrary_in_numpy(key, queries, theta):
    return np.asarray(queries.differences) @ np.asarray(theta) < 0


@pytest.mark.parametrize("teacher", [Contrary(np.inf), ContraryJudge(np.inf), contrary_in_numpy])
def test_a_teacher_is_any_function(teacher):
    config = rj.Config(labels=16, known_dynamics=True, teacher=teacher)
    result = rj.run(KEY, TASK, config)
    assert_array_equal(result.labels, result.differences @ TASK.theta < 0)
    rows = rj.sweep(seeds=1, env=TASK, config=config, progress=False)
    assert min(result.gap, rows.gap.item()) > 1


def test_a_teacher_of_ones_own_also_judges_actions_and_maps_over_seeds():
    task = rj.envs.random_linear(KEY, states=6, horizon=3)
    config = rj.Config("regime-action", 300, known_dynamics=True, teacher=Contrary(np.inf))
    gaps = jax.vmap(lambda key: rj.run(key, task, config).gap)(jax.random.split(KEY, 2))
    assert (gaps > 1).all()


def test_a_finite_mdps_mask_is_obeyed_by_every_stage():
    features, mask = np.eye(3)[None].repeat(2, 0), np.array([[1, 1, 0], [1, 0, 1]])
    mdp = rj.tabular_mdp(np.full((2, 3, 2), 0.5), features, [1, 0], 4, action_mask=mask)
    theta = np.array([0.0, 1.0, 3.0])
    assert rj.value(mdp, theta, rj.plan(mdp, theta)) == pytest.approx(1 + 3 * 2)
    assert rj.value(mdp, theta, rj.uniform_policy(mdp)) == pytest.approx(0.5 + 3 * 1)
    ran = rj.explore(KEY, mdp, episodes=40).trajectories
    assert mask[ran.states[:, :-1], ran.actions].all()
    result = rj.run(KEY, rj.Task(mdp, theta), rj.Config(labels=40, episodes=40, temperature=0.05))
    assert result.gap < 0.05 and not (result.policy.probabilities * (1 - mask)).any()
    with pytest.raises(ValueError, match="allowed actions"):
        rj.tabular_mdp(np.full((2, 3, 2), 0.5), features, [1, 0], 4, action_mask=0 * mask)
