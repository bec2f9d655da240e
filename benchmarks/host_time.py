"""What an eager call of `Tuned` costs the host: python -m benchmarks.host_time"""

import statistics
import time

import torch

import ckprof


def host_us(function, calls):
    torch.cuda.synchronize()
    began = time.perf_counter()
    for arguments in calls:
        function(*arguments)
    return (time.perf_counter() - began) * 1e6 / len(calls)


@torch.no_grad()
def main():
    linear = ckprof.autotune("gemm", m=[128, 1024], n=1024, k=1024, dtype="bf16", layout="NT")
    x, weight = (torch.randn(1024, 1024, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    batches = [
        [(x[:m], weight) for m in range(first, first + 100)] for first in range(100, 1000, 100)
    ]
    for name, function in [
        ("at a new size", linear),
        ("at a size seen before", linear),
        ("PyTorch's linear at a new size", torch.nn.functional.linear),
        ("PyTorch's linear at a size seen before", torch.nn.functional.linear),
    ]:
        print(f"{name}: {statistics.median(host_us(function, each) for each in batches):.1f} us")


if __name__ == "__main__":
    main()
