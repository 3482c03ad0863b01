"""The parts of one labelling round: tell the method what is known, run its choice, and pair up."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from regime_jax._core import checks
from regime_jax._core.tracing import T, numbered_keys
from regime_jax.design.log_linear import select_log_linear_pairs
from regime_jax.design.regime import theta_shape
from regime_jax.feedback.pairs import Queries, pair_up, run_policies, unpaired
from regime_jax.interfaces import Chain, Choice, Design, Knowledge, OptimalFor, Pool
from regime_jax.mdp.finite import MDP
from regime_jax.mdp.policies import Policy
from regime_jax.mdp.rollouts import Trajectory
from regime_jax.mdp.simulator import Environment
from regime_jax.pipeline.config import Config
from regime_jax.reward import Posterior, posterior, prior

Policies = Policy | OptimalFor


def first_knowledge(model: MDP, config: Config) -> Knowledge:
    """What is known before any label, with room for the labels of all rounds."""
    rounds, size = config.schedule
    shape = theta_shape(model, bool(config.per_step))
    options = dict(config.chooser.options) | config.options
    knowledge = Knowledge(
        model,
        prior(shape, model.feature_scale()),
        jnp.zeros((rounds * size, *shape)),
        jnp.full(rounds * size, jnp.nan),
        None if config.design_ridge is None else jnp.asarray(config.design_ridge),
        {name: jnp.asarray(value) for name, value in options.items()},
        config.pool,
    )
    return jax.lax.stop_gradient(knowledge)


def informed(
    first: Knowledge,
    model: MDP,
    earlier: Posterior,
    differences: Float[Array, "room *H d"],
    labels: Float[Array, "room"],
) -> Knowledge:
    """What is known with a newer model and the labels so far. `earlier` only speeds up the fit."""
    model, differences, labels = jax.lax.stop_gradient((model, differences, labels))
    latest = posterior(differences, labels, scale=first.model.feature_scale(), start=earlier)
    return dataclasses.replace(
        first, model=model, posterior=latest, differences=differences, labels=labels
    )


def propose(key: PRNGKeyArray, knowledge: Knowledge, pairs: int, config: Config) -> Choice:
    if config.policy_class == "log-linear":
        assert config.policy_radius is not None
        return select_log_linear_pairs(
            key,
            knowledge.model,
            pairs=pairs,
            radius=config.policy_radius,
            per_step=knowledge.per_step,
            ridge=knowledge.ridge,
            bonus=config.planning_bonus,
        )
    choice = config.chooser.choose(key, knowledge, pairs)
    if not isinstance(choice, Choice):
        raise ValueError(
            f"a method must return a Design, a Pool or a Chain, not {type(choice).__name__}"
        )
    if config.chooser.fixed_pool and not isinstance(choice, Pool):
        raise ValueError(f"a fixed_pool method must return a Pool, not {type(choice).__name__}")
    return choice


def policy_count(policies: Policies) -> int:
    return len(jax.tree.leaves(policies)[0])


def episode_count(choice: Choice, pairs: int) -> int:
    if isinstance(choice, Pool):
        return checks.count("runs", choice.runs) * policy_count(choice.policies)
    return 2 * pairs


def play(
    key: PRNGKeyArray,
    environment: Environment,
    model: MDP,
    choice: Choice,
    pairs: int,
    per_step: bool,
) -> tuple[Policies, Trajectory]:
    """A choice's policies, and their episodes, which begin with one of each policy in order."""
    if isinstance(choice, Design):
        policies = unpaired(choice)[0]
        return policies, run_policies(key, environment, model, policies)
    if isinstance(choice, Pool):
        # The plans do not depend on the key, so they are made once for all runs.
        runs = jax.vmap(run_policies, (0, None, None, None))(
            numbered_keys(key, choice.runs), environment, model, choice.policies
        )
        return choice.policies, joined(runs)
    return _follow_chain(key, environment, model, choice, pairs, per_step)


def pair(choice: Choice, episodes: Trajectory, pairs: int, per_step: bool) -> Queries:
    size = len(episodes.actions)
    if isinstance(choice, Pool):
        features = jax.lax.stop_gradient(episodes.totals(per_step))
        indices = checks.indices("the method's pairs", choice.pick(features), size)
    else:
        indices = jnp.arange(size).reshape(-1, 2)
    if indices.shape != (pairs, 2):
        raise ValueError(f"the method gave pairs of shape {indices.shape}, not ({pairs}, 2)")
    return pair_up(episodes, indices, per_step)


def _follow_chain(
    key: PRNGKeyArray,
    environment: Environment,
    model: MDP,
    chain: Chain,
    pairs: int,
    per_step: bool,
) -> tuple[Policies, Trajectory]:
    def link(state: object, key: PRNGKeyArray) -> tuple[object, tuple[Policies, Trajectory]]:
        for_policies, for_episodes = jax.random.split(key)
        state, policies = chain.propose(for_policies, state)
        if policy_count(policies) != 2:
            raise ValueError(f"a chain must propose 2 policies, not {policy_count(policies)}")
        episodes = run_policies(for_episodes, environment, model, policies)
        first, second = jax.lax.stop_gradient(episodes.totals(per_step))
        return chain.observe(state, second - first), (policies, episodes)

    policies, episodes = jax.lax.scan(link, chain.state, numbered_keys(key, pairs))[1]
    return joined(policies), joined(episodes)


def joined(tree: T) -> T:
    """Merge the two leading axes of every leaf."""
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), tree)
