"""The settings of a run."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxtyping import ArrayLike

from regime_jax._core import checks
from regime_jax._core.tracing import record, static
from regime_jax.design.methods import METHODS
from regime_jax.design.regime import MAX_PAIRS
from regime_jax.exploration.explorer import MAX_EPISODES, RULES
from regime_jax.feedback.teachers import Teacher
from regime_jax.interfaces import Chooser, Method

ACTION_METHOD = "regime-action"
METHOD_NAMES = (*METHODS, ACTION_METHOD)
POLICY_CLASSES = ("all", "log-linear")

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
        method: a name, a function `(key, knowledge, pairs) -> Design | Pool`, or a `Method`.
        labels: N, the total over all rounds and steps.
        episodes: K, the episodes of reward-free exploration.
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
        teacher: the simulated labeller.
        options: real-valued settings that belong to one method.
    """

    method: str | Chooser | Method = static(default="regime")
    labels: int = static(default=200)
    episodes: int = static(default=2000)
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
    teacher: Teacher = dataclasses.field(default_factory=Teacher)
    options: dict[str, ArrayLike] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        # JAX rebuilds a pytree around gradients and placeholders, so leaves wait for `checked`.
        if not isinstance(self.method, Method) and not callable(self.method):
            checks.choice("method", self.method, METHOD_NAMES)
        checks.choice("rule", self.rule, RULES)
        checks.count("labels", self.labels, most=MAX_PAIRS)
        checks.count(
            "episodes", self.episodes, least=0 if self.known_dynamics else 1, most=MAX_EPISODES
        )
        for name, least in (("rounds", 1), ("pool", 2)):
            if getattr(self, name) is not None:
                checks.count(name, getattr(self, name), least=least, most=MAX_PAIRS)
        if self.known_dynamics not in (True, False) or self.per_step not in (True, False, None):
            raise ValueError("known_dynamics and per_step must be true or false")
        if self.explorer is not None and not callable(self.explorer):
            raise ValueError(f"explorer must be a function, not {self.explorer!r}")
        if self.policy_class is not None:
            checks.choice("policy_class", self.policy_class, POLICY_CLASSES)
        if self.policy_class == "log-linear" and self.method != "regime":
            raise ValueError('policy_class="log-linear" works only with method="regime"')

    @classmethod
    def paper(cls, **settings: Any) -> "Config":
        """The algorithms as printed, with the theorems' constants. They explore almost nothing.

        That is Algorithm 2 in the log-linear class on a linear MDP with unknown dynamics, and
        Algorithm 1 otherwise. B is 1 unless `radius` is given. Any setting can be overridden.
        """
        printed: dict[str, Any] = {"rule": "paper", "per_step": True, "ridge": 0.0, "radius": 1.0}
        return cls(**(printed | settings))

    def replace(self, **settings: Any) -> "Config":
        return dataclasses.replace(self, **settings)

    def checked(self) -> "Config":
        """The same settings, with every leaf checked and made a float array."""
        if not isinstance(self.teacher, Teacher):
            raise ValueError(f"teacher must be a Teacher, not {type(self.teacher).__name__}")
        leaves = {
            name: checks.scalar(name, getattr(self, name), positive=positive)
            for name, positive in REAL_SETTINGS.items()
            if getattr(self, name) is not None
        }
        if isinstance(self.method, str):
            known = {name for method in METHODS.values() for name, _ in method.options}
            for name in self.options:
                checks.choice("option", name, sorted(known))
        options = {name: checks.finite(name, value) for name, value in self.options.items()}
        return self.replace(**leaves, teacher=self.teacher.checked(), options=options)

    @property
    def chooser(self) -> Method:
        if isinstance(self.method, str):
            return METHODS[self.method]
        return self.method if isinstance(self.method, Method) else Method(self.method)

    @property
    def nested(self) -> bool:
        """Whether a smaller label budget asks a prefix of the same questions."""
        return self.method == ACTION_METHOD or (self.chooser.nested and self.chooser.single_round)

    @property
    def schedule(self) -> tuple[int, int]:
        """The labelling rounds, and the pairs in each. The last round may use only some."""
        if self.method == ACTION_METHOD or self.chooser.single_round:
            return 1, self.labels
        size = self.chooser.round_size
        if self.rounds is not None or size is None:
            size = -(-self.labels // (self.rounds or self.chooser.rounds))
        size = min(size, self.labels)
        return -(-self.labels // size), size
