"""The `dps` baseline: dueling posterior sampling (Novoseller, Wei, Sui, Yue and Burdick 2020)."""

from jaxtyping import PRNGKeyArray

from regime_jax.interfaces import Design, Knowledge, OptimalFor


def dps(key: PRNGKeyArray, knowledge: Knowledge, pairs: int) -> Design:
    """The optimal policies of two posterior samples, whose spread is scaled by `dps_spread`."""
    mean = knowledge.posterior.theta
    noise = knowledge.posterior.sample(key, 2 * pairs).reshape(pairs, 2, *mean.shape) - mean
    return Design(OptimalFor(mean + knowledge.options["dps_spread"] * noise), knowledge.model)
