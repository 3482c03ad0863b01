"""An environment given by JAX functions, whose state is any pytree."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray

from regime_jax._core import checks
from regime_jax._core.tracing import record, static
from regime_jax.mdp.constructors import MAX_HORIZON
from regime_jax.mdp.finite import MDP


@record
class Simulator:
    """Built by `simulator`, which describes the fields."""

    reset: Partial
    step: Partial
    features: Partial
    terminal: Partial | None
    basis: Partial | None
    exact: MDP | None
    actions: int = static()
    horizon: int = static()
    dimension: int = static()

    def basis_at(self, state: Any) -> Float[Array, "A r"]:
        """For each action: the reward features, then the extra basis."""
        parts = [part for part in (self.features, self.basis) if part is not None]
        choices = jnp.arange(self.actions, dtype=jnp.int32)
        rows = [jax.vmap(part, (None, 0))(state, choices) for part in parts]
        return jnp.concatenate(rows, -1, dtype=jax.dtypes.canonicalize_dtype(float))

    def ended(self, state: Any) -> Array:
        return jnp.asarray(False if self.terminal is None else self.terminal(state), bool)


Environment = MDP | Simulator


def simulator(
    reset: Callable[[PRNGKeyArray], Any],
    step: Callable[[PRNGKeyArray, Any, Array], Any],
    features: Callable[[Any, Array], Float[Array, "d"]],
    *,
    actions: int,
    horizon: int,
    terminal: Callable[[Any], Array] | None = None,
    basis: Callable[[Any, Array], Float[Array, "extra"]] | None = None,
    exact: MDP | None = None,
    exact_states: Any = None,
) -> Simulator:
    """An environment with continuous states and a finite set of actions.

    Wrap a function in `jax.tree_util.Partial` to give it arrays that can be traced, batched or
    differentiated.

    Args:
        reset: `key -> state`.
        step: `(key, state, action) -> state`.
        features: `(state, action) -> [d]`, the reward features.
        actions: A, the number of actions.
        horizon: H, the number of steps.
        terminal: `state -> bool`. Nothing accrues from a terminal state on.
        basis: `(state, action) -> [extra]`. The dynamics are modelled as linear in the reward
            features together with these, so supply them unless the reward features suffice.
        exact: a finite MDP with the same features and values (a quadrature or a fine grid), on
            which policies are scored. The learner sees it only if the dynamics are declared known.
        exact_states: the simulator's state for each of `exact`'s, along a leading axis. It is
            needed with `basis`.
    """
    actions = checks.count("actions", actions)
    horizon = checks.count("horizon", horizon, most=MAX_HORIZON)
    key, action = jax.eval_shape(jax.random.key, 0), jax.ShapeDtypeStruct((), jnp.int32)
    state = _returned("reset", reset, key)
    after = _returned("step", step, key, state, action)
    if _layout(after) != _layout(state):
        raise ValueError(
            f"step must return a state like reset's, {_layout(state)}, but gave {_layout(after)}"
        )
    vector = _array("features", {"[d]": (None,)}, features, state, action)
    if basis is not None:
        _array("basis", {"[extra]": (None,)}, basis, state, action)
    if terminal is not None:
        _array("terminal", {"a single flag": ()}, terminal, state)
    if exact is not None:
        given = (exact.horizon, exact.actions, exact.dimension)
        if given != (wanted := (horizon, actions, len(vector))):
            raise ValueError(f"exact has (H, A, d) = {given}, but the simulator has {wanted}")
    made = Simulator(
        _as_pytree(reset),
        _as_pytree(step),
        _as_pytree(features),
        terminal and _as_pytree(terminal),
        basis and _as_pytree(basis),
        exact,
        actions,
        horizon,
        len(vector),
    )
    if exact is None or basis is None:
        return made
    if {len(leaf) for leaf in jax.tree.leaves(exact_states)} != {exact.states}:
        raise ValueError(f"with a basis, exact_states must give exact's {exact.states} states")
    if exact.linear:
        raise ValueError("with a basis, exact must be a table: a linear MDP has a basis of its own")
    table = jax.vmap(made.basis_at)(exact_states).T[None]
    return dataclasses.replace(made, exact=dataclasses.replace(exact, basis_table=table))


def _as_pytree(function: Any) -> Any:
    return function if isinstance(function, Partial) else Partial(function)


def _returned(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    if not callable(function):
        raise ValueError(f"{name} must be a function, not {type(function).__name__}")
    return jax.eval_shape(function, *arguments)


def _array(name: str, shapes: dict[str, Any], function: Callable[..., Any], *arguments: Any) -> Any:
    result = _returned(name, function, *arguments)
    if not hasattr(result, "shape"):
        raise ValueError(f"{name} must return one array, not a {type(result).__name__}")
    checks.shape(f"the result of {name}", result, shapes)
    return result


def _layout(state: Any) -> Any:
    return jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", state)


def checked_environment(mdp: Environment) -> Environment:
    if not isinstance(mdp, Environment):
        raise ValueError(f"mdp must be an MDP or a simulator, not {type(mdp).__name__}")
    return mdp


def finite_form(environment: Environment) -> MDP:
    """The finite MDP on which exact values are computed."""
    if isinstance(environment, MDP):
        return environment
    if not isinstance(environment, Simulator):
        hint = " Pass its .model or its .mdp." if hasattr(environment, "__dict__") else ""
        raise ValueError(f"expected an MDP or a model, not {type(environment).__name__}.{hint}")
    if environment.exact is None:
        raise ValueError(
            "this simulator has no exact model: pass the model that explore() learns from it, or "
            "average the features of rollout()"
        )
    return environment.exact
