"""What a study needs of the place that its trajectories come from."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from regime_jax._core.tracing import kernel
from regime_jax.design.adaptive import adaptive
from regime_jax.interfaces import Knowledge, Pool
from regime_jax.io.storage import save
from regime_jax.mdp.finite import MDP
from regime_jax.mdp.policies import Policy, uniform_policy
from regime_jax.planning.exact import value
from regime_jax.reward import Posterior
from regime_jax.study.store import Pair

MODEL = "rounds/model.npz"
POLICY = "policy.npz"
ROLLOUTS = (256, 2_048)

feature_scale = kernel()(MDP.feature_scale)


class Source(Protocol):
    """`settings` go into the manifest, and with the files of `store` they bring the source back."""

    settings: dict[str, Any]

    @property
    def options(self) -> MDP | Float[np.ndarray, "M d"]:
        """What the final choice is made among: a model's policies, or recorded features."""

    def scale(self) -> Float[ArrayLike, "d"]:
        """Each feature's natural unit."""

    def choose(self, key: PRNGKeyArray, belief: Posterior, count: int) -> list[Pair]: ...

    def store(self, folder: Path) -> None: ...

    def conclude(self, folder: Path, theta: Float[np.ndarray, "d"]) -> tuple[Path, float]:
        """Save the best choice under `theta`. Returns its file, and its gain over a random one."""


@runtime_checkable
class Acting(Protocol):
    """A source with an environment, in which a policy can act."""

    def best_action(self, policy: Policy) -> Callable[[Any, int], int]:
        """The policy as a function of an observation and a step."""


def candidates(key: PRNGKeyArray, model: MDP, belief: Posterior, pairs: int) -> Pool:
    """A study's rounds are larger than a simulation's, and need more rollouts to choose among."""
    rollouts = int(np.clip(4 * pairs, *ROLLOUTS))
    return adaptive(key, Knowledge(model, belief, pool=rollouts), pairs)


def save_policy(
    folder: Path, model: MDP, theta: Float[np.ndarray, "d"], policy: Policy
) -> tuple[Path, float]:
    save(folder / POLICY, policy)
    return folder / POLICY, float(_gain(model, theta, policy))


@kernel()
def _gain(model: MDP, theta: Float[ArrayLike, "d"], policy: Policy) -> Float[Array, ""]:
    return value(model, theta, policy) - value(model, theta, uniform_policy(model))
