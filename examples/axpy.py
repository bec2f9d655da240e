"""An update in place: ckprof tune examples/axpy.py --n 1000002 --alpha 0.5"""

import ckprof
from ckprof import In, InOut

axpy = ckprof.Tunable(
    "axpy.cu",
    problem={"n": 1 << 26, "alpha": 2.0},
    params={"WIDTH": [1, 2, 4], "THREADS": [128, 256, 512]},
    constraints=lambda n, WIDTH: n % WIDTH == 0,
    arguments=lambda n, alpha: {"y": InOut("fp32", n), "x": In("fp32", n), "alpha": alpha, "n": n},
    block=lambda THREADS: THREADS,
    grid=lambda n, WIDTH, THREADS: ckprof.ceil_div(n, WIDTH * THREADS),
    reference=lambda y, x, alpha: y + alpha * x,
)
