"""REGIME-action (Algorithm 3): compare two actions in a state, instead of two trajectories.

It assumes that the optimal advantage is linear, A*_h = φ_h·ξ_h, up to a function of the state, as
it is in any linear MDP.
"""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from regime_jax._core import checks
from regime_jax._core import factor as factors
from regime_jax._core.linalg import first_best, safe_divide, safe_sqrt
from regime_jax._core.tracing import chunked_map, kernel, numbered_keys, public, record, take
from regime_jax.design.greedy import greedy_design
from regime_jax.design.regime import MAX_PAIRS, PASSES, initial_root
from regime_jax.feedback.teachers import Teacher
from regime_jax.interfaces import Knowledge, Policy, Queries, Round, Teach, Trajectory
from regime_jax.mdp.dynamics import at, average, combine, linear_scores
from regime_jax.mdp.finite import MDP
from regime_jax.mdp.passes import advantages, forward_pass, solve, table_size
from regime_jax.mdp.policies import TabularPolicy, choose
from regime_jax.mdp.rollouts import with_offset
from regime_jax.reward import Fit, fit_reward

# Above this `nonlinearity`, more labels cannot give the optimal policy.
NONLINEAR = 0.05
STARTS = 8


@record
class ActionDesign:
    """N queries, dealt to the steps in turn, so that query n is about step `start` + n mod H.

    For a direction v, π⁰ steers to the states where the actions differ most in v·φ. There it takes
    the lowest action, and π¹ the highest.
    """

    directions: Float[Array, "N d"]
    differences: Float[Array, "N d"]
    model: MDP
    start: Int[Array, ""] | int = 0


@record
class ActionQueries:
    """A state and two actions for each query, and the second's features minus the first's."""

    steps: Int[Array, "N"]
    states: Int[Array, "N"]
    first: Int[Array, "N"]
    second: Int[Array, "N"]
    differences: Float[Array, "N d"]


@dataclasses.dataclass(frozen=True)
class Actions:
    """The `Feedback` that asks which of two actions is better. Question n is about step n mod H.

    Each side of a question is an episode of one step.
    """

    rewarded: ClassVar[bool] = False

    def episodes(self, choice: ActionDesign, count: int) -> int:
        return count

    def questions(
        self,
        key: PRNGKeyArray,
        world: Any,
        knowledge: Knowledge,
        choice: ActionDesign,
        count: int,
        kept: Trajectory | None,
        checked: int,
    ) -> Round:
        found, episodes = _collect(key, world, choice)
        first, second = (_side(choice.model, found, side) for side in (found.first, found.second))
        forecast = choice.differences[:checked], found.differences[:checked]
        return Round(Queries(first, second, found.differences), episodes, *forecast)

    def fit(
        self, differences: Array, labels: Array, counts: Array, model: MDP, **settings: Any
    ) -> Fit:
        return _fit(differences, labels, counts, model, **settings)

    def policy(self, model: MDP, theta: Array, temperature: Array) -> Policy:
        return advantage_policy(model, theta, temperature)

    def simulate(
        self, teacher: Teach, key: PRNGKeyArray, queries: Queries, world: MDP, theta: Any
    ) -> Float[Array, "N"]:
        assert queries.ids is not None
        actions = queries.first.actions[:, 0], queries.second.actions[:, 0]
        steps, states = queries.ids % world.horizon, queries.first.states[:, 0]
        asked = ActionQueries(steps, states, *actions, queries.differences)
        return advantage_teacher(key, asked, world, theta, teacher=teacher)


def _side(model: MDP, queries: ActionQueries, actions: Int[Array, "N"]) -> Trajectory:
    steps, states = queries.steps % len(model.feature_table), queries.states
    features = model.feature_table[steps, :, actions, states][:, None]
    side = Trajectory(jnp.c_[states, states], actions[:, None], features, actions[:, None] >= 0)
    return with_offset(side, None if model.offset is None else model.offset[steps, None])


def regime_action(key: PRNGKeyArray, knowledge: Knowledge, pairs: int) -> ActionDesign:
    """The method "regime-action", whose first question is about the step that is next in turn."""
    model: Any = knowledge.model
    start = knowledge.asked % model.horizon
    return ActionDesign(*_select(key, model, pairs, knowledge.ridge, start), model, start)


@public
def select_action_pairs(
    key: PRNGKeyArray, model: MDP, *, pairs: int, ridge: ArrayLike | None = None
) -> ActionDesign:
    """Maximise ‖E[φ_h(s,π⁰) − φ_h(s,π¹)]‖ in the Σ_h⁻¹ norm, with s drawn from π⁰ (equation 27).

    `pairs` is the total over all steps.
    """
    if not isinstance(model, MDP) or model.sampled:
        raise ValueError("action comparisons need a finite MDP, or a model of one")
    pairs = checks.count("pairs", pairs, most=MAX_PAIRS)
    penalty = None if ridge is None else checks.scalar("ridge", ridge, positive=True)
    return ActionDesign(*_select(checks.key(key), model, pairs, penalty, 0), model)


def _policies(model: MDP, step: Array, direction: Array) -> tuple[Array, Array]:
    """π⁰'s table `[H,A,S]`, and π¹'s at the step `[A,S]`."""
    scores = combine(direction, at(model.feature_table, step))
    (highest, second), (lowest, first) = (choose(x, None, model.allowed) for x in (scores, -scores))
    now = (jnp.arange(model.horizon) == step)[:, None, None]
    return jnp.where(now, first, solve(model, now * (highest + lowest))[1]), second


@kernel("pairs")
def _select(
    key: PRNGKeyArray, model: MDP, pairs: int, ridge: Array | None, start: Any
) -> tuple[Array, Array]:
    model, ridge = jax.lax.stop_gradient((model, ridge))
    root = initial_root(model, (model.dimension,), ridge)

    def design(inputs: tuple[Array, PRNGKeyArray]) -> tuple[Array, Array]:
        step, key = inputs

        def difference(direction: Array) -> Array:
            first, second = _policies(model, step, direction)
            reached = forward_pass(model, first, lambda _, occupancy: occupancy.sum(0))[step]
            return average(at(model.feature_table, step), (second - first[step]) * reached)

        def search(key: PRNGKeyArray, factor: Array) -> tuple[Array, Array]:
            def improve(whitened: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
                directions = whitened @ factor.T
                differences = jax.vmap(difference)(directions)
                return differences @ factor, (directions, differences)

            starts = jax.random.normal(key, (STARTS, model.dimension))
            whitened, passes = jax.lax.scan(improve, starts, length=PASSES)
            return take(passes, (-1, first_best(jnp.sum(whitened**2, 1))))

        return greedy_design(key, root, -(-pairs // model.horizon), search)

    inputs = (
        (start + jnp.arange(model.horizon)) % model.horizon,
        numbered_keys(key, model.horizon),
    )
    by_step = chunked_map(design, inputs, elements_each=STARTS * table_size(model))
    return jax.tree.map(
        lambda rows: rows.swapaxes(0, 1).reshape(-1, model.dimension)[:pairs], by_step
    )


@public
def collect_actions(key: PRNGKeyArray, mdp: MDP, design: ActionDesign) -> ActionQueries:
    """Run each query's π⁰ to its step, and draw both policies' actions in the state reached."""
    return _collect(checks.key(key), mdp, design)[0]


@kernel()
def _collect(key: PRNGKeyArray, mdp: MDP, design: ActionDesign) -> tuple[ActionQueries, Trajectory]:
    roll, model, pairs = mdp.roller(), design.model, len(design.directions)

    def query(inputs: tuple[PRNGKeyArray, Array, Array]) -> tuple[ActionQueries, Trajectory]:
        key, step, direction = inputs
        for_episode, for_action = jax.random.split(key)
        table, others = _policies(model, step, direction)
        episode = roll(mdp.noise(for_episode), TabularPolicy(table.swapaxes(1, 2)))
        state, first = episode.states[step], episode.actions[step]
        second = jax.random.choice(for_action, mdp.actions, p=others[:, state])
        features = at(model.feature_table, step, slice(None), slice(None), state)
        difference = features[:, second] - features[:, first]
        return ActionQueries(step, state, first, second, difference), episode

    inputs = (
        numbered_keys(key, pairs),
        (design.start + jnp.arange(pairs)) % mdp.horizon,
        design.directions,
    )
    return chunked_map(query, inputs, elements_each=table_size(model))


@public
def advantage_teacher(
    key: PRNGKeyArray,
    queries: ActionQueries,
    mdp: MDP,
    theta: Float[ArrayLike, "*H d"],
    *,
    teacher: Teach | None = None,
) -> Float[Array, "N"]:
    """Prefers the second action with probability σ(A*(s,a¹) − A*(s,a⁰)).

    A `teacher` is shown episodes of one step, whose one feature is the advantage and has weight 1.
    """
    theta = checks.theta(theta, mdp.horizon, mdp.dimension)
    return (teacher or Teacher())(checks.key(key), _by_advantage(queries, mdp, theta), jnp.ones(1))


@kernel()
def _by_advantage(queries: ActionQueries, mdp: MDP, theta: Array) -> Queries:
    scored = dataclasses.replace(mdp, feature_table=advantages(mdp, theta)[0][:, None], offset=None)
    first, second = (_side(scored, queries, actions) for actions in (queries.first, queries.second))
    return Queries(first, second, second.minus(first))


@kernel()
def nonlinearity(mdp: MDP, theta: Float[Array, "*H d"]) -> Float[Array, ""]:
    """The share of the optimal advantages' spread that no weights on the features can give."""
    allowed = jnp.ones((mdp.actions, mdp.states), bool) if mdp.allowed is None else mdp.allowed

    def between_actions(table: Float[Array, "*r A S"]) -> Float[Array, "*r n"]:
        return jax.lax.collapse(
            (table - table.mean(-2, keepdims=True, where=allowed)) * allowed, -2
        )

    def squares(inputs: tuple[Array, Array]) -> Float[Array, "2"]:
        rows, target = between_actions(at(mdp.feature_table, inputs[0])), between_actions(inputs[1])
        products = rows @ rows.T
        weights = factors.solve(
            factors.inverse_root(products, 1e-5 * jnp.diag(products)), rows @ target
        )
        return jnp.stack([jnp.sum((target - weights @ rows) ** 2), target @ target])

    missed, total = jax.lax.map(squares, (jnp.arange(mdp.horizon), advantages(mdp, theta)[0])).sum(
        0
    )
    return safe_sqrt(safe_divide(missed, total))


def check_linear(key: PRNGKeyArray, mdp: MDP) -> None:
    """Refuse a task on which a random reward's advantages are not linear in the features."""
    theta = jax.random.normal(key, (mdp.dimension,)) / mdp.feature_scale()
    if (missed := float(nonlinearity(mdp, theta))) > NONLINEAR:
        raise ValueError(
            "action comparisons need advantages that are linear in the features, and on this task "
            f"{missed:.0%} of them are not, so no number of answers would do. Use another method"
        )


@public
def fit_advantages(
    differences: Float[ArrayLike, "N d"],
    labels: Float[ArrayLike, "N"],
    model: MDP,
    *,
    ridge: ArrayLike | None = None,
    radius: ArrayLike | None = None,
) -> Fit:
    """Fit ξ_h for each step, where query n is about step n mod H. Every field has a leading H."""
    rows, answers = checks.finite("differences", differences), checks.floats("labels", labels)
    checks.shape("differences", rows, {"[N, d]": (None, model.dimension)})
    checks.shape("labels", answers, {"[N], one for each query": rows.shape[:1]})
    rule = "a label is from 0 to 1, or NaN if skipped"
    checks.require("labels", answers, lambda x: ~((x < 0) | (x > 1)), rule)
    penalty = None if ridge is None else checks.scalar("ridge", ridge)
    bound = None if radius is None else checks.scalar("radius", radius, positive=True)
    return _fit(rows, answers, jnp.ones_like(answers), model, penalty, bound)


@kernel()
def _fit(
    differences: Array,
    labels: Array,
    counts: Array,
    model: MDP,
    ridge: Array | None,
    radius: Array | None,
) -> Fit:
    missing, scale = -len(labels) % model.horizon, model.feature_scale()
    rows = jnp.pad(differences, ((0, missing), (0, 0))).reshape(-1, model.horizon, model.dimension)
    answers = jnp.pad(labels, (0, missing), constant_values=jnp.nan).reshape(-1, model.horizon)
    weights = jnp.pad(counts, (0, missing)).reshape(-1, model.horizon)
    return jax.lax.map(
        lambda data: fit_reward(
            *data[:2], weights=data[2], ridge=ridge, radius=radius, scale=scale
        ),
        (rows.swapaxes(0, 1), answers.T, weights.T),
    )


@kernel()
def advantage_policy(
    model: MDP, weights: Float[Array, "H d"], temperature: Float[Array, ""] | None = None
) -> TabularPolicy:
    """Act greedily on the fitted advantages, with no planning."""
    scores = linear_scores(weights, model.feature_table)
    table = jax.vmap(choose, (0, None, None))(scores, temperature, model.allowed)[1]
    return TabularPolicy(table.swapaxes(1, 2), model.spaces)
