"""The Triton source of the four kernels in `jaxrig.kernels`.

It avoids libdevice, which the interpreter cannot run.
"""

# Triton takes an annotation for a type of its own, so the tuples that grow here can have none.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl


@triton.jit
def chi2(
    predicted,
    observed,
    sigma,
    sums,
    slope,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
    ROUNDS: tl.constexpr,
    SLOPES: tl.constexpr,
    STEP0: tl.constexpr,
    STEP1: tl.constexpr,
):
    total = tl.zeros([BLOCK], sums.dtype.element_ty)
    for turn in range(ROUNDS):
        i = rows(tl.program_id(0), tl.num_programs(0), turn, BLOCK)
        model = tl.load(predicted + i, i < N, other=0)
        data = tl.load(observed + i * STEP0, i < N, other=0).to(total.dtype)
        inverse = 1 / tl.load(sigma + i * STEP1, i < N, other=1).to(total.dtype)
        residual = (model - data) * inverse
        total += residual * residual
        if SLOPES:
            tl.store(slope + i, 2 * residual * inverse, i < N)
    tl.store(sums + tl.program_id(0), tl.sum(total))


@triton.jit
def cstat(
    rate,
    counts,
    sums,
    slope,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
    ROUNDS: tl.constexpr,
    SLOPES: tl.constexpr,
    STEP0: tl.constexpr,
):
    total = tl.zeros([BLOCK], sums.dtype.element_ty)
    BITS: tl.constexpr = 1021 if total.dtype == tl.float64 else 125
    scale = tl.full((), 2.0**-BITS, total.dtype)
    for turn in range(ROUNDS):
        i = rows(tl.program_id(0), tl.num_programs(0), turn, BLOCK)
        mean = tl.load(rate + i, i < N, other=0)
        seen = tl.load(counts + i * STEP0, i < N, other=0).to(total.dtype)
        excess = mean - seen
        # The size of log(mean / seen), to full precision when they are close.
        gap, least = tl.abs(excess), tl.minimum(mean, seen)
        would_overflow = gap * scale > least
        size = log1p(tl.where(would_overflow, gap * scale - least, gap) / least)
        size = tl.where(would_overflow, size + BITS * 0.6931471805599453, size)
        term = excess - tl.where(seen == 0, 0, seen * tl.where(excess > 0, size, -size))
        total += tl.where((mean < 0) | (seen < 0), float("nan"), term)
        if SLOPES:
            tl.store(slope + i, tl.where(seen == 0, 2, 2 - 2 * seen / mean), i < N)
    tl.store(sums + tl.program_id(0), 2 * tl.sum(total))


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


@triton.jit
def normal_equations(
    J,
    r,
    weights,
    matrices,
    vectors,
    N: tl.constexpr,
    P: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    ROUNDS: tl.constexpr,
    STEP: tl.constexpr,
    DOT: tl.constexpr,
):
    """A program sums one square of the matrix over one part of the rows."""
    SIDE: tl.constexpr = (P + WIDTH - 1) // WIDTH
    part, square = tl.program_id(0) // (SIDE * SIDE), tl.program_id(0) % (SIDE * SIDE)
    down = square // SIDE * WIDTH + tl.arange(0, WIDTH)
    across = square % SIDE * WIDTH + tl.arange(0, WIDTH)
    vector = tl.zeros([BLOCK, WIDTH], J.dtype.element_ty)
    if DOT:
        matrix = tl.zeros([WIDTH, WIDTH], vector.dtype)
    else:  # too narrow for the matrix units
        matrix = tl.zeros([BLOCK, WIDTH, WIDTH], vector.dtype)
    for turn in range(ROUNDS):
        i = rows(part, tl.num_programs(0) // (SIDE * SIDE), turn, BLOCK)
        left = tile(J, i, down, N, P)
        right = left if SIDE == 1 else tile(J, i, across, N, P)
        left *= tl.load(weights + i * STEP, i < N, other=0).to(vector.dtype)[:, None]
        vector += left * tl.load(r + i, i < N, other=0).to(vector.dtype)[:, None]
        if DOT:
            matrix = tl.dot(
                tl.trans(left), right, matrix, input_precision="ieee", out_dtype=matrix.dtype
            )
        else:
            matrix += left[:, :, None] * right[:, None, :]
    lines = part.to(tl.int64) * P + down
    inside = (down < P)[:, None] & (across < P)[None, :]
    places = matrices + lines[:, None] * P + across[None, :]
    tl.store(places, matrix if DOT else tl.sum(matrix, 0), inside)
    if square % SIDE == 0:
        tl.store(vectors + lines, tl.sum(vector, 0), down < P)


@triton.jit
def rows(program, programs, turn, BLOCK: tl.constexpr):
    """The indices of a program's block in one round, in 64 bits."""
    return (programs.to(tl.int64) * turn + program) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def tile(matrix, i, j, N: tl.constexpr, P: tl.constexpr):
    """These rows and columns of an N by P matrix, with zeros past its edges."""
    inside = (i < N)[:, None] & (j < P)[None, :]
    return tl.load(matrix + i[:, None] * P + j[None, :], inside, other=0)


@triton.jit
def log1p(x):
    """The second term makes up for what rounding `1 + x` lost."""
    u = 1 + x
    return tl.log(u) + tl.where(x < 1, (x - (u - 1)) / u, 0)


@triton.jit
def log_factorial(k):
    """Stirling's series, after a step of 8 upward for a small argument."""
    z = k + 1
    is_small = z < 9
    skipped = z * (z + 1) * (z + 2) * (z + 3) * (z + 4) * (z + 5) * (z + 6) * (z + 7)
    z = tl.where(is_small, z + 8, z)
    inverse = 1 / z
    w = inverse * inverse
    series = 1 / 1188 + w * (-691 / 360360 + w * (1 / 156))
    series = 1 / 12 + w * (-1 / 360 + w * (1 / 1260 + w * (-1 / 1680 + w * series)))
    value = (z - 0.5) * tl.log(z) - z + 0.9189385332046728 + series * inverse
    value -= tl.log(tl.where(is_small, skipped, 1))
    return tl.where((k == 0) | (k == 1), 0, value)  # exactly, or sparse counts would add up a bias
