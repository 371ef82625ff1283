"""Set JAX up for scientific computing, and evaluate functions on every device.

Begin with `configure`. Then `fit`, `fit_many`, `bootstrap` and `sample` analyse data, `map`
evaluates a function of your own in parallel, and `find_nan` says where a NaN came from.

A *pytree* is an array or a number, or a dict, list or tuple of them, nested to any depth. The
examples in the docstrings assume these lines:

    import jax
    import jax.numpy as jnp
    import jaxrig

    jaxrig.configure()

Importing jaxrig imports no JAX and changes nothing. Each name is loaded at its first use.
"""

import types

import lazy_loader

# Not lazy, since its hook must be in place before a fork.
from jaxrig._support.fork import guarded as _guarded

__version__ = "0.3.0"
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    from jaxrig._support.collector import importing

    with importing():
        public = _load(name)
    if isinstance(public, types.FunctionType):
        # Lazy, since it imports `typing`, which is slow.
        from jaxrig._support.tracebacks import hide_frames

        public = hide_frames(_guarded(public))
        public.__module__ = __name__  # where `pickle` will find it
    globals()[name] = public
    return public
