"""Algorithm 4 on continuous states.

Its regression runs over all past samples, so planning every episode is quadratic in K. Planning
only when det Λ has grown takes about r·log K plans instead.
"""

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from regime_jax._core.linalg import quadratic_form, rank_one_update
from regime_jax._core.tracing import record, take
from regime_jax.exploration.optimism import REPLAN_GROWTH, Optimism
from regime_jax.exploration.regression import covariance_factor, squared_widths
from regime_jax.interfaces import Trajectory
from regime_jax.mdp.dynamics import combine
from regime_jax.mdp.passes import backward_pass
from regime_jax.mdp.rollouts import Noise
from regime_jax.worlds.simulator import Simulator

if TYPE_CHECKING:
    from regime_jax.exploration.sampled import Samples


@record
class OptimisticPlan:
    """Algorithm 4's Q as a function of the basis, so that it acts on states it never saw."""

    weights: Float[Array, "H r"]
    centres: Float[Array, "H"]
    factor: Float[Array, "H r r"]


@record
class LinearOptimist:
    """The policy that is greedy in an `OptimisticPlan`."""

    plan: OptimisticPlan
    optimism: Optimism

    def distribution(self, world: Any, step: Array, state: Any, allowed: Array | None) -> Array:
        basis, plan = world.basis_at(state), self.plan
        expected = basis @ plan.weights[step] + plan.centres[step]
        widths = jnp.sqrt(quadratic_form(plan.factor[step], basis))
        return self.optimism.probabilities(self.optimism.scores(step, expected, widths), allowed)


@record
class Progress:
    """The current plan, the current Λ⁻¹ = WWᵀ, and how much log det Λ has grown since the plan."""

    plan: OptimisticPlan
    factor: Float[Array, "H r r"]
    growth: Float[Array, ""]

    @staticmethod
    def initial(rank: int, horizon: int) -> "Progress":
        """With a plan already due."""
        factor = jnp.zeros((horizon, rank, rank))
        plan = OptimisticPlan(jnp.zeros((horizon, rank)), jnp.zeros(horizon), factor)
        return Progress(plan, factor, jnp.full((), jnp.inf, factor.dtype))

    def after(self, taken: Float[Array, "H r"]) -> "Progress":
        """After an episode. Growth is averaged over the steps."""
        growth = jnp.log1p(quadratic_form(self.factor, taken[:, None])).mean()
        return Progress(self.plan, rank_one_update(self.factor, taken)[0], self.growth + growth)

    def replanned(self, samples: "Samples") -> "Progress":
        # Most plans are made early, when most of the room is still empty.
        rooms = [room for room in (samples.room // 64, samples.room // 8) if room >= 128]
        branches = [functools.partial(_plan, room) for room in (*rooms, samples.room)]
        plan = jax.lax.switch(sum(samples.used > room for room in rooms), branches, samples)
        return Progress(plan, plan.factor, jnp.zeros_like(self.growth))


def _plan(room: int, samples: "Samples") -> OptimisticPlan:
    samples, optimism = samples.resized(room), samples.optimism
    taken, prior = samples.taken(), samples.prior()

    def update(step: Array, later: Array) -> tuple[Array, OptimisticPlan]:
        basis, centre = samples.basis[step], optimism.centre(later)
        factor = covariance_factor(taken[step] @ taken[step].T + prior)
        weights = factor @ (taken[step] @ (later - centre) @ factor)
        widths = jnp.sqrt(squared_widths(factor, basis))
        scores = optimism.scores(step, combine(weights, basis) + centre, widths)
        return scores.max(0) * samples.active[step], OptimisticPlan(weights, centre, factor)

    return backward_pass(optimism.horizon, room, update)[1]


def basis_along(simulator: Simulator, trajectories: Trajectory) -> Float[Array, "K H A r"]:
    """Every action's basis at the states of a batch of episodes."""
    states = jax.tree.map(lambda leaf: leaf[:, :-1], trajectories.states)
    return jax.vmap(jax.vmap(simulator.basis_at))(states)


def explore_by_sampling(
    simulator: Simulator, samples: "Samples", progress: Progress, noise: Noise
) -> tuple[Progress, Trajectory]:
    """Run one episode for each row of `noise`; `samples` must have room for them."""
    roll, episodes, optimism = simulator.roller(), len(noise.actions), samples.optimism
    usual = 1.0 if optimism.paper else REPLAN_GROWTH
    threshold = jnp.log(usual if optimism.growth is None else optimism.growth)
    State = tuple[Array, "Samples", Progress, Trajectory]

    def play(plan: OptimisticPlan, index: Array) -> Trajectory:
        return roll(take(noise, index), LinearOptimist(plan, optimism))

    def episode(state: State) -> State:
        index, samples, progress, log = state
        trajectory = play(progress.plan, index)
        batch = take(trajectory, None)
        basis = basis_along(simulator, batch)
        taken = basis[0, jnp.arange(simulator.horizon), trajectory.actions]
        return (
            index + 1,
            samples.add(basis, batch.actions, batch.active),
            progress.after(jnp.where(trajectory.active[:, None], taken, 0)),
            jax.tree.map(lambda rows, row: rows.at[index].set(row), log, trajectory),
        )

    def stage(state: State) -> State:
        # Nested loops, because under `vmap` a `cond` in one loop would plan at every episode.
        first, samples, progress, log = state
        progress = jax.lax.cond(
            progress.growth >= threshold,
            lambda: progress.replanned(samples),
            lambda: progress,
        )
        return jax.lax.while_loop(
            lambda now: (now[0] < episodes) & ((now[0] == first) | (now[2].growth < threshold)),
            episode,
            (first, samples, progress, log),
        )

    blank = jax.eval_shape(play, progress.plan, 0)
    log = jax.tree.map(lambda leaf: jnp.zeros((episodes, *leaf.shape), leaf.dtype), blank)
    start = (jnp.zeros((), jnp.int32), samples, progress, log)
    return jax.lax.while_loop(lambda now: now[0] < episodes, stage, start)[2:]
