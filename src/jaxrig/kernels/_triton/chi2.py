import triton
import triton.language as tl

from jaxrig.kernels._triton.pieces import rows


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
