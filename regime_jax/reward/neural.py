"""Neural rewards: their settings, and training on the answers so far."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from regime_jax._core import checks
from regime_jax._core.distinct import distinct_rows
from regime_jax._core.factor import eigen
from regime_jax._core.linalg import safe_divide, safe_sqrt
from regime_jax._core.tracing import kernel, numbered_keys, record
from regime_jax._core.units import episode_factor
from regime_jax.reward.belief import Posterior
from regime_jax.reward.embedding import Network, inputs_of, trained

MAX_PARAMETERS = 2_000_000
# The basis comes from the network's derivatives at this many steps.
SAMPLED = 256
# A step of training reads about this many steps of episodes, and at least so many questions.
BATCH_STEPS, LEAST_BATCH = 4096, 4
LEARNING_RATE = 0.05
# The spread of a step's reward under the prior, before `episode_factor`.
PRIOR_SPREAD = 2.5


@dataclasses.dataclass(frozen=True)
class NeuralReward:
    """A reward that is a network of each step's features, for `Config(reward=)`.

    Attributes:
        init: `(key, inputs) -> parameters`, any pytree, given one step's inputs `[n]`.
        apply: `(parameters, inputs) -> reward` of one step. With neither, a small MLP.
        hidden: the sizes of that MLP's hidden layers.
        optimizer: any optax optimizer. It sees each array of parameters in units of its
            prior's width. By default Adam.
        steps: those of the optimizer, each time that the answers are fitted.
        features: how many directions of the parameters the posterior covers.
        ensemble: above 1, that many networks stand for the posterior, and their mean is the reward.
            By default 1, or 3 with `method="disagreement"`.
    """

    init: Callable[[PRNGKeyArray, Float[Array, "n"]], Any] | None = None
    apply: Callable[[Any, Float[Array, "n"]], Any] | None = None
    hidden: tuple[int, ...] = (32, 32)
    optimizer: optax.GradientTransformation | None = None
    steps: int = 100
    features: int = 64
    ensemble: int | None = None

    def __post_init__(self) -> None:
        functions = self.init, self.apply
        if functions != (None, None) and not all(map(callable, functions)):
            raise ValueError("give both init and apply as functions, or neither")
        if not isinstance(self.optimizer, optax.GradientTransformation | None):
            raise ValueError(f"optimizer must be an optax optimizer, not {self.optimizer!r}")
        sizes = tuple(checks.count("each size in hidden", x) for x in np.ravel(self.hidden))
        object.__setattr__(self, "hidden", sizes)
        checks.count("steps", self.steps, least=0)
        checks.count("features", self.features, most=SAMPLED)
        if self.ensemble is not None:
            checks.count("ensemble", self.ensemble, most=64)


@record
class Sides:
    """What a network sees of each question's two episodes, and their difference in its features."""

    inputs: Float[Array, "room 2 H n"]
    active: Bool[Array, "room 2 H"]
    differences: Float[Array, "room k"]

    @staticmethod
    def empty(room: int, horizon: int, network: Network) -> "Sides":
        steps = room, 2, horizon
        checks.storage(f"the episodes of {room:,} questions", *steps, len(network.centre))
        blank = jnp.zeros((*steps, len(network.centre))), jnp.zeros(steps, bool)
        return Sides(*blank, jnp.zeros((room, network.dimension)))

    @staticmethod
    @kernel()
    def of(network: Network, inputs: Array, active: Array) -> "Sides":
        inputs = jnp.where(active[..., None], inputs, 0)
        return Sides(inputs, active, _differences(network.features(inputs), active))


@kernel("settings")
def untrained(key: PRNGKeyArray, model: Any, settings: NeuralReward) -> Network:
    """A new network for a model's steps."""
    inputs, own = _sampled_inputs(model), settings.apply is not None
    centre, spread = inputs.mean(0), inputs.std(0)
    spread = jnp.where(spread > 1e-6 * jnp.abs(centre), spread, 1)
    gain = jnp.asarray(1 if own else 1 / episode_factor(model.horizon), float)
    units = (0 * centre, jnp.ones_like(spread)) if own else (centre, spread)
    none: Any = None
    functions: Any = None if own else settings.hidden, settings.init, settings.apply
    blank = Network(none, none, none, none, *units, gain, *functions)

    def draw(key: PRNGKeyArray) -> tuple[Array, Array]:
        leaves = [leaf.astype(float) for leaf in trained(jax.tree.leaves(blank.drawn(key)))]
        count = sum(leaf.size for leaf in leaves)
        checks.count("the number of float parameters from init", count, most=MAX_PARAMETERS)
        squares = [jnp.full(leaf.shape, _prior_variance(leaf)) for leaf in leaves]
        return ravel_pytree(leaves)[0], ravel_pytree(squares)[0]

    members = settings.ensemble or 1
    start, squares = jax.vmap(draw)(numbered_keys(key, members))
    scale = jnp.sqrt(squares.mean(0))
    size = members if members > 1 else min(settings.features, len(scale))
    basis = jnp.eye(members if members > 1 else len(scale), size)
    network = dataclasses.replace(blank, start=start, scale=scale, shifts=0 * start, basis=basis)
    return _with_basis(network, inputs, model.horizon)


@kernel("settings", "distinct")
def retrained(
    network: Network,
    sides: Sides,
    labels: Float[Array, "room"],
    counts: Float[Array, "room"],
    model: Any,
    settings: NeuralReward,
    distinct: int | None,
) -> tuple[Network, Sides]:
    """Train from the first weights, so that the result follows from the answers alone.

    The loss is the Bradley–Terry one, under a normal prior around those weights. If there are at
    most `distinct` different steps, each passes through the network once.
    """
    network, sides, model = jax.lax.stop_gradient((network, sides, model))
    rewards, (room, _, horizon, size) = network.reward(), sides.inputs.shape
    labels, total = jnp.nan_to_num(labels), jnp.maximum(counts.sum(), 1)
    batch, table = max(BATCH_STEPS // (2 * horizon), LEAST_BATCH), None
    if distinct is not None and distinct <= min(BATCH_STEPS, sides.active.size):
        table, places = distinct_rows(sides.inputs.reshape(-1, size), distinct)

    def loss(shifts: Array, start: Array, key: PRNGKeyArray) -> Array:
        rows: Any = slice(None)
        weights = counts / total
        if table is not None:
            steps = rewards(start, shifts, table)[places]
        else:
            if batch < room:
                rows = jax.random.choice(key, room, (batch,), p=weights)
                weights = jnp.full(batch, counts.any() / batch)
            steps = rewards(start, shifts, sides.inputs[rows].reshape(-1, size))
        margins = _differences(steps.reshape(-1, 2, horizon, 1), sides.active[rows])[:, 0]
        losses = optax.sigmoid_binary_cross_entropy(margins, labels[rows])
        return weights @ losses + shifts @ shifts / (2 * total)

    schedule = optax.cosine_decay_schedule(LEARNING_RATE, max(settings.steps, 1))
    optimizer = settings.optimizer or optax.adam(schedule)

    def train(start: Array, key: PRNGKeyArray) -> Array:
        def step(state: tuple[Any, Any], key: PRNGKeyArray) -> tuple[Any, None]:
            shifts, memory = state
            value, slope = jax.value_and_grad(loss)(shifts, start, key)
            change, memory = optax.with_extra_args_support(optimizer).update(
                slope,
                memory,
                shifts,
                value=value,
                grad=slope,
                value_fn=lambda x: loss(x, start, key),
            )
            return (shifts + change, memory), None

        first = 0 * start, optimizer.init(0 * start)
        return jax.lax.scan(step, first, numbered_keys(key, settings.steps))[0][0]

    shifts = jax.vmap(train)(network.start, numbered_keys(jax.random.key(0), len(network.start)))
    network = dataclasses.replace(network, shifts=shifts)
    network = _with_basis(network, _sampled_inputs(model), horizon)
    features = network.features(sides.inputs) if table is None else network.features(table)[places]
    differences = _differences(features.reshape(room, 2, horizon, -1), sides.active)
    return network, dataclasses.replace(sides, differences=differences)


def ensemble_belief(members: int) -> Posterior:
    """The normal distribution with the mean and the covariance of a random member's weights."""
    factor, ones = (jnp.eye(members) - 1 / members) / members**0.5, jnp.ones(members)
    return Posterior(ones / members, factor, 0 * ones, jnp.ones(()), jnp.ones((), bool))


def _prior_variance(first: Array) -> Float[Array, ""]:
    """An array's first mean square, but no less than one over its inputs, as layers usually have.

    One that starts at 0, as biases do, gets 1.
    """
    inputs = min((size for size in first.shape if size > 1), default=1)
    return jnp.where(first.any(), jnp.maximum(jnp.mean(first**2), 1 / inputs), 1)


def _differences(features: Float[Array, "N 2 H k"], active: Array) -> Float[Array, "N k"]:
    steps = jnp.where(active[..., None], features, 0)
    return jnp.sum(steps[:, 1] - steps[:, 0], 1)


def _sampled_inputs(model: Any) -> Float[Array, "SAMPLED n"]:
    """The inputs of some of the steps that a model knows, each once if they are few."""
    _, features, seen = model.visited()
    order = jax.random.permutation(jax.random.key(0), seen.size)
    count = min(SAMPLED, seen.size)
    places = jnp.flatnonzero(seen.ravel()[order], size=count)
    rows = order[places[jnp.arange(count) % jnp.maximum(seen.sum(), 1)]]
    return inputs_of(model, features.reshape(seen.size, -1)[rows])


def _with_basis(network: Network, inputs: Float[Array, "M n"], horizon: int) -> Network:
    """Find the directions of the weights that change these steps' rewards most."""
    if network.ensemble:
        return network
    rewards, (start,), (shifts,) = network.reward(), network.start, network.shifts
    slopes = jax.vmap(jax.grad(lambda x, row: rewards(start, x, row[None])[0]), (None, 0))(
        shifts, inputs
    )
    values, vectors = eigen(slopes @ slopes.T)
    values, vectors = values[::-1][: network.dimension], vectors[:, ::-1][:, : network.dimension]
    # Directions in which no reward changes by more than rounding stay empty.
    real = values > 8 * jnp.finfo(values.dtype).eps * values[0]
    basis = slopes.T @ safe_divide(vectors * real, safe_sqrt(values))
    spread = safe_sqrt(jnp.var(slopes @ basis, 0).sum()) * episode_factor(horizon) / PRIOR_SPREAD
    missing = network.dimension - basis.shape[1]
    basis = jnp.pad(basis / jnp.where(spread > 0, spread, 1), [(0, 0), (0, missing)])
    return dataclasses.replace(network, basis=basis)
