"""Labelling studies with people, kept in a folder of plain files."""

import lazy_loader

# Names load on first use, so that importing answers never waits for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
