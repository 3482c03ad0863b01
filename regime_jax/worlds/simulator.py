"""An environment given by JAX functions, whose state is any pytree."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from regime_jax._core import checks
from regime_jax._core.tracing import as_vector, numbered_keys, public, record, static
from regime_jax.interfaces import Policy, Trajectory
from regime_jax.mdp.constructors import MAX_HORIZON
from regime_jax.mdp.controllers import Controller
from regime_jax.mdp.finite import MDP
from regime_jax.mdp.rollouts import Noise, Roller, Traced, uniform_noise
from regime_jax.mdp.sampling import draw


@record
class Simulator(Traced):
    """Built by `simulator`, which describes the fields."""

    continuous: ClassVar[bool] = True
    spaces: ClassVar[None] = None

    reset: Partial
    step: Partial
    features: Partial
    terminal: Partial | None
    basis: Partial | None
    exact: MDP | None
    actions: int = static()
    horizon: int = static()
    dimension: int = static()
    observation: Partial | None = None
    bounds: Float[Array, "2 m"] | None = None

    @property
    def linear(self) -> bool:
        """Whether the user has said that the dynamics are linear in a basis."""
        return self.basis is not None or (self.exact is not None and self.exact.linear)

    @property
    def basis_size(self) -> int:
        if self.bounds is not None:
            return self.dimension
        return jax.eval_shape(lambda: self.basis_at(self.reset(jax.random.key(0)))).shape[-1]

    @property
    def observation_size(self) -> int:
        return len(jax.eval_shape(lambda: self.observe(self.reset(jax.random.key(0)))))

    def basis_at(self, state: Any, step: Any = None) -> Float[Array, "A r"]:
        """For each action: the reward features, then the extra basis."""
        parts = [part for part in (self.features, self.basis) if part is not None]
        choices = jnp.arange(self.actions, dtype=jnp.int32)
        rows = [jax.vmap(part, (None, 0))(state, choices) for part in parts]
        return jnp.concatenate(rows, -1, dtype=jax.dtypes.canonicalize_dtype(float))

    def hidden(self) -> "Simulator":
        """Without the exact model, for code that must only step it."""
        basis = self.basis or (Partial(_no_features) if self.linear else None)
        return dataclasses.replace(self, exact=None, basis=basis)

    def allowed_at(self, state: Any) -> None:
        return None

    def observe(self, state: Any) -> Float[Array, "n"]:
        if self.observation is None:
            return as_vector(state)
        # A state's own container types do not survive `save` and `load`.
        form = jax.tree.structure(jax.eval_shape(lambda: self.reset(jax.random.key(0))))
        return as_vector(self.observation(jax.tree.unflatten(form, jax.tree.leaves(state))))

    def ended(self, state: Any) -> Array:
        return jnp.asarray(False if self.terminal is None else self.terminal(state), bool)

    def noise(self, key: PRNGKeyArray) -> Noise:
        keys = numbered_keys(key, self.horizon + 1, start=2 * (self.horizon + 1))
        if self.bounds is None:
            return uniform_noise(key, self.horizon)._replace(world=keys)
        return Noise(
            jax.random.uniform(key, (self.horizon, len(self.bounds[0])), jnp.float32), keys
        )

    def roller(self) -> Roller:
        return self._roll

    def _roll(self, noise: Noise, policy: Policy) -> Trajectory:
        def advance(state: Any, inputs: tuple[Array, ...]) -> tuple[Any, tuple[Any, ...]]:
            step, for_action, key = inputs
            if self.bounds is None:
                action = draw(policy.distribution(self, step, state, None), for_action)
            elif isinstance(policy, Controller):
                action = policy.act(self.observe(state), step, None, for_action)
            else:
                raise ValueError("continuous actions need a policy that comes from policy search")
            active = ~self.ended(state)
            moved = self.step(key, state, action)
            successor = jax.tree.map(lambda new, old: jnp.where(active, new, old), moved, state)
            seen = jnp.where(active, self.features(state, action), 0).astype(float)
            return successor, (state, action, seen, active)

        first = jax.tree.map(jnp.asarray, self.reset(noise.world[0]))
        inputs = (jnp.arange(self.horizon), noise.actions, noise.world[1:])
        last, (states, actions, seen, active) = jax.lax.scan(advance, first, inputs)
        states = jax.tree.map(lambda most, end: jnp.concatenate([most, end[None]]), states, last)
        return Trajectory(states, actions, seen, active)


@public
def simulator(
    reset: Callable[[PRNGKeyArray], Any],
    step: Callable[[PRNGKeyArray, Any, Array], Any],
    features: Callable[[Any, Array], Float[Array, "d"]] | None = None,
    *,
    actions: int | tuple[ArrayLike, ArrayLike],
    horizon: int,
    terminal: Callable[[Any], Array] | None = None,
    basis: Callable[[Any, Array], Float[Array, "extra"]] | None = None,
    exact: MDP | None = None,
    exact_states: Any = None,
    observe: Callable[[Any], Any] | None = None,
) -> Simulator:
    """An environment with continuous states, and numbered or continuous actions.

    Wrap a function in `jax.tree_util.Partial` to give it arrays that can be traced, batched or
    differentiated.

    Args:
        reset: `key -> state`.
        step: `(key, state, action) -> state`.
        features: `(state, action) -> [d]`, the reward features. By default generic ones.
        actions: A, the number of actions; or `(low, high)`, the bounds of an action `[m]`.
        horizon: H, the number of steps.
        terminal: `state -> bool`. Nothing accrues from a terminal state on.
        basis: `(state, action) -> [extra]`. If it is given, the dynamics are modelled as linear in
            the reward features together with these, and otherwise on landmarks.
        exact: a finite MDP with the same features and values (a quadrature or a fine grid), on
            which policies are scored. The learner sees it only if the dynamics are declared known.
        exact_states: the simulator's state for each of `exact`'s, along a leading axis. It is
            needed with `basis`.
        observe: `state -> arrays`, what landmarks and generic features see. By default the state.
    """
    horizon = checks.count("horizon", horizon, most=MAX_HORIZON)
    key, action = jax.eval_shape(jax.random.key, 0), jax.ShapeDtypeStruct((), jnp.int32)
    bounds = _bounds(actions) if isinstance(actions, tuple | list) else None
    actions = checks.count("actions", actions) if bounds is None else 0
    if bounds is not None:
        action = jax.ShapeDtypeStruct(bounds.shape[1:], bounds.dtype)
        if basis is not None or exact is not None:
            raise ValueError("basis and exact need numbered actions")
    state = _returned("reset", reset, key)
    after = _returned("step", step, key, state, action)
    if _layout(after) != _layout(state):
        raise ValueError(
            f"step must return a state like reset's, {_layout(state)}, but gave {_layout(after)}"
        )
    if features is None and (basis is not None or exact is not None):
        raise ValueError("basis and exact need features as well")
    if observe is not None:
        _returned("observe", observe, state)
    features = _no_features if features is None else features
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
        observe and _as_pytree(observe),
        bounds,
    )
    if exact is None or basis is None:
        return made
    if {len(leaf) for leaf in jax.tree.leaves(exact_states)} != {exact.states}:
        raise ValueError(f"with a basis, exact_states must give exact's {exact.states} states")
    if exact.linear:
        raise ValueError("with a basis, exact must be a table: a linear MDP has a basis of its own")
    table = jax.vmap(made.basis_at)(exact_states).T[None]
    return dataclasses.replace(made, exact=dataclasses.replace(exact, basis_table=table))


def _bounds(actions: Any) -> Float[Array, "2 m"]:
    if len(actions) != 2:
        raise ValueError(f"actions must be a number or (low, high), not {len(actions)} values")
    with jax.ensure_compile_time_eval():
        low, high = (jnp.atleast_1d(checks.finite("the actions' bounds", x)) for x in actions)
        bounds = jnp.stack(jnp.broadcast_arrays(low, high))
        checks.shape("actions", bounds, {"(low [m], high [m])": (2, None)})
        checks.require("high − low", high - low, lambda x: x >= 0, "it must be 0 or more")
    return bounds


def _no_features(state: Any, action: Array) -> Float[Array, "0"]:
    return jnp.zeros(0)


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
