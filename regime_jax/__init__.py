"""Preference-based reinforcement learning that asks people as few questions as possible."""

import lazy_loader

# The names are listed in __init__.pyi and load on first use, so `regime --help` never waits for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
