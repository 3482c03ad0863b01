"""The built-in ways of choosing comparisons, by name."""

from regime_jax.design.adaptive import adaptive
from regime_jax.design.disagreement import disagreement
from regime_jax.design.dps import dps
from regime_jax.design.mutual_information import mutual_information
from regime_jax.design.random_reward import random_reward
from regime_jax.design.regime import regime
from regime_jax.design.regime_pool import regime_pool
from regime_jax.design.rpo_explore import rpo_explore
from regime_jax.design.uniform import uniform
from regime_jax.feedback.actions import Actions, regime_action
from regime_jax.interfaces import Method

METHODS: dict[str, Method] = {
    "regime": Method(regime, single_round=True, nested=True),
    "regime-pool": Method(regime_pool, single_round=True),
    "adaptive": Method(adaptive, rounds=8),
    "uniform": Method(uniform, single_round=True, nested=True),
    "random-reward": Method(random_reward, single_round=True, nested=True),
    "rpo-explore": Method(rpo_explore, single_round=True, nested=True),
    "dps": Method(dps, round_size=1, options=(("dps_spread", 2.0),)),
    "mutual-information": Method(mutual_information, round_size=1, fixed_pool=True),
    "disagreement": Method(disagreement, rounds=8),
    "regime-action": Method(regime_action, single_round=True, nested=True, feedback=Actions()),
}
