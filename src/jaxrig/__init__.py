"""Set JAX up for scientific computing, and evaluate functions on every device.

Importing jaxrig imports no JAX and changes nothing. The public names are listed in
`__init__.pyi`, and each is loaded at its first use.
"""

import lazy_loader

from jaxrig import _fork  # it must be there before a fork to see it

__version__ = "0.2.0"
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    globals()[name] = public = _fork.guarded(_load(name))
    return public
