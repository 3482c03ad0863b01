"""Choosing pairs among trajectories that have already happened. It needs no MDP.

Each pair is the one whose label would most reduce the value that is lost by choosing the wrong one
of some targets. A label counts for its expected Fisher information, so a foregone conclusion is not
asked.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from regime_jax import reward
from regime_jax._core import checks
from regime_jax._core.centring import centred
from regime_jax._core.factor import eigen
from regime_jax._core.linalg import safe_divide
from regime_jax._core.padding import padded
from regime_jax._core.tracing import is_plain, kernel, public
from regime_jax._core.units import value_units
from regime_jax.design.pair_search import Outlook, greedy_pairs
from regime_jax.design.regime import MAX_PAIRS
from regime_jax.reward import Posterior

# Directions in which no target differs keep this share of the largest variance.
FLOOR = 1e-9
# A target counts as at most this many of a feature's units from the median.
MAX_TARGET = 4


@public
def pick_pairs(
    key: PRNGKeyArray,
    features: Float[ArrayLike, "M *H d"],
    *,
    pairs: int,
    posterior: Posterior | None = None,
    targets: Float[ArrayLike, "K *H d"] | None = None,
    differences: Float[ArrayLike, "N *H d"] | None = None,
    labels: Float[ArrayLike, "N"] | None = None,
    asked: Int[ArrayLike, "n 2"] | None = None,
) -> Int[Array, "pairs 2"]:
    """The indices of the pairs most worth labelling next, best first.

    No trajectory meets itself, and no pair comes twice until every pair has come once.

    Args:
        key: for the search's starting points.
        features: `[M, d]`, or `[M, H, d]` for a reward at each step.
        pairs: how many to pick.
        posterior: the belief about θ. Or give `differences` and `labels`; with neither, the prior.
        targets: the features of the options that the reward will decide between, such as the
            plausible policies. By default, the pool itself.
        differences: the comparisons so far, second minus first.
        labels: their labels.
        asked: the indices of pairs that were asked before, so that they are not asked again.
    """
    features = centred_features("features", features, least=2)
    shape = features.shape[1:]
    pairs = checks.count("pairs", pairs, most=MAX_PAIRS)
    targets = (
        features if targets is None else centred_features("targets", targets, least=2, shape=shape)
    )
    if asked is None or np.size(asked) == 0:
        asked = np.zeros((0, 2), int)
    asked = checks.indices("asked", asked, len(features))
    checks.shape("asked", asked, {"[n, 2]": (None, 2)})
    if is_plain(asked):
        asked = padded(asked, -1, jnp.int32)
    if (differences is None) != (labels is None):
        raise ValueError("differences and labels must be given together")
    units: Any = value_units(features) if posterior is None or targets is features else None
    if posterior is None:
        posterior = _belief(features.shape[1:], units, differences, labels)
    elif labels is not None:
        raise ValueError("give either posterior, or differences and labels, but not both")
    check_posterior(posterior, {"the shape of one trajectory's features": shape})
    # An extreme target would make one weight's size all that matters.
    limit = MAX_TARGET * (units if targets is features else value_units(targets))
    stakes = stakes_of(jnp.clip(targets, -limit, limit), posterior)
    return greedy_pairs(checks.key(key), features, posterior, stakes, asked, pairs, target_gain)


def centred_features(
    name: str, value: ArrayLike, *, least: int, shape: tuple[int, ...] | None = None
) -> Float[Array, "M *H d"]:
    """Check the features of some options, and centre them before they are rounded."""
    array = checks.finite(name, value)
    checks.shape(name, array, {"[M, d]": (None,) * 2, "[M, H, d]": (None,) * 3})
    if shape is not None:
        checks.shape(name, array, {"[K, *shape of θ]": (None, *shape)})
    if len(array) < least or array.size == 0:
        raise ValueError(f"{name} has shape {array.shape}, but needs {least} or more filled rows")
    checks.weight_count(array.shape[1:])
    return checks.floats(name, centred(value))


def check_posterior(posterior: Posterior, shapes: dict[str, tuple[int | None, ...]]) -> None:
    if not isinstance(posterior, Posterior):
        raise ValueError(f"posterior must be a Posterior, not {type(posterior).__name__}")
    checks.shape("posterior.theta", posterior.theta, shapes)


def _belief(
    shape: tuple[int, ...], scale: Array, differences: ArrayLike | None, labels: ArrayLike | None
) -> Posterior:
    if differences is None or labels is None:
        return reward.prior(shape, scale)
    differences = checks.finite("differences", differences)
    checks.shape("differences", differences, {"[N, *shape of θ]": (None, *shape)})
    return reward.posterior(differences, labels, scale=scale)


@kernel()
def stakes_of(targets: Float[Array, "K *H d"], posterior: Posterior) -> Float[Array, "D R"]:
    """R, such that an error e in the whitened θ loses value in proportion to ‖eᵀR‖².

    The loss is eᵀHe/2, where H is the rate at which the best option's features move with θ. The
    plausible options therefore have the covariance H², and R is its fourth root.
    """
    whitened = jax.lax.stop_gradient(
        jax.lax.collapse(targets - targets.mean(0), 1) @ posterior.factor
    )
    count, size = whitened.shape
    if count >= size:
        values, vectors = eigen(whitened.T @ whitened)
        return vectors * jnp.maximum(safe_divide(values, values.max()), FLOOR) ** 0.25
    # Fewer targets than weights span few directions, which the smaller product gives as well.
    values, vectors = eigen(whitened @ whitened.T)
    sizes = jnp.maximum(values, count * jnp.finfo(values.dtype).eps * values.max())
    scaled = safe_divide(whitened.T @ vectors, sizes**0.25 * values.max() ** 0.25)
    return scaled + FLOOR**0.25 * jnp.eye(size, count)


def target_gain(outlook: Outlook) -> Float[Array, "*pairs"]:
    """How much a label lowers the value that is lost by choosing the wrong target."""
    return outlook.shrinkage * outlook.influence
