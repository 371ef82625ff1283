"""What the kernels share. libdevice is avoided, since the interpreter cannot run it."""

import triton
import triton.language as tl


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
