"""A Triton softmax, tuned in both ways.

ckprof tune examples/triton_softmax.py    # as an op, with every flag
python examples/triton_softmax.py         # under the decorator, which needs PyTorch
"""

import numpy as np
import triton
import triton.language as tl

import ckprof
from ckprof import In, Out


@triton.jit
def softmax(y, x, n, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0) * n, tl.arange(0, BLOCK)
    top, total = -float("inf"), 0.0
    for first in range(0, n, BLOCK):
        values = tl.load(x + row + first + columns, first + columns < n, -float("inf"))
        new_top = tl.maximum(top, tl.max(values))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(values - new_top))
        top = new_top
    for first in range(0, n, BLOCK):
        places, inside = row + first + columns, first + columns < n
        tl.store(y + places, tl.exp(tl.load(x + places, inside) - top) / total, inside)


def reference(x):
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


tunable = ckprof.Tunable(
    softmax,
    problem={"m": 16, "n": 5000},
    params={"BLOCK": [1024, 4096], "num_warps": [4, 8]},
    arguments=lambda m, n: {"y": Out("fp32", (m, n)), "x": In("fp32", (m, n)), "n": n},
    grid=lambda m: m,
    reference=reference,
)

if __name__ == "__main__":
    import torch

    configs = [triton.Config({"BLOCK": block}) for block in (1024, 2048, 4096)]
    tuned = ckprof.triton.autotune(
        configs, key=["n"], reference=lambda x: torch.softmax(x, 1), outputs=["y"]
    )(softmax)
    x = torch.randn(16, 5000, device="cuda" if torch.cuda.is_available() else "cpu")
    y = torch.empty_like(x)
    tuned[(len(x),)](y, x, x.shape[1])
    print(tuned.best_config, "is off by", float((y - torch.softmax(x, 1)).abs().max()))
