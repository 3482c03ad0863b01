"""`regime study`: a labelling study with people, kept in a folder."""

import dataclasses
import math
import shlex
import textwrap
from pathlib import Path
from typing import Annotated

import typer

from regime_jax import study
from regime_jax.cli.fit import column_list, print_weights, split_names
from regime_jax.cli.shared import JsonOption, print_json, reuse_compiled_code

app = typer.Typer(
    help="Run a labelling study with people, in a folder of plain files.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The study's folder.")]
Pairs = Annotated[int, typer.Option(help="How many pairs to ask about in this round.")]


@app.command()
def new(
    folder: Folder,
    env: Annotated[
        str | None,
        typer.Option(
            help="A built-in task, an .npz, a Gymnasium id, or your own Gymnasium environment as "
            "module:attribute (its class, or a function that makes it)."
        ),
    ] = None,
    features: Annotated[
        str | None,
        typer.Option(
            help="Your function of (observation, action), as module:attribute. It returns a dict "
            "of numbers by name, or a list. By default the environment's method `features`."
        ),
    ] = None,
    pool: Annotated[
        Path | None,
        typer.Option(
            help="Instead of --env, a CSV file with a row for each recorded trajectory: its "
            "features, and optionally `id` and `media` (the path of a picture or clip)."
        ),
    ] = None,
    columns: Annotated[
        list[str] | None, column_list("The pool's features. By default every numeric column.")
    ] = None,
    pairs: Pairs = 50,
    seed: Annotated[int, typer.Option(help="The same seed gives the same pairs.")] = 0,
    horizon: Annotated[
        int | None, typer.Option(help="The most steps in an episode. By default its own limit.")
    ] = None,
    episodes: Annotated[
        int | None,
        typer.Option(help="Episodes to explore. By default 2,000, or 300 in your own environment."),
    ] = None,
    frames: Annotated[
        bool, typer.Option(help="Show what your environment renders, if it renders rgb_array.")
    ] = True,
    json: JsonOption = False,
) -> None:
    """Explore, choose the first pairs, and write queries.csv and label.html."""
    reuse_compiled_code()
    progress = study.new(
        folder,
        env=env,
        features=features,
        pool=pool,
        columns=split_names(columns),
        pairs=pairs,
        seed=seed,
        horizon=horizon,
        episodes=episodes,
        frames=frames,
    )
    _announce(folder, progress, json)


@app.command("next")
def next_round(folder: Folder, pairs: Pairs = 50, json: JsonOption = False) -> None:
    """Add a round of pairs, chosen in the light of the answers imported so far."""
    reuse_compiled_code()
    _announce(folder, study.next_round(folder, pairs=pairs), json)


@app.command("import")
def import_answers(
    folder: Folder,
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="CSV files with `id` and `answer`.")
    ],
    labeller: Annotated[
        str, typer.Option(help="Who gave the answers that have no name in a column `labeller`.")
    ] = "",
    json: JsonOption = False,
) -> None:
    """Add answers, all or nothing. A labeller's changed answer replaces their earlier one."""
    imported = study.import_answers(folder, *files, labeller=labeller)
    progress = study.status(folder)
    if json:
        print_json(dataclasses.asdict(imported) | dataclasses.asdict(progress))
        return
    print(f"Answers: {imported.new:,} new, {imported.changed:,} changed, ", end="")
    print(f"{imported.repeated:,} imported before.")
    if imported.outdated:
        print(f"{imported.outdated:,} did not replace a later answer by the same labeller.")
    if imported.unnamed:
        print(
            f"{imported.unnamed:,} have no labeller's name, and all such answers count as one "
            "person's. If several people answer, import each file again with --labeller NAME."
        )
    _print_progress(progress)


@app.command()
def status(folder: Folder, json: JsonOption = False) -> None:
    """Count the pairs that are answered and pending, and each labeller's answers."""
    progress = study.status(folder)
    if json:
        print_json(dataclasses.asdict(progress))
        return
    _print_progress(progress)
    print("Answers:", ", ".join(f"{count:,} {word}" for word, count in progress.answers.items()))
    for name, count in progress.labellers.items():
        print(f"  {name or '(no name)'}: {count:,}")


@app.command()
def export(
    folder: Folder,
    answered: Annotated[
        bool, typer.Option("--answered", help="Include answered pairs, for a second opinion.")
    ] = False,
) -> None:
    """Write label.html again, and add to queries.csv any rows that it lacks."""
    study.export(folder, answered=answered)
    _announce(folder, study.status(folder), json=False)


@app.command()
def fit(folder: Folder, json: JsonOption = False) -> None:
    """Fit the reward, say what more labels could gain, and save a policy."""
    reuse_compiled_code()
    report = study.fit(folder)
    if json:
        print_json(dataclasses.asdict(report))
        return
    print_weights(report)
    agreement = report.agreement
    if agreement.shared_pairs:
        alpha = "" if math.isnan(agreement.alpha) else f" (alpha {agreement.alpha:.2f})"
        print(f"Agreement: {agreement.rate:.1%} on {agreement.shared_pairs:,} shared pairs{alpha}")
    else:
        print("Agreement: no pair has two labellers")
    print(
        f"More labels could still gain {report.remaining_value:.3g} in return on average, "
        f"and at most {report.remaining_value_upper:.3g} with 90% probability."
    )
    if report.saved:
        print(f"The best choice so far gains {report.value_gained:.3g} over chance.")
        print(f"Saved {report.saved}")


def _print_progress(progress: "study.Status") -> None:
    print(
        f"Round {progress.rounds}: {progress.answered:,} of {progress.pairs:,} pairs answered, "
        f"{progress.pending:,} pending."
    )


def _announce(folder: Path, progress: "study.Status", json: bool) -> None:
    if json:
        print_json(dataclasses.asdict(progress))
        return
    _print_progress(progress)
    print("Features:", textwrap.shorten(", ".join(progress.features), 400))
    print(f"Send out {folder / 'label.html'}, or fill in `answer` in {folder / 'queries.csv'}.")
    print(f"Then run: regime study import {shlex.quote(str(folder))} FILE...")
