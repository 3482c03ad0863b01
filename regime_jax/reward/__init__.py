"""Learning a reward from comparisons."""

from regime_jax.reward.belief import Posterior, posterior, prior
from regime_jax.reward.fit import Fit, fit_reward

__all__ = ["Fit", "Posterior", "fit_reward", "posterior", "prior"]
