"""The kinds of question, and simulated answers to them."""

from regime_jax.feedback import actions, teachers

__all__ = ["actions", "teachers"]
