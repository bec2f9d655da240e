"""Does a reported time hold behind an ordinary kernel, as in a model? It needs a GPU and PyTorch.

python -m benchmarks.in_context [--pdl]

The timer here is PyTorch's. A small `add_` runs before each product, and its own time is taken off.
Its data is always cold, as a large product evicts it, which would else count as the product's time.
"""

import random
import statistics
import sys
import time
from functools import partial

import torch

import ckprof

SHAPES = [(384, 768, 768), (384, 1024, 1024), (384, 3072, 768), (16, 4096, 4096), (128, 4096, 4096)]
SHAPES += [(1024, 1024, 1024), (2048, 2048, 2048), (172, 2048, 8192)]
SHAPES += [(574, 2048, 8192), (512, 512, 32768)]  # whose times depend on where their blocks start
ROUNDS, LAUNCHES, ROTATED_BYTES = 21, 64, 110_000_000
SHARE, MICROSECONDS = 0.03, 0.2  # the reported time has to be within either


def captured(calls):
    for call in calls:
        call()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in calls:
            call()
    return graph


def microseconds(graphs):
    """Returns the median of each, over shuffled rounds.

    As docs/method.md explains, each round follows a wait for another stream, and starts at a random
    group of SMs. Here the read that empties the L2 moves that start, by its random count of blocks.
    """
    samples = {name: [] for name in graphs}
    rows = ROTATED_BYTES // 4096
    flushed, other = torch.zeros(2 * rows, 1024, device="cuda"), torch.cuda.Stream()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(ROUNDS):
        for name in random.sample(list(graphs), len(graphs)):
            time.sleep(0.002)
            with torch.cuda.stream(other):
                torch.cuda._sleep(1)
            torch.cuda.current_stream().wait_stream(other)
            flushed[: random.randrange(rows, 2 * rows)].sum(1)
            torch.cuda._sleep(1_500_000)  # while the host queues the graph
            start.record()
            graphs[name].replay()
            end.record()
            end.synchronize()
            samples[name].append(1e3 * start.elapsed_time(end))
    return {name: statistics.median(each) for name, each in samples.items()}


def holds(m, n, k):
    flags = {"m": m, "n": n, "k": k, "dtype": "bf16", "layout": "NT"}
    record = ckprof.profile("gemm", pdl="--pdl" in sys.argv, **flags)
    tuned = ckprof.autotune("gemm", results=[record], **flags)
    normal = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    sets = min(LAUNCHES, 2 + ROTATED_BYTES // (2 * (m * k + n * k + m * n)))
    tensors = [(normal(m, k), normal(n, k) / k**0.5, normal(m, n)) for _ in range(sets)]
    tensors *= max(1, min(LAUNCHES, round(1000 / record.best.time_us)) // sets)

    def spaced(product):
        others = torch.zeros(len(tensors), 132 * 1024, device="cuda")
        calls = [
            (partial(x.add_, 1), partial(product, *each))
            for x, each in zip(others, tensors, strict=True)
        ]
        return captured([call for pair in calls for call in pair]), others

    products = {"ours": tuned, "torch": lambda a, b, d: torch.mm(a, b.T, out=d)}
    graphs = {name: spaced(product) for name, product in products.items()}
    graphs["other"] = spaced(lambda *_: None)
    whole = microseconds({name: graph for name, (graph, _) in graphs.items()})
    ours, theirs = ((whole[name] - whole["other"]) / len(tensors) for name in products)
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
