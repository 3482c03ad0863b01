"""Checking a model against the rollouts that it foresaw."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from regime_jax.linalg import safe_divide, safe_sqrt

# A model is suspect when its error is this large, and this many times what noise alone would give.
SUSPECT_ERROR = 0.25
SUSPECT_RATIO = 4


def model_error(
    predicted: Float[Array, "M d"], realised: Float[Array, "M d"], scale: Float[Array, "d"]
) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    """The systematic error of the predictions, as a share of the features' spread.

    One rollout differs from its expectation by noise, which says nothing about the model. Under a
    right model that noise is unrelated to the prediction, so the error is the part of the residuals
    that a line through the predictions explains, less the part that it would explain by chance.
    """
    rollouts = len(predicted)
    if rollouts < 8:
        return jnp.zeros(()), jnp.zeros((), bool)
    predicted, realised = predicted / scale, realised / scale
    residuals, centred = realised - predicted, predicted - predicted.mean(0)
    direction = safe_divide(centred, safe_sqrt(jnp.sum(centred**2, 0)))
    line = residuals.mean(0) + direction * jnp.sum(direction * residuals, 0)
    explained = jnp.sum(line**2)
    chance = jnp.sum((residuals - line) ** 2 * (1 / rollouts + direction**2))
    # The floor keeps features that never vary from turning rounding into an error.
    spread = rollouts * (jnp.maximum(realised.var(0), predicted.var(0)).sum() + 1e-4)
    error = safe_sqrt((explained - chance) / spread)
    return error, (error > SUSPECT_ERROR) & (explained > SUSPECT_RATIO * chance)
