"""`regime study`: a labelling study with people, kept in a folder."""

import dataclasses
import math
import os
import shlex
import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer

from regime_jax import study
from regime_jax.cli.fit import column_list, print_quality, print_weights, split_names
from regime_jax.cli.shared import (
    JsonOption,
    PlannerOption,
    RewardOption,
    print_json,
    reuse_compiled_code,
)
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
Env = Annotated[
    str | None,
    typer.Option(
        help="A built-in task, an .npz, a Gymnasium id, or your own Gymnasium environment as "
        "module:attribute (its class, or a function that makes it). Or logs: an .npz, or minari:ID."
    ),
]
Features = Annotated[
    str | None,
    typer.Option(
        help="Your function of (observation, action), as module:attribute. It returns a dict "
        "of numbers by name, or a list. By default the environment's method `features`, "
        "or else generic features."
    ),
]
Pool = Annotated[
    Path | None,
    typer.Option(
        help="Instead of --env, a table with a row for each recorded trajectory: its "
        "features, and optionally `id` and `media` (the path of a picture or clip)."
    ),
]
Columns = Annotated[
    list[str] | None, column_list("The pool's features. By default all values but identifiers.")
]
Horizon = Annotated[
    int | None, typer.Option(help="The most steps in an episode. By default its own limit.")
]
Episodes = Annotated[int | None, typer.Option(help="Episodes to explore. By default up to 2,000.")]
Frames = Annotated[
    bool, typer.Option(help="Show what your environment renders, if it renders rgb_array.")
]
Method = Annotated[
    str | None,
    typer.Option(help="How pairs are chosen: a name, or module:attribute. By default adaptive."),
]
SEED_HELP = "The same seed gives the same pairs."


@app.command()
def new(
    folder: Folder,
    env: Env = None,
    features: Features = None,
    pool: Pool = None,
    columns: Columns = None,
    pairs: Pairs = None,
    seed: Annotated[int, typer.Option(help=SEED_HELP)] = 0,
    horizon: Horizon = None,
    episodes: Episodes = None,
    frames: Frames = True,
    method: Method = None,
    planner: PlannerOption = None,
    reward: RewardOption = None,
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
            planner=planner,
            reward=reward,
        )
    _announce(folder, progress, json)


@app.command()
def serve(
    folder: Folder,
    labeller: Annotated[
        list[str] | None,
        typer.Option(
            help="Make a link for this name; may be repeated. By default your login name."
        ),
    ] = None,
    host: Annotated[
        str, typer.Option(help="The address to listen on. 0.0.0.0 lets other computers connect.")
    ] = "127.0.0.1",
    port: Annotated[
        int | None, typer.Option(help="By default the study's last one, or else a free one.")
    ] = None,
    url: Annotated[
        str | None, typer.Option(help="The address that labellers use, such as a proxy's.")
    ] = None,
    repeat: Annotated[
        float, typer.Option(help="The share of pairs that get a second opinion, for agreement.")
    ] = 0.1,
    pairs: Annotated[
        int | None,
        typer.Option(help="The least pairs in a round. By default 16, or 8 with generic features."),
    ] = None,
    browser: Annotated[bool, typer.Option(help="Open the pages in your browser.")] = True,
    env: Env = None,
    features: Features = None,
    pool: Pool = None,
    columns: Columns = None,
    seed: Annotated[int | None, typer.Option(help=SEED_HELP)] = None,
    horizon: Horizon = None,
    episodes: Episodes = None,
    frames: Frames = True,
    method: Method = None,
    planner: PlannerOption = None,
    reward: RewardOption = None,
) -> None:
    """Label live in the browser. With --env or --pool, start the study first if it is new."""
    from regime_jax.study.live.running import FIRST_PAIRS, check_settings

    check_settings(labeller or (), port, url, repeat, pairs)
    # This process lives on beside its workers, and must not keep most of a GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    reuse_compiled_code()
    options: dict[str, Any] = {
        "env": env,
        "features": features,
        "pool": pool,
        "columns": split_names(columns) or None,
        "seed": seed,
        "horizon": horizon,
        "episodes": episodes,
        "frames": None if frames else False,
        "method": method,
        "planner": planner,
        "reward": reward,
    }
    if given := {name: value for name, value in options.items() if value is not None}:
        from regime_jax.study.rounds import new_or_same

        with showing_progress():
            new_or_same(folder, pairs or FIRST_PAIRS * len(labeller or [""]), given)
    study.serve(
        folder,
        labellers=labeller or (),
        host=host,
        port=port,
        url=url,
        repeat=repeat,
        pairs=pairs,
        browser=browser,
    )
    _print_progress(study.status(folder))
    print(f"For the policy from every answer, run: regime study fit {shlex.quote(str(folder))}")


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
    if not any(dataclasses.astuple(imported)):
        print("No row has anything in its column `answer`.")
    if imported.undone:
        print(f"{imported.undone:,} were undone on the page, and do not count.")
    if imported.outdated:
        print(
            f"{imported.outdated:,} did not replace a later answer by the same labeller. To go "
            "back to an earlier answer, give it on the page, or in the file that had the later one."
        )
    if imported.others:
        print(
            f"{imported.others:,} were imported before under another name, and stay there. If that "
            "name is wrong, mend it with `regime study rename`."
        )
    if imported.unnamed:
        print(
            f"{imported.unnamed:,} have no labeller's name, and all such answers count as one "
            f'person\'s. To name them: regime study rename {shlex.quote(str(folder))} "" NAME '
            "--file FILE"
        )
    _print_progress(progress)


@app.command()
def rename(
    folder: Folder,
    old: Annotated[str, typer.Argument(help='The name to mend, or "" for answers with none.')],
    new: Annotated[str, typer.Argument(help="The right name.")],
    file: Annotated[
        Path | None, typer.Option(help="Rename only the answers imported from this file.")
    ] = None,
    merge: Annotated[
        bool,
        typer.Option("--merge", help="Go on although the two names answered a pair differently."),
    ] = False,
    json: JsonOption = False,
) -> None:
    """Mend a labeller's name. Their answers and their live link take the new one."""
    answers = study.rename(folder, old, new, file=file, merge=merge)
    if json:
        print_json(dataclasses.asdict(study.status(folder)))
    else:
        print(f"Answers by {new}: {answers:,}")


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
    if study.status(folder).features and not report.neural:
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
    print(*filter(None, (report.coverage, report.advice)), sep="\n")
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
