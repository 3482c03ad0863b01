"""The printed algorithms in plain float64 NumPy, sharing no code with the package.

Steps count from 0 here, so the paper's ceiling H − h + 1 is `horizon - step`.
"""

import itertools

import numpy as np


def optimistic_q(features, states, actions, horizon, bonus, ridge):
    """Algorithm 4's backward pass after the given episodes: Q [H,S,A]."""
    values = np.zeros(len(features))
    tables = []
    for step in reversed(range(horizon)):
        taken = features[states[:, step], actions[:, step]]
        inverse = np.linalg.inv(taken.T @ taken + ridge * np.eye(features.shape[-1]))
        ceiling = horizon - step
        b = np.minimum(bonus * np.sqrt(np.sum(features @ inverse * features, -1)), ceiling)
        w = inverse @ (taken.T @ values[states[:, step + 1]])
        q = np.clip(np.clip(features @ w + b / horizon, 0, ceiling) + b, 0, ceiling)
        values = q.max(1)
        tables.append(q)
    return np.stack(tables[::-1])


def algorithm_4(generator, features, transitions, initial, horizon, episodes, bonus, ridge):
    states, actions = np.zeros((episodes, horizon + 1), int), np.zeros((episodes, horizon), int)
    for k in range(episodes):
        q = optimistic_q(features, states[:k], actions[:k], horizon, bonus, ridge)
        state = states[k, 0] = generator.choice(len(initial), p=initial)
        for step in range(horizon):
            action = actions[k, step] = q[step, state].argmax()
            state = generator.choice(len(initial), p=transitions[state, action])
            states[k, step + 1] = state
    return states, actions


def algorithm_5(features, states, actions, policy, rewards, bonus, ridge, clip=True):
    """The value of `policy` [H,S,A] under `rewards` [H,S,A], with the bonus as in the proofs."""
    horizon = len(policy)
    values = np.zeros(len(features))
    for step in reversed(range(horizon)):
        taken = features[states[:, step], actions[:, step]]
        inverse = np.linalg.inv(taken.T @ taken + ridge * np.eye(features.shape[-1]))
        ceiling = horizon - step if clip else np.inf
        b = np.minimum(bonus * np.sqrt(np.sum(features @ inverse * features, -1)), 2 * ceiling)
        w = inverse @ (taken.T @ values[states[:, step + 1]])
        q = np.clip(np.clip(features @ w + rewards[step], -ceiling, ceiling) + b, -ceiling, ceiling)
        values = np.sum(policy[step] * q, 1)
    return values[states[:, 0]].mean()


def estimated_features(features, states, actions, policy, bonus, ridge):
    """Algorithm 2's φ̂(π): one run of Algorithm 5 for each of the H·d coordinates."""
    bound = np.linalg.norm(features, axis=-1).max()
    estimate = np.zeros((len(policy), features.shape[-1]))
    for step, column in np.ndindex(estimate.shape):
        rewards = np.zeros(policy.shape)
        rewards[step] = features[..., column] / bound
        value = algorithm_5(features, states, actions, policy, rewards, bonus, ridge)
        estimate[step, column] = bound * value
    return estimate


def occupancies(transitions, initial, policy):
    """The distribution of (s, a) at each step, for transitions [S,A,S] or [H,S,A,S]."""
    tables = np.broadcast_to(transitions, (len(policy), *transitions.shape[-3:]))
    distribution, result = initial, []
    for table, probabilities in zip(tables, policy, strict=True):
        result.append(distribution[:, None] * probabilities)
        distribution = np.einsum("sa,sat->t", result[-1], table)
    return np.stack(result)


def expected_features(transitions, features, initial, policy):
    features = np.broadcast_to(features, (len(policy), *features.shape[-3:]))
    return np.einsum("hsa,hsad->hd", occupancies(transitions, initial, policy), features)


def q_values(transitions, rewards, policy=None):
    """Q [H,S,A] of a policy, or the optimal one."""
    values, tables = np.zeros(len(transitions)), []
    for step in reversed(range(len(rewards))):
        tables.append(rewards[step] + transitions @ values)
        values = tables[-1].max(1) if policy is None else np.sum(policy[step] * tables[-1], 1)
    return np.stack(tables[::-1])


def deterministic_policies(horizon, states, actions):
    for choices in itertools.product(range(actions), repeat=horizon * states):
        yield np.eye(actions)[np.reshape(choices, (horizon, states))]
