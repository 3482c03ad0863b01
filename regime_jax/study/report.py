"""What a study has learned, and the policy that follows from it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from regime_jax.io.storage import load
from regime_jax.pipeline.stopping import remaining_value
from regime_jax.study.agreement import Agreement, agreement
from regime_jax.study.labels import comparisons
from regime_jax.study.rounds import belief, restore
from regime_jax.study.source import POLICY, Acting
from regime_jax.study.store import Folder, open_study
from regime_jax.study.weights import Weights, weigh


@dataclasses.dataclass(frozen=True)
class Report(Weights):
    """Values are returns under the fitted reward, so one unit is one of log odds.

    Attributes:
        value_gained: by the saved choice, over random actions or a random recorded trajectory.
        remaining_value: what knowing the reward exactly is expected to add to that.
        remaining_value_upper: its 90% upper bound.
        saved: the policy's file, or a pool's ranking. None if nothing was learned.
    """

    agreement: Agreement
    value_gained: float
    remaining_value: float
    remaining_value_upper: float
    saved: str | None


def fit(folder: Folder) -> Report:
    """Fit the answers that count with `fit_reward`'s defaults, and save the policy."""
    study, known = open_study(folder), comparisons(folder)
    pairs = np.unique(known.ids, return_inverse=True)[1]
    weights = weigh(
        study.feature_names,
        known.differences,
        known.labels,
        pairs=pairs,
        counts=np.ones(len(pairs)),
        ridge=None,
    )
    source = restore(study)
    key = jax.random.key(study.seed)
    remaining = remaining_value(key, source.options, belief(source, known))
    saved, gain = source.conclude(study.folder, weights.theta) if weights.theta.any() else (None, 0)
    return Report(
        **vars(weights),
        agreement=agreement(pairs, known.labels),
        value_gained=gain,
        remaining_value=float(remaining.expected),
        remaining_value_upper=float(remaining.upper),
        saved=str(saved) if saved else None,
    )


def load_policy(folder: Folder) -> Callable[[Any, int], int]:
    """The last fit's policy, as `policy(observation, step) -> action`, with steps counted from 0.

    For your own environment this imports its module and the feature function.
    """
    study = open_study(folder)
    source = restore(study)
    if not isinstance(source, Acting):
        raise ValueError(f"{study.folder} has no environment, so its result is ranking.csv")
    if not (study.folder / POLICY).exists():
        raise ValueError(f"{study.folder} has no policy yet: import answers, and then fit")
    best, horizon = source.best_action(load(study.folder / POLICY)), study.source["horizon"]

    def policy(observation: Any, step: int) -> int:
        if not 0 <= step < horizon:
            raise ValueError(f"step is {step}, but the policy plans steps 0 to {horizon - 1}")
        return best(observation, step)

    return policy
