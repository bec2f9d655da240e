"""Does a reported time hold behind an ordinary kernel, as in a model? It needs a GPU and PyTorch.

python -m benchmarks.in_context [--pdl]

The timer here is PyTorch's. A small `add_` runs before each product, and its own time is taken off.
Its data is always cold, as a large product evicts it, which would else count as the product's time.
"""

import sys
from functools import partial

import torch

import ckprof
from benchmarks.racing import ROTATED_BYTES, race

SHAPES = [(384, 768, 768), (384, 1024, 1024), (384, 3072, 768), (16, 4096, 4096), (128, 4096, 4096)]
SHAPES += [(1024, 1024, 1024), (2048, 2048, 2048), (172, 2048, 8192)]
SHAPES += [(574, 2048, 8192), (512, 512, 32768)]  # whose times depend on where their blocks start
LAUNCHES = 64
SHARE, MICROSECONDS = 0.03, 0.2  # the reported time has to be within either


def holds(m, n, k):
    flags = {"m": m, "n": n, "k": k, "dtype": "bf16", "layout": "NT"}
    record = ckprof.profile("gemm", pdl="--pdl" in sys.argv, **flags)
    tuned = ckprof.autotune("gemm", results=[record], **flags)
    normal = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    sets = min(LAUNCHES, 2 + ROTATED_BYTES // (2 * (m * k + n * k + m * n)))
    tensors = [(normal(m, k), normal(n, k) / k**0.5, normal(m, n)) for _ in range(sets)]
    tensors *= max(1, min(LAUNCHES, round(1000 / record.best.time_us)) // sets)

    def behind_another(product, other, each):
        other.add_(1)
        product(*each)

    def spaced(product):
        others = torch.zeros(len(tensors), 132 * 1024, device="cuda")
        pairs = zip(others, tensors, strict=True)
        return [partial(behind_another, product, *pair) for pair in pairs]

    products = {"ours": tuned, "torch": lambda a, b, d: torch.mm(a, b.T, out=d)}
    calls = {name: spaced(product) for name, product in products.items()}
    times = race(calls | {"other": spaced(lambda *_: None)})
    ours, theirs = (times[name] - times["other"] for name in products)
    reported = record.best.time_us
    is_close = abs(reported - ours) <= max(SHARE * ours, MICROSECONDS)
    print(
        f"{m}x{n}x{k}: reported {reported:.2f} us, {record.speedup(record.rival):.2f}x cuBLASLt; "
        f"in context {ours:.2f} us, {theirs / ours:.2f}x torch.mm; "
        + ("holds" if is_close else "DOES NOT HOLD"),
        flush=True,
    )
    return is_close


if __name__ == "__main__":
    verdicts = [holds(*shape) for shape in SHAPES]
    sys.exit(0 if all(verdicts) else 1)
