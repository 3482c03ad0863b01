"""Three ways to provide a model's two linear maps.

`backup` takes next-step values to every (action, state), and `push` moves a distribution over
(action, state) one step forward. A table's `change` is the expected next value minus the state's
own, without the rounding of that subtraction.

Tables are stored with the state last, where reductions over actions vectorise, and with a leading
axis T that is 1 if they are stationary and H if not. A batch of values or occupancies has one more
axis, B, after the state's. `vmap` would put it first, which takes twice as long.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from regime_jax._core.linalg import fold
from regime_jax._core.tracing import record
from regime_jax.mdp.sampling import bisect, cumulative

Step = Int[Array, ""] | int
Basis = Float[Array, "T r A S"]
ByState = Float[Array, "S *B"]
ByPair = Float[Array, "A S *B"]
# (step, action, state, uniform) -> (next state, index of the outcome)
Sampler = Callable[[Array, Array, Array, Array], tuple[Array, Array]]


def at(table: Float[Array, "T *rest"], step: Step, *index: Array | slice) -> Array:
    """A table's entry for one step, whether it has one entry or H."""
    return table[(0 if len(table) == 1 else step, *index)]


def entry(table: Array, step: Step, *index: Array | int) -> Array:
    """One number of a table. Unlike the lookup of a row, this fuses with what is around it."""
    place = 0 if len(table) == 1 else step
    for size, position in zip(table.shape[1:], index, strict=True):
        place = place * size + position
    return table.ravel().at[place].get(mode="promise_in_bounds", wrap_negative_indices=False)


def across(table: Array, batch: Float[Array, "S *B"]) -> Array:
    """Give a table the trailing axes by which it broadcasts over a batch of values."""
    return table.reshape(table.shape + (1,) * (batch.ndim - 1))


def combine(weights: Float[Array, "r *B"], table: Float[Array, "r A S"]) -> Float[Array, "A S *B"]:
    flat = table.reshape(len(table), -1)
    combined = weights @ flat if weights.ndim == 1 else flat.T @ weights
    return combined.reshape(table.shape[1:] + weights.shape[1:])


def linear_scores(
    weights: Float[Array, "*H d"], table: Float[Array, "T d A S"]
) -> Float[Array, "T A S"]:
    """w·φ for every pair: one table if neither varies by step, and H tables otherwise."""
    return scores_by_step(jnp.atleast_2d(weights), table)


def scores_by_step(
    weights: Float[Array, "T d *B"], table: Float[Array, "T d A S"]
) -> Float[Array, "T A S *B"]:
    if weights.ndim == 3:
        # One product for all the steps would have to be transposed.
        steps = jnp.arange(max(len(weights), len(table)))
        return jax.lax.map(lambda step: combine(at(weights, step), at(table, step)), steps)
    if len(table) == 1:
        return jax.vmap(combine, (0, None))(weights, table[0])
    return jax.vmap(combine)(jnp.broadcast_to(weights, (len(table), *weights.shape[1:])), table)


def average(
    table: Float[Array, "r A S"], occupancy: Float[Array, "A S *B"]
) -> Float[Array, "r *B"]:
    flat, mass = table.reshape(len(table), -1), jax.lax.collapse(occupancy, 0, 2)
    return jnp.inner(mass, flat) if mass.ndim == 1 else flat @ mass


class Values(NamedTuple):
    """State values as a sum of two floats, which keeps small differences between large values."""

    coarse: Float[Array, "S"]
    fine: Float[Array, "S"]

    def rise(self, reached: Callable[[Array], Array]) -> Float[Array, "*outcomes S"]:
        """The values that `reached` picks out, minus that of the state on the last axis."""
        return (reached(self.coarse) - self.coarse) + (reached(self.fine) - self.fine)

    def plus(self, gains: Float[Array, "S"]) -> "Values":
        """Kahan's compensated sum."""
        gains = gains + self.fine
        coarse = self.coarse + gains
        return Values(coarse, gains - (coarse - self.coarse))


@record
class Dense:
    """A full table of transition probabilities."""

    probabilities: Float[Array, "T next A S"]

    @property
    def stationary(self) -> bool:
        return len(self.probabilities) == 1

    def backup(self, step: Step, values: ByState, basis: Basis) -> ByPair:
        return combine(values, at(self.probabilities, step))

    def change(self, step: Step, values: Values) -> Float[Array, "A S"]:
        rises = values.rise(lambda part: part[:, None, None])
        return jnp.sum(at(self.probabilities, step) * rises, 0)

    def push(self, step: Step, occupancy: ByPair, basis: Basis) -> ByState:
        return average(at(self.probabilities, step), occupancy)

    def sampler(self, basis: Basis) -> Sampler:
        outcome = _outcome_sampler(self.probabilities)
        return lambda *arguments: (outcome(*arguments),) * 2


@record
class Sparse:
    """W possible successors for each pair. A successor may be listed twice."""

    successors: Int[Array, "T W A S"]
    probabilities: Float[Array, "T W A S"]

    @property
    def stationary(self) -> bool:
        return len(self.probabilities) == len(self.successors) == 1

    def backup(self, step: Step, values: ByState, basis: Basis) -> ByPair:
        reached = values.at[at(self.successors, step)].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )
        return _expected(across(at(self.probabilities, step), values), reached)

    def change(self, step: Step, values: Values) -> Float[Array, "A S"]:
        rises = values.rise(lambda part: part[at(self.successors, step)])
        return _expected(at(self.probabilities, step), rises)

    def push(self, step: Step, occupancy: ByPair, basis: Basis) -> ByState:
        flows = across(at(self.probabilities, step), occupancy[0]) * occupancy
        arrivals = jnp.zeros_like(occupancy[0]).at[at(self.successors, step)]
        return arrivals.add(flows, mode="promise_in_bounds", wrap_negative_indices=False)

    def sampler(self, basis: Basis) -> Sampler:
        draw_outcome = _outcome_sampler(self.probabilities)

        def sample(step: Array, action: Array, state: Array, uniform: Array) -> tuple[Array, Array]:
            outcome = draw_outcome(step, action, state, uniform)
            return entry(self.successors, step, outcome, action, state), outcome

        return sample


@record
class Repair:
    """What keeps a ridge regression's maps those of a probability distribution.

    The ridge loses mass at every step, which goes to `destination`. With thin data the recursion
    can also grow without bound (Lemma 11), so both maps are held within what any true
    distribution could give. `mass` is what should leave each state: 1, or 0 after an episode's end.
    """

    mass: Float[Array, "T S"]
    destination: Float[Array, "T S"]
    lowest: Float[Array, "T r"]
    highest: Float[Array, "T r"]


@record
class LowRank:
    """P(s'|s,a) = φ(s,a)·μ(s'), known or learned by ridge regression."""

    measures: Float[Array, "T r S"]
    repair: Repair | None = None

    @property
    def stationary(self) -> bool:
        return len(self.measures) == 1

    def weights(self, step: Step, values: ByState) -> Float[Array, "r *B"]:
        """The w for which the backed-up value is w·φ, up to a constant."""
        if self.repair is not None:
            values = values - at(self.repair.destination, step) @ values
        measures = at(self.measures, step)
        return jnp.inner(values, measures) if values.ndim == 1 else measures @ values

    def backup(self, step: Step, values: ByState, basis: Basis) -> ByPair:
        expected = combine(self.weights(step, values), at(basis, step))
        if self.repair is None:
            return expected
        mass = across(at(self.repair.mass, step), values)
        expected += mass * (at(self.repair.destination, step) @ values)
        return _bound(expected, values.min(0), values.max(0))

    def push(self, step: Step, occupancy: ByPair, basis: Basis) -> ByState:
        mean, measures = average(at(basis, step), occupancy), at(self.measures, step)
        if self.repair is None:
            return measures.T @ mean
        limits = self.repair.lowest, self.repair.highest
        moved = measures.T @ _bound(mean, *(across(at(limit, step), mean) for limit in limits))
        lost = at(self.repair.mass, step) @ occupancy.sum(0) - moved.sum(0)
        return moved + lost * across(at(self.repair.destination, step), mean)

    def sampler(self, basis: Basis) -> Sampler:
        # The cumulative distribution is linear in φ too, so no S×A×S table is needed.
        sums = cumulative(self.measures)
        rest = None if self.repair is None else cumulative(self.repair.destination)

        def sample(step: Array, action: Array, state: Array, uniform: Array) -> tuple[Array, Array]:
            row = at(basis, step, slice(None), action, state) @ at(sums, step)
            if rest is not None:
                row += (1 - row[-1]) * at(rest, step)
            successor = jnp.sum(row[:-1] <= uniform * row[-1], dtype=jnp.int32)
            return successor, successor

        return sample


def _expected(probabilities: Float[Array, "W *rest"], outcomes: Float[Array, "W *rest"]) -> Array:
    # These additions fuse with the gather, so more of them than usual beat a reduction.
    return fold(jnp.add, probabilities * outcomes, unrolled=24)


def _outcome_sampler(probabilities: Float[Array, "T W A S"]) -> Callable[..., Array]:
    sums = cumulative(probabilities, 1)

    def sample(step: Array, action: Array, state: Array, uniform: Array) -> Array:
        return bisect(lambda slot: entry(sums, step, slot, action, state), sums.shape[1], uniform)

    return sample


def _bound(values: Array, lowest: Array, highest: Array) -> Array:
    # Unlike `clip`, this passes the whole gradient of a value that sits on its bound.
    return jnp.where(values < lowest, lowest, jnp.where(values > highest, highest, values))


Dynamics = Dense | Sparse | LowRank
