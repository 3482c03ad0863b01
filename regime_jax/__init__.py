"""Preference-based reinforcement learning that asks people as few questions as possible."""

import lazy_loader

# The names are listed in __init__.pyi. They load on first use, so that help need not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
