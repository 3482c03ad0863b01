"""The settings of a run, and the part of them that each stage reads."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.tree_util import Partial
from jaxtyping import ArrayLike

from regime_jax._core import checks
from regime_jax._core.tracing import record, static
from regime_jax.design.disagreement import MEMBERS
from regime_jax.design.regime import MAX_PAIRS
from regime_jax.exploration.budgets import episodes_within
from regime_jax.exploration.explorer import MAX_EPISODES, RULES
from regime_jax.exploration.models import checked_planner, planner_for
from regime_jax.exploration.search import PolicySearch
from regime_jax.feedback.pairs import Pairs
from regime_jax.feedback.teachers import Teacher
from regime_jax.interfaces import Chooser, Feedback, Method, Planner, Teach
from regime_jax.mdp.finite import MDP
from regime_jax.pipeline.methods import METHODS
from regime_jax.reward.neural import NeuralReward

POLICY_CLASSES = ("all", "log-linear")
# Exploration by default: its steps where they are dear, and the fewest and most episodes.
EPISODES = 2000
LANDMARK_BUDGET = (60_000, 192, 1920)
PYTHON_BUDGET = (30_000, 300, 1000)
# Policy search also explores for at most an eighth of its steps.
SEARCH_BUDGET = (32_000, 32, 512)
REWARDS = ("linear", "neural")

Stage = TypeVar("Stage")

# The real-valued settings, and whether each must be above 0.
REAL_SETTINGS = {
    "bonus": False,
    "exploration_ridge": True,
    "design_ridge": True,
    "ridge": False,
    "radius": True,
    "temperature": False,
    "planning_bonus": False,
    "policy_radius": True,
}


@record
class Config:
    """A pytree. Sizes and modes are static; the rest are leaves, to be swept or differentiated.

    None leaves a setting to the stage that uses it, or with `rule="paper"` to the theorems.

    Attributes:
        method: a name, a function `(key, knowledge, pairs) -> Design | Pool`, or a `Method`. By
            default "regime", or "adaptive" on landmarks, under policy search or with a network.
        labels: N, the total over all rounds and steps.
        episodes: K, the episodes of reward-free exploration. By default 2,000, and fewer on
            landmarks or in a Python environment.
        known_dynamics: give the learner the true dynamics, and explore nothing.
        rounds: the labelling rounds of a method that adapts to labels.
        pool: the rollouts in each round of a method that picks among realised trajectories.
        per_step: fit one θ for each step. By default, as the task's reward is shaped.
        rule: "practical", or "paper" for the printed explorer, model and constants.
        explorer: your own `(key, mdp, *, episodes)`, giving an `Exploration`, a batch of
            trajectories or a model.
        policy_class: "all" or "log-linear" (section B.1).
        bonus: β_ex.
        exploration_ridge: λ_ex, and λ_pl.
        design_ridge: the design's λ.
        ridge: the reward fit's.
        radius: B, the bound on each ‖θ_h‖.
        temperature: of the final policy. Above 0 the gap is differentiable.
        planning_bonus: β_pl. If set, the log-linear class uses Algorithm 5's estimates.
        policy_radius: W, the log-linear class's bound.
        teacher: the simulated labeller: any function `(key, queries, theta) -> labels`.
        options: real-valued settings that belong to one method.
        planner: "counts", "ridge", "landmarks" or "search"; a `PolicySearch`, or its optimiser; or
            your own `Planner`. By default, as suits the world.
        reward: "linear", "neural" or a `NeuralReward`.
    """

    method: str | Chooser | Method | None = static(default=None)
    labels: int = static(default=200)
    episodes: int | None = static(default=None)
    known_dynamics: bool = static(default=False)
    rounds: int | None = static(default=None)
    pool: int | None = static(default=None)
    per_step: bool | None = static(default=None)
    rule: str = static(default="practical")
    explorer: Callable[..., Any] | None = static(default=None)
    policy_class: str | None = static(default=None)
    bonus: ArrayLike | None = None
    exploration_ridge: ArrayLike | None = None
    design_ridge: ArrayLike | None = None
    ridge: ArrayLike | None = None
    radius: ArrayLike | None = None
    temperature: ArrayLike = 0.0
    planning_bonus: ArrayLike | None = None
    policy_radius: ArrayLike | None = None
    teacher: Teacher | Teach = dataclasses.field(default_factory=Teacher)
    options: dict[str, ArrayLike] = dataclasses.field(default_factory=dict)
    planner: str | PolicySearch | Planner | Callable[..., Any] | None = static(default=None)
    reward: str | NeuralReward = static(default="linear")

    def __post_init__(self) -> None:
        # JAX rebuilds a pytree around gradients and placeholders, so leaves wait for `checked`.
        if not isinstance(self.method, Method | None) and not callable(self.method):
            checks.choice("method", self.method, METHODS)
        checked_planner(self.planner)
        if not isinstance(self.reward, NeuralReward):
            checks.choice("reward", self.reward, REWARDS)
        if callable(self.teacher) and jax.tree_util.all_leaves([self.teacher]):
            # A function is no array, so it becomes part of the structure.
            object.__setattr__(self, "teacher", Partial(self.teacher))
        checks.choice("rule", self.rule, RULES)
        checks.count("labels", self.labels, most=MAX_PAIRS)
        if self.episodes is not None:
            least = 0 if self.known_dynamics else 1
            checks.count("episodes", self.episodes, least=least, most=MAX_EPISODES)
        for name, least in (("rounds", 1), ("pool", 2)):
            if getattr(self, name) is not None:
                checks.count(name, getattr(self, name), least=least, most=MAX_PAIRS)
        if self.known_dynamics not in (True, False) or self.per_step not in (True, False, None):
            raise ValueError("known_dynamics and per_step must be true or false")
        if self.explorer is not None and not callable(self.explorer):
            raise ValueError(f"explorer must be a function, not {self.explorer!r}")
        if self.policy_class is not None:
            checks.choice("policy_class", self.policy_class, POLICY_CLASSES)
        if self.policy_class == "log-linear" and self.method not in ("regime", None):
            raise ValueError('policy_class="log-linear" works only with method="regime"')

    @classmethod
    def paper(cls, **settings: Any) -> "Config":
        """The algorithms as printed, with the theorems' constants. They explore almost nothing.

        That is Algorithm 2 in the log-linear class on a linear MDP with unknown dynamics, and
        Algorithm 1 otherwise. B is 1 unless `radius` is given. Any setting can be overridden.
        """
        printed: dict[str, Any] = {"rule": "paper", "per_step": True, "ridge": 0.0, "radius": 1.0}
        return cls(**(printed | settings))

    @classmethod
    def of(cls, stage: Any) -> "Config":
        """A config with one stage's settings, and no others."""
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in vars(stage).items() if name in names})

    def replace(self, **settings: Any) -> "Config":
        return dataclasses.replace(self, **settings)

    def checked(self) -> "Config":
        """The same settings, with every leaf checked and made a float array."""
        if not callable(self.teacher):
            raise ValueError(
                f"teacher must be a function (key, queries, theta), not {self.teacher!r}"
            )
        leaves = {
            name: checks.scalar(name, getattr(self, name), positive=positive)
            for name, positive in REAL_SETTINGS.items()
            if getattr(self, name) is not None
        }
        if isinstance(self.method, str | None):
            known = {name for method in METHODS.values() for name, _ in method.options}
            for name in self.options:
                checks.choice("option", name, sorted(known))
        options = {name: checks.finite(name, value) for name, value in self.options.items()}
        teacher = self.teacher.checked() if isinstance(self.teacher, Teacher) else self.teacher
        return self.replace(**leaves, teacher=teacher, options=options)

    def settled(self, world: Any) -> "Config":
        """The checked settings, with those that depend on the world filled in."""
        tuned = self.bonus is not None or self.exploration_ridge is not None
        paper = self.rule == "paper"
        if self.known_dynamics and (
            world.exact is None or (world.continuous and not world.exact.linear)
        ):
            raise ValueError(
                "known_dynamics needs a table, or a simulator with an exact linear model"
            )
        needs_tables = bool(self.per_step) or self.policy_class == "log-linear"
        planner = self._planner(world, prefer_ridge=tuned or paper or needs_tables)
        searched, neural = isinstance(planner, PolicySearch), self.reward != "linear"
        method = self.method or (
            "adaptive" if searched or neural or planner == "landmarks" else "regime"
        )
        episodes = EPISODES if self.episodes is None else self.episodes
        if self.episodes is None and searched:
            episodes = min(
                episodes_within(SEARCH_BUDGET, world.horizon), planner.steps // world.horizon // 8
            )
        elif self.episodes is None and (planner == "landmarks" or not world.traced):
            budget = LANDMARK_BUDGET if planner == "landmarks" else PYTHON_BUDGET
            episodes = episodes_within(budget, world.horizon)
        # Whether Algorithm 2 applies depends on the model too, so None leaves that open.
        second = paper and method == "regime" and not self.known_dynamics
        rewarded = self.replace(method=method).feedback.rewarded
        if not rewarded and not isinstance(world, MDP):
            raise ValueError("action comparisons need a finite MDP, and this world is not one")
        checks.weight_count((world.horizon if self.per_step and rewarded else 1, world.dimension))
        if neural and (paper or needs_tables or not rewarded):
            raise ValueError(
                'a neural reward takes no rule="paper", log-linear class, action comparisons or '
                "reward for each step"
            )
        return self.checked().replace(
            reward=self._network(world, planner) if neural else "linear",
            method=method,
            planner=planner,
            episodes=(0 if self.known_dynamics else episodes) if world.live else None,
            per_step=bool(self.per_step) and rewarded,
            policy_class=self.policy_class or (None if second else "all"),
        )

    def _planner(self, world: Any, prefer_ridge: bool) -> Any:
        if not world.live and (self.explorer is not None or self.episodes is not None):
            raise ValueError("logs are not explored, so they take no episodes and no explorer")
        if not world.live and isinstance(self.planner, Planner):
            raise ValueError("logs need a pessimistic model, which only the built-in planners give")
        given = self.planner
        if given is None and self.reward != "linear" and world.continuous and world.linear:
            given = "landmarks"
        modelled = self.explorer is not None or self.known_dynamics
        planner = planner_for(world, given, prefer_ridge, modelled)
        if isinstance(planner, PolicySearch):
            if self.known_dynamics:
                raise ValueError("policy search uses no model, so it takes no known_dynamics")
            heat = checks.floats("temperature", self.temperature)
            checks.require("temperature", heat, lambda x: x == 0, "policy search takes only 0")
        return planner

    def _network(self, world: Any, planner: Any) -> NeuralReward:
        if world.continuous and (planner == "ridge" or self.known_dynamics):
            raise ValueError(
                "a linear model of continuous states plans only for linear rewards: use "
                'planner="landmarks" or "search"'
            )
        if getattr(world, "outcome_table", None) is not None or getattr(world, "by_outcome", False):
            raise ValueError(
                "this world's features depend on each step's outcome, and its model knows only "
                "their means, which a network cannot take. Give features of the state and action"
            )
        reward = self.reward if isinstance(self.reward, NeuralReward) else NeuralReward()
        members = reward.ensemble or (MEMBERS if self.method == "disagreement" else 1)
        return dataclasses.replace(reward, ensemble=members)

    def stage(self, kind: type[Stage]) -> Stage:
        """The settings that one stage reads, from a settled config."""
        fields = dataclasses.fields(kind)  # type: ignore[arg-type]
        return kind(**{field.name: getattr(self, field.name) for field in fields})

    @property
    def feedback(self) -> Feedback:
        return _method(self.method).feedback or Pairs()


def _method(method: Any) -> Method:
    if isinstance(method, str):
        return METHODS[method]
    return method if isinstance(method, Method) else Method(method)


# A stage is given only its own record, so sweeps can share it between cells that agree in that.


@record
class Exploring:
    episodes: int = static()
    known_dynamics: bool = static()
    rule: str = static()
    explorer: Callable[..., Any] | None = static()
    planner: Any = static()
    bonus: Any
    exploration_ridge: Any


@record
class Constrained:
    """What both asking and fitting read: the policy class, the planner and the reward model."""

    known_dynamics: bool = static()
    rule: str = static()
    policy_class: str | None = static()
    feedback: Feedback = static()
    planner: Any = static()
    reward: Any = static()
    radius: Any
    policy_radius: Any
    planning_bonus: Any

    @property
    def traced(self) -> bool:
        """Whether the stage can be compiled. The user's own optimiser is plain Python."""
        return getattr(self.planner, "optimiser", None) is None


@record
class Asking(Constrained):
    method: str | Chooser | Method = static()
    labels: int = static()
    rounds: int | None = static()
    pool: int | None = static()
    per_step: bool = static()
    design_ridge: Any
    options: dict[str, ArrayLike]

    @property
    def chooser(self) -> Method:
        return _method(self.method)

    @property
    def nested(self) -> bool:
        """Whether a smaller label budget asks a prefix of the same questions."""
        return self.chooser.nested and self.chooser.single_round

    @property
    def schedule(self) -> tuple[int, int]:
        """The labelling rounds, and the pairs in each. The last round may use only some."""
        if self.chooser.single_round:
            return 1, self.labels
        size = self.chooser.round_size
        if self.rounds is not None or size is None:
            size = -(-self.labels // (self.rounds or self.chooser.rounds))
        size = min(size, self.labels)
        return -(-self.labels // size), size


@record
class Fitting(Constrained):
    ridge: Any
    temperature: Any
