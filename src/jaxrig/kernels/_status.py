"""The tables about kernels that `jaxrig doctor` prints."""

from typing import Any

from jaxrig._config import state
from jaxrig._triton import first_use
from jaxrig.kernels import _choice, _define, _trials

_IF_AVAILABLE = {
    "auto": ("either", "Triton for each shape where it agrees with XLA and is faster"),
    "triton": ("Triton", "the setting asks for it"),
    "interpret": ("Triton's interpreter", "the setting asks for it"),
}


def of_kernels() -> tuple[list[dict[str, str]], list[str]]:
    """Return a row that says what each kernel runs on and why, and the unmet requirements."""
    rows, unmet = [], []
    for name in _define.defined:
        mode = state.kernel_mode(name)
        reason = _choice.obstacle(mode)
        if reason is None:
            uses, reason = _IF_AVAILABLE[mode]
        elif mode in _choice.REQUIRING_MODES:
            uses = "nothing"
            unmet.append(str(_choice.unmet_requirement(name, mode, reason)))
        else:
            uses = "XLA"
        rows.append({"kernel": name, "mode": mode, "uses": uses, "reason": reason})
        _define.warn_of_misspelling(name)
    return rows, unmet


def of_tuning() -> list[dict[str, Any]]:
    """Return a row for each stored tuning result."""
    rows = []
    for key, value in first_use.open_store().items():
        if result := _trials.parse_result(value):
            decision = result.decision()
            uses = "XLA" if decision.candidate is None else "Triton"
            fields = {name: key.get(name) for name in ("kernel", "gpu", "triton", "problem")}
            rows.append(fields | {"auto uses": uses, "reason": decision.reason})
    return sorted(rows, key=str)
