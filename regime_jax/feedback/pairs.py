"""Running a design's policies, to get the comparisons that a labeller is shown."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from regime_jax._core import checks
from regime_jax._core.tracing import chunked_map, kernel, numbered_keys, record, take
from regime_jax.interfaces import Design, OptimalFor
from regime_jax.mdp.finite import MDP
from regime_jax.mdp.policies import Policy, TabularPolicy, basis_size
from regime_jax.mdp.rollouts import Trajectory, follow, roller
from regime_jax.mdp.simulator import Environment, Simulator, checked_environment
from regime_jax.planning.exact import linear_plan, optimal_policy, policy_features
from regime_jax.planning.passes import table_size


@record
class Queries:
    """N pairs of trajectories, and their realised feature differences: second minus first."""

    first: Trajectory
    second: Trajectory
    differences: Float[Array, "N *H d"]


def collect(key: PRNGKeyArray, mdp: Environment, design: Design) -> Queries:
    """Roll each of a design's pairs out once in the real environment.

    The queries are in the environment's reward features, which need not be the design's.
    """
    if not isinstance(design, Design):
        raise ValueError(f"design must be a result of select_pairs, not {type(design).__name__}")
    given, wanted = _sizes(mdp), _sizes(design.model)
    if any(given[name] != wanted[name] for name in given.keys() & wanted.keys()):
        raise ValueError(f"mdp has the sizes {given}, but the design's model has {wanted}")
    return _collect(checks.key(key), mdp, design)


def _sizes(environment: Environment) -> dict[str, int]:
    checked_environment(environment)
    sizes = {"H": environment.horizon, "A": environment.actions}
    if isinstance(environment, Simulator) or environment.sampled:
        return sizes | {"basis": basis_size(environment)}
    return sizes | {"S": environment.states}


@kernel()
def _collect(key: PRNGKeyArray, environment: Environment, design: Design) -> Queries:
    policies, indices = unpaired(design)
    trajectories = run_policies(key, environment, design.model, policies)
    return pair_up(trajectories, indices, design.per_step)


def unpaired(design: Design) -> tuple[Policy | OptimalFor, Int[Array, "N 2"]]:
    """A design's policies along one axis, and the indices that pair them again."""
    leading = {leaf.shape[:2] for leaf in jax.tree.leaves(design.policies)}
    if len(leading) != 1 or min(leading)[1:] != (2,):
        raise ValueError(f"a design's policies must have the leading axes [N, 2], not {leading}")
    flat = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), design.policies)
    return flat, jnp.arange(2 * min(leading)[0]).reshape(-1, 2)


def pair_up(trajectories: Trajectory, indices: Int[Array, "N 2"], per_step: bool) -> Queries:
    first, second = take(trajectories, indices[:, 0]), take(trajectories, indices[:, 1])
    return Queries(first, second, second.totals(per_step) - first.totals(per_step))


@kernel()
def run_policies(
    key: PRNGKeyArray, environment: Environment, model: MDP, policies: Policy | OptimalFor
) -> Trajectory:
    """One episode of each policy along the leading axis."""
    roll = roller(environment)

    def run(inputs: tuple[PRNGKeyArray, Policy | OptimalFor]) -> Trajectory:
        key, policy = inputs
        if isinstance(policy, OptimalFor):
            policy = runnable_plan(environment, model, policy.theta)
        return follow(roll, key, environment, policy)

    count = len(jax.tree.leaves(policies)[0])
    checks.storage(f"{count:,} rollouts", count, environment.horizon, environment.dimension + 4)
    keys = numbered_keys(key, count)
    tables = isinstance(policies, OptimalFor | TabularPolicy)
    return chunked_map(run, (keys, policies), elements_each=table_size(model) if tables else 1)


def runnable_plan(
    environment: Environment, model: MDP, theta: Array, temperature: Array | None = None
) -> Policy:
    """The model's optimal policy, in a form that acts on the environment's states."""
    planner = linear_plan if isinstance(environment, Simulator) else optimal_policy
    return planner(model, theta, temperature)


def predicted_features(model: MDP, policies: Policy | OptimalFor) -> Float[Array, "M H d"]:
    """What the model expects of each policy along the leading axis."""

    def predict(policy: Policy | OptimalFor) -> Array:
        planned = optimal_policy(model, policy.theta) if isinstance(policy, OptimalFor) else policy
        return policy_features(model, planned)

    return chunked_map(predict, policies, elements_each=table_size(model))
