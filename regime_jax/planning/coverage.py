"""What logged episodes leave uncovered, for a model that was learned from them alone."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from regime_jax._core.linalg import safe_divide
from regime_jax._core.tracing import kernel, public, record
from regime_jax.interfaces import Model, Policy
from regime_jax.mdp.finite import checked_model
from regime_jax.mdp.policies import checked_policy


@record
class Coverage:
    """How far a policy can be judged from the logs.

    Attributes:
        uncovered: the expected share of its steps that follow an outcome the logs never showed.
        untried: the share of the actions, in the logged states, that the logs do not try there.
    """

    uncovered: Float[Array, ""]
    untried: Float[Array, ""]

    def __str__(self) -> str:
        return (
            f"The logs never try {self.untried:.0%} of the actions in the states that they visit. "
            f"The policy is expected to spend {self.uncovered:.1%} of its steps beyond what they "
            "show."
        )


@public
def coverage(model: Model, policy: Policy) -> Coverage:
    """State what a model's logs leave uncovered, overall and for one policy."""
    model = checked_model(model)
    if getattr(model, "unseen", None) is None:
        raise ValueError("this model was not learned from logs alone, or has no pessimism")
    return coverage_of(model, checked_policy(model, policy))


@kernel()
def coverage_of(model: Any, policy: Policy) -> Coverage:
    unseen = model.unseen
    # Ended episodes and unused landmarks have no outcome to doubt.
    logged = (unseen < 1).any(-2, keepdims=True) & model.running
    untried = jnp.mean(unseen == 1, where=jnp.broadcast_to(logged, unseen.shape))
    covered, steps = model.covered_steps(policy)
    return Coverage(jnp.clip(1 - safe_divide(covered, steps), 0, 1), untried)
