import numpy as np

import ckprof
from ckprof import In, Out

row_sort = ckprof.Tunable(
    "row_sort.cu",
    entry="sort_rows<{THREADS}, {ITEMS}, {BITS}>",
    problem={"m": 8192, "n": 2048},
    params={"THREADS": [64, 128, 256], "ITEMS": [4, 8, 16, 32], "BITS": [4, 5]},
    constraints=lambda n, THREADS, ITEMS: n == THREADS * ITEMS,
    arguments=lambda m, n: {
        "sorted": Out("uint32", (m, n)),
        "keys": In("uint32", (m, n), make=lambda rng: rng.integers(2**32, size=(m, n))),
    },
    grid=lambda m: m,
    block=lambda THREADS: THREADS,
    reference=lambda keys: np.sort(keys),
)
