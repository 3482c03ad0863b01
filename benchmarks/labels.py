"""How many simulated labels each method needs. It prints the tables of docs/methods.md.

Run `python -m benchmarks.labels`.
"""

import argparse
from pathlib import Path

import pandas as pd

from benchmarks import labels_report as report
from benchmarks.labels_runs import LEARNED, PLAIN_POOL, STANDARD, TASKS, TEACHERS, rows

# The fewest and most labels of each curve.
RANGES = {
    "adaptive": (16, 512),
    "regime-pool": (32, 512),
    "mutual-information": (16, 512),
    "dps": (16, 1024),
    "regime": (16, 2048),
    "rpo-explore": (16, 2048),
    "random-reward": (16, 2048),
    "uniform": (16, 2048),
    PLAIN_POOL: (16, 1024),
}
# This curve must go further to meet its last target.
LONGER = {("gridworld", "regime-pool"): (32, 1024)}
SINGLE_ROUND = ("regime", "rpo-explore", "random-reward", "uniform")
BASELINES = ("mutual-information", "dps", PLAIN_POOL, *SINGLE_ROUND)
# Imperfect teachers and learned dynamics are run at one budget, with the strongest methods.
CONDITION_LABELS = 128
CONDITION_METHODS = ("adaptive", "mutual-information", "dps", "regime")
# More rounds and more rollouts, on the tasks where `adaptive` is only level with its best rival.
LEVEL_TASKS = ("random_linear", "garnet")
EFFORTS = ("adaptive, 32 rounds", "adaptive, pool of 4,096", "regime-pool, pool of 8,192")


def doublings(fewest: int, most: int) -> tuple[int, ...]:
    return tuple(fewest << times for times in range((most // fewest).bit_length()))


def label_costs(seeds: int, figure: Path | None) -> list[pd.DataFrame]:
    found = pd.concat(
        rows(STANDARD, task, method, doublings(*LONGER.get((task, method), span)), seeds)
        for task in TASKS
        for method, span in RANGES.items()
    )
    if figure is not None:
        report.draw(found, figure)
    ratios = {
        "adaptive / best baseline": report.ratios(found, "adaptive", BASELINES),
        "adaptive / best with no tuned pool": report.ratios(found, "adaptive", BASELINES[1:]),
        "adaptive / uniform": report.ratios(found, "adaptive", BASELINES, "uniform"),
        "regime-pool / best single round": report.ratios(found, "regime-pool", SINGLE_ROUND),
    }
    return [
        pd.DataFrame(ratios).T.rename_axis("ratio of labels"),
        report.cost_table(found, BASELINES),
        report.stopping_table(found[found["method"] == "adaptive"]),
    ]


def other_conditions(seeds: int) -> pd.DataFrame:
    found = pd.concat(
        rows(condition, task, method, (CONDITION_LABELS,), seeds)
        for condition in (*TEACHERS, LEARNED)
        for task in TASKS
        for method in CONDITION_METHODS
    )
    return report.condition_table(found)


def more_effort(seeds: int) -> pd.DataFrame:
    found = pd.concat(
        rows(STANDARD, task, method, (CONDITION_LABELS,), seeds)
        for task in LEVEL_TASKS
        for method in ("adaptive", "regime-pool", *EFFORTS)
    )
    return report.effort_table(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=256, help="for the curves")
    parser.add_argument("--condition-seeds", type=int, default=128, help="for the teachers")
    parser.add_argument("--figure", type=Path, help="draw the curves in this PNG or PDF")
    given = parser.parse_args()
    for table in label_costs(given.seeds, given.figure):
        print(report.markdown(table), end="\n\n", flush=True)
    print(report.markdown(more_effort(given.seeds)), end="\n\n", flush=True)
    print(report.markdown(other_conditions(given.condition_seeds)))


if __name__ == "__main__":
    main()
