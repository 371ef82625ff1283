"""`load`, which opens any saved result."""

from __future__ import annotations

from collections.abc import Callable

from jaxrig._fitting.bootstrap.replicates import Bootstrap
from jaxrig._fitting.result import Fit
from jaxrig._fitting.storage import saved_fits
from jaxrig._fitting.storage.stored_model import Loaded
from jaxrig._results import archive
from jaxrig._sampling.posterior import Posterior
from jaxrig._support import fork
from jaxrig._support.errors import LoadError
from jaxrig._support.type_aliases import PyTree


def load(
    path: archive.File, *, model: Callable[..., PyTree] | None = None, **arguments: PyTree
) -> Fit | Bootstrap | Posterior:
    """Open what `Fit.save`, `Bootstrap.save` or `Posterior.save` wrote. No code in it is run.

    Args:
        path: the file.
        model: the model of a fit or a posterior, or a fit's `nll`. With it, `profile`, `predict`
            and the rest work again.
        **arguments: with `model`, those of the call that the file could not hold, by name: a
            `likelihood` of your own, a module as `p0`, lazy `ys`, or `args` that hold an object.

    Returns:
        The `Fit`, `Bootstrap` or `Posterior` that was saved.

    Raises:
        LoadError: if the file is damaged or of a later jaxrig, or the model is not its own.

    Examples:
        >>> line = lambda p, x: p[0] + p[1] * x
        >>> jaxrig.fit(line, [0, 1, 2], [1.0, 3.0, 5.0], [0, 1], sigma=1).save("line.npz")
        >>> print(f"{jaxrig.load('line.npz', model=line).predict(3.0):.1f}")
        7.0
    """
    if arguments and model is None:
        raise TypeError(f"{', '.join(arguments)} is of use only with the model. Pass model too.")
    if model is not None:
        fork.refuse_if_forked()
    kind, result, inputs = archive.read(path)
    if model is not None and kind == "Bootstrap":
        raise TypeError(f"{path} holds a {kind}, which needs no model. Leave model out.")
    if model is not None and kind == "Fit":
        return Fit._made(*saved_fits.rebuild_problem(result, inputs | arguments, model))
    try:
        if kind == "Fit":
            has_root = "covariance_root" in result
            call = result["call"] and saved_fits.Call(result["call"], inputs, has_root)
            return Fit._made(*saved_fits.restore(result), Loaded(call, result.get("p_value")))
        if kind == "Bootstrap":
            return Bootstrap._restored(result)
        posterior = Posterior._restored(result, inputs | arguments)
    except (KeyError, TypeError) as error:
        raise LoadError(f"{path} lacks a part of its {kind} ({error!r}). Save it again.") from error
    return posterior if model is None else posterior._with_model(model)
