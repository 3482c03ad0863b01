"""Small random MDPs as NumPy arrays."""

import numpy as np


def tabular(seed, states=4, actions=3, dimension=3, steps=()):
    """Transitions, features and the initial distribution."""
    generator = np.random.default_rng(seed)
    return (
        generator.dirichlet(np.full(states, 0.5), (*steps, states, actions)),
        generator.normal(size=(*steps, states, actions, dimension)),
        generator.dirichlet(np.ones(states)),
    )


def linear(seed, states=8, actions=3, dimension=4):
    """Features, measures and the initial distribution."""
    generator = np.random.default_rng(seed)
    return (
        generator.dirichlet(np.full(dimension, 0.3), (states, actions)),
        generator.dirichlet(np.full(states, 0.3), dimension),
        generator.dirichlet(np.ones(states)),
    )


def policy(seed, horizon, states, actions):
    return np.random.default_rng(seed).dirichlet(np.ones(actions), (horizon, states))
