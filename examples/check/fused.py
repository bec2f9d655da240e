"""A candidate for rms_norm.py."""

import torch
import triton
import triton.language as tl


@triton.jit
def rms_norm(y, x, weight, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0) * n + columns, columns < n
    row = tl.load(x + places, inside, 0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row) / n + 1e-5)
    tl.store(y + places, row * scale * tl.load(weight + columns, inside), inside)


def run(x, weight):
    y, n = torch.empty_like(x), x.shape[-1]
    rms_norm[(len(x),)](y, x, weight, n, triton.next_power_of_2(n))
    return y
