"""Kernel Tuner on the 96 instances of examples/user_transpose.py. It needs `kernel_tuner`.

time python -m benchmarks.kernel_tuner_peer
"""

from pathlib import Path

import numpy as np
from kernel_tuner import tune_kernel

from ckprof.tunable.files import load

EXAMPLE = Path(__file__).parents[1] / "examples" / "user_transpose.py"

op = load(EXAMPLE)
n = op.problem().values()["n"]
x = np.random.default_rng(0).standard_normal((n, n), np.float32)
results, _ = tune_kernel(
    "transpose",
    EXAMPLE.with_suffix(".cu").read_text(),
    problem_size=(n, n),
    arguments=[np.zeros_like(x), x, np.int32(n)],
    tune_params=dict(op.space.axes),
    grid_div_y=["block_size_x"],
    answer=[x.T.copy(), None, None],
    lang="cupy",
    quiet=True,
)
print(f"{len(results)} configurations, the best in {min(r['time'] for r in results) * 1e3:.1f} us")
for stage in "compile", "verification", "benchmark":
    print(f"{stage}: {sum(result[f'{stage}_time'] for result in results) / 1e3:.1f} s")
