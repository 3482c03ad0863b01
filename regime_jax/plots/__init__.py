"""Figures for one run and for a sweep. They use no pyplot and change no matplotlib setting."""

import lazy_loader

# The names are listed in __init__.pyi, so that drawing one run never waits for pandas.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
