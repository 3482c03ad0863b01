"""The default estimate as a distribution, for designs that refit after every round of labels."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from regime_jax._core import checks
from regime_jax._core.tracing import kernel, public, record
from regime_jax._core.units import difference_units
from regime_jax.reward import arguments
from regime_jax.reward.descent import Stopping
from regime_jax.reward.evidence import at_precision, corrected, estimate, flat_scale, in_units
from regime_jax.reward.likelihood import objective_of

# The last step is still taken, so what is left is far below the posterior's own spread.
STOPPING = Stopping(tolerance=0.02, limit=40)
# One sample in 30,000 then contradicts an extreme row, which would make its regret extreme too.
CLEARANCE = 4


@record
class Posterior:
    """A normal distribution over θ, with covariance `factor @ factor.T` (D = theta.size).

    `ridge` is the penalty on each weight, and `precision` that of the prior on θ·scale.
    """

    theta: Float[Array, "*shape"]
    factor: Float[Array, "D D"]
    ridge: Float[Array, "*shape"]
    precision: Float[Array, ""]
    converged: Bool[Array, ""]

    @public
    def sample(self, key: PRNGKeyArray, count: int) -> Float[Array, "count *shape"]:
        return draw(key, self, checks.count("count", count, least=0))


@public
def prior(shape: tuple[int, ...], scale: ArrayLike) -> Posterior:
    """The posterior before any label: θ·scale is standard normal. `shape` is (d,) or (H, d)."""
    shape = tuple(checks.count("each size in shape", size) for size in shape)
    checks.weight_count(shape)
    return standard_prior(shape, arguments.scale(scale, shape))


@public
def posterior(
    differences: ArrayLike,
    labels: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    start: Posterior | None = None,
    weights: ArrayLike | None = None,
) -> Posterior:
    """`fit_reward`'s default estimate, to about 1%, without its diagnostics or its gradients.

    Args:
        differences: `[N, d]` or `[N, H, d]`. A row that is not yet asked has a NaN label.
        labels: `[N]`, as for `fit_reward`.
        scale: `[d]`, each feature's natural unit. Left out, it is found as in `fit_reward`.
        start: an earlier posterior. It saves iterations, and does not change the answer.
        weights: `[N]`, how many times each row counts.
    """
    differences, labels, weights = arguments.comparisons(differences, labels, weights)
    shape = differences.shape[1:]
    if scale is None:
        scale = difference_units(differences, jnp.where(jnp.isnan(labels), 0, weights))
    scale = arguments.scale(scale, shape)
    if start is None:
        start = standard_prior(shape, scale)
    if not isinstance(start, Posterior):
        raise ValueError(f"start must be a Posterior, not a {type(start).__name__}")
    checks.shape("start.theta", start.theta, {"the shape of one difference": shape})
    return updated(differences, labels, weights, scale, start)


@kernel("shape")
def standard_prior(shape: tuple[int, ...], scale: Float[Array, "..."]) -> Posterior:
    scale = flat_scale(scale, shape)
    return Posterior(
        theta=jnp.zeros(shape, scale.dtype),
        factor=jnp.diag(1 / scale),
        ridge=scale.reshape(shape) ** 2,
        precision=jnp.ones((), scale.dtype),
        converged=jnp.array(True),
    )


@kernel()
def updated(
    differences: Float[Array, "N *shape"],
    labels: Float[Array, "N"],
    weights: Float[Array, "N"],
    scale: Float[Array, "..."],
    start: Posterior,
) -> Posterior:
    shape = start.theta.shape
    scale = jax.lax.stop_gradient(flat_scale(scale, shape))
    data = jax.lax.stop_gradient(objective_of(differences, labels, weights))
    objective, scale = in_units(data, scale)
    # A failed round must not spoil the later ones.
    theta = jnp.where(start.converged, start.theta.ravel() * scale, 0)
    precision = jnp.where(start.converged, start.precision, 1)
    found = estimate(objective, theta, precision, STOPPING)
    chosen = at_precision(objective, found.precision)
    mean, factor = corrected(
        objective, found.precision, found.theta, found.factor, found.factor, CLEARANCE
    )
    return Posterior(
        theta=(mean / scale).reshape(shape),
        factor=factor / scale[:, None],
        ridge=(chosen.ridge * chosen.share(found.theta) * scale**2).reshape(shape),
        precision=found.precision,
        converged=found.converged,
    )


@kernel("count")
def draw(key: PRNGKeyArray, belief: Posterior, count: int) -> Float[Array, "count *shape"]:
    noise = jax.random.normal(key, (count, belief.theta.size), belief.theta.dtype)
    return belief.theta + (noise @ belief.factor.T).reshape(count, *belief.theta.shape)
