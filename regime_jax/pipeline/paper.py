"""The settings that the theorems give, where a run leaves them open."""

from regime_jax import theory
from regime_jax.exploration.explorer import paper_bonus
from regime_jax.mdp.finite import MDP
from regime_jax.mdp.policies import basis_size
from regime_jax.pipeline.config import ACTION_METHOD, Config
from regime_jax.planning.optimistic import feature_bound

# The ε at which Proposition 2's W and Theorem 4's cover are taken.
ACCURACY = 0.1


def with_constants(config: Config, model: MDP) -> Config:
    """Fill in the policy class and its radius, and with `rule="paper"` also λ and β_pl."""
    paper = config.rule == "paper"
    bound = feature_bound(model.feature_table)
    if paper and config.design_ridge is None:
        horizon = 1 if config.method == ACTION_METHOD else model.horizon
        config = config.replace(
            design_ridge=theory.design_ridge(horizon=horizon, feature_bound=bound)
        )
    if config.policy_class is None:
        second = paper and model.linear and config.method == "regime" and not config.known_dynamics
        config = config.replace(policy_class="log-linear" if second else "all")
    if config.policy_class == "all":
        return config
    sizes = {"dimension": basis_size(model), "horizon": model.horizon}
    theta_bound = 1 if config.radius is None else config.radius
    radius = config.policy_radius
    if radius is None:
        actions = max(2, model.actions)
        radius = theory.policy_radius(
            **sizes, actions=actions, theta_bound=theta_bound, accuracy=ACCURACY
        )
    bonus = config.planning_bonus
    if paper and bonus is None and not config.known_dynamics:
        resolution = theory.log_resolution(
            **sizes,
            feature_bound=bound,
            theta_bound=theta_bound,
            episodes=config.episodes,
            accuracy=ACCURACY,
        )
        covering = theory.log_covering_number(
            **sizes, radius=radius, feature_bound=bound, log_resolution=resolution
        )
        bonus = paper_bonus(model, config.episodes, covering)
    return config.replace(policy_radius=radius, planning_bonus=bonus)
