"""Makes a host callback that raises give NaNs, so that it fails one trial step and not the fit.

Equinox and Diffrax raise their errors from callbacks, as when a solve runs out of steps.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxrig._fitting.models import black_box
from jaxrig._jaxpr.traversal import rewrite
from jaxrig._parallel.frozen import Frozen
from jaxrig._support.type_aliases import Array, PyTree

logger = logging.getLogger(__name__)


def with_nan_on_error(fn: Frozen) -> Callable[..., PyTree]:
    """Return the function, giving NaN where a callback raises. A black box does that itself."""
    return (
        fn
        if fn.computation.live or black_box.of(fn)
        else functools.partial(fn.evaluate, jaxpr_with_nan_on_error(fn))
    )


def jaxpr_with_nan_on_error(fn: Frozen) -> Jaxpr:
    jaxpr: Jaxpr = rewrite(fn.computation.jaxpr, _wrap_callbacks)
    return jaxpr


def _wrap_callbacks(eqns: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """Wrap each `pure_callback`. One that returns no floats cannot give NaN, and still raises."""
    wrapped_results: set[Var] = set()
    for eqn in eqns:
        floats = [y for y in eqn.outvars if _can_be_nan(y.aval)]
        if eqn.primitive.name != "pure_callback" or not floats:
            yield eqn
            continue
        operands, results = (tuple(x.aval for x in xs) for xs in (eqn.invars, eqn.outvars))
        dependent = tuple(
            i for i, x in enumerate(eqn.invars) if isinstance(x, Var) and x in wrapped_results
        )
        wrapped_results.update(floats)
        callback = _NanOnError(eqn.params["callback"], operands, results, dependent)
        yield eqn.replace(params=eqn.params | {"callback": callback})


def _can_be_nan(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, np.inexact) and aval.size > 0


@dataclasses.dataclass(frozen=True)
class _NanOnError:
    callback: Any
    operand_types: tuple[Any, ...]
    result_types: tuple[Any, ...]
    dependent: tuple[int, ...]
    """The places of the operands that come from an earlier callback.

    If that one has failed, this one is not called: Equinox follows a callback that raises with one
    that waits for a key press.
    """

    @property
    def callback_func(self) -> Any:
        """The user's function, under the name by which checkpoints find it in JAX's callbacks."""
        return self.callback.callback_func

    def __call__(self, *operands: Array) -> Any:
        try:
            if not (self.dependent and all(np.isnan(operands[i]).all() for i in self.dependent)):
                return self.callback(*operands)
        except Exception:
            logger.info("The function raised, so this step fails.", exc_info=True)
        typed = zip(operands, self.operand_types, strict=True)
        batch = np.broadcast_shapes(*(x.shape[: x.ndim - aval.ndim] for x, aval in typed))
        return [
            np.full(batch + y.shape, np.nan if _can_be_nan(y) else 0, y.dtype)
            for y in self.result_types
        ]
