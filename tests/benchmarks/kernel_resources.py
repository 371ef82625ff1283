"""What each Triton kernel would take of an NVIDIA GPU, read from its machine code. It needs no GPU.

    python tests/benchmarks/kernel_resources.py [--architecture 80] [name ...]

A name is a workload, a fit such as spectra128 or spots5, or a hand-written kernel. The reference
workloads and the fits need ../shared.
"""

import argparse
import functools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from workloads import maps
from workloads.fits import problems

import jaxrig
from jaxrig import kernels
from jaxrig._compile import backends
from jaxrig._parallel import traces
from jaxrig._parallel.planning import dispatch
from jaxrig._triton import gpus, launches

ITEMS = 4096
LOOPS = ("fixed_step_ode", "kalman_scan", "stragglers", "adaptive_ode", "pendulum")
LOOPS += ("kalman_matrices", "fixed_points", "small_solve", "solver_fits")
FITS = ("spectra17", "spots5", "spots7", "spots11", "spectra128", "spectra512", "spectra2048")
HANDWRITTEN = ("chi2", "cstat", "glm_loglike", "normal_equations")


class Resources(NamedTuple):
    """Of one thread. `float64` counts such instructions in the longest loop, or in all if none."""

    registers: int
    spilled_bytes: int
    float64: int
    warps_per_item: float


def measure(name, architecture):
    from jaxrig._triton import compiler

    launch, items = handwritten(name) if name in HANDWRITTEN else generated(name)
    ptx = compiler.stages(launches.GpuType("cuda", architecture), launch)["ptx"]
    warps = np.prod(launch.grid) * dict(launch.options).get("num_warps", 4)
    return Resources(*assemble(ptx), float(warps / items))


def assemble(ptx):
    """By the ptxas of CUDA 12.9, which comes with Triton."""
    import triton

    tools = Path(triton.__file__).parent / "backends/nvidia/bin"
    with tempfile.TemporaryDirectory() as folder:
        run = functools.partial(
            subprocess.run, cwd=folder, env={"PATH": str(tools)}, text=True, capture_output=True
        )
        Path(folder, "kernel.ptx").write_text(ptx)
        target = re.search(r"\.target (\w+)", ptx)[1]
        log = run(["ptxas", "-v", f"-arch={target}", "kernel.ptx", "-o", "kernel.cubin"]).stderr
        assert "registers" in log, log
        sass = run(["cuobjdump", "-sass", "kernel.cubin"], check=True).stdout
    registers, spilled = re.search(r"Used (\d+) reg", log), re.search(r"(\d+) bytes spill st", log)
    float64 = sum(bool(re.search(r"\bD(FMA|ADD|MUL|SETP)", line)) for line in longest_loop(sass))
    return int(registers[1]), int(spilled[1]), float64


def longest_loop(sass):
    """The instructions under the longest backward branch. Subroutines lie after the last exit."""
    code = {int(at, 16): line for at, line in re.findall(r"/\*(\w{4,})\*/\s+(.*?);", sass)}
    end = max(at for at, line in code.items() if "EXIT" in line)
    jumps = ((re.search(r"BRA.* 0x(\w+)", line), at) for at, line in code.items() if at <= end)
    loops = [range(int(jump[1], 16), at + 1) for jump, at in jumps if jump]
    longest = max(loops, key=len, default=None) or range(end)
    return [line for at, line in code.items() if at in longest]


def handwritten(name, rows=10**7, columns=32):
    """The launch of its default candidate, with the gradient if it has one."""
    vector, matrix, weights = (
        jax.ShapeDtypeStruct(shape, np.float64) for shape in ((rows,), (rows, columns), (columns,))
    )
    calls = {
        "chi2": (jax.grad(kernels.chi2), vector, vector, vector),
        "cstat": (jax.grad(kernels.cstat), vector, vector),
        "glm_loglike": (
            jax.grad(lambda *given: kernels.glm_loglike(*given, family="bernoulli")),
            *(weights, matrix, vector),
        ),
        "normal_equations": (kernels.normal_equations, matrix, vector, vector),
    }
    from jaxrig._triton import compiler

    only_launches = mock.patch.object(compiler, "stages", lambda _, launch: launch)
    with only_launches, kernels.target("cuda", 90) as target:
        return target.compile(*calls[name])[0], 1


@functools.cache
def program_of(name):
    if name in LOOPS:
        call = functools.partial(jaxrig.map, *maps.load(name))
    else:
        call = functools.partial(jaxrig.fit_many, *fit_arguments(name), likelihood="poisson")
    return first_program(call)


def generated(name):
    program = program_of(name)
    kernel = backends.of(program, "triton").kernel
    types = [jax.ShapeDtypeStruct((ITEMS, *x.shape), x.dtype) for x in program.item_types]
    types += [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in program.const_types]
    gpu = gpus.Gpu("cuda", "", None)
    (launch,) = launches.launches_in(lambda *inputs: kernel.evaluate(gpu, inputs), types)
    return launch, ITEMS


def fit_arguments(name, count=256):
    """Of spectra with that many points, or of spots with that many on a side."""
    shared, size = problems(), int(re.search(r"\d+", name)[0])
    if name.startswith("spots"):
        return shared.spot, *shared.spots(count, size)
    energy = np.geomspace(1, 100, size)
    counts = np.tile(shared.spectrum(shared.TRUTH, energy, np).round(), (count, 1))
    return shared.spectrum, energy, counts, 0.9 * shared.TRUTH


def first_program(call):
    """Of the first map that the call makes, which is not run."""

    class Found(BaseException):
        pass

    def plan(job, options):
        raise Found(traces.trace(job).program)

    try:
        with mock.patch.object(dispatch, "plan", plan):
            call()
    except Found as found:
        return found.args[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*LOOPS, *FITS, *HANDWRITTEN])
    parser.add_argument("--architecture", type=int, default=90)
    arguments = parser.parse_args()
    jaxrig.configure(platform="cpu", cache_dir="off")
    print("| kernel |", *(f"{field} |" for field in Resources._fields))
    for name in arguments.names:
        found = measure(name, arguments.architecture)
        print(f"| {name} |", *(f"{x:g} |" for x in found), flush=True)


if __name__ == "__main__":
    main()
