"""A square transpose whose parameters are macros: ckprof tune examples/user_transpose.py"""

import ckprof
from ckprof import In, Out

transpose = ckprof.Tunable(
    "user_transpose.cu",
    problem={"n": 8192},
    params={
        "block_size_x": [16, 32, 64],
        "block_size_y": [2, 4, 8, 16],
        "PAD": [0, 1],
        "UNROLL": [1, 2, 4, 8],
    },
    arguments=lambda n: {"y": Out("fp32", (n, n)), "x": In("fp32", (n, n)), "n": n},
    block=lambda block_size_x, block_size_y: (block_size_x, block_size_y),
    grid=lambda n, block_size_x: [ckprof.ceil_div(n, block_size_x)] * 2,
    reference=lambda x: x.T,
    tolerance=0,
)
