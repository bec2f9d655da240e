"""A templated reduction, in two types: ckprof tune examples/row_sum.py --dtype fp16,fp32"""

import ckprof
from ckprof import In, Out

row_sum = ckprof.Tunable(
    "row_sum.cu",
    entry="row_sum<ELEMENT, {THREADS}, {UNROLL}>",
    defines=lambda dtype: {"ELEMENT": {"fp16": "half", "fp32": "float"}[dtype]},
    problem={"m": 8192, "n": 8192, "dtype": "fp16"},
    params={"THREADS": [64, 128, 256, 512], "UNROLL": [1, 4, 16]},
    constraints=lambda THREADS, UNROLL: THREADS * UNROLL <= 4096,
    arguments=lambda m, n, dtype: {"sums": Out("fp32", m), "x": In(dtype, (m, n)), "n": n},
    block=lambda THREADS: THREADS,
    grid=lambda m: m,
    reference=lambda x: x.sum(axis=1),
)
