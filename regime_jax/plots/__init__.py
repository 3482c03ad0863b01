"""Figures for one run and for a sweep. They use no pyplot and change no matplotlib setting."""

from regime_jax.plots.figures import save
from regime_jax.plots.report import run_report

__all__ = ["run_report", "save"]
