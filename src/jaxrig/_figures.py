"""matplotlib, which is an extra."""

from typing import Any


def subplots(*shape: int, **options: Any) -> Any:
    """The axes of a new figure."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plotting needs matplotlib: pip install matplotlib") from error
    return pyplot.subplots(*shape, layout="constrained", **options)[1]
