"""`ckprof.triton.autotune` beside `triton.autotune`, over 108 configurations of a product.

Each runs in a process of its own, from empty caches. Both winners are then timed by Triton's timer.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time

import torch
import triton
import triton.language as tl
from triton.testing import do_bench

import ckprof

SHAPES = (4096, 4096, 4096), (512, 4096, 4096)
SPACE = itertools.product((64, 128, 256), (64, 128, 256), (32, 64), (4, 8), (3, 4, 5))
CONFIGS = [triton.Config({"BM": m, "BN": n, "BK": k}, w, s) for m, n, k, w, s in SPACE]


@triton.jit
def product(a, b, d, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    across = tl.cdiv(n, BN)
    band, within = tl.program_id(0) // (8 * across), tl.program_id(0) % (8 * across)
    height = min(8, tl.cdiv(m, BM) - 8 * band)
    rows = (8 * band + within % height) * BM + tl.arange(0, BM)
    columns, depth = within // height * BN + tl.arange(0, BN), tl.arange(0, BK)
    left = a + (rows % m)[:, None] * k + depth[None, :]
    right = b + (columns % n)[None, :] * k + depth[:, None]
    sums = tl.zeros((BM, BN), tl.float32)
    for _ in range(k // BK):
        sums = tl.dot(tl.load(left), tl.load(right), sums)
        left, right = left + BK, right + BK
    inside = (rows < m)[:, None] & (columns < n)[None, :]
    tl.store(d + rows[:, None] * n + columns[None, :], sums, inside)


def launcher(kernel, m, n, k):
    shapes = (m, k), (n, k), (m, n)
    tensors = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]
    launch = kernel[lambda c: (triton.cdiv(m, c["BM"]) * triton.cdiv(n, c["BN"]),)]
    torch.cuda.synchronize()
    return lambda **options: launch(*tensors, m, n, k, **options)


def seconds(call, times=1):
    began = time.perf_counter()
    for _ in range(times):
        call()
    took = time.perf_counter() - began
    torch.cuda.synchronize()
    return took / times


def tune(who):
    decorator = ckprof.triton.autotune if who == "ckprof" else triton.autotune
    kernel, found = decorator(CONFIGS, key=["m", "n", "k"])(product), []
    for shape in SHAPES:
        call = launcher(kernel, *shape)
        took = seconds(call)
        host = min(seconds(call, 200) for _ in range(5))
        line = f"{who} {shape}: tuned in {took:.2f} s, then {host * 1e6:.1f} us a call on the host"
        if who == "ckprof":
            record = kernel.records[-1]
            line += f"; {len(record.tested)} ran, {len(record.failures)} failed"
        print(line, file=sys.stderr)
        found.append(kernel.best_config.all_kwargs())
    print(json.dumps(found))


def main():
    winners = {}
    for who in "ckprof", "triton":
        with tempfile.TemporaryDirectory() as folder:
            caches = os.environ | {"TRITON_CACHE_DIR": folder, "CKPROF_CACHE_DIR": folder}
            command = [sys.executable, "-m", __spec__.name, who]
            winners[who] = json.loads(subprocess.check_output(command, env=caches))
    for place, shape in enumerate(SHAPES):
        call, times = launcher(product, *shape), {who: [] for who in winners}
        for who in [*winners] * 7:
            options = winners[who][place]
            times[who].append(do_bench(lambda: call(**options), 1, 5, return_mode="median"))  # noqa: B023
            time.sleep(0.02)
        for who, each in times.items():
            print(f"{who} {shape}: {sorted(each)[3] * 1e3:.1f} us with {winners[who][place]}")


if __name__ == "__main__":
    tune(sys.argv[1]) if sys.argv[1:] else main()
