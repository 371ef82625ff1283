import triton
import triton.language as tl

from jaxrig.kernels._triton.pieces import log1p, rows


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
