"""Trying a plan in the real world, and planning again where the model promised too much."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from regime_jax._core.linalg import safe_divide
from regime_jax._core.progress import report
from regime_jax._core.tracing import record, repeat
from regime_jax.exploration.budgets import episodes_within
from regime_jax.interfaces import Model, Policy, Trajectory, World
from regime_jax.mdp.policies import uniform_policy
from regime_jax.mdp.rollouts import repeat_policy
from regime_jax.pipeline.dynamics import Dynamics
from regime_jax.planning.exact import value
from regime_jax.reward.embedding import Embedded, Network, embedded
from regime_jax.worlds.rewards import step_rewards

ATTEMPTS = 4
# A trial runs about this many steps, within these numbers of episodes.
TRIAL = (8_000, 24, 256)
# The same for a value that is reported.
TRACED_SCORING, PYTHON_SCORING = (100_000, 128, 4096), (25_600, 64, 1024)
# Shares of the promised gain over random actions. A shortfall above the first is worth another
# plan, and one above the second is flagged. Below that it often lies where the learned reward is
# only noise, and the policy is good.
IMPROVABLE, SUSPECT = 0.01, 0.3


@record
class Estimate:
    """A mean over episodes, and its standard error."""

    mean: Float[Array, ""]
    error: Float[Array, ""]

    @staticmethod
    def of(returns: Float[Any, "K"]) -> "Estimate":
        returns = jnp.asarray(returns, float)
        return Estimate(returns.mean(), returns.std(ddof=1) / len(returns) ** 0.5)


@record
class Trial:
    """A policy's return under the learned reward: as the model promised it, and in real episodes.

    `baseline` is the real return of random actions.
    """

    promised: Float[Array, ""]
    baseline: Float[Array, ""]
    delivered: Estimate

    @property
    def shortfall(self) -> Float[Array, ""]:
        """The share of the promised gain over random actions that was not delivered."""
        missing = jnp.maximum(self.promised - self.delivered.mean, 0)
        # Where every policy is worth the same, there is no gain, and rounding is no shortfall.
        least = 1e-3 * jnp.maximum(jnp.abs(self.promised), missing)
        return safe_divide(missing, jnp.maximum(self.promised - self.baseline, least))

    def falls_short(self, share: float = SUSPECT, errors: float = 2) -> Bool[Array, ""]:
        """Whether the shortfall is above a share, and above some standard errors. NaN is both."""
        within_noise = self.promised - self.delivered.mean <= errors * self.delivered.error
        return ~((self.shortfall <= share) | within_noise) | jnp.isnan(self.delivered.error)


class Attempt(NamedTuple):
    """The best policy so far with its trial, and the dynamics after `number` attempts."""

    number: Int[Array, ""]
    dynamics: Dynamics
    policy: Policy
    trial: Trial
    finished: Bool[Array, ""]


def has_trials(world: World, settings: Any) -> bool:
    """A table that can be traced is checked on the questions' episodes, which cost nothing more."""
    return world.live and (world.continuous or not world.traced) and not settings.known_dynamics


def score(key: PRNGKeyArray, world: World, theta: Any, policy: Policy) -> tuple[Estimate, Estimate]:
    """The real returns of random actions and of a policy, under weights or a function of episodes.

    They are exact where the world has a table that the policy acts on, and otherwise fresh means.
    """
    exact = world.exact is not None and not callable(theta) and hasattr(policy, "table")
    count = episodes_within(TRACED_SCORING if world.traced else PYTHON_SCORING, world.horizon)

    def average(policy: Policy, done: int) -> Estimate:
        if exact:
            return Estimate(value(world, theta, policy), jnp.zeros((), float))
        report(world, "Scoring on fresh episodes", done, 2, "policies")
        return Estimate.of(step_rewards(theta, repeat_policy(key, world, policy, count)).sum(1))

    return average(uniform_policy(world.exact if exact else world), 0), average(policy, 1)


def learned_reward(world: World, model: Model, theta: Array, offset: Array | None) -> Any:
    """A learned reward as `score` takes it, on the features less an offset."""
    if world.dimension and offset is None and not isinstance(model, Embedded):
        return theta
    return lambda ran: jnp.sum(model.describe(world, ran).less(offset) * theta, -1)


def promise(model: Model, theta: Array, policy: Policy, offset: Array | None) -> Float[Array, ""]:
    """The model's value of a policy, on the features less an offset."""
    rest = 0 if model.offset is None or offset is None else model.offset - offset
    return jnp.sum((model.policy_features(policy) + rest) * theta)


def tried(
    key: PRNGKeyArray,
    world: World,
    dynamics: Dynamics,
    network: Network | None,
    theta: Float[Array, "*H d"],
    plan: Callable[[Model], Policy],
) -> Attempt:
    """Plan and try, learning from each trial that falls short. The best policy is kept."""
    size = episodes_within(TRIAL, world.horizon)
    attempts = 1 if dynamics.planner is None else ATTEMPTS
    dynamics = dynamics.reserve((attempts - 1) * size)
    offset = dynamics.model.offset if network is None else None

    def play(number: Any, model: Model, policy: Policy) -> tuple[Trajectory, Estimate]:
        episodes = repeat_policy(jax.random.fold_in(key, number), world, policy, size)
        returns = step_rewards(learned_reward(world, model, theta, offset), episodes).sum(1)
        return episodes, Estimate.of(returns)

    def attempt(last: Attempt) -> Attempt:
        report(world, "Trying the policy", last.number + 1, attempts, "attempts at most")
        model = embedded(network, last.dynamics.model)
        policy = plan(model)
        episodes, delivered = play(last.number, model, policy)
        trial = Trial(promise(model, theta, policy, offset), random.mean, delivered)
        finished = ~trial.falls_short(IMPROVABLE, 1) | (last.number + 1 == attempts)
        spent = last.dynamics.spent(size, episodes.active.sum())
        if world.traced:
            learned = jax.lax.cond(finished, lambda: spent, lambda: spent.absorb(world, episodes))
        else:
            learned = spent if finished else spent.absorb(world, episodes)
        stands = (last.number > 0) & (last.trial.delivered.mean > delivered.mean)
        policy, trial = jax.tree.map(
            lambda old, new: jnp.where(stands, old, new), (last.policy, last.trial), (policy, trial)
        )
        return Attempt(last.number + 1, learned, policy, trial, finished)

    model = embedded(network, dynamics.model)
    idle, random = play(ATTEMPTS, model, uniform_policy(world))
    dynamics = dynamics.spent(size, idle.active.sum())
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(plan, model))
    zero = jnp.zeros((), float)
    nothing = Trial(zero, zero, Estimate(zero, zero))
    first = Attempt(jnp.zeros((), jnp.int32), dynamics, blank, nothing, jnp.zeros((), bool))
    return repeat(world.traced, lambda last: ~last.finished, attempt, first)
