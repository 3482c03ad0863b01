"""The questions that a learner has asked, and what it has been told, in arrays with spare room."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from regime_jax._core.batching import when
from regime_jax._core.factor import inverse_root
from regime_jax._core.tracing import kernel, record
from regime_jax.reward import Posterior
from regime_jax.reward.likelihood import gram, upset_probability
from regime_jax.reward.neural import Sides


@record
class Answers:
    """Row n is question n.

    Attributes:
        labels: the mean of a question's answers, or NaN if it has none.
        counts: how many answers that is the mean of.
        pending: it has been asked, and neither answered nor skipped.
        steps: the steps that were run for it alone.
        asked: the number of questions.
        sound: false once a traced call has asked beyond the room, or told of an unknown question.
        sides: what a neural reward sees of the questions.
    """

    differences: Float[Array, "room *H d"]
    labels: Float[Array, "room"]
    counts: Float[Array, "room"]
    pending: Bool[Array, "room"]
    steps: Int[Array, "room"]
    asked: Int[Array, ""]
    sound: Bool[Array, ""]
    sides: Sides | None = None

    @staticmethod
    def empty(room: int, shape: tuple[int, ...]) -> "Answers":
        return Answers(
            jnp.zeros((room, *shape)),
            jnp.full(room, jnp.nan, float),
            jnp.zeros(room),
            jnp.zeros(room, bool),
            jnp.zeros(room, jnp.int32),
            jnp.zeros((), jnp.int32),
            jnp.ones((), bool),
        )

    @property
    def room(self) -> int:
        return len(self.labels)

    @kernel("room")
    def resized(self, room: int) -> "Answers":
        """The first `room` rows, padded with empty ones."""
        sides = jax.tree.map(lambda x: jnp.zeros((room, *x.shape[1:]), x.dtype), self.sides)
        resized = jax.tree.map(
            lambda blank, rows: blank.at[: len(rows)].set(rows[:room]) if rows.ndim else rows,
            dataclasses.replace(Answers.empty(room, self.differences.shape[1:]), sides=sides),
            self,
        )
        return dataclasses.replace(resized, asked=jnp.minimum(self.asked, room))

    @property
    def rows(self) -> Float[Array, "room *H d"]:
        """The differences in the features that the reward is linear in."""
        return self.differences if self.sides is None else self.sides.differences

    @kernel()
    def with_questions(
        self,
        differences: Float[Array, "N *H d"],
        steps: Int[Array, "N"],
        sides: Sides | None = None,
    ) -> tuple["Answers", Int[Array, "N"]]:
        """Add pending questions, and give their ids."""
        chex.assert_shape(differences, (len(steps), *self.differences.shape[1:]))
        ids = self.asked + jnp.arange(len(steps), dtype=jnp.int32)
        added = dataclasses.replace(
            self,
            differences=self.differences.at[ids].set(differences, mode="drop"),
            pending=self.pending.at[ids].set(True, mode="drop"),
            steps=self.steps.at[ids].set(steps.astype(jnp.int32), mode="drop"),
            asked=self.asked + len(ids),
            sound=self.sound & (self.asked + len(ids) <= self.room),
            sides=jax.tree.map(
                lambda old, new: old.at[ids].set(new, mode="drop"), self.sides, sides
            ),
        )
        return added, ids

    @kernel()
    def knows(self, ids: Int[Array, "N"], differences: Float[Array, "N *H d"]) -> Bool[Array, ""]:
        """Whether these are questions that were asked, with their sides in the same order."""
        same = jnp.isclose(self.differences[ids], differences, atol=0, equal_nan=True)
        return same.all() & ((ids >= 0) & (ids < self.asked)).all()

    @kernel()
    def with_labels(
        self, ids: Int[Array, "N"], differences: Float[Array, "N *H d"], labels: Float[Array, "N"]
    ) -> "Answers":
        """Replace these questions' answers. NaN replaces nothing. A repeated id counts twice."""
        chex.assert_equal_shape([ids, labels])
        given = ~jnp.isnan(labels)
        counts = jnp.zeros_like(self.counts).at[ids].add(given.astype(labels.dtype))
        sums = jnp.zeros_like(self.labels).at[ids].add(jnp.where(given, labels, 0))
        return dataclasses.replace(
            self,
            labels=jnp.where(counts > 0, sums / jnp.maximum(counts, 1), self.labels),
            counts=jnp.where(counts > 0, counts, self.counts),
            pending=self.pending.at[ids].set(False),
            sound=self.sound & self.knows(ids, differences),
        )

    @kernel()
    def anticipated(self, known: Posterior) -> Posterior:
        """The belief narrowed by what pending questions will tell, so it is not asked again."""

        def narrowed() -> Array:
            rows = self.rows.reshape(self.room, -1)
            upset = upset_probability(rows @ known.theta.ravel())
            information = gram(rows @ known.factor, self.pending * upset * (1 - upset))
            return known.factor @ inverse_root(information, jnp.ones(len(information)))

        return dataclasses.replace(known, factor=when(self.pending.any(), narrowed, known.factor))
