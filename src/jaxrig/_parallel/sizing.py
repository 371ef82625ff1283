"""Shrinks a plan until XLA's analysis of its executables fits the memory bound."""

import dataclasses

from jaxrig._parallel import backends, compiling, memory, meshes, planning, rules
from jaxrig._parallel.compiling import Executable
from jaxrig._parallel.cost import size_in_bytes
from jaxrig._parallel.inputs import Array
from jaxrig._parallel.options import Options
from jaxrig._parallel.planning import Plan
from jaxrig._parallel.program import Program

_SHRUNK = "Sizes were lowered to fit max_memory."


def measure(program: Program, plan: Plan, passed: list[Array]) -> tuple[Plan, Executable]:
    """Compile the plan, and note its working memory."""
    device = meshes.local(plan.devices)[0]
    executable = backends.executable_for(program, plan, passed)
    # A chunk's items may be copied twice: on the host, and to the device.
    each = executable.working_bytes + 2 * plan.chunk_size * program.item_bytes
    if plan.backend != "queue" and len(plan.devices) > 1:
        each += sum(map(size_in_bytes, program.common_types))  # every device has a copy
    need = each * memory.sharing(device, max(plan.workers, len(plan.devices)))
    if program.prologue.eqns:
        options = compiling.options_for(program, device)
        need += compiling.prologue(program, device, options).working_bytes
    return dataclasses.replace(plan, working_memory=need), executable


def fit(
    program: Program, plan: Plan, passed: list[Array], chosen: Options
) -> tuple[Plan, Executable]:
    least_batch = plan.batch_size if chosen.batch_size else 1
    while True:
        plan, executable = measure(program, plan, passed)
        bound = memory.limit(chosen.max_memory, meshes.local(plan.devices)[0], plan.working_memory)
        if plan.working_memory <= bound:
            return plan, executable
        part = bound / plan.working_memory
        if plan.chunk_size > least_batch:
            batch = max(least_batch, rules.round_down(plan.batch_size * part))
            plan = planning.resize(plan, batch, rules.round_down(plan.chunk_size * part))
        elif memory.sharing(plan.devices[0], plan.workers) > 1:
            workers = max(1, int(plan.workers * part))
            plan = dataclasses.replace(plan, workers=workers, devices=plan.devices[:workers])
        else:
            raise memory.too_large(plan.working_memory, bound, plan.batch_size, chosen.max_memory)
        if _SHRUNK not in plan.reasons:
            plan = dataclasses.replace(plan, reasons=(*plan.reasons, _SHRUNK))
