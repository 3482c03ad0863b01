"""The contracts between the parts. Start reading here.

A `Learner` is the one labelling loop. It is given a `World`, in which it runs a `Policy` to get a
`Trajectory`. A `Planner` learns a `Model` from those episodes. A `Method` reads the learner's
`Knowledge` and names the policies to compare, and its `Feedback` turns them into `Queries`. A
teacher, `(key, queries, theta) -> labels`, or a person answers them.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self, runtime_checkable

from jaxtyping import Array, Bool, Float, Int, Key, PRNGKeyArray, PyTree, Shaped

from regime_jax._core.tracing import record, static, take

if TYPE_CHECKING:
    from regime_jax.mdp.finite import MDP
    from regime_jax.reward import Fit, Posterior


@record
class Trajectory:
    """An episode, or a batch of them.

    Attributes:
        states: in a Python environment, each observation's number if they are few, and otherwise
            its entries as one vector.
        actions: numbered from 0. Under policy search, continuous ones are their entries.
        features: those of what happened. They are zero after the end.
        active: false after the end.
        allowed: the actions that a Python environment's `info["action_mask"]` left open.
        terminated: whether a Python environment said that the episode was over.
        seed: what a Python environment was reset with, or a logged episode's place.
        remainder: what rounding took from the features, where an offset could make that matter.
        cut: a log stops before its episode did.
    """

    states: PyTree[Shaped[Array, "*batch H+1"]]
    actions: Int[Array, "*batch H"] | Float[Array, "*batch H m"]
    features: Float[Array, "*batch H d"]
    active: Bool[Array, "*batch H"]
    allowed: Bool[Array, "*batch H A"] | None = None
    terminated: Bool[Array, "*batch"] | None = None
    seed: Int[Array, "*batch"] | None = None
    remainder: Float[Array, "*batch H d"] | None = None
    cut: Bool[Array, "*batch"] | None = None

    def totals(self, per_step: bool = False) -> Float[Array, "*batch d"]:
        """φ(τ): the features summed over the steps, or stacked if the reward is per step."""
        return self.features if per_step else self.features.sum(-2)

    def less(self, offset: Any) -> Float[Array, "*batch H d"]:
        """The features minus an offset, or None, with the digits that rounding took restored."""
        features = self.features if offset is None else self.features - offset
        return features if self.remainder is None else features + self.remainder

    def minus(self, other: "Trajectory", per_step: bool = False) -> Float[Array, "*batch d"]:
        """The difference in `totals`, taken step by step so that large sums do not round it."""
        differences = self.less(other.features) - (
            0 if other.remainder is None else other.remainder
        )
        return differences if per_step else differences.sum(-2)


@runtime_checkable
class Policy(Protocol):
    """A way of acting. It is a pytree, and a batch of policies has a leading axis on every leaf."""

    def distribution(
        self, world: Any, step: Array, state: Any, allowed: Bool[Array, "A"] | None
    ) -> Float[Array, "A"]:
        """The probability of each action in one state."""


@runtime_checkable
class World(Protocol):
    """Runs policies, and returns episodes: a finite MDP, a simulator, a Python environment or logs.

    Attributes:
        traced: it is a pytree of JAX arrays and functions, so loops over it compile.
        live: it takes new steps. Logs only look up old ones.
        continuous: its states cannot be listed.
        actions: A, or 0 if they are continuous and have no list.
        dimension: d, or 0 if it has no features and generic ones are to be made.
        exact: a finite MDP on which its values are exact, if there is one.
        spaces: a Python environment's `Spaces`, which stand in for it in kernels.
    """

    traced: ClassVar[bool]
    live: ClassVar[bool]

    @property
    def continuous(self) -> bool: ...
    @property
    def horizon(self) -> int: ...
    @property
    def actions(self) -> int: ...
    @property
    def dimension(self) -> int: ...
    @property
    def exact(self) -> "MDP | None": ...
    @property
    def spaces(self) -> Any: ...

    def noise(self, key: PRNGKeyArray) -> Any:
        """An episode's random draws. They are made up front, where they vectorise."""

    def roller(self) -> Callable[[Any, Policy], Trajectory]:
        """A function from noise and a policy to an episode. Make it outside any loop."""

    def run(self, keys: Key[Array, "R M"], policies: Policy) -> Trajectory:
        """R episodes of each of M policies, with the leading axes `[R, M]`."""


@runtime_checkable
class Model(Protocol):
    """What is known of the dynamics: it gives a policy, and its features, for any reward.

    Attributes:
        costly: plans take long, so a round should ask for dozens of them and not hundreds.
        batch: how many plans to make at a time.
        offset: what its features leave out at each step, since every episode has it, or None.
    """

    costly: ClassVar[bool]

    @property
    def horizon(self) -> int: ...
    @property
    def dimension(self) -> int: ...
    @property
    def batch(self) -> int: ...
    @property
    def offset(self) -> Float[Array, "T d"] | None: ...

    def feature_scale(self) -> Float[Array, "d"]:
        """Each feature's natural unit, which sets the width of the prior on its weight."""

    def describe(self, world: Any, episodes: Trajectory) -> Trajectory:
        """The episodes with the features that rewards are learned on."""

    def plan(self, theta: Float[Array, "*H d"], temperature: Array | None = None) -> Policy:
        """The optimal policy for a reward."""

    def plans(self, thetas: Float[Array, "B *H d"]) -> Policy:
        """The optimal policies for at most `batch` rewards."""

    def optimal_features(self, thetas: Float[Array, "B *H d"]) -> Float[Array, "B *H d"]:
        """The expected features of each reward's optimal policy, up to a shared constant."""

    def policy_features(self, policy: Policy) -> Float[Array, "H d"]:
        """A policy's expected features at each step, less the `offset`."""


class Visited(NamedTuple):
    """The steps that a model knows, for units, pictures and a network's inputs.

    A model gives them by `visited()`, and by `mapped(function)` gives itself with a function of
    each step's features in their place.
    """

    observations: Float[Array, "S n"] | None
    features: Float[Array, "S A d"]
    seen: Bool[Array, "S A"]


@runtime_checkable
class Planner(Protocol):
    """Learns a model from episodes: by counts, ridge regression, landmarks or policy search."""

    def explore(self, key: PRNGKeyArray, world: Any, numbers: range) -> tuple[Self, Trajectory]:
        """Run and absorb the numbered episodes, each seeking out what is least known."""

    def absorb(self, world: Any, episodes: Trajectory) -> Self:
        """Learn from a batch of episodes."""

    def reserve(self, episodes: int) -> Self:
        """Make room for more episodes, so that absorbing them changes no shape."""

    def model(self) -> Model: ...


@record
class Queries:
    """N pairs of trajectories, and their realised feature differences: second minus first.

    A learner's queries carry `ids`, by which `tell` knows them. `queries[rows]` keeps some.
    """

    first: Trajectory
    second: Trajectory
    differences: Float[Array, "N *H d"]
    ids: Int[Array, "N"] | None = None

    def __getitem__(self, rows: Any) -> "Queries":
        return take(self, rows)

    def __len__(self) -> int:
        return len(self.differences)

    def __iter__(self) -> Iterator["Queries"]:
        return map(self.__getitem__, range(len(self)))


Teach = Callable[[PRNGKeyArray, Queries, Any], Float[Array, "N"]]


class Round(NamedTuple):
    """A round's questions, and the episodes that were run to make them.

    `predicted` and `realised` are features of the first few: as the model foresaw them, and as
    they were.
    """

    queries: Queries
    episodes: Trajectory | None
    predicted: Float[Array, "M d"]
    realised: Float[Array, "M d"]


class Feedback(Protocol):
    """A kind of question: how it is made, how answers are fitted, and how they are simulated.

    Attributes:
        rewarded: the fitted weights are a reward, on which a model can plan.
    """

    rewarded: ClassVar[bool]

    def episodes(self, choice: Any, count: int) -> int:
        """How many episodes `questions` runs."""

    def questions(
        self,
        key: PRNGKeyArray,
        world: World,
        knowledge: "Knowledge",
        choice: Any,
        count: int,
        kept: Trajectory | None,
        checked: int,
    ) -> Round:
        """Run a method's choice, and make questions of those episodes and the `kept` ones.

        At most `checked` of them are set beside the model's predictions. The questions and the
        episodes have the world's own features.
        """

    def fit(
        self, differences: Array, labels: Array, counts: Array, model: Any, **settings: Any
    ) -> "Fit":
        """Maximise the likelihood of the answers, with `fit_reward`'s `ridge` and `radius`."""

    def policy(self, model: Any, theta: Array, temperature: Array) -> Policy:
        """The policy that follows from the fitted weights."""

    def simulate(
        self, teacher: Teach, key: PRNGKeyArray, queries: Queries, world: Any, theta: Any
    ) -> Float[Array, "N"]:
        """A teacher's answers under the true reward."""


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
    model: Model
    differences: Float[Array, "N *H d"] | None = None
    per_step: bool = static(default=False)


class Matches(NamedTuple):
    """A `Design` whose pairs are drawn from a few policies, which are then planned only once.

    Attributes:
        policies: any policy, or `OptimalFor`, whose arrays have the leading axis `[P]`.
        pairs: indices of the policies.
        features: what the model expects of each policy, summed over the steps.
    """

    policies: Policy | OptimalFor
    pairs: Int[Array, "N 2"]
    features: Float[Array, "P d"]


class Pool(NamedTuple):
    """Policies to run, and how to pair up the trajectories that they give.

    Attributes:
        policies: any policy, or `OptimalFor`, whose arrays have the leading axis `[M]`.
        pick: from the trajectories' features to the pairs' indices `[N, 2]`. Where the learner
            keeps earlier episodes, they follow the new ones.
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
        asked: how many comparisons there are so far.
        opening: it is known, even under `jit`, that there are none.
        members: the weights of an ensemble's members, if the reward is one.
    """

    model: Model
    posterior: "Posterior"
    differences: Float[Array, "room *H d"] | None = None
    labels: Float[Array, "room"] | None = None
    ridge: Float[Array, ""] | None = None
    options: dict[str, Array] = dataclasses.field(default_factory=dict)
    pool: int | None = static(default=None)
    asked: Int[Array, ""] | int = 0
    opening: bool = static(default=True)
    members: Float[Array, "E d"] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of θ."""
        return self.posterior.theta.shape

    @property
    def per_step(self) -> bool:
        return len(self.shape) == 2


Choice = Design | Matches | Pool | Chain
# A method sees neither the world nor the true reward: the learner runs the policies that it names.
Chooser = Callable[[PRNGKeyArray, Knowledge, int], Any]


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
        feedback: the kind of question that it makes. By default, pairs of episodes.
    """

    choose: Chooser
    rounds: int = 1
    round_size: int | None = None
    single_round: bool = False
    nested: bool = False
    fixed_pool: bool = False
    options: tuple[tuple[str, float], ...] = ()
    feedback: Feedback | None = None
