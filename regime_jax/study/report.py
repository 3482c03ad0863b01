"""What a study has learned, and the policy that follows from it."""

import dataclasses
import functools
import math
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from regime_jax import plots
from regime_jax.exploration.counts import Counts
from regime_jax.io.storage import load, save
from regime_jax.mdp.finite import MDP
from regime_jax.mdp.policies import Linear
from regime_jax.pipeline.config import Config, Fitting
from regime_jax.pipeline.outcome import Outcome, conclude
from regime_jax.pipeline.reward_map import reward_map
from regime_jax.pipeline.state import State, belief, trained
from regime_jax.pipeline.stopping import remaining_value
from regime_jax.pipeline.trials import Trial, learned_reward, promise, score
from regime_jax.reward.embedding import embedded
from regime_jax.reward.neural import NeuralReward
from regime_jax.study import migrations
from regime_jax.study.agreement import Agreement, agreement
from regime_jax.study.from_pool import RANKING, PoolSource
from regime_jax.study.labels import Comparisons, comparisons
from regime_jax.study.learning import Learning
from regime_jax.study.source import POLICY
from regime_jax.study.store import Folder, Study, open_study
from regime_jax.study.weights import Weights, weigh

PICTURE = "reward.png"
# Labelling can stop once what remains is at most this share of what has been gained.
ENOUGH = 0.1


@dataclasses.dataclass(frozen=True)
class Report(Weights):
    """Values are returns under the fitted reward, so one unit is one of log odds.

    Attributes:
        scale: each feature's unit, as `fit_reward` takes it.
        value_gained: by the saved choice, over random actions or a random recorded trajectory. It
            comes from the environment itself: from its table, or from fresh episodes.
        value_gained_error: its standard error. NaN if only the model was at hand.
        model_suspect: the policy delivered clearly less than the model promised.
        remaining_value: what knowing the reward exactly is expected to add, plus any shortfall.
        remaining_value_upper: its 90% upper bound, with what untried actions could add.
        stop: whether more rounds are not worth their answers. `advice` says why.
        saved: the policy's file, or a pool's ranking. None if nothing was learned.
        picture: the file that shows the reward over the observations, if its features are generic.
        neural: the reward is a network, so `theta` weighs features that no one has named.
        coverage: for logs, what they leave uncovered, in words.
    """

    scale: Float[np.ndarray, "d"]
    agreement: Agreement
    value_gained: float = 0.0
    value_gained_error: float = 0.0
    model_suspect: bool = False
    remaining_value: float = math.nan
    remaining_value_upper: float = math.nan
    stop: bool = False
    advice: str = "Go on: nothing has been learned yet."
    saved: str | None = None
    picture: str | None = None
    neural: bool = False
    coverage: str | None = None


def fit(folder: Folder) -> Report:
    """Fit the answers that count, save the policy, and try it in the environment."""
    learning = Learning.of(open_study(folder))
    study, known, key = learning.study, comparisons(folder), jax.random.fold_in(learning.key, 3)
    try:
        learner, absence = learning.learner, None
        learning.check_limits()
    except ValueError as error:
        learner, absence = None, error
    state = learning.restore(at_hand=learner is not None)
    outcome = learner.result(key, state) if learner else _on_the_model(learning, state)
    state = trained(
        state, learner and learner.world, learner.config.reward if learner else _reward(learning)
    )
    report = _fitted(study, known, state, outcome)
    findings: dict[str, Any] = {}
    if report.theta.any():
        findings = _saved(learning, outcome)
    else:
        # What an earlier fit saved no longer follows from the answers.
        for name in (POLICY, RANKING, PICTURE):
            (study.folder / name).unlink(missing_ok=True)
    if outcome.theta.ndim == 2:
        advice = "Comparisons of actions teach no reward, so there is no value to go by."
        return dataclasses.replace(report, **findings, value_gained=math.nan, advice=advice)
    left = remaining_value(key, embedded(state.network, outcome.dynamics.model), belief(state))
    findings |= {
        "remaining_value": float(left.expected),
        "remaining_value_upper": float(left.upper),
    }
    report = dataclasses.replace(report, **findings)
    return _advised(report, learning, outcome, absence) if report.saved else report


def _on_the_model(learning: Learning, state: State) -> Outcome:
    """The fit and the plan with no trial, where the environment's code cannot be loaded."""
    config = Config(
        learning.method_name, known_dynamics=True, policy_class="all", reward=_reward(learning)
    )
    nowhere: Any = types.SimpleNamespace(traced=False, live=True, continuous=False)
    return conclude(learning.key, nowhere, state, config.stage(Fitting))


def _reward(learning: Learning) -> Any:
    reward = learning.piece("reward") or "linear"
    return NeuralReward() if reward == "neural" else reward


def _fitted(study: Study, known: Comparisons, state: State, outcome: Outcome) -> Report:
    names, rows, fit = study.feature_names, known.differences, jax.device_get(outcome.fit)
    scale, pairs = np.asarray(state.scale), np.unique(known.ids, return_inverse=True)[1]
    places, neural = {pair: n for n, pair in enumerate(study.ids())}, state.network is not None
    if neural:
        names = [f"network_{index}" for index in range(len(scale))]
        rows = np.asarray(state.answers.rows, float)[[places[pair] for pair in known.ids]]
    if fit.theta.ndim == 2:
        # Each step has its own weights, and question n is about step n mod H.
        steps = len(fit.theta)
        which = np.eye(steps)[[places[pair] % steps for pair in known.ids]]
        rows = (which[:, :, None] * rows[:, None]).reshape(-1, fit.theta.size)
        scale = np.tile(scale, steps)
        names = [f"{name} at step {step}" for step in range(steps) for name in names]
        whole = {"converged": fit.converged.all(), "rank": fit.rank.sum()}
        fit = dataclasses.replace(jax.tree.map(np.ravel, fit), **whole)
    weights = weigh(names, rows, known.labels, pairs=pairs, counts=np.ones(len(pairs)), fit=fit)
    if neural:
        # The network was trained on the answers that would be held out.
        weights = dataclasses.replace(weights, held_out_accuracy=math.nan)
    if neural or "summary" in study.source:
        # No one reads a generic feature's weight, and there are more of them than answers.
        notes = [note for note in weights.notes if not note.startswith(("Separated", "Not ident"))]
        weights = dataclasses.replace(weights, notes=notes)
    covered = None if outcome.coverage is None else str(outcome.coverage)
    shared = agreement(pairs, known.labels)
    return Report(**vars(weights), scale=scale, agreement=shared, neural=neural, coverage=covered)


def _saved(learning: Learning, outcome: Outcome) -> dict[str, Any]:
    folder, source = learning.study.folder, learning.source
    if isinstance(source, PoolSource):
        gain = source.rank(folder, np.asarray(outcome.theta, float))
        return {"saved": str(folder / RANKING), "value_gained": gain}
    save(folder / POLICY, outcome.policy)
    if "summary" not in source.settings:
        return {"saved": str(folder / POLICY)}
    learned = reward_map(outcome.dynamics.model, outcome.theta, outcome.network)
    plots.save(plots.reward_picture(learned), folder / PICTURE)
    return {"saved": str(folder / POLICY), "picture": str(folder / PICTURE)}


def _advised(
    report: Report, learning: Learning, outcome: Outcome, absence: Exception | None
) -> Report:
    """Measure the policy in the environment, and say whether to go on."""
    gain, error, short, missing, hidden = report.value_gained, 0.0, False, 0.0, 0.0
    model, planner = embedded(outcome.network, outcome.dynamics.model), outcome.dynamics.planner
    theta = outcome.theta if outcome.network is None else jnp.ones(1)
    logged, searching = outcome.coverage is not None, float(outcome.search_gain or 0)
    if absence is not None or logged:
        # The optimal policy of a zero reward takes random actions.
        chance = promise(model, theta, model.plan(0 * theta), model.offset)
        gain, error = float(promise(model, theta, outcome.policy, model.offset) - chance), math.nan
        short = logged and bool(outcome.model_suspect)
    elif not isinstance(learning.source, PoolSource):
        world, key = learning.source.world, jax.random.fold_in(learning.key, 2)
        reward = learned_reward(world, model, theta, model.offset)
        if isinstance(world, MDP):
            # A table is scored exactly, and its offset would round the gain.
            world = embedded(outcome.network, dataclasses.replace(world, offset=None))
            world, reward = (world.model, theta) if outcome.network else (world, theta)
        random, real = score(key, world, reward, outcome.policy)
        gain, error = float(real.mean - random.mean), math.hypot(real.error, random.error)
        short = outcome.trial is not None and bool(outcome.model_suspect)
        if outcome.search_gain is None:
            trial = Trial(promise(model, theta, outcome.policy, model.offset), random.mean, real)
            short = short or bool(trial.falls_short())
            missing = max(0.0, float(trial.promised - real.mean - 2 * real.error))
    if isinstance(planner, Counts):
        hidden = float(planner.unexplored_value(model, theta))
    upper = report.remaining_value_upper + missing + hidden + searching
    enough = ENOUGH * (gain - (0 if logged else 2 * error))
    if absence is not None:
        advice = f"Do not rely on these values: they are the model's own, because {absence}."
    elif logged and short:
        advice = (
            "Do not rely on the policy: the logs cover too little of it, or have too many "
            "dimensions."
        )
    elif outcome.search_gain is not None and (short or searching > max(enough, 0)):
        advice = "Go on: the search for a policy is not finished, and each round takes it further."
    elif hidden > max(enough, 0):
        advice = "Go on: untried actions could lead to more. Explore them with `next --episodes N`."
    elif short or missing > max(enough, 0):
        advice = (
            f"Go on: the policy falls {missing:.3g} short of what the model promised, even after "
            "any replanning. Explore more with `next --episodes N`."
        )
    elif upper > enough:
        advice = "Go on: more answers could still change the choice."
    else:
        advice = "You can stop: more answers would add little."
    if logged and not short:
        advice += " These values are the model's own, since logs cannot try a policy."
    return dataclasses.replace(
        report,
        value_gained=gain,
        value_gained_error=error,
        model_suspect=short,
        remaining_value=report.remaining_value + missing,
        remaining_value_upper=upper,
        stop=absence is None and not short and upper <= enough,
        advice=advice,
    )


def load_policy(folder: Folder) -> Callable[..., Any]:
    """The last fit's policy, as `policy(observation, step) -> action`, with steps counted from 0.

    Its actions go straight into the environment's `step`.
    """
    study = open_study(folder)
    if study.source["kind"] == "pool":
        raise ValueError(f"{study.folder} has no environment, so its result is ranking.csv")
    if not (study.folder / POLICY).exists():
        raise ValueError(f"{study.folder} has no policy yet: import answers, and then fit")
    policy, source = load(study.folder / POLICY), Learning.of(study).source
    if study.source["kind"] == "simulator" and policy.spaces is None:
        return migrations.stored_policy(study, source.world, policy)  # type: ignore[arg-type]
    return functools.partial(policy, world=source.world) if isinstance(policy, Linear) else policy
