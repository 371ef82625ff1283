"""The report that `find_nan` returns, and its text."""

from __future__ import annotations

import dataclasses
import html
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import jax
import numpy as np

from jaxrig._jaxpr.key_arrays import is_key_array
from jaxrig._jaxpr.source import cell_of
from jaxrig._support.type_aliases import ArrayLike, PyTree

_WIDTH = 100


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class NanReport:
    """Where a NaN or an infinity in a result began. It prints as a short account.

    Attributes:
        kind: "nan" or "inf": what the result holds.
        result: the element of the result that was followed, such as `result['flux'][3]`.
        reproduced: whether the replay gave it too. If not, nothing is blamed.
        primitive: the name of JAX's operation that made it, or "numpy"; `None` if it came in
            with the input.
        operands: what that was given: numbers if it works element by element, and arrays if not.
        index: the element of that operation's result, or of the argument.
        argument: the path of the argument that brought it in, such as `args[0]['y']`.
        file: with `line`, `function` and `code`, the user's line that made it or first used it.
        phase: "backward" if only a gradient is spoilt. The line is the forward one even so.
        iteration: the step of each loop around that line, from 0, outermost loop first.
        cause: the report on the earlier infinity that the NaN was made from.
        item: the index of the item in a `map`, `replicate` or `map_sum`.
        input: that item.
        site: the name of the NumPyro site.
        parameters: the values of the model's latent sites.
        observation: the index and the value of the site's observation.
        hint: the likely remedy.
        stopped_loop: whether the result holds only a placeholder, because this NaN stopped a loop
            such as an adaptive solver's.
    """

    kind: Literal["nan", "inf"]
    result: str = ""
    reproduced: bool = True
    primitive: str | None = None
    operands: tuple[ArrayLike, ...] = ()
    index: tuple[int, ...] = ()
    argument: str | None = None
    file: str | None = None
    line: int | None = None
    function: str | None = None
    code: str | None = None
    phase: Literal["forward", "backward"] = "forward"
    iteration: tuple[int, ...] = ()
    cause: NanReport | None = None
    item: int | None = None
    input: PyTree = None
    site: str | None = None
    parameters: Mapping[str, ArrayLike] = dataclasses.field(default_factory=dict)
    observation: tuple[tuple[int, ...], ArrayLike] | None = None
    hint: str | None = None
    stopped_loop: bool = False

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _repr_html_(self) -> str:
        headline, *rest = map(html.escape, self._lines())
        text = "\n".join([f"<b>{headline}</b>", *rest])
        return f'<pre style="white-space: pre-wrap; font-family: monospace">{text}</pre>'

    def _lines(self) -> Iterator[str]:
        what = "a NaN" if self.kind == "nan" else "an infinity"
        whose = "" if self.item is None else f" for item {self.item}"
        where = f", at {self.result}" if self.result.removeprefix("result") else ""
        yield f"The result{whose} holds {what}{where}."
        if self.input is not None:
            yield f"The item is {_show_tree(self.input)}."
        if self.reproduced and (self.file or self.operands or self.argument):
            yield from self._describe_origin("It")
        if self.cause:
            yield from self.cause._describe_origin("The infinity")
        if self.site is not None:
            seen = self.observation
            at = f", at observation{subscript(seen[0])} = {_show(seen[1])}" if seen else ""
            yield f"The NumPyro site is {self.site!r}{at}."
        if self.parameters:
            values = ", ".join(f"{name}={_show(x)}" for name, x in self.parameters.items())
            yield from textwrap.wrap(f"The parameters are {values}.", _WIDTH)
        yield from textwrap.wrap(self.hint or "", _WIDTH)

    def _describe_origin(self, subject: str) -> Iterator[str]:
        if self.stopped_loop:
            yield f"{subject} is a placeholder, left by a loop that stopped on a NaN."
            subject = "That NaN"
        if self.argument:
            story = f"came in with {self.argument}{subscript(self.index)}"
            story += ", and was used" * bool(self.file)
        elif self.primitive == "numpy":
            story = "was probably made by NumPy"
        elif self.primitive:
            story = f"was made by {self.primitive}({', '.join(map(_show, self.operands))})"
            story += f", at element {subscript(self.index)}" * bool(self.index)
        else:
            story = "is a constant"
        if self.iteration:
            story += " in step " + " and inner step ".join(map(str, self.iteration)) + " of a loop"
        if self.phase == "backward":
            story += ". Only the gradient is spoilt, in the backward pass"
        yield f"{subject} {story}{':' if self.file else '.'}"
        if self.file:
            place = cell_of(self.file) or f'File "{self.file}"'
            yield f"  {place}, line {self.line}, in {self.function}"
        if self.code:
            yield f"    {self.code}"


def subscript(index: tuple[int, ...]) -> str:
    return str(list(index)) if index else ""


def _show(x: Any) -> str:
    if is_key_array(x):
        return f"the key {_show(jax.random.key_data(x))}"
    x = np.asarray(x)
    if x.ndim > 1 and x.size > 9:
        return f"<{x.dtype}{list(x.shape)}>"
    formats: Any = {"float_kind": "{:.6g}".format}
    text = np.array2string(x, separator=", ", threshold=9, edgeitems=2, formatter=formats)
    return " ".join(text.split())


def _show_tree(tree: Any) -> str:
    leaves = jax.tree.leaves_with_path(tree)
    return ", ".join(
        f"{jax.tree_util.keystr(path)}{'=' * bool(path)}{_show(x)}" for path, x in leaves
    )
