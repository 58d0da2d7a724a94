"""Test-time adaptation of image classifiers in JAX. `__init__.pyi` lists the public names."""

import lazy_loader

# Lazy, because a command re-executes its process and must not import JAX twice.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
