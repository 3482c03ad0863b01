"""The landmark planner: it remembers transitions, and builds a sparse finite MDP from them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from regime_jax._core.neighbours import Index
from regime_jax._core.progress import report
from regime_jax._core.tracing import (
    concatenated,
    is_traced,
    kernel,
    merged,
    numbered_keys,
    record,
    scan,
    static,
    take,
)
from regime_jax.exploration.offsets import divided_offset, updated_offset
from regime_jax.exploration.transitions import (
    Transitions,
    convex_weights,
    coverage,
    moments,
    neighbourhoods,
    normalised,
    predict,
    thinned,
)
from regime_jax.interfaces import Trajectory
from regime_jax.mdp.generic import GenericFeatures, action_codes, endings, observed
from regime_jax.mdp.policies import uniform_policy
from regime_jax.mdp.rollouts import repeat_policy
from regime_jax.planning.landmarks import WALKS, LandmarkModel, LandmarkPolicy, Landmarks

# The landmarks, and the transitions of each action: for up to three observed numbers, and for more.
LANDMARKS = (4096, 8192)
# With many actions there are fewer, to stay within this many pairs of a landmark and an action.
MAX_PAIRS, LEAST_LANDMARKS = 2**16, 2048
SUCCESSORS = 8
# Transitions are absorbed this many at a time, so that any batch reuses one compiled kernel.
INTAKE = 8192
# Exploring plans this often, for this many policies, which take this share of random actions.
ROUNDS = 12
EXPLORERS = 8
RANDOMNESS = 0.1
# Logs cover a pair if its transitions are at most this many times as far as those of the commonest
# action are, at this share of the landmarks.
REACH, USUAL = 2, 0.9


@record
class LandmarkPlanner:
    """A `Planner` for continuous states that needs no basis.

    Attributes:
        memory: for each action, the transitions that cover the observations best.
        starts: the latest first observations.
        absorbed: the number of episodes so far.
        generic: the reward features of a world that has none. The first exploration fixes them.
        offset: what the remembered features leave out.
    """

    memory: Transitions
    starts: Float[Array, "walks n"]
    absorbed: Int[Array, ""]
    horizon: int = static()
    generic: GenericFeatures | None = None
    spaces: Any = None
    offset: Float[Array, "1 d"] | None = None

    @staticmethod
    def empty(world: Any) -> "LandmarkPlanner":
        actions, size = world.actions, world.observation_size
        # More dimensions need more landmarks, and more actions make each one dearer.
        affordable = max(LEAST_LANDMARKS, 1 << (MAX_PAIRS // actions).bit_length() - 1)
        rows = (actions, min(LANDMARKS[size > 3], affordable))
        points, flags = jnp.zeros((*rows, size)), jnp.zeros(rows, bool)
        masked = world.spaces is not None and world.spaces.masked
        allowed = jnp.zeros((*rows, actions), bool) if masked else None
        features = jnp.zeros((*rows, world.dimension))
        memory = Transitions(points, points, features, flags, allowed, flags)
        starts, none = jnp.zeros((WALKS, size)), jnp.zeros((), jnp.int32)
        offset = jnp.zeros((1, world.dimension)) if world.dimension else None
        return LandmarkPlanner(memory, starts, none, world.horizon, None, world.spaces, offset)

    def explore(
        self, key: PRNGKeyArray, world: Any, numbers: range
    ) -> tuple["LandmarkPlanner", Trajectory]:
        """Take random actions, and then in each round head for where the data are thinnest."""
        keys = numbered_keys(key, ROUNDS, numbers.start)
        rounds = min(ROUNDS, len(numbers) // EXPLORERS) - 1
        runs = len(numbers) // (EXPLORERS * (rounds + 1)) if rounds > 0 else 0

        def one_round(planner: LandmarkPlanner, key: PRNGKeyArray) -> tuple[Any, Trajectory]:
            for_rewards, for_episodes = jax.random.split(key)
            report(world, "Exploring", planner.absorbed, numbers.stop, "episodes")
            keys = numbered_keys(for_episodes, runs * EXPLORERS).reshape(runs, EXPLORERS)
            episodes = merged(world.run(keys, _explorers(for_rewards, planner._dynamics())))
            return planner._with(world, episodes), episodes

        first = len(numbers) - rounds * runs * EXPLORERS
        episodes = repeat_policy(keys[0], world, uniform_policy(world), first)
        planner = self._with(world, episodes)
        if runs:
            planner, later = scan(world.traced, one_round, planner, keys[1 : rounds + 1])
            episodes = concatenated(episodes, merged(later))
        return planner._with_features(world), episodes

    def absorb(self, world: Any, episodes: Trajectory) -> "LandmarkPlanner":
        return self._with(world, episodes)._with_features(world)

    def reserve(self, episodes: int) -> "LandmarkPlanner":
        return self

    def model(self) -> LandmarkModel:
        built = _build(self.memory, self.starts, self.horizon)
        return _described(*built, self.generic, self.spaces, self.offset, self.memory.ended)

    def pessimistic(self, pessimism: Any) -> LandmarkModel:
        """The model for logs. A pair is wholly unseen if its transitions are too far away."""
        model = self.model()
        distances = jnp.where(self.memory.used.any(1)[:, None], model.novelty, jnp.inf)
        usual = jnp.nanquantile(jnp.where(model.running, distances.min(0), jnp.nan), USUAL)
        unseen = (distances > REACH * usual) & model.running
        return dataclasses.replace(model, unseen=unseen.astype(float))

    def _dynamics(self) -> LandmarkModel:
        model = _build(self.memory, self.starts, self.horizon)[0]
        return dataclasses.replace(model, spaces=self.spaces)

    def _with(self, world: Any, episodes: Trajectory) -> "LandmarkPlanner":
        # Generic features are computed where they are needed, and not remembered.
        episodes = dataclasses.replace(episodes, features=episodes.features[..., : world.dimension])
        seen = observed(world, episodes)
        batches, starts, offset = _intake(seen, self.starts, self.absorbed, self.offset)
        if not is_traced(batches):
            batches = take(batches, slice(-(-int(episodes.active.sum()) // INTAKE) or 1))
        keys = numbered_keys(jax.random.key(0), len(batches[1]), self.absorbed)
        memory = scan(is_traced(batches), _remember, self.memory, (keys, *batches))[0]
        absorbed = self.absorbed + len(episodes.actions)
        return dataclasses.replace(
            self, memory=memory, starts=starts, absorbed=absorbed, offset=offset
        )

    def _with_features(self, world: Any) -> "LandmarkPlanner":
        if world.dimension or self.generic is not None:
            return self
        generic = _draw_features(self.memory, action_codes(world), self.horizon)
        return dataclasses.replace(self, generic=generic)


@kernel()
def _intake(
    episodes: Trajectory, starts: Array, absorbed: Array, offset: Array | None
) -> tuple[tuple[Transitions, Array], Array, Array | None]:
    """The transitions and actions in batches, the used ones first; the new starts; the offset."""
    seen, ended = jax.lax.stop_gradient(episodes.states), endings(episodes)
    offset = updated_offset(offset, episodes, first=absorbed == 0)
    features = jax.lax.stop_gradient(episodes.less(offset))
    parts = (seen[:, :-1], jnp.diff(seen, axis=1), features, ended, episodes.allowed)
    steps = merged((Transitions(*parts, episodes.active), episodes.actions))
    used = steps[0].used
    rows = jnp.flatnonzero(used, size=-(-len(used) // INTAKE) * INTAKE, fill_value=len(used))
    batches = jax.tree.map(
        lambda leaf: leaf.at[rows.reshape(-1, INTAKE)].get(mode="fill", fill_value=0), steps
    )
    earlier = jnp.where(absorbed > 0, starts, jnp.resize(seen[:, 0], starts.shape))
    return batches, jnp.concatenate([seen[:, 0], earlier])[: len(starts)], offset


@kernel()
def _remember(memory: Transitions, inputs: tuple[Any, ...]) -> tuple[Transitions, None]:
    key, new, actions = inputs
    everything = concatenated(new, merged(memory))
    spread = moments(everything.origins, everything.used)[1]

    def one(inputs: tuple[Array, Transitions]) -> Transitions:
        action, old = inputs
        own = dataclasses.replace(new, used=new.used & (actions == action))
        return thinned(key, old, own, spread)

    return jax.lax.map(one, (jnp.arange(len(memory.used)), memory)), None


@kernel("horizon")
def _draw_features(memory: Transitions, actions: Array, horizon: int) -> GenericFeatures:
    centre, spread = moments(*merged((memory.origins, memory.used)))
    return GenericFeatures.draw(jax.random.key(0), centre, spread, actions, horizon)


@kernel("horizon")
def _build(memory: Transitions, starts: Array, horizon: int) -> tuple[LandmarkModel, Array]:
    """The model with the world's own features, and each pair's next observation `[A, S, n]`."""
    seen = merged(memory)
    centre, spread = moments(seen.origins, seen.used)
    scaled = (seen.origins - centre) / spread
    scores = coverage(jax.random.key(0), scaled, jnp.zeros_like(seen.used), seen.used)
    scores, rows = jax.lax.top_k(scores, memory.used.shape[1])
    used = jnp.isfinite(scores)
    index = Index.of(scaled[rows], used)
    landmarks = Landmarks(seen.origins[rows], used, centre, spread, index)

    def nearest(points: Float[Array, "Q n"]) -> Int[Array, "Q"]:
        return jax.vmap(lambda point: landmarks.around(point, 1)[0][0])(points)

    def one(memory: Transitions) -> tuple[Array, ...]:
        guess = predict(memory, landmarks.points, centre, spread)
        reached = landmarks.points + guess.changes
        around, offsets, squares = neighbourhoods(
            index, scaled[rows], (reached - centre) / spread, SUCCESSORS
        )
        shares = convex_weights(offsets, normalised(1 / (squares + 1e-9)))
        # Where outcomes vary, their mean is no outcome: the neighbours' own ones stand instead.
        sample = guess.neighbours[:SUCCESSORS]
        going_on = (guess.weights + 1e-6) * (memory.used & ~memory.ended)[guess.neighbours]
        outcomes = nearest(memory.origins + memory.changes)[sample]
        ending = jnp.minimum(jnp.sum(guess.weights * memory.ended[guess.neighbours], 0), 1)
        features = jax.lax.scan(
            lambda total, each: (total + each[0][:, None] * memory.features[each[1]], None),
            jnp.zeros((len(rows), memory.features.shape[1])),
            (guess.weights, guess.neighbours),
        )[0]
        return (
            jnp.where(guess.noisy, outcomes, around),
            jnp.where(guess.noisy, normalised(going_on[:SUCCESSORS]), shares) * (1 - ending),
            features,
            guess.distance,
            reached,
        )

    successors, probabilities, features, novelty, reached = jax.lax.map(one, memory)
    allowed = None if seen.allowed is None else (seen.allowed[rows] | ~used[:, None]).T
    lists = successors.swapaxes(0, 1), probabilities.swapaxes(0, 1)
    model = LandmarkModel(landmarks, *lists, features, novelty, allowed, nearest(starts), horizon)
    return model, reached


@kernel()
def _described(
    model: LandmarkModel,
    reached: Array,
    generic: GenericFeatures | None,
    spaces: Any,
    offset: Array | None,
    ended: Array,
) -> LandmarkModel:
    features = model.features
    if offset is not None:
        earned, offset = divided_offset(offset, ended.any())
        features += earned
    if generic is not None:
        points = jnp.broadcast_to(model.landmarks.points, reached.shape)
        actions = jnp.broadcast_to(jnp.arange(model.actions)[:, None], model.novelty.shape)
        features = generic(points, actions, reached, 1 - model.probabilities.sum(0))
    return dataclasses.replace(
        model, features=features, generic=generic, spaces=spaces, offset=offset
    )


@kernel()
def _explorers(key: PRNGKeyArray, model: LandmarkModel) -> LandmarkPolicy:
    """Policies that seek novelty, each with a taste for another direction of the observations."""
    marks = model.landmarks
    directions = jax.random.normal(key, (len(marks.centre), EXPLORERS)) / len(marks.centre) ** 0.5
    tastes = jnp.exp(jnp.tanh((marks.points - marks.centre) / marks.spread @ directions))
    policies = model.policies(model.novelty[..., None] * tastes)
    return dataclasses.replace(policies, randomness=jnp.full(EXPLORERS, RANDOMNESS))
