"""A reward fit as people read it: named weights with intervals, and warnings in plain words."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float, Int

from regime_jax.reward import Fit, fit_reward
from regime_jax.study.accuracy import held_out_accuracy

# With fewer pairs than this, an accuracy says nothing.
LEAST_PAIRS = 5


@dataclasses.dataclass(frozen=True)
class Weights:
    """Named weights. `intervals` are 95% ones, with no end where a weight is separated.

    `held_out_accuracy` leaves out ties, and is NaN if there are too few labels.
    """

    features: list[str]
    theta: Float[np.ndarray, "d"]
    standard_errors: Float[np.ndarray, "d"]
    intervals: Float[np.ndarray, "d 2"]
    labels_used: int
    held_out_accuracy: float
    converged: bool
    rank: int
    separated: list[str]
    unidentified: list[str]
    notes: list[str]


def weigh(
    names: Sequence[str],
    differences: Float[np.ndarray, "n d"],
    labels: Float[np.ndarray, "n"],
    *,
    pairs: Int[np.ndarray, "n"],
    counts: Float[np.ndarray, "n"],
    ridge: float | None = None,
    fit: Fit | None = None,
) -> Weights:
    """Fit the labels in float64, unless their `fit` is given, and describe it.

    Each row stands for `counts` labels, and none is a skip. Rows with the same number in `pairs`
    are held out together, or the accuracy would be flattered.
    """
    if fit is None:
        with jax.enable_x64():
            rows = np.asarray(differences, float), np.asarray(labels, float)
            fit = jax.device_get(fit_reward(*rows, weights=counts, ridge=ridge))
    theta, errors, penalty = (
        np.asarray(x, float) for x in (fit.theta, fit.standard_errors, fit.ridge)
    )
    accuracy = np.nan
    if len(np.unique(pairs)) + np.maximum(counts - 1, 0).sum() >= LEAST_PAIRS and fit.converged:
        accuracy = held_out_accuracy(differences, labels, counts, pairs, theta, penalty)
    return Weights(
        features=list(names),
        theta=theta,
        standard_errors=errors,
        intervals=np.asarray(fit.intervals, float).reshape(-1, 2),
        labels_used=round(counts.sum()),
        held_out_accuracy=accuracy,
        converged=bool(fit.converged),
        rank=int(fit.rank),
        separated=list(itertools.compress(names, fit.separated.tolist())),
        unidentified=list(itertools.compress(names, fit.unidentified.tolist())),
        notes=_notes(fit, np.array(names), differences[counts > 0]),
    )


def _notes(fit: Fit, names: np.ndarray, differences: Float[np.ndarray, "n d"]) -> list[str]:
    if not len(differences):
        return ["Nothing was learned: there is no label yet, or every pair was skipped."]
    if fit.rank == 0:
        return ["Nothing was learned: the two sides of every labelled pair have the same features."]
    notes = []
    if not np.any(fit.theta):
        notes.append("Nothing was learned: the labels favour neither side, so every weight is 0.")
    if not fit.converged:
        notes.append("The fit did not converge, so do not rely on these weights.")
    if np.any(fit.separated):
        notes.append(
            f"Separated: {', '.join(names[np.asarray(fit.separated)])}. No label goes against the "
            "direction of these weights, so the labels cannot say how large they are."
        )
    constant = ~differences.any(axis=0)
    if constant.any():
        notes.append(
            f"Not identifiable: {', '.join(names[constant])}. No labelled pair differs in them, so "
            "the labels say nothing about their weights."
        )
    tangled = np.asarray(fit.unidentified) & ~constant
    if tangled.any():
        rows = differences[:, tangled]
        # Indicators of one thing among several, in episodes of one length, always do this.
        level = fit.rank == np.sum(~constant) - 1 and np.allclose(rows.sum(1), 0, atol=1e-4)
        reason = (
            "Their sum is the same on both sides of every labelled pair, so the gaps between their "
            "weights are learned but their common level is not."
            if level
            else "They move together in every labelled pair, so only combinations of their weights "
            "are learned."
        )
        notes.append(f"Not identifiable: {', '.join(names[tangled])}. {reason}")
    return notes
