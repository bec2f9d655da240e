"""A program that knows nothing of ckprof: ckprof run --out winners.jsonl examples/program.py"""

import sys

import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"BLOCK": block}) for block in (256, 1024, 4096)], key=["n"])
@triton.jit
def squares(y, x, n, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + places, places < n)
    tl.store(y + places, values * values, places < n)


def main(n):
    x = torch.linspace(0, 1, n, device="cuda" if torch.cuda.is_available() else "cpu")
    y = torch.empty_like(x)
    squares[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](y, x, n)
    print(f"mean square {y.mean():.3f}, with {squares.best_config.kwargs}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000)
