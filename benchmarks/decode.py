"""Tuned paged decoding beside FlashInfer, by PyTorch's graphs and events.

pip install --no-deps flashinfer-python==0.6.13 apache-tvm-ffi
ckprof sweep configs/attention.yaml --tag decode --out decode.jsonl
python -m benchmarks.decode decode.jsonl
"""

import statistics
import sys
from functools import partial

import flashinfer
import torch

import ckprof
from benchmarks.racing import ROTATED_BYTES, race
from ckprof.ops.attention.paged import Decode

MORE = 8  # times the usual bytes go round, as a policy of eviction may keep some in the L2

normal = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
integers = partial(torch.as_tensor, dtype=torch.int32, device="cuda")


def planned_flashinfer(p, pages, lengths, counts):
    workspace = torch.zeros(1 << 28, dtype=torch.uint8, device="cuda")
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        workspace, "NHD", use_tensor_cores=True, backend="fa2"
    )
    starts = integers([0, *counts.cumsum(0).tolist()])
    sizes = p.heads, p.kv_heads, p.head_dim, p.page_size
    types = dict.fromkeys(["q_data_type", "kv_data_type"], torch.bfloat16)
    wrapper.plan(starts, pages, (lengths - 1) % p.page_size + 1, *sizes, **types)
    return partial(wrapper.run, enable_pdl=False)


def gain(record):
    p = Decode.of(**record.problem)
    lengths, pages = integers(p.drawn_lengths), integers(torch.randperm(p.cache_pages))
    counts = (lengths + p.page_size - 1) // p.page_size
    table = integers(torch.full((p.batch, p.table_width), -1))
    table[torch.arange(p.table_width, device="cuda") < counts[:, None]] = pages
    shape = 2, p.cache_pages, p.page_size, p.kv_heads, p.head_dim
    caches = [tuple(normal(shape)) for _ in range(1 + int(MORE * ROTATED_BYTES / p.bytes))]
    ours = ckprof.autotune(record.op, **record.problem, results=[record])
    theirs, q = planned_flashinfer(p, pages, lengths, counts), normal(p.batch, p.heads, p.head_dim)
    calls = {
        "ckprof": [partial(ours, q, *kv, table, lengths) for kv in caches],
        "flashinfer": [partial(theirs, q, kv) for kv in caches],
    }
    torch.testing.assert_close(*(each[0]() for each in calls.values()), atol=0.02, rtol=0.02)
    times = race(calls)
    print(f"{p.label}:", ", ".join(f"{name} {us:.1f} us" for name, us in times.items()))
    return times["flashinfer"] / times["ckprof"]


if __name__ == "__main__":
    gains = [gain(x) for x in ckprof.read_records(sys.argv[1]) if x.op == "attention-decode"]
    print(f"mean {statistics.geometric_mean(gains):.2f}x, least {min(gains):.2f}x")
