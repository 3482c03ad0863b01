"""Many runs from a short description: shared work, every device, and a folder that resumes."""

from regime_jax.sweeps.folder import load
from regime_jax.sweeps.launch import sweep
from regime_jax.sweeps.replay import replay
from regime_jax.sweeps.summary import labels_to_reach, slopes, summarise

__all__ = ["labels_to_reach", "load", "replay", "slopes", "summarise", "sweep"]
