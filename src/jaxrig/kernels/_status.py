"""What each kernel would run on here, and why, for `jaxrig doctor`."""

from typing import Any

from jaxrig._config import state
from jaxrig._triton import first_use
from jaxrig.kernels import _choice, _define, _trials

_UNHINDERED = {
    "auto": ("either", "Triton for each shape where it agrees with XLA and is faster"),
    "triton": ("Triton", "the setting asks for it"),
    "interpret": ("Triton's interpreter", "the setting asks for it"),
}


def of_kernels() -> tuple[list[dict[str, str]], list[str]]:
    """A row for each kernel, and the requirements that cannot be met."""
    rows, unmet = [], []
    for name in _define.defined:
        mode = state.kernel_mode(name)
        reason = _choice.obstacle(mode)
        if reason is None:
            uses, reason = _UNHINDERED[mode]
        elif mode in _choice.REQUIREMENTS:
            uses = "nothing"
            unmet.append(str(_choice.refusal(name, mode, reason)))
        else:
            uses = "XLA"
        rows.append({"kernel": name, "mode": mode, "uses": uses, "reason": reason})
        _define.warn_of_misspelling(name)
    return rows, unmet


def of_tuning() -> list[dict[str, Any]]:
    """What earlier first uses found."""
    rows = []
    for key, value in first_use.open_store().items():
        if result := _trials.as_result(value):
            verdict = result.verdict()
            uses = "XLA" if verdict.candidate is None else "Triton"
            fields = {name: key.get(name) for name in ("kernel", "gpu", "triton", "problem")}
            rows.append(fields | {"auto uses": uses, "reason": verdict.reason})
    return sorted(rows, key=str)
