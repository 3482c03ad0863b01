"""`regime study`: a labelling study with people, kept in a folder."""

import dataclasses
import math
import shlex
import textwrap
from pathlib import Path
from typing import Annotated

import typer

from regime_jax import study
from regime_jax.cli.fit import column_list, print_quality, print_weights, split_names
from regime_jax.cli.shared import JsonOption, print_json, reuse_compiled_code
from regime_jax.cli.shared import progress as showing_progress

app = typer.Typer(
    help="Run a labelling study with people, in a folder of plain files.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The study's folder.")]
Pairs = Annotated[
    int | None,
    typer.Option(help="The pairs in this round. By default 50, or 8 with generic features."),
]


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
            "of numbers by name, or a list. By default the environment's method `features`, "
            "or else generic features."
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
    pairs: Pairs = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same pairs.")] = 0,
    horizon: Annotated[
        int | None, typer.Option(help="The most steps in an episode. By default its own limit.")
    ] = None,
    episodes: Annotated[
        int | None,
        typer.Option(help="Episodes to explore. By default up to 2,000."),
    ] = None,
    frames: Annotated[
        bool, typer.Option(help="Show what your environment renders, if it renders rgb_array.")
    ] = True,
    method: Annotated[
        str | None,
        typer.Option(
            help="How pairs are chosen: a name, or module:attribute. By default adaptive."
        ),
    ] = None,
    json: JsonOption = False,
) -> None:
    """Explore, choose the first pairs, and write queries.csv and label.html."""
    reuse_compiled_code()
    with showing_progress():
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
            method=method,
        )
    _announce(folder, progress, json)


@app.command("next")
def next_round(
    folder: Folder,
    pairs: Pairs = None,
    episodes: Annotated[int | None, typer.Option(help="First explore for this many more.")] = None,
    json: JsonOption = False,
) -> None:
    """Add a round of pairs, chosen in the light of the answers imported so far."""
    reuse_compiled_code()
    with showing_progress():
        progress = study.next_round(folder, pairs=pairs, episodes=episodes)
    _announce(folder, progress, json)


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
    with showing_progress():
        report = study.fit(folder)
    if json:
        print_json(dataclasses.asdict(report))
        return
    if study.status(folder).features:
        print_weights(report)
    else:
        print_quality(report)
    agreement = report.agreement
    if agreement.shared_pairs:
        alpha = "" if math.isnan(agreement.alpha) else f" (alpha {agreement.alpha:.2f})"
        print(f"Agreement: {agreement.rate:.1%} on {agreement.shared_pairs:,} shared pairs{alpha}")
    else:
        print("Agreement: no pair has two labellers")
    if report.saved and not math.isnan(report.value_gained):
        error = f" ± {report.value_gained_error:.2g}" if report.value_gained_error > 0 else ""
        print(f"The best choice so far gains {report.value_gained:.3g}{error} over chance.")
    if not math.isnan(report.remaining_value):
        print(
            f"More labels could still gain {report.remaining_value:.3g} in return on average; "
            f"the chance of more than {report.remaining_value_upper:.3g} is about one in ten."
        )
    print(report.advice)
    for path in filter(None, (report.saved, report.picture)):
        print(f"Saved {path}")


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
    print("Features:", textwrap.shorten(", ".join(progress.features) or "generic", 400))
    print(f"Send out {folder / 'label.html'}, or fill in `answer` in {folder / 'queries.csv'}.")
    print(f"Then run: regime study import {shlex.quote(str(folder))} FILE...")
