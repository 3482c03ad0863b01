"""Policies, and the rule that turns action values into probabilities."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from regime_jax._core import checks
from regime_jax._core.tracing import kernel, record
from regime_jax.mdp.dynamics import Step
from regime_jax.mdp.finite import MDP, linear_scores
from regime_jax.mdp.simulator import Environment, Simulator, finite_form


def choose(
    scores: Float[Array, "A *states"], temperature: Float[Array, ""] | None = None
) -> tuple[Float[Array, "*states"], Float[Array, "A *states"]]:
    """The states' values and the action probabilities: greedy, or soft above temperature 0.

    Actions that are equal up to rounding share the probability, so that no choice hangs on the
    order of a sum and a zero reward gives the uniform policy.
    """
    best = scores.max(0)
    tied = (scores >= best - 8 * jnp.finfo(best.dtype).eps * jnp.abs(best)).astype(best.dtype)
    greedy = tied * (1 / tied.sum(0))
    if temperature is None:
        return best, greedy
    soft = temperature > 0
    heat = jnp.where(soft, temperature, 1)
    peak = jax.lax.stop_gradient(best)
    weights = jnp.exp((scores - peak) / heat)
    total = weights.sum(0)
    values = peak + heat * jnp.log(total)
    return jnp.where(soft, values, best), jnp.where(soft, weights / total, greedy)


@record
class TabularPolicy:
    """The probability of each action, at each step and state."""

    probabilities: Float[Array, "H S A"]


@record
class LogLinearPolicy:
    """π_h(a|s) ∝ exp(weights[h]·φ(s,a)), the class of section B.1."""

    weights: Float[Array, "H d"]

    def choose(self, scores: Float[Array, "A *states"]) -> Float[Array, "A *states"]:
        return jax.nn.softmax(scores, 0)


@record
class LinearPolicy:
    """Greedy in weights[h]·φ(s,a), or soft at a temperature. It acts on any state."""

    weights: Float[Array, "H d"]
    temperature: Float[Array, ""] | None = None

    def choose(self, scores: Float[Array, "A *states"]) -> Float[Array, "A *states"]:
        return choose(scores, self.temperature)[1]


Policy = TabularPolicy | LogLinearPolicy | LinearPolicy


def uniform_policy(environment: Environment) -> LogLinearPolicy:
    """Uniformly random actions."""
    return LogLinearPolicy(jnp.zeros((environment.horizon, basis_size(environment))))


def basis_size(environment: Environment) -> int:
    if isinstance(environment, MDP):
        return environment.basis.shape[-3]
    probe = jax.eval_shape(lambda: environment.basis_at(environment.reset(jax.random.key(0))))
    return probe.shape[-1]


def policy_table(mdp: MDP, policy: Policy) -> Float[Array, "H A S"]:
    if isinstance(policy, TabularPolicy):
        return jnp.swapaxes(policy.probabilities, 1, 2)
    return jax.vmap(policy.choose)(linear_scores(policy.weights, mdp.basis))


def probabilities_at(
    environment: Environment, policy: Policy, step: Step, state: Array
) -> Float[Array, "A"]:
    if isinstance(policy, TabularPolicy):
        return policy.probabilities[step, state]
    if isinstance(environment, Simulator):
        return policy.choose(environment.basis_at(state) @ policy.weights[step])
    basis = environment.basis
    return policy.choose(policy.weights[step] @ basis[step % len(basis), :, :, state])


def checked_policy(environment: Environment, policy: Policy) -> Policy:
    """The policy with float arrays, if it fits the environment."""
    if not isinstance(policy, Policy):
        raise ValueError(
            "policy must be a TabularPolicy, a LogLinearPolicy or a LinearPolicy, "
            f"not {type(policy).__name__}"
        )
    if isinstance(policy, TabularPolicy):
        if isinstance(environment, Simulator):
            raise ValueError("a TabularPolicy cannot act on a simulator's continuous states")
        table = checks.floats("policy.probabilities", policy.probabilities)
        sizes = (environment.horizon, environment.states, environment.actions)
        checks.shape("policy.probabilities", table, {"[H, S, A]": sizes})
        checks.distributions("policy.probabilities", table)
        return TabularPolicy(table)
    weights = checks.finite("policy.weights", policy.weights)
    checks.shape(
        "policy.weights",
        weights,
        {"[H, d + extra basis]": (environment.horizon, basis_size(environment))},
    )
    if isinstance(policy, LinearPolicy):
        return LinearPolicy(weights, policy.temperature)
    return LogLinearPolicy(weights)


def action_probabilities(mdp: Environment, policy: Policy) -> Float[Array, "H S A"]:
    """Any policy's table on a finite MDP."""
    model = finite_form(mdp)
    return _action_probabilities(model, checked_policy(model, policy))


@kernel()
def _action_probabilities(mdp: MDP, policy: Policy) -> Float[Array, "H S A"]:
    return jnp.swapaxes(policy_table(mdp, policy), 1, 2)
