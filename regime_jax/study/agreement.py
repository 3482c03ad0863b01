"""How far labellers agree on the pairs that several of them answered."""

import dataclasses
import math

import numpy as np
from jaxtyping import Float, Int


@dataclasses.dataclass(frozen=True)
class Agreement:
    """`rate` is how often two answers to one pair are the same.

    `alpha` is Krippendorff's, for the categories left, right and tie: 0 is chance, 1 is perfect.
    Both are NaN where they are undefined.
    """

    shared_pairs: int
    rate: float
    alpha: float


def agreement(pairs: Int[np.ndarray, "n"], labels: Float[np.ndarray, "n"]) -> Agreement:
    votes = np.zeros((len(pairs), 3))
    np.add.at(votes, (pairs, (2 * labels).astype(int)), 1)
    votes = votes[votes.sum(1) > 1]
    if not len(votes):
        return Agreement(0, math.nan, math.nan)
    total, totals = votes.sum(), votes.sum(0)
    rate = np.sum((votes * (votes - 1)).sum(1) / (votes.sum(1) - 1)) / total
    chance = np.sum(totals * (totals - 1)) / (total * (total - 1))
    alpha = (rate - chance) / (1 - chance) if chance < 1 else math.nan
    return Agreement(len(votes), float(rate), float(alpha))
