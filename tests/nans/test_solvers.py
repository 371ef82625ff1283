"""NaNs that stop an adaptive solver, and those of a degenerate decomposition."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrig

pytestmark = pytest.mark.slow
TIMES = np.linspace(0, 5, 6)


def draining(t, y, rate):
    head = jnp.sqrt(y - t)
    return -rate * head


def bad_rate(t, y, rate):
    return jnp.log(-rate) * y


def guarded_and_stiff(t, y, rate):
    return -1e6 * rate * (y - jnp.cos(t)) + jnp.nan_to_num(jnp.sqrt(-y * y - 1))


def recovering(t, y, rate):
    """A long first step takes y below 0, and is rejected."""
    return -rate * y - 0.01 * y * jnp.log(y)


def solve(rate, field, step=0.01, saveat=None, **options):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        diffrax.Tsit5(),
        *(0.0, 5.0, step, jnp.ones(1), rate),
        saveat=saveat or diffrax.SaveAt(ts=TIMES),
        stepsize_controller=diffrax.PIDController(1e-10, 1e-10),
        throw=False,
        max_steps=256,
        **options,
    )


@pytest.mark.parametrize(
    ("field", "primitive", "options"),
    [
        (draining, "sqrt", {}),
        (draining, "sqrt", {"adjoint": diffrax.ForwardMode()}),
        (bad_rate, "log", {}),
        (bad_rate, "log", {"step": None}),
    ],
)
def test_what_was_never_solved_is_blamed_on_the_right_hand_side(field, primitive, options):
    report = jaxrig.find_nan(lambda rate: solve(rate, field, **options).ys, (1.0,), infs=True)
    assert (report.function, report.primitive) == (field.__name__, primitive)
    assert report.stopped_loop
    assert report.operands[0] < 0
    assert "a loop that stopped on a NaN" in str(report)
    assert "constant" not in str(report)


def test_a_nan_that_marks_a_failed_solve_is_blamed_likewise():
    def final(rate):
        found = solve(rate, draining, saveat=diffrax.SaveAt(t1=True))
        return jnp.where(found.result == diffrax.RESULTS.successful, found.ys, jnp.nan)

    report = jaxrig.find_nan(final, (1.0,))
    assert (report.code, report.stopped_loop) == ("head = jnp.sqrt(y - t)", True)


def test_in_a_map_the_item_is_named_too():
    def misfit(rate):
        ys = solve(rate, bad_rate).ys
        return jnp.sum(ys - ys.mean())

    with jaxrig.override(debug_nans=True), pytest.raises(jaxrig.NanError) as caught:
        jaxrig.map(misfit, np.array([-0.5, 1.0]))
    report = caught.value.report
    assert (report.item, report.cause.function, report.cause.stopped_loop) == (1, "bad_rate", True)


@pytest.mark.parametrize(
    ("field", "options"),
    [(guarded_and_stiff, {}), (recovering, {"step": 5.0, "saveat": diffrax.SaveAt(steps=True)})],
    ids=["masked", "recovered from"],
)
def test_a_nan_that_did_not_stop_the_solver_is_not_blamed(field, options):
    report = jaxrig.find_nan(lambda rate: solve(rate, field, **options).ys, (2.0,), infs=True)
    assert (report.function, report.primitive, report.stopped_loop) == ("solve", None, False)


def eigenvector(a):
    return jnp.linalg.eigh(a)[1][0].sum()


def singular_vector(a):
    return jnp.linalg.svd(a, full_matrices=False)[0][0].sum()


@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize(("fn", "primitive"), [(eigenvector, "eigh"), (singular_vector, "svd")])
def test_repeated_values_are_named(fn, primitive, differentiate):
    report = jaxrig.find_nan(differentiate(fn), (np.diag([1.0, 2.0, 2.0]),))
    assert report.function == fn.__name__
    assert "repeated eigenvalues or singular values" in report.hint
    if differentiate is jax.grad:
        assert (report.primitive, report.phase) == (primitive, "backward")
    assert jaxrig.find_nan(differentiate(fn), (np.diag([1.0, 2.0, 2.001]),)) is None


def test_a_division_by_an_eigenvalue_of_zero_is_not_put_down_to_repeats():
    def loss(a):
        values = jnp.linalg.eigvalsh(a)
        return jnp.sum(values / values)

    report = jaxrig.find_nan(jax.grad(loss), (np.diag([0.0, 2.0, 2.0]),))
    assert "divides by zero" in report.hint
