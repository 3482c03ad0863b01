"""The learner's first stage: a model of the dynamics, from exploration without rewards."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from regime_jax._core.tracing import record, take
from regime_jax.exploration.budgets import renewed
from regime_jax.exploration.explorer import Exploration, explore
from regime_jax.exploration.logged import model_of_logs
from regime_jax.exploration.models import planner_from
from regime_jax.interfaces import Model, Planner, Trajectory, World
from regime_jax.mdp.finite import acting_in, checked_model
from regime_jax.mdp.rollouts import stage
from regime_jax.pipeline.config import Exploring

# Where plans are costly, this many episodes are kept for later rounds to choose pairs among.
KEPT = 128
# Each round's pool has at most this many logged episodes, and those that its policies look up.
KEPT_LOGS = 1024


@record
class Dynamics:
    """A model, and what it has cost.

    Attributes:
        planner: by which more episodes improve the model, or None if they cannot.
        kept: episodes that methods with a pool may choose among, besides their own.
        explored: the episodes of exploration.
        episodes: all the episodes so far.
        steps: their steps.
    """

    model: Model
    planner: Planner | None
    kept: Trajectory | None
    explored: Int[Array, ""]
    episodes: Int[Array, ""]
    steps: Int[Array, ""]

    @staticmethod
    def of(
        model: Model, planner: Planner | None = None, episodes: int = 0, steps: Any = 0
    ) -> "Dynamics":
        counts = (jnp.asarray(count, jnp.int32) for count in (episodes, episodes, steps))
        return Dynamics(model, planner, None, *counts)

    def reserve(self, episodes: int) -> "Dynamics":
        """Make room, so that absorbing this many more episodes changes no shape."""
        if self.planner is None or (planner := self.planner.reserve(episodes)) is self.planner:
            return self
        return dataclasses.replace(self, model=planner.model(), planner=planner)

    def spent(self, episodes: Any, steps: Any) -> "Dynamics":
        steps = self.steps + jnp.asarray(steps, jnp.int32)
        return dataclasses.replace(self, episodes=self.episodes + episodes, steps=steps)

    def keeping(self, episodes: Trajectory) -> "Dynamics":
        """Put the newest episodes in the place of the oldest that are kept."""
        if self.kept is None or not self.model.costly:
            return self
        return dataclasses.replace(self, kept=renewed(self.kept, episodes))

    def absorb(self, world: World, episodes: Trajectory) -> "Dynamics":
        if self.planner is None:
            return self
        planner = self.planner.absorb(world, episodes)
        return dataclasses.replace(self, model=planner.model(), planner=planner)


@stage()
def learn_dynamics(key: PRNGKeyArray, world: Any, settings: Exploring) -> Dynamics:
    """Step 1: a model, from a reward-free explorer unless the dynamics are declared known."""
    if settings.known_dynamics:
        return Dynamics.of(acting_in(world, checked_model(world)))
    count, ridge = settings.episodes, settings.exploration_ridge
    if not world.live:
        kept = take(world.episodes, np.random.default_rng(0).permutation(world.whole)[:KEPT_LOGS])
        model = model_of_logs(world, settings.planner, ridge)
        return dataclasses.replace(Dynamics.of(model), kept=kept)
    if settings.explorer is None:
        named: dict[str, Any] = {"rule": settings.rule, "planner": settings.planner}
        found: object = explore(
            key, world, episodes=count, bonus=settings.bonus, ridge=ridge, **named
        )
    else:
        if world.continuous and world.exact is not None:
            world = world.hidden()
        found = settings.explorer(key, world, episodes=count)
    if isinstance(found, Model):
        return Dynamics.of(acting_in(world, found), None, count, count * world.horizon)
    ran = found.trajectories if isinstance(found, Exploration) else found
    if not isinstance(ran, Trajectory):
        raise ValueError("explorer must return an Exploration, a batch of trajectories or a model")
    if ran.active.shape != (count, world.horizon):
        raise ValueError(
            f"explorer must run the {count} episodes that the run counts, "
            f"but its actions have shape {ran.actions.shape}"
        )
    if not isinstance(found, Exploration):
        planner = planner_from(world, settings.planner, ran, ridge)
        found = Exploration(planner.model(), ran, planner)
    dynamics = Dynamics.of(found.model, found.planner, count, ran.active.sum())
    if not found.model.costly:
        return dynamics
    return dataclasses.replace(dynamics, kept=take(ran, np.arange(KEPT) * count // KEPT))


@stage("count")
def explore_further(key: PRNGKeyArray, world: World, dynamics: Dynamics, count: int) -> Dynamics:
    if not world.live:
        raise ValueError("logs cannot be explored")
    if dynamics.planner is None:
        raise ValueError("this model was given and not explored, so it cannot be explored further")
    planner, ran = dynamics.planner.explore(
        jax.random.fold_in(key, dynamics.episodes), world, range(count)
    )
    spent = dynamics.spent(count, ran.active.sum())
    return dataclasses.replace(spent, model=planner.model(), planner=planner)
