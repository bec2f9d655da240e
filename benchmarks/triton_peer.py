"""The mma family beside Triton held to mma.sync. On Hopper: python -m benchmarks.triton_peer"""

import itertools
import os
from functools import partial

import torch
import triton
import triton.language as tl

import ckprof
from benchmarks.racing import race

SPACE = itertools.product((128, 256), (128, 256), (32, 64), (4, 8), (3, 4))
CONFIGS = [
    triton.Config({"ROWS": rows, "COLUMNS": columns, "DEPTH": depth}, warps, stages)
    for rows, columns, depth, warps, stages in SPACE
    if rows * columns <= 4096 * warps
]
LAUNCHES = 4


@triton.autotune(CONFIGS, key=["m"])
@triton.jit
def product(a, b, d, m, n, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    """For whole tiles alone, in groups of eight tile rows."""
    down, across = m // ROWS, n // COLUMNS
    i, j = tl.swizzle2d(tl.program_id(0) // across, tl.program_id(0) % across, down, across, 8)
    rows, columns = i * ROWS + tl.arange(0, ROWS), j * COLUMNS + tl.arange(0, COLUMNS)
    left = a + rows[:, None] * k + tl.arange(0, DEPTH)[None, :]
    right = b + columns[None, :] * k + tl.arange(0, DEPTH)[:, None]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for _ in range(k // DEPTH):
        sums = tl.dot(tl.load(left), tl.load(right), sums)
        left, right = left + DEPTH, right + DEPTH
    tl.store(d + rows[:, None] * n + columns[None, :], sums)


def compare(m, n, k):
    a, b, d = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        for shape in ((m, k), (n, k), (m, n))
    )
    ours = ckprof.autotune("gemm", m=m, n=n, k=k, dtype="bf16", layout="NT", where="family=mma")
    theirs = product[lambda c: (m // c["ROWS"] * (n // c["COLUMNS"]),)]
    assert "wgmma" not in theirs(a, b, d, m, n, k).asm["ptx"]
    torch.testing.assert_close(d, ours(a, b), atol=0.1, rtol=0.01)
    calls = {"ours": partial(ours, a, b, d), "Triton": partial(theirs, a, b, d, m, n, k)}
    times = race({name: [call] for name, call in calls.items()}, LAUNCHES)
    each = ", ".join(f"{name} {time:.1f} us" for name, time in times.items())
    print(f"{m}x{n}x{k}: {each}, {times['Triton'] / times['ours']:.2f}x; {ours.winners}")


if __name__ == "__main__":
    os.environ["DISABLE_MMA_V3"] = "1"
    compare(4096, 4096, 4096)
    compare(512, 4096, 4096)
