"""`regime run`: one whole run with a simulated teacher."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from regime_jax.cli.shared import JsonOption, print_json, reuse_compiled_code

if TYPE_CHECKING:
    from regime_jax import Config, Result, Task

SHOWN_WEIGHTS = 16


def run(
    env: Annotated[
        str, typer.Option(metavar="NAME", help="A built-in task, a Gymnasium id or an .npz file.")
    ] = "gridworld",
    method: Annotated[str, typer.Option(help="How comparisons are chosen.")] = "regime",
    labels: Annotated[int, typer.Option(help="Comparisons to ask for.")] = 200,
    episodes: Annotated[int, typer.Option(help="Episodes of reward-free exploration.")] = 2000,
    seed: Annotated[int, typer.Option(help="Draws the task and the run.")] = 0,
    horizon: Annotated[int | None, typer.Option(help="Steps in an episode.")] = None,
    known_dynamics: Annotated[
        bool, typer.Option("--known-dynamics", help="Give the learner the true dynamics.")
    ] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the result, as .png or .pdf.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Explore, choose comparisons, learn a reward from simulated labels, and plan."""
    import jax

    import regime_jax as rj
    from regime_jax._core import checks

    reuse_compiled_code()
    config = rj.Config(method, labels, episodes, known_dynamics)
    for_task, for_run = jax.random.split(
        jax.random.key(checks.count("seed", seed, least=0, most=2**32 - 1))
    )
    task = rj.envs.load(env, for_task, horizon=horizon)
    result = _run_with_progress(for_run, task, config)
    summary = {"env": env, "method": method, "seed": seed} | _summary(task, result)
    if json:
        print_json(summary)
    else:
        _print_report(summary)
    # After the report, so that a path that cannot be written loses no result.
    if plot is not None:
        rj.plots.save(rj.plots.run_report(task, result), plot)


def _run_with_progress(key: Any, task: "Task", config: "Config") -> "Result":
    import jax
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    from regime_jax.pipeline import run as experiment

    task, config = experiment.prepare(task, config)
    columns = (
        SpinnerColumn(finished_text="✓"),
        TextColumn("{task.description}"),
        TimeElapsedColumn(),
    )
    with Progress(*columns, console=Console(stderr=True)) as progress:

        def stage(description: str, function: Any, *arguments: Any) -> Any:
            row = progress.add_task(description, total=1)
            output = jax.block_until_ready(function(key, *arguments, config))
            progress.advance(row)
            return output

        exploring = f"Exploring for {config.episodes:,} episodes, without rewards"
        belief = stage(
            "Using the known dynamics" if config.known_dynamics else exploring,
            experiment.explore_stage,
            task.mdp,
        )
        asking = f"Choosing {config.labels:,} comparisons for a simulated teacher"
        evidence = stage(asking, experiment.label_stage, task, belief)
        return stage("Fitting a reward, and planning", experiment.finish_stage, task, evidence)


def _summary(task: "Task", result: "Result") -> dict[str, Any]:
    import numpy as np

    scalars = {
        name: np.asarray(field).item()
        for name, field in vars(result).items()
        if getattr(field, "ndim", None) == 0
    }
    theta = np.asarray(result.theta)
    names = task.feature_names or [f"feature {index}" for index in range(theta.shape[-1])]
    return scalars | {"features": list(names), "theta": theta, "true_theta": np.asarray(task.theta)}


def _print_report(summary: dict[str, Any]) -> None:
    print(
        "\n{env}, {method}, seed {seed}\n"
        "  gap     {gap:.3f}   (0 is optimal, 1 is no better than random actions)\n"
        "  value   {value:.3f}   (the optimum is {optimal_value:.3f})\n"
        "  cost    {labels_used:,} simulated labels in {rounds} round(s), "
        "and {episodes_used:,} episodes".format(**summary)
    )
    learned, true = summary["theta"], summary["true_theta"]
    if learned.ndim == true.ndim == 1 and len(true) <= SHOWN_WEIGHTS:
        width = max(len("feature"), *map(len, summary["features"]))
        print(f"\n  {'feature':{width}}   learned      true")
        for name, ours, theirs in zip(summary["features"], learned, true, strict=True):
            print(f"  {name:{width}} {ours:9.3f} {theirs:9.3f}")
        if 0 < summary["rank"] < len(true):
            print(
                "\nSome mix of the features is the same in every trajectory compared, so the "
                "learned weights\nmay differ from the true ones along it."
            )
    if summary["rank"] == 0:
        print("\nNothing was learned: no labelled comparison had sides that differ.")
    if not summary["converged"]:
        print("\nThe reward fit did not converge, so its weights are not to be trusted.")
    if summary["separated"]:
        print(
            "\nSome features decided every comparison: their signs are known, but not their sizes."
        )
    if summary["model_suspect"]:
        print(
            f"\nThe model looks wrong: its predictions miss by {summary['model_error']:.0%} of the "
            "features' spread. Explore for more episodes, or use richer features."
        )
