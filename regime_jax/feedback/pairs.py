"""Comparisons of two episodes: running a method's policies, and pairing up what they give."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key, PRNGKeyArray

from regime_jax._core import checks
from regime_jax._core.centring import nearest_zero
from regime_jax._core.tracing import (
    concatenated,
    in_chunks,
    kernel,
    leading,
    merged,
    numbered_keys,
    public,
    scan,
    take,
)
from regime_jax.interfaces import (
    Chain,
    Choice,
    Design,
    Knowledge,
    Matches,
    Model,
    OptimalFor,
    Policy,
    Pool,
    Queries,
    Round,
    Teach,
    Trajectory,
    World,
)
from regime_jax.mdp.finite import acting_in
from regime_jax.mdp.rollouts import checked_world, run_distinct, run_policies, run_repeated, stage
from regime_jax.reward import Fit, fit_reward

Policies = Policy | OptimalFor


@dataclasses.dataclass(frozen=True)
class Pairs:
    """The `Feedback` that asks which of two episodes is better, under the Bradley–Terry model."""

    rewarded: ClassVar[bool] = True

    def episodes(self, choice: Any, count: int) -> int:
        if not isinstance(choice, Choice):
            raise ValueError(
                f"a method must return a Design, a Pool or a Chain, not {type(choice).__name__}"
            )
        if isinstance(choice, Pool):
            return checks.count("runs", choice.runs) * leading(choice.policies)
        return 2 * count

    def questions(
        self,
        key: PRNGKeyArray,
        world: World,
        knowledge: Knowledge,
        choice: Any,
        count: int,
        kept: Trajectory | None,
        checked: int,
    ) -> Round:
        per_step, nothing = knowledge.per_step, jnp.zeros((0, knowledge.model.dimension))
        episodes, forecast = None, (nothing, nothing)
        if self.episodes(choice, count):
            model = choice.model if isinstance(choice, Design) else knowledge.model
            model = jax.lax.stop_gradient(model)
            policies, episodes = play(key, world, model, choice, count, per_step)
            if checked := min(checked, leading(policies)):
                if isinstance(choice, Matches):
                    predicted = choice.features[choice.pairs.ravel()[:checked]]
                else:
                    predicted = predicted_features(knowledge.model, policies, model, checked).sum(1)
                seen = knowledge.model.describe(world, take(episodes, slice(checked)))
                forecast = predicted, seen.less(knowledge.model.offset).sum(1)
        if isinstance(choice, Pool):
            shown = concatenated(*(part for part in (episodes, kept) if part is not None))
            seen = knowledge.model.describe(world, jax.lax.stop_gradient(shown))
            features = _pooled(seen, per_step)
            indices = checks.indices("the method's pairs", choice.pick(features), len(features))
        else:
            assert episodes is not None
            shown, indices = episodes, jnp.arange(len(episodes.actions)).reshape(-1, 2)
        if indices.shape != (count, 2):
            raise ValueError(f"the method gave pairs of shape {indices.shape}, not ({count}, 2)")
        return Round(pair_up(shown, indices, per_step), episodes, *forecast)

    def fit(
        self, differences: Array, labels: Array, counts: Array, model: Model, **settings: Any
    ) -> Fit:
        scale = model.feature_scale()
        return fit_reward(differences, labels, weights=counts, scale=scale, **settings)

    def policy(self, model: Model, theta: Array, temperature: Array) -> Policy:
        return model.plan(theta, temperature)

    def simulate(
        self, teacher: Teach, key: PRNGKeyArray, queries: Queries, world: World, theta: Any
    ) -> Float[Array, "N"]:
        return teacher(key, queries, theta)


@kernel("per_step")
def _pooled(episodes: Trajectory, per_step: bool) -> Float[Array, "M *H d"]:
    """A pool's totals, less what they all share at each step."""
    features = episodes.less(nearest_zero(episodes.features, 0))
    return features if per_step else features.sum(1)


@public
def collect(key: PRNGKeyArray, mdp: World, design: Design) -> Queries:
    """Roll each of a design's pairs out once in the real environment.

    The queries are in the environment's reward features, which need not be the design's.
    """
    if not isinstance(design, Design):
        raise ValueError(f"design must be a result of select_pairs, not {type(design).__name__}")
    given, wanted = _sizes(checked_world(mdp)), _sizes(design.model)
    if any(given[name] != wanted[name] for name in given.keys() & wanted.keys()):
        raise ValueError(f"mdp has the sizes {given}, but the design's model has {wanted}")
    return _collect(checks.key(key), mdp, design)


def _sizes(world: Any) -> dict[str, int]:
    sizes = {"H": world.horizon} | ({"A": world.actions} if hasattr(world, "actions") else {})
    if getattr(world, "costly", False):
        return sizes | {"observation": world.observation_size}
    if world.continuous:
        return sizes | {"observation": world.observation_size, "basis": world.basis_size}
    return sizes | (
        {"basis": world.basis_size} if getattr(world, "sampled", 0) else {"S": world.states}
    )


@stage()
def _collect(key: PRNGKeyArray, world: World, design: Design) -> Queries:
    episodes = play(key, world, design.model, design, 0, design.per_step)[1]
    queries = pair_up(episodes, jnp.arange(len(episodes.actions)).reshape(-1, 2), design.per_step)
    return in_features_of(design.model, world, queries)


def in_features_of(model: Model, world: World, queries: Queries) -> Queries:
    """The queries with the model's generic features, if the world has none of its own."""
    if world.dimension:
        return queries
    first, second = (model.describe(world, side) for side in (queries.first, queries.second))
    return Queries(first, second, second.minus(first), queries.ids)


def unpaired(design: Design) -> Policies:
    """A design's policies along one axis, pair by pair."""
    shapes = {leaf.shape[:2] for leaf in jax.tree.leaves(design.policies)}
    if len(shapes) != 1 or min(shapes)[1:] != (2,):
        raise ValueError(f"a design's policies must have the leading axes [N, 2], not {shapes}")
    return merged(design.policies)


def pair_up(episodes: Trajectory, indices: Int[Array, "N 2"], per_step: bool) -> Queries:
    first, second = take(episodes, indices[:, 0]), take(episodes, indices[:, 1])
    return Queries(first, second, second.minus(first, per_step))


def play(
    key: PRNGKeyArray, world: World, model: Model, choice: Choice, pairs: int, per_step: bool
) -> tuple[Policies, Trajectory]:
    """A choice's policies, and their episodes, which begin with one of each policy in order."""

    def run(keys: Key[Array, "R"], policies: Policies) -> Trajectory:
        return run_policies(keys, world, acting_in(world, model), policies)

    if isinstance(choice, Design):
        return unpaired(choice), run_distinct(key, world, acting_in(world, model), unpaired(choice))
    if isinstance(choice, Matches):
        places = choice.pairs.ravel()
        episodes = run_repeated(key, world, acting_in(world, model), choice.policies, places)
        return take(choice.policies, places), episodes
    if isinstance(choice, Pool):
        return choice.policies, run(numbered_keys(key, choice.runs), choice.policies)
    chain: Chain = choice

    def link(state: object, key: PRNGKeyArray) -> tuple[object, tuple[Policies, Trajectory]]:
        for_policies, for_episodes = jax.random.split(key)
        state, policies = chain.propose(for_policies, state)
        if leading(policies) != 2:
            raise ValueError(f"a chain must propose 2 policies, not {leading(policies)}")
        episodes = run(for_episodes[None], policies)
        seen = jax.lax.stop_gradient(model.describe(world, episodes))
        difference = take(seen, 1).minus(take(seen, 0), per_step)
        return chain.observe(state, difference), (policies, episodes)

    return merged(scan(world.traced, link, chain.state, numbered_keys(key, pairs))[1])


def predicted_features(
    model: Model, policies: Policies, planned_on: Model | None = None, count: int | None = None
) -> Float[Array, "M H d"]:
    """What the model expects of the first `count` policies, wherever they are planned."""

    def predict(some: Policies) -> Array:
        if isinstance(some, OptimalFor):
            some = (planned_on or model).plans(some.theta)
        return jax.vmap(model.policy_features)(some)

    return in_chunks(predict, take(policies, slice(count)), model.batch)
