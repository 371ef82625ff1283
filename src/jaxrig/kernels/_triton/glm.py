import triton
import triton.language as tl

from jaxrig.kernels._triton.pieces import log1p, log_factorial, rows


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
    ROUNDS: tl.constexpr,
    STAGES: tl.constexpr,
    FAMILY: tl.constexpr,
    SLOPES: tl.constexpr,
):
    """A tile of `X` stays in registers from the linear predictor to the gradient."""
    program = tl.program_id(0)
    j = tl.arange(0, WIDTH)
    coefficients = tl.load(beta + j, j < P, other=0)
    total = tl.zeros([BLOCK], coefficients.dtype)
    gradient = tl.zeros([WIDTH], coefficients.dtype)
    for turn in tl.range(ROUNDS, num_stages=STAGES):
        i = rows(program, tl.num_programs(0), turn, BLOCK)
        inside = (i < N)[:, None] & (j < P)[None, :]
        tile = tl.load(X + i[:, None] * P + j[None, :], inside, other=0).to(total.dtype)
        outcome = tl.load(y + i, i < N, other=0).to(total.dtype)
        term, score = _term_and_score(tl.sum(tile * coefficients[None, :], 1), outcome, FAMILY)
        total += tl.where(i < N, term, 0)
        if SLOPES:
            gradient += tl.sum(tile * score[:, None], 0)
    tl.store(sums + program, tl.sum(total))
    if SLOPES:
        tl.store(gradients + program * P + j, gradient, j < P)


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
