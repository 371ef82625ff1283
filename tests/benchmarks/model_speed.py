"""NumPy models, black boxes, long tables and many starts, beside what people use for them.

Each figure is from a fresh process with no compile cache. Nothing is imported until a case needs
it, so that one column can count the imports.
"""

import json
import statistics
import sys
import time
import unittest.mock

import harness
import numpy as np

X = np.linspace(0, 10, 100)
NOISE = np.random.default_rng(0).normal(size=len(X))
DECAY = {"height": 2.0, "life": 1.0, "floor": 0.0}


def decay(t, height, life, floor, xp=np):
    return height * xp.exp(-t / life) + floor


def from_the_end(t, height, life, floor):
    return height * np.exp(-t / life) + floor * (t[-1] + t.mean())


def voigt(x, height, centre, sigma, gamma):
    from scipy.special import wofz

    return height * wofz((x - centre + 1j * gamma) / max(1e-15, sigma * 2**0.5)).real


def oscillator(x, stiffness, damping, first):
    from scipy.integrate import solve_ivp

    def field(t, u):
        return u[1], -stiffness * u[0] - damping * u[1]

    return solve_ivp(field, (0, 10), [first, 0], t_eval=x, rtol=1e-8, atol=1e-10).y[0]


BLACK_BOXES = {
    "voigt": (voigt, [5, 4.5, 0.5, 0.3], {"height": 3, "centre": 4, "sigma": 1, "gamma": 0.5}),
    "solve_ivp": (oscillator, [2, 0.3, 1], {"stiffness": 1.7, "damping": 0.5, "first": 0.8}),
}


def configured():
    import jaxrig

    jaxrig.configure(cache_dir="off")
    return jaxrig


def black_box(name, solver):
    f, true, start = BLACK_BOXES[name]
    y = f(X, *true) + 0.03 * NOISE
    if solver == "peer":
        import lmfit

        return lambda: lmfit.Model(f).fit(y, x=X, **start).chisqr
    jaxrig = configured()
    return lambda: jaxrig.fit(lambda p, x: f(x, **p), X, y, start).deviance


def twin(sets, solver):
    jaxrig, xp = configured(), __import__("jax").numpy if solver == "peer" else np
    ys = np.random.default_rng(0).normal(decay(X, 3, 2, 0.5), 0.05, (int(sets), len(X)))
    fit, data = (jaxrig.fit, ys[0]) if sets == "1" else (jaxrig.fit_many, ys)
    return lambda: fit(lambda p, t: decay(t, **p, xp=xp), X, data, DECAY).deviance


def groups(name, solver):
    import pandas as pd

    random = np.random.default_rng(0)
    lengths = random.integers(5, 201, 10_000)
    # Each group has one point in each of equal parts of the range, so that few fits fail.
    t = np.concatenate([(np.arange(n) + random.random(n)) * 8 / n for n in lengths])
    table = pd.DataFrame({"well": np.repeat([f"well {k}" for k in range(len(lengths))], lengths)})
    table = table.assign(t=t, y=random.normal(decay(t, 3, 2, 0.5), 0.02))
    table = table.sample(frac=1, random_state=0) if name == "shuffled" else table
    f = from_the_end if name == "from_the_end" else lambda t, *p: decay(t, *p)
    if solver == "peer":
        from scipy.optimize import curve_fit

        def fit(rows):
            return curve_fit(f, rows.t.to_numpy(), rows.y.to_numpy(), [*DECAY.values()])[0]

        return lambda: table.groupby("well")[["t", "y"]].apply(fit).size
    jaxrig = configured()
    given = table.t, table.y, DECAY
    return lambda: jaxrig.fit_many(lambda p, t: f(t, *p.values()), *given, groups=table.well).dof


def starts(count, solver):
    def sine(t, height, frequency, phase):
        return height * np.sin(frequency * t + phase)

    t = np.sort(np.random.default_rng(0).uniform(0, 10, len(X)))
    y = sine(t, 2, 3, 1) + 0.3 * NOISE
    if solver == "peer":
        from scipy.optimize import least_squares

        points = 10 ** np.random.default_rng(0).uniform(-1, 1, (int(count), 3)) * [1, 21, 0.3]
        return lambda: min(
            least_squares(lambda p: sine(t, *p) - y, p, method="lm").cost for p in points
        )
    jaxrig = configured()
    return lambda: (
        jaxrig.fit(lambda p, t: sine(t, *p), t, y, [1, 21, 0], starts=int(count)).deviance
    )


CASES = [
    *[(twin, sets, "its `jnp` twin") for sets in ("1", "10000")],
    *[(black_box, name, "lmfit") for name in BLACK_BOXES],
    *[
        (groups, name, "`groupby` over `curve_fit`")
        for name in ("decay", "shuffled", "from_the_end")
    ],
    (starts, "50", "a loop of `least_squares`"),
]


def measure(case, which, solver):
    """The seconds for the first call with its imports, for that call alone, and for a warm one."""
    clock = [time.perf_counter()]
    call = globals()[case](which, solver)
    while len(clock) < 4 or (clock[-1] - clock[2] < 1.5 and len(clock) < 200):
        if len(clock) > 1:
            np.asarray(call())
        clock.append(time.perf_counter())
    return [clock[2] - clock[0], clock[2] - clock[1], np.diff(clock[2:]).min()]


def print_calls():
    """Of each black box in a first fit, those with tracers included."""
    import lmfit

    harness.print_header("black box", "calls", "lmfit's")
    for name, (f, true, start) in BLACK_BOXES.items():
        y, counted = f(X, *true) + 0.03 * NOISE, unittest.mock.create_autospec(f, side_effect=f)
        configured().fit(lambda p, x: counted(x, **p), X, y, start)  # noqa: B023
        ours = counted.call_count
        lmfit.Model(counted).fit(y, x=X, **start)
        harness.print_row(name, ours, counted.call_count - ours)


def main():
    columns = "with imports", "first call", "warm"
    harness.print_header("case", "peer", *(x for c in columns for x in (f"{c}, ms", "ratio")))
    for case, which, peer in CASES:
        if sys.argv[1:] and case.__name__ not in sys.argv:
            continue
        given = __file__, case.__name__, which
        rounds = np.array(
            [
                [harness.in_fresh_process(*given, solver) for solver in ("jaxrig", "peer")]
                for _ in range(harness.ROUNDS)
            ]
        )
        cells = [
            (1e3 * statistics.median(ours), statistics.median(theirs / ours))
            for ours, theirs in rounds.T
        ]
        harness.print_row(f"{case.__name__} {which}", peer, *(float(x) for c in cells for x in c))
    print_calls()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        main()
