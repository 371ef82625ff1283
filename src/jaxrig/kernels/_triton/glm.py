# Triton takes an annotation for a type of its own, so the tuples that grow here can have none.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from jaxrig.kernels._triton.pieces import log1p, log_factorial, rows, tile


@triton.jit
def glm_loglike(
    beta,
    X,
    y,
    sums,
    gradients,
    N: tl.constexpr,
    P: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIPS: tl.constexpr,
    ROUNDS: tl.constexpr,
    STAGES: tl.constexpr,
    FAMILY: tl.constexpr,
    SLOPES: tl.constexpr,
):
    """A block of rows stays in registers from the linear predictor to the gradient.

    Every thread that holds part of a row repeats that row's `exp` and `log`, and Triton spreads a
    row over as many threads as it can. So the columns are read in narrow strips, of which a thread
    holds a part of each.
    """
    program = tl.program_id(0)
    total = tl.zeros([BLOCK], sums.dtype.element_ty)
    coefficients, gradient = (), ()
    for strip in tl.static_range(STRIPS):
        j = strip * WIDTH + tl.arange(0, WIDTH)
        coefficients += (tl.load(beta + j, j < P, other=0)[None, :],)
        gradient += (tl.zeros([BLOCK, WIDTH], total.dtype),)
    for turn in tl.range(ROUNDS, num_stages=STAGES):
        i = rows(program, tl.num_programs(0), turn, BLOCK)
        outcome = tl.load(y + i, i < N, other=0).to(total.dtype)
        tiles, products = (), tl.zeros([BLOCK, WIDTH], total.dtype)
        for strip in tl.static_range(STRIPS):
            tiles += (tile(X, i, strip * WIDTH + tl.arange(0, WIDTH), N, P).to(total.dtype),)
            products += tiles[strip] * coefficients[strip]
        term, score = _term_and_score(tl.sum(products, 1), outcome, FAMILY)
        total += tl.where(i < N, term, 0)
        if SLOPES:
            updated = ()
            for strip in tl.static_range(STRIPS):
                updated += (gradient[strip] + tiles[strip] * score[:, None],)
            gradient = updated
    tl.store(sums + program, tl.sum(total))
    if SLOPES:
        for strip in tl.static_range(STRIPS):
            j = strip * WIDTH + tl.arange(0, WIDTH)
            tl.store(gradients + program * P + j, tl.sum(gradient[strip], 0), j < P)


@triton.jit
def _term_and_score(eta, y, FAMILY: tl.constexpr):
    """One row's log-likelihood, and its derivative by the linear predictor."""
    if FAMILY == "bernoulli":
        odds = tl.exp(-tl.abs(eta))
        surprise = y - (eta > 0).to(y.dtype)
        term = tl.where((y < 0) | (y > 1), float("nan"), surprise * eta - log1p(odds))
        score = surprise + tl.where(eta > 0, odds, -odds) / (1 + odds)
    elif FAMILY == "poisson":
        mean = tl.exp(eta)
        term = tl.where(y < 0, float("nan"), y * eta - mean - log_factorial(y))
        score = y - mean
    else:
        score = y - eta
        term = -0.5 * score * score - 0.9189385332046728
    return term, score
