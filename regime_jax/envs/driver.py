"""Driver (Sadigh, Dragan, Sastry and Seshia 2017), with the settings of Bıyık et al. 2019."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from regime_jax._core import checks
from regime_jax._core.tracing import kernel, public
from regime_jax.pipeline.task import Task
from regime_jax.worlds.simulator import simulator

# An action is a control that is held for this many ticks of this many seconds.
CONTROLS, HELD, TICK = 5, 10, 0.1
# A car is (x, y, heading, speed), and a control is (steering, acceleration).
START, OTHER_START = (0, -0.3, np.pi / 2, 0.4), (0.17, 0, np.pi / 2, 0.41)
OTHER_CONTROLS = ((0, 0.41), (1, 0.41), (-1, 0.41), (0, 0.533), (0, 0.533))
LANES = (-0.17, 0, 0.17)
NAMES = ("in a lane", "off the speed", "heading along the road", "near the other car")
# These give each feature a standard deviation of 1 under uniformly random controls.
SCALES = (0.15343634, 0.42202643, 0.06112367, 0.15258019)
# The optimum is the best that gradient ascent finds from so many starts, in so many steps.
STARTS, ASCENT = 256, 150


@public
def driver(key: PRNGKeyArray) -> Task:
    """Steer and accelerate beside another car, with five continuous controls and a random unit θ.

    The state is both cars and the number of the control. `optimal_value` comes from gradient
    ascent on the controls from many starts, so the true optimum may be slightly higher.
    """
    return _driver(checks.key(key))


@kernel()
def _driver(key: PRNGKeyArray) -> Task:
    for_theta, for_starts = jax.random.split(key)
    theta = jax.random.normal(for_theta, (len(NAMES),))
    theta /= jnp.linalg.norm(theta)
    road = simulator(
        _reset, _step, _features, actions=(-1, np.ones(2)), horizon=CONTROLS, observe=_own_car
    )
    return Task(road, theta, NAMES, optimal_value=_best_return(for_starts, theta))


def _reset(key: PRNGKeyArray | None) -> Float[Array, "9"]:
    return jnp.array([*START, *OTHER_START, 0])


def _own_car(state: Float[Array, "9"]) -> Float[Array, "4"]:
    return state[:4]


def _step(key: PRNGKeyArray, state: Float[Array, "9"], action: Array) -> Float[Array, "9"]:
    return _drive(state, action)[0]


def _features(state: Float[Array, "9"], action: Array) -> Float[Array, "4"]:
    return _drive(state, action)[1]


def _drive(state: Float[Array, "9"], action: Float[Array, "2"]) -> tuple[Array, Array]:
    """The state after a control, and the share of the episode's features that it earns."""
    steering, push = jnp.stack([action, jnp.array(OTHER_CONTROLS)[state[8].astype(int)]], 1)

    def tick(cars: Float[Array, "4 2"], _: None) -> tuple[Array, Array]:
        _, _, heading, speed = cars
        rates = speed * jnp.cos(heading), speed * jnp.sin(heading), speed * steering, push - speed
        cars += TICK * jnp.stack(rates)
        return cars, cars

    last, path = jax.lax.scan(tick, state[:8].reshape(2, 4).T, length=HELD)
    (x, _, heading, speed), (dx, dy) = path[..., 0].T, (path[:, :2, 0] - path[:, :2, 1]).T
    features = (
        jnp.exp(-30 * jnp.min((x[:, None] - jnp.array(LANES)) ** 2, 1)),
        (speed - 1) ** 2,
        jnp.sin(heading),
        jnp.exp(-7 * dx**2 - 3 * dy**2),
    )
    share = jnp.stack(features).mean(1) / CONTROLS / jnp.array(SCALES)
    return jnp.append(last.T, state[8] + 1), share


def _best_return(key: PRNGKeyArray, theta: Float[Array, "4"]) -> Float[Array, ""]:
    adam = optax.adam(optax.cosine_decay_schedule(0.2, ASCENT))

    def loss(controls: Float[Array, "CONTROLS 2"]) -> Array:
        return -jax.lax.scan(_drive, _reset(None), controls)[1].sum(0) @ theta

    def ascend(state: tuple, _: None) -> tuple[tuple, Array]:
        losses, slopes = jax.vmap(jax.value_and_grad(loss))(state[0])
        change, memory = adam.update(slopes, state[1])
        return (jnp.clip(state[0] + change, -1, 1), memory), -losses.min()

    starts = jax.random.uniform(key, (STARTS, CONTROLS, 2), minval=-1)
    return jax.lax.scan(ascend, (starts, adam.init(starts)), length=ASCENT)[1].max()
