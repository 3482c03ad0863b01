"""A reward fit as people read it: named weights with intervals, and warnings in plain words."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float, Int

from regime_jax.reward import Fit, fit_reward

FOLDS = 5
LEAST_ROOM = 256
NORMAL_975 = 1.959964


@dataclasses.dataclass(frozen=True)
class Weights:
    """`intervals` are 95% ones. `held_out_accuracy` leaves out ties, and is NaN if it must."""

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


def padded(rows: np.ndarray, fill: float) -> np.ndarray:
    """Room for a round number of rows, so that a few more labels need no new compilation."""
    room = max(LEAST_ROOM, 2 ** len(rows).bit_length())
    return np.concatenate([rows, np.full((room - len(rows), *rows.shape[1:]), fill, float)])


def weigh(
    names: Sequence[str],
    differences: Float[np.ndarray, "n d"],
    labels: Float[np.ndarray, "n"],
    *,
    pairs: Int[np.ndarray, "n"],
    counts: Float[np.ndarray, "n"],
    ridge: float | None = None,
    scale: Float[np.ndarray, "d"] | None = None,
    fit: Fit | None = None,
) -> Weights:
    """Rows with the same number in `pairs` are held out together, or accuracy would be flattered.

    `pairs` counts from 0, each row stands for `counts` labels, and no label is a skip. `fit` is
    that of all the rows, if it has been made already.
    """
    rows = padded(differences, 0), padded(labels, np.nan)

    def fit_rows(weights: np.ndarray) -> Fit:
        # On the host, so that reading the result compiles nothing more.
        return jax.device_get(
            fit_reward(*rows, weights=padded(weights, 0), ridge=ridge, scale=scale)
        )

    fit = fit or fit_rows(counts)
    theta, errors = np.asarray(fit.theta, float), np.asarray(fit.standard_errors, float)

    accuracy, decisive = np.nan, counts * (labels != 0.5)
    if len(np.unique(pairs)) >= FOLDS and decisive.any():
        folds = np.random.default_rng(0).permutation(pairs.max() + 1)[pairs] % FOLDS
        thetas = np.array([fit_rows(counts * (folds != fold)).theta for fold in range(FOLDS)])
        margins = np.sum(differences * thetas[folds], axis=1)
        # A margin of 0 is a coin toss, and earns half.
        accuracy = np.average((1 + np.sign(margins * (labels - 0.5))) / 2, weights=decisive)

    return Weights(
        features=list(names),
        theta=theta,
        standard_errors=errors,
        intervals=theta[:, None] + NORMAL_975 * errors[:, None] * np.array([-1, 1]),
        labels_used=round(counts.sum()),
        held_out_accuracy=float(accuracy),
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
