"""`regime run`: one whole run with a simulated teacher."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from regime_jax.cli.shared import (
    JsonOption,
    PlannerOption,
    RewardOption,
    print_json,
    progress,
    reuse_compiled_code,
)

if TYPE_CHECKING:
    from regime_jax import Config, Result, Task

SHOWN_WEIGHTS = 16


def run(
    env: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="A built-in task, an .npz file, a Gymnasium id, or your own Gymnasium environment "
            "as module:attribute. Or logs: an .npz, or minari:ID. The simulated teacher follows "
            "its reward.",
        ),
    ] = "gridworld",
    method: Annotated[
        str | None,
        typer.Option(
            help="How comparisons are chosen. By default regime on tables, and otherwise adaptive."
        ),
    ] = None,
    labels: Annotated[int, typer.Option(help="Comparisons to ask for.")] = 200,
    episodes: Annotated[
        int | None,
        typer.Option(help="Episodes of reward-free exploration. By default up to 2,000."),
    ] = None,
    seed: Annotated[int, typer.Option(help="Draws the task and the run.")] = 0,
    horizon: Annotated[int | None, typer.Option(help="Steps in an episode.")] = None,
    known_dynamics: Annotated[
        bool, typer.Option("--known-dynamics", help="Give the learner the true dynamics.")
    ] = False,
    features: Annotated[
        str | None,
        typer.Option(
            help="For Gymnasium, your function of (observation, action), as module:attribute."
        ),
    ] = None,
    planner: PlannerOption = None,
    reward: RewardOption = None,
    score_on: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="For logs, the Gymnasium environment that scores the policy."
        ),
    ] = None,
    optimal_value: Annotated[
        float | None, typer.Option(help="The best expected return, if you know it: it gives a gap.")
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the policy, for regime_jax.load.")
    ] = None,
    gif: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Film one episode of the policy.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the result, as .png or .pdf.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Explore, choose comparisons, learn a reward from simulated labels, and plan."""
    import jax

    import regime_jax as rj
    from regime_jax._core import checks
    from regime_jax.envs.loading import task_maker
    from regime_jax.pipeline.run import prepare
    from regime_jax.worlds.making import resolve

    reuse_compiled_code()
    own = {"planner": planner, "reward": reward}
    own = {name: resolve(x) if ":" in x else x for name, x in own.items() if x is not None}
    config = rj.Config(method, labels, episodes, known_dynamics, **own)  # type: ignore[arg-type]
    for_task, for_run = jax.random.split(
        jax.random.key(checks.count("seed", seed, least=0, most=2**32 - 1))
    )
    for path in filter(None, (save, gif, plot)):
        if not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: the folder {path.parent} does not exist")
    settings = {"features": features, "score_on": score_on}
    task = rj.envs.load(env, for_task, horizon=horizon, **{k: x for k, x in settings.items() if x})
    if optimal_value is not None:
        task = dataclasses.replace(task, optimal_value=optimal_value)
    if gif is not None and not (task.environment or task).mdp.live:
        raise ValueError("logs cannot film a policy: name their environment in --score-on")
    task, config = prepare(task, config)
    with progress():
        result = _run_in_stages(for_run, task, config)
    summary = {"env": env, "method": config.method, "seed": seed} | _summary(task, result)
    names = {str: config.planner, rj.PolicySearch: "search"}
    summary["planner"] = names.get(type(config.planner), planner)
    if json:
        print_json(summary)
    else:
        _print_report(summary)
    # After the report, so that a path that cannot be written loses no result.
    if save is not None:
        rj.save(save, result.policy)
    if plot is not None:
        rj.plots.save(rj.plots.run_report(task, result), plot)
    if gif is not None:
        table = task.mdp.traced and task_maker(env) is rj.envs.from_gymnasium
        rj.plots.save_gif(
            gif, for_task, task.environment or task, result.policy, env=env if table else None
        )


def _run_in_stages(key: Any, task: "Task", config: "Config") -> "Result":
    """`run`, a stage at a time, so that compiled stages can be announced too."""
    import jax

    from regime_jax._core.progress import LOGGER
    from regime_jax._core.tracing import kernel
    from regime_jax.pipeline.config import Asking, Exploring, Fitting
    from regime_jax.pipeline.learner import explore_stage
    from regime_jax.pipeline.run import finish_stage, is_compiled, label_stage

    def stage(description: str, function: Any, *arguments: Any) -> Any:
        LOGGER.info(description)
        return jax.block_until_ready((kernel()(function) if traced else function)(key, *arguments))

    traced = is_compiled(task, config)
    exploring = "Using the known dynamics" if config.known_dynamics else "Exploring"
    exploring = exploring if task.mdp.live else "Learning a model from the logs"
    dynamics = stage(exploring, explore_stage, task.mdp, config.stage(Exploring))
    asking = (task, dynamics, config.stage(Asking), config.teacher)
    state = stage(
        "Asking the simulated teacher", functools.partial(label_stage, traced=traced), *asking
    )
    return stage("Fitting a reward, and planning", finish_stage, task, state, config.stage(Fitting))


def _summary(task: "Task", result: "Result") -> dict[str, Any]:
    import numpy as np

    scalars = {name: np.asarray(number).item() for name, number in result.numbers().items()}
    scalars["neural"] = result.network is not None
    if result.coverage is not None:
        scalars |= {name: float(share) for name, share in vars(result.coverage).items()}
        scalars["coverage"] = str(result.coverage)
    if result.reward_map is not None or result.network is not None:
        return scalars | {"features": None, "theta": None, "true_theta": None}
    theta, true = np.asarray(result.theta), None if callable(task.theta) else np.asarray(task.theta)
    names = task.feature_names or [f"feature {index}" for index in range(theta.shape[-1])]
    return scalars | {"features": list(names), "theta": theta, "true_theta": true}


def _print_report(summary: dict[str, Any]) -> None:
    print("{env}, {method}, seed {seed}".format(**summary))
    known, exact = math.isfinite(summary["optimal_value"]), summary["value_error"] == 0
    if known and math.isnan(summary["gap"]) and math.isfinite(summary["value"]):
        print("  gap     none: real episodes beat the optimum that was given")
    elif known:
        print(
            f"  gap     {summary['gap']:.3f}   (0 is optimal, 1 is no better than random actions)"
        )
    if "coverage" in summary and math.isnan(summary["value"]):
        print("  value   unknown: logs cannot try a policy. Name their environment in --score-on")
    else:
        print(
            f"  value   {summary['value']:.{3 if abs(summary['value']) < 100 else 1}f}"
            + ("" if exact else f" ± {summary['value_error']:.2g}, over fresh episodes")
            + f"   (random actions get {summary['random_value']:.4g}"
            + (f", and the optimum is {summary['optimal_value']:.4g})" if known else ")")
        )
    print(
        "  cost    {labels_used:,} simulated labels in {rounds} round(s), "
        "and {episodes_used:,} episodes of {steps_used:,} steps in all".format(**summary)
    )
    if "coverage" in summary:
        print(f"\n{summary['coverage']}")
    if summary["neural"]:
        print("\nThe reward is a neural network. --plot FILE draws it.")
    elif summary["theta"] is None:
        print("\nThe reward was learned on generic features. --plot FILE draws it.")
    else:
        _print_weights(summary)
    if summary["rank"] == 0:
        print("\nNothing was learned: no labelled comparison had sides that differ.")
    if not summary["converged"]:
        print("\nThe reward fit did not converge, so its weights are not to be trusted.")
    if summary["model_suspect"] and summary["method"] == "regime-action":
        print(
            f"\nThe model looks wrong by {summary['model_error']:.0%}, so the policy may be poor. "
            "This method needs advantages that are linear in the features; the others do not."
        )
    elif summary["model_suspect"] and "coverage" in summary:
        print(
            "\nDo not rely on the policy: the logs cover too little of it, or have too many "
            "dimensions."
        )
    elif summary["model_suspect"] and summary["planner"] == "search":
        print(
            "\nThe search found no policy that clearly beats random actions under the learned "
            "reward."
        )
    elif summary["model_suspect"]:
        print(
            f"\nThe model looks wrong: it misses what happens by {summary['model_error']:.0%}, "
            "so the policy may be poor. Explore for more episodes."
        )


def _print_weights(summary: dict[str, Any]) -> None:
    learned, true = summary["theta"], summary["true_theta"]
    if learned.ndim == 1 and len(learned) <= SHOWN_WEIGHTS and (true is None or true.ndim == 1):
        width = max(len("feature"), *map(len, summary["features"]))
        print(f"\n  {'feature':{width}}   learned{'' if true is None else '      true'}")
        for row, name in enumerate(summary["features"]):
            print(
                f"  {name:{width}} {learned[row]:9.3f}", "" if true is None else f"{true[row]:9.3f}"
            )
        if 0 < summary["rank"] < len(learned):
            print(
                "\nSome mix of the features is the same in every trajectory compared, so the "
                "learned weights\nmay differ from the true ones along it."
            )
    if summary["separated"]:
        print(
            "\nSome features decided every comparison: their signs are known, but not their sizes."
        )
