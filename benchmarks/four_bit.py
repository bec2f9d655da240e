"""Tuned int4 layers beside Humming and `_weight_int4pack_mm`, by PyTorch's graphs and events.

    pip install --no-deps humming-kernels==0.1.19
    ckprof sweep configs/four-bit.yaml --out four-bit.jsonl
    python -m benchmarks.four_bit four-bit.jsonl

Each library goes round enough copies of the weights that none is in the L2 at its next turn.
"""

import statistics
import sys
from collections import defaultdict
from functools import partial

import torch
from humming.layer import HummingLayer

import ckprof
from benchmarks.racing import ROTATED_BYTES, race

GROUP = 128
LAYER = {"dtype": "bf16", "weights": "int4", "zero_point": True}
RANGES = {16: "1 to 16", 256: "17 to 256", sys.maxsize: "over 256"}
MOST_FOR_PYTORCH = 64  # rows, past which its kernel is many times slower than the others

normal = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
words = partial(torch.randint, -(2**31), 2**31, dtype=torch.int32, device="cuda")


def humming(n, k):
    config = {"dtype": "uint4", "group_size": GROUP, "has_zero_point": True}
    layer = HummingLayer(n, k, config, torch_dtype=torch.bfloat16).cuda()
    layer.load_from_unquantized(normal(n, k))
    layer.transform()
    return partial(layer, use_pdl=False)


def int4pack(n, k):
    packed = torch._convert_weight_to_int4pack(words((n, k // 8)).view(torch.uint8), 8)
    scales = normal(k // GROUP, n, 2)
    return lambda x: torch._weight_int4pack_mm(x, packed, GROUP, scales)


def bound(tuned, n, k):
    scales, zeros = normal(n, k // GROUP), words((n // 8, k // GROUP))
    return tuned.bind(b=words((n, k // 8)), scale_b=scales, zero_b=zeros)


@torch.no_grad()
def main(path):
    by_layer, gains = defaultdict(list), defaultdict(list)
    for record in ckprof.read_records(path):
        if record.op == "gemm":
            by_layer[record.problem["n"], record.problem["k"]].append(record)
    for (n, k), records in by_layer.items():
        sizes = [record.problem["m"] for record in records]
        tuned = ckprof.autotune("gemm", m=sizes, n=n, k=k, **LAYER, results=records)
        copies = 2 + int(2 * ROTATED_BYTES / n / k)
        makers = {"ckprof": partial(bound, tuned), "humming": humming, "int4pack": int4pack}
        layers = {name: [make(n, k) for _ in range(copies)] for name, make in makers.items()}
        for record in records:
            m = record.problem["m"]
            rivals = {x: layers[x] for x in layers if x != "int4pack" or m <= MOST_FOR_PYTORCH}
            a = normal(m, k)
            times = race({name: [partial(f, a) for f in each] for name, each in rivals.items()})
            gain = min(us for name, us in times.items() if name != "ckprof") / times["ckprof"]
            gains[min(end for end in RANGES if m <= end)].append(gain)
            shown = ", ".join(f"{name} {us:.1f}" for name, us in times.items())
            print(f"{m}x{n}x{k}: {shown} us; {gain:.2f}x; its record has {record.best.time_us:.1f}")
    for end, each in sorted(gains.items()):
        print(
            f"m {RANGES[end]}: mean {statistics.geometric_mean(each):.2f}x, least {min(each):.2f}x"
        )


if __name__ == "__main__":
    main(sys.argv[1])
