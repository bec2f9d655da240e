"""The first half of a BERT feed-forward layer, by a tuned kernel: python examples/bert_ffn.py

It needs a GPU and PyTorch, and compares the kernel with PyTorch's own fused call.
"""

import statistics
import time

import torch

import ckprof

TOKENS, HIDDEN, WIDE = 49152, 768, 3072


class TunedIntermediate(torch.nn.Module):
    """gelu(linear(x)) for inference, on the weights as nn.Linear stores them."""

    def __init__(self, linear: torch.nn.Linear, tokens: list[int]) -> None:
        super().__init__()
        self.linear = linear
        self.kernel = ckprof.autotune(
            "gemm-fastgelu", m=tokens, n=linear.out_features, k=linear.in_features, layout="NT"
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.kernel(x.flatten(0, -2), self.linear.weight, self.linear.bias)
        return y.unflatten(0, x.shape[:-1])


def burst(call, launches: int) -> tuple[float, float]:
    """Microseconds a call on the GPU and on the host, after a rest."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    time.sleep(0.005)
    torch.cuda._sleep(2_000_000)  # so that the calls queue up
    start.record()
    began = time.perf_counter()
    for _ in range(launches):
        call()
    host = time.perf_counter() - began
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / launches, host * 1e6 / launches


@torch.inference_mode()
def main() -> None:
    linear = torch.nn.Linear(HIDDEN, WIDE, device="cuda", dtype=torch.float16)
    layer = TunedIntermediate(linear, [384, TOKENS])
    x = torch.randn(TOKENS, HIDDEN, device="cuda", dtype=torch.float16)
    weight, bias = linear.weight, linear.bias

    def fused() -> torch.Tensor:
        return torch._addmm_activation(bias, x, weight.T, use_gelu=True)

    def tuned() -> torch.Tensor:
        return layer.kernel(x, weight, bias)

    ours, theirs = layer(x.view(128, 384, HIDDEN)).flatten(0, 1), fused()
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    print(layer.kernel)
    print(f"the same values: the largest difference is {(ours - theirs).abs().max():.1e}")

    rounds = [(burst(fused, 3)[0], burst(tuned, 3)[0], burst(tuned, 100)[1]) for _ in range(15)]
    before, after, host = map(statistics.median, zip(*rounds, strict=True))
    print(f"PyTorch's fused call {before:.1f} us, tuned {after:.1f} us: {before / after:.2f}x")
    print(f"host time {host:.1f} us a call, with the allocation of its output")


if __name__ == "__main__":
    main()
