"""`Learner`: the one labelling loop. The reward reaches it only as the labels that it is told."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from regime_jax._core import checks
from regime_jax._core.padding import room_for
from regime_jax._core.tracing import public
from regime_jax.design.regime import MAX_PAIRS
from regime_jax.exploration.explorer import MAX_EPISODES
from regime_jax.interfaces import Queries, World
from regime_jax.mdp.rollouts import checked_world
from regime_jax.pipeline.config import Asking, Config, Exploring, Fitting
from regime_jax.pipeline.dynamics import Dynamics, explore_further, learn_dynamics
from regime_jax.pipeline.outcome import Outcome, conclude
from regime_jax.pipeline.rounds import first_state, next_round
from regime_jax.pipeline.state import State, belief
from regime_jax.reward import Posterior, arguments


class Learner:
    """Explores a world, asks which of two episodes is better, and learns a policy from answers.

    Its methods are pure functions of a `State`. On a world that can be traced they work under
    `jit`, `vmap` and `lax.scan`.
    """

    @public
    def __init__(self, mdp: World, config: Config | None = None) -> None:
        if not isinstance(config, Config | None):
            raise ValueError(f"config must be a Config, not {type(config).__name__}")
        self.world = checked_world(mdp)
        self.config = (config or Config()).settled(self.world)
        self.asking = self.config.stage(Asking)

    def init(self, key: PRNGKeyArray) -> State:
        """Explore without rewards, and make room for `config.labels` questions."""
        return self._init(checks.key(key), self.world)

    @public
    def _init(self, key: PRNGKeyArray, world: World) -> State:
        # The world is an argument so that it sets the precision.
        return self.start(key, explore_stage(key, world, self.config.stage(Exploring)))

    def start(self, key: PRNGKeyArray, dynamics: Dynamics) -> State:
        """`init` after an exploration, which several learners can then share."""
        return first_state(jax.random.fold_in(key, 1), self.world, dynamics, self.asking)

    @public
    def ask(
        self, key: PRNGKeyArray, state: State, pairs: int | None = None
    ) -> tuple[State, Queries]:
        """Choose a round of questions, given the answers so far and the questions still open.

        Each round draws from its own part of `key`, so one key serves them all. `pairs` is by
        default the method's. Under `jit` the total must stay within `config.labels`.
        """
        state = self._own(state)
        asked = state.answers.asked
        pairs = self.asking.schedule[1] if pairs is None else pairs
        pairs = checks.count("pairs", pairs, most=MAX_PAIRS)
        concrete = not checks.is_traced(asked)
        if concrete and int(asked) + pairs > state.answers.room:
            room = room_for(int(asked) + pairs)
            state = dataclasses.replace(state, answers=state.answers.resized(room))
        opening = concrete and self.asking.schedule[0] == 1 and int(asked) == 0
        return self.ask_round(checks.key(key), state, pairs, opening)

    def ask_round(
        self, key: PRNGKeyArray, state: State, pairs: int, opening: bool
    ) -> tuple[State, Queries]:
        """`ask` with no checks. An `opening` round follows no question, and so compiles no fit."""
        return next_round(key, self.world, state, self.asking, pairs, opening)

    @public
    def tell(self, state: State, queries: Queries, labels: Float[ArrayLike, "N"]) -> State:
        """Record answers to any questions that were asked, in any order.

        A label is 1 if the second side is better, 0 if the first, 0.5 for a tie and NaN for no
        answer. It replaces the question's earlier one. Rows that repeat a question all count, as
        several labellers' answers do.
        """
        if not isinstance(queries, Queries) or queries.ids is None:
            raise ValueError("queries must be a result of ask, or some rows of one")
        answers = _checked(state).answers
        differences = checks.floats("differences", queries.differences)
        labels = arguments.labels(labels, np.shape(queries.ids))
        ids = jnp.ravel(queries.ids)
        rows = ids, differences.reshape(len(ids), *answers.differences.shape[1:])
        if not checks.is_traced((answers, rows)) and not answers.knows(*rows):
            raise ValueError(
                "these queries were not asked in this state: pass the state that ask returned with "
                "them, or a later one"
            )
        return dataclasses.replace(state, answers=answers.with_labels(*rows, labels.ravel()))

    @public
    def result(self, key: PRNGKeyArray, state: State) -> Outcome:
        """Fit the answers and plan. Where the model is an approximation, try the plan for real."""
        return conclude(checks.key(key), self.world, self._own(state), self.config.stage(Fitting))

    @public
    def explore(self, key: PRNGKeyArray, state: State, episodes: int) -> State:
        """Explore for more episodes, between rounds."""
        count = checks.count("episodes", episodes, most=MAX_EPISODES)
        dynamics = explore_further(checks.key(key), self.world, _checked(state).dynamics, count)
        return dataclasses.replace(state, dynamics=dynamics)

    @public
    def posterior(self, state: State) -> Posterior:
        """The belief about the reward, given the answers so far."""
        return belief(_checked(state))

    def _own(self, state: State) -> State:
        """The state with the functions of a neural reward, which a saved one lacks."""
        network, reward = _checked(state).network, self.config.reward
        if (network is None) != (reward == "linear"):
            raise ValueError("this state was made by a learner with another kind of reward")
        return dataclasses.replace(state, network=network and network.using(reward))


def _checked(state: State) -> State:
    if not isinstance(state, State):
        raise ValueError(f"state must be a result of init, ask or tell, not {type(state).__name__}")
    return state


def explore_stage(key: PRNGKeyArray, world: World, settings: Exploring) -> Dynamics:
    return learn_dynamics(jax.random.fold_in(key, 0), world, settings)
