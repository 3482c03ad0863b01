"""What a study needs of the place that its episodes come from."""

from pathlib import Path
from typing import Any, Protocol

from jaxtyping import PRNGKeyArray

from regime_jax.interfaces import Queries
from regime_jax.pipeline.learner import Learner
from regime_jax.pipeline.state import State
from regime_jax.study.store import Pair

POLICY = "policy.npz"


class Source(Protocol):
    """`settings` go into the manifest, and with the files of `store` they bring the source back."""

    settings: dict[str, Any]
    world: Any

    def store(self, folder: Path) -> None: ...

    def ask(
        self, key: PRNGKeyArray, learner: Learner, state: State, count: int
    ) -> tuple[State, Queries]:
        """The learner's next round."""
        return learner.ask(key, state, count)

    def shown(self, queries: Queries) -> list[Pair]:
        """What is kept of each question, and what labellers see of it."""
