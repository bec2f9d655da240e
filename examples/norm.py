import numpy as np

import ckprof
from ckprof import In, Launch, Out, Scratch

norm = ckprof.Tunable(
    "norm.cu",
    problem={"n": 1 << 26},
    params={"blocks": [66, 132, 264, 396, 528, 792, 1056, 2112], "threads": [128, 256, 512, 1024]},
    runtime=["blocks", "threads"],
    arguments=lambda n, blocks: {
        "length": Out("fp32", 1),
        "x": In("fp32", n),
        "sums": Scratch("fp64", blocks, zeroed=True),
    },
    launches=lambda n, blocks, threads: [
        Launch("sum_squares", blocks, threads, ["sums", "x", n]),
        Launch("finish", 1, 32, ["length", "sums", blocks]),
    ],
    reference=lambda x: np.linalg.norm(x),
)
