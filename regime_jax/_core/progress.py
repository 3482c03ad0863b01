"""Progress of long stages, as INFO records of the logger "regime_jax"."""

import logging
from typing import Any

LOGGER = logging.getLogger("regime_jax")


def report(world: Any, stage: str, done: Any, total: int, unit: str) -> None:
    """Say how far a stage is. A compiled loop says nothing, since it runs when it is traced."""
    if not world.traced:
        LOGGER.info("%s: %s of %s %s", stage, f"{int(done):,}", f"{total:,}", unit)
