"""A graph's layers are found by what they compute, and near misses are not."""

import math

import pytest

torch = pytest.importorskip("torch", reason="needs the torch extra")

from ckprof.graphs.costs import costs  # noqa: E402
from ckprof.graphs.find import find  # noqa: E402
from ckprof.graphs.match import problem_of  # noqa: E402

F = torch.nn.functional


def found(function, *shapes):
    """Returns what `find` makes of the function, on fp16 tensors of those shapes."""
    results = []
    inputs = [torch.ones(shape, dtype=torch.float16) for shape in shapes]
    backend = lambda module, _: results.append(find(module.graph)) or module.forward  # noqa: E731
    torch.compiler.reset()
    torch.compile(function, backend=backend, fullgraph=True)(*inputs)
    return results[0]


def largest(function, *shapes):
    """Returns the flags of the largest match, or else the reason that there is none."""
    result = found(function, *shapes)
    if not result.matches:
        return next(iter(result.unfit.values()))
    return problem_of(result.matches[0]).label.split(" fp16")[1].strip()


@pytest.mark.parametrize(
    ("activation", "name"),
    [
        (lambda x: x * torch.sigmoid(1.702 * x), "gelu-quick"),
        (lambda x: x / (1 + (-x).exp()), "silu"),
        (lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), "gelu-erf"),
        (lambda x: 0.5 * x * (1 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x))), "gelu"),
        (lambda x: F.silu(F.dropout(x, training=False).float()).half(), "silu"),
        (lambda x: x * torch.sigmoid(1.7 * x), None),
        (lambda x: F.silu(x) + 1e-12 * x**3, None),
        (lambda x: F.silu(x.clamp(max=1e4)), None),
        (lambda x: F.silu(x.bfloat16()).half(), None),
        (lambda x: F.silu(x).sin(), None),  # where Inductor has it for nothing
    ],
)
def test_activations(activation, name):
    flags = largest(lambda x, w: activation(F.linear(x, w)), (6, 8), (16, 8))
    assert flags == ("NT" if name is None else f"NT activation={name}")


@pytest.mark.parametrize(
    ("halves", "is_gated"),
    [
        (lambda x: (x[..., 8:], x[..., :8]), True),
        (lambda x: x.split(8, dim=-1), True),
        (lambda x: (x[..., ::2], x[..., 1::2]), False),
        (lambda x: (x[..., :8], x[..., :8]), False),
        (lambda x: (x[..., :8], x[..., 7:15]), False),
    ],
)
def test_a_gate_that_is_sliced_from_one_product(halves, is_gated):
    def function(x, w):
        gate, up = halves(F.linear(x, w))
        return F.silu(gate) * up

    assert (found(function, (6, 8), (16, 8)).matches[0].op == "gemm-gated") == is_gated


def rms(x, epsilon=1e-6, axis=-1):
    return x * torch.rsqrt(x.float().pow(2).mean(axis, keepdim=True) + epsilon)


def spelled_layer_norm(x, w, b):
    centred = x - x.mean(-1, keepdim=True)
    return b + centred / (centred.square().sum(-1, keepdim=True) / 16 + 1e-3).sqrt() * w


NO_NORM = "it is neither a layer norm nor an RMS norm of the last axis"


@pytest.mark.parametrize(
    ("function", "flags"),
    [
        (lambda x, w, b: w * rms(x).half(), "epsilon=1e-06 no-residual rms"),
        (
            lambda x, w, b: (rms(x.float()) * (1 + w.float())).type_as(x),
            "epsilon=1e-06 no-residual rms weight-dtype=fp32",
        ),
        (spelled_layer_norm, "epsilon=0.001 no-residual"),
        (lambda x, w, b: F.layer_norm(F.dropout(x + x.flip(0), 0.0), [16], w), "epsilon=1e-05"),
        (lambda x, w, b: rms(x, axis=0), NO_NORM),
        (lambda x, w, b: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-6), NO_NORM),
        (lambda x, w, b: x * (x.var(-1, keepdim=True) + 1e-6).rsqrt(), NO_NORM),
    ],
)
def test_norms(function, flags):
    assert largest(function, (16, 16), 16, 16) == flags


def spelled(q, k, v, change=lambda x: x / 8):
    k, v = (x[:, :, None].expand(1, 2, 2, 6, 8).reshape(1, 4, 6, 8) for x in (k, v))
    return torch.softmax(change(q @ k.transpose(2, 3)), -1, dtype=torch.float32).half() @ v


def gaps():
    return torch.arange(6)[:, None] - torch.arange(6)


def changed_mask(x):
    mask = gaps() < 0
    mask[0].fill_(False)
    return x.masked_fill(mask, -math.inf)


@pytest.mark.parametrize(
    ("change", "flags"),
    [
        (lambda x: x * 8**-0.5, ""),
        (lambda x: 5 * torch.tanh(x / 4 / 5), "scale=0.25 softcap=5.0"),
        (lambda x: x.masked_fill(gaps() < 0, -math.inf), "causal scale=1.0"),
        (
            lambda x: x + torch.where((gaps() < 0) | (gaps() > 2), -math.inf, 0),
            "causal scale=1.0 window=3",
        ),
        (lambda x: x.masked_fill(gaps() > 0, -math.inf), "neither causal nor a window"),
        (lambda x: x + gaps().half(), "adds a bias"),
        (lambda x: x.masked_fill(torch.rand(6, 6) < 0, -math.inf), "depends on"),
        (lambda x: x.masked_fill(gaps().__lt__(0), -math.inf), "causal scale=1.0"),
        (lambda x: x.masked_fill((gaps() < 0).__ior__(gaps() < 0), -math.inf), "changed in place"),
        (changed_mask, "changed in place"),
        (lambda x: x * x, "does more to its scores"),
    ],
)
def test_attention_that_is_spelled_out(change, flags):
    result = found(lambda *x: spelled(*x, change), (1, 4, 6, 8), *[(1, 2, 6, 8)] * 2)
    if result.matches:
        assert problem_of(result.matches[0]).label == f"1x4/2x1x8 fp16 {flags}".strip()
    else:
        assert flags and flags in next(iter(result.unfit.values()))


def test_a_causal_mask_of_pytorchs_is_ckprofs_only_with_as_many_keys_as_queries():
    def attend(q, k):
        return F.scaled_dot_product_attention(q, k, k, is_causal=True)

    assert largest(attend, (1, 2, 6, 8), (1, 2, 6, 8)) == "causal"
    assert "aligned to the first key" in largest(attend, (1, 2, 4, 8), (1, 2, 6, 8))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, w: F.linear(F.layer_norm(x, [16]), w), []),
        (lambda x, w: F.linear(F.layer_norm(x.sin(), [16]), w), ["a lost fusion"]),
        (lambda x, w: F.layer_norm(x, [16]) * 2, ["a lost fusion"]),
        (lambda x, w: F.layer_norm(x.T, [16]), ["a copy"]),
    ],
)
def test_what_a_norm_would_cost(function, expected):
    norm = found(function, (16, 16), (16, 16)).matches[-1]
    assert [cost.what for cost in costs(norm)] == expected
