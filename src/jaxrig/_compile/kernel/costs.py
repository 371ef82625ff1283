"""The cost model of the IR: the weight of each operation, in units of one addition on a CPU."""

from jaxrig._compile.kernel.graph import Node

_FREE = frozenset(("bitcast", "carry", "constant", "counter", "final", "input", "iota", "key"))
_PLAIN = frozenset(
    """abs add and ceil convert eq floor fma ge gt le lt max min mul multiply_add ne neg not or
    reduce rint select shift_left shift_right_arithmetic shift_right_logical stacked sub take xor
    """.split()  # noqa: SIM905
)
_WEIGHTS = {**dict.fromkeys(_FREE, 0), **dict.fromkeys(_PLAIN, 1), "div": 8, "sqrt": 12}
_FUNCTION = 30  # any other operation, such as exp or log


def weight(node: Node) -> int:
    """Return the cost of computing one element of a node from its operands."""
    return _WEIGHTS.get(node.op, _FUNCTION)
