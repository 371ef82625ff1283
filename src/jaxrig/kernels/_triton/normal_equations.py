import triton
import triton.language as tl

from jaxrig.kernels._triton.pieces import rows, tile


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
