"""Times rlberry's LSVIUCBAgent with its kernel under numba. Run it in rlberry's own environment."""

import json
import sys
import time

import numba
import numpy as np
from rlberry.envs.finite_mdp import FiniteMDP
from rlberry_scool.agents.features import FeatureMap
from rlberry_scool.agents.linear import lsvi_ucb

from benchmarks.numpy_peer import random_linear


def main(states: int, actions: int, dimension: int, horizon: int, episodes: int) -> None:
    mdp = random_linear(states, actions, dimension, horizon)
    features = mdp.features.astype(float)
    table = features @ mdp.measures

    class Features(FeatureMap):
        shape = (dimension,)

        def __init__(self, environment: FiniteMDP) -> None:
            pass

        def map(self, observation: int, action: int) -> np.ndarray:
            return features[observation, action]

    lsvi_ucb.run_lsvi = numba.njit(lsvi_ucb.run_lsvi)
    environment = FiniteMDP(features[..., 0], table / table.sum(-1, keepdims=True))
    times = []
    for budget in (2, episodes, episodes):
        agent = lsvi_ucb.LSVIUCBAgent(environment, horizon, Features, gamma=1.0)
        agent.set_writer(None)
        start = time.perf_counter()
        agent.fit(budget)
        times.append(time.perf_counter() - start)
    print(json.dumps({"seconds": min(times[1:]), "steps": agent.total_time_steps}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
