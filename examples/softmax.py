import numpy as np

import ckprof
from ckprof import In, Out


def reference(x):
    weights = np.exp(x - x.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def arguments(m, n, lanes, threads):
    tensors = {"y": Out("fp32", (m, n)), "x": In("fp32", (m, n))}
    return tensors | {"m": m, "n": n, "lanes": lanes, "threads": threads}


softmax = ckprof.Tunable(
    "softmax.cu",
    host="launch_softmax",
    problem={"m": 16384, "n": 1024},
    params={"lanes": [1, 32], "threads": [64, 128, 256, 512]},
    runtime=["lanes", "threads"],
    arguments=arguments,
    reference=reference,
    baselines={"torch": lambda x: x.softmax(1)},
)
