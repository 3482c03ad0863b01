"""The `regime` command. Its modules import JAX inside their commands, so that help is instant."""

import sys

import typer

from regime_jax.cli import fit, run, study, sweep

app = typer.Typer(
    help="Preference-based reinforcement learning that asks as few questions as possible.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(run.run)
app.command()(sweep.sweep)
app.command()(sweep.plot)
app.command()(fit.fit)
app.add_typer(study.app, name="study")


def main() -> None:
    try:
        app()
    except (ValueError, OSError) as error:
        sys.exit(f"regime: {error}")
