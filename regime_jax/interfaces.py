"""What a way of choosing comparisons is given, and what it returns.

A method is one function, `(key, knowledge, pairs) -> Design | Pool | Chain`. It sees neither
the environment nor the true reward: the pipeline runs the policies that it names, and counts them.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Array, Float, Int, PRNGKeyArray

from regime_jax._core.tracing import record, static
from regime_jax.mdp.finite import MDP
from regime_jax.mdp.policies import Policy
from regime_jax.reward import Posterior


@record
class OptimalFor:
    """The model's optimal policy for the reward `theta`, planned only when it is run.

    It is far smaller than the policy's table. A zero reward gives uniformly random actions.
    """

    theta: Float[Array, "*batch d"]


@record
class Design:
    """Pairs of policies, each to be run once and compared.

    Attributes:
        policies: any policy, or `OptimalFor`, whose arrays have the leading axes `[N, 2]`.
        model: the model on which an `OptimalFor` is planned.
        differences: the expected differences, second minus first, if the method knows them.
        per_step: the reward has one θ for each step.
    """

    policies: Policy | OptimalFor
    model: MDP
    differences: Float[Array, "N *H d"] | None = None
    per_step: bool = static(default=False)


class Pool(NamedTuple):
    """Policies to run, and how to pair up the trajectories that they give.

    Attributes:
        policies: any policy, or `OptimalFor`, whose arrays have the leading axis `[M]`.
        pick: from the trajectories' features to the pairs' indices `[N, 2]`.
        runs: the episodes of each policy, for there to be `runs × M` trajectories, run by run.
            An episode costs far less than a plan.
    """

    policies: Policy | OptimalFor
    pick: Callable[[Float[Array, "runs*M *H d"]], Int[Array, "N 2"]]
    runs: int = 1


class Chain(NamedTuple):
    """Pairs of policies that are chosen one by one, each seeing how the earlier ones turned out.

    They see no label, so a whole chain is labelled in one round.

    Attributes:
        state: any pytree, before the first pair.
        propose: from a key and the state to the next state, and policies with the leading axis 2.
        observe: from the state and that pair's realised difference to the next state.
    """

    state: Any
    propose: Callable[[PRNGKeyArray, Any], tuple[Any, Policy | OptimalFor]]
    observe: Callable[[Any, Float[Array, "*H d"]], Any]


@record
class Knowledge:
    """All that the learner knows when it chooses a round's comparisons.

    Attributes:
        model: the learned dynamics, or the true ones if they are declared known.
        posterior: the belief about θ; before any label, the prior.
        differences: the comparisons so far, in an array with room for all rounds. The rest are 0.
        labels: their labels. The rest are NaN.
        ridge: `Config.design_ridge`.
        options: `Config.options`, real-valued settings that belong to one method.
        pool: `Config.pool`, the rollouts for each round, or None for the method's own choice.
    """

    model: MDP
    posterior: Posterior
    differences: Float[Array, "room *H d"] | None = None
    labels: Float[Array, "room"] | None = None
    ridge: Float[Array, ""] | None = None
    options: dict[str, Array] = dataclasses.field(default_factory=dict)
    pool: int | None = static(default=None)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of θ."""
        return self.posterior.theta.shape

    @property
    def per_step(self) -> bool:
        return len(self.shape) == 2


Choice = Design | Pool | Chain
Chooser = Callable[[PRNGKeyArray, Knowledge, int], Choice]


@dataclasses.dataclass(frozen=True)
class Method:
    """A chooser, with what the pipeline must know about it. A bare function has these defaults.

    Attributes:
        rounds: the labelling rounds, unless `Config.rounds` says otherwise.
        round_size: if set, the rounds have this many labels each instead.
        single_round: it does not look at labels, so `Config.rounds` does not apply to it.
        nested: its first n pairs do not depend on how many follow, so budgets can share a design.
        fixed_pool: its pool is rolled out once, before the first round.
        options: the names in `Config.options` that it reads, with their defaults.
    """

    choose: Chooser
    rounds: int = 1
    round_size: int | None = None
    single_round: bool = False
    nested: bool = False
    fixed_pool: bool = False
    options: tuple[tuple[str, float], ...] = ()
