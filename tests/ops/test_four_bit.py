"""4-bit weights are read as checkpoints store them, by both families and in all three ops."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ckprof as api
from ckprof import UsageError, ops
from ckprof.core.target import Target
from ckprof.profiler.selection import survey

MMA = "mma_128x16_w32x16_k256_s3_v16_w4"
WGMMA = "wgmma_128x16_pingpong_c1x1_s3_w4"
DIRECT = "mma_32x8_direct_w4_s2_w4"
EACH_KERNEL = {"instance": [MMA, WGMMA, DIRECT]}
INT4 = {"weights": "int4", "zero_point": True, "dtype": "bf16"}
FORMATS = [
    INT4,
    {"weights": "int4", "group_size": 0},
    {"weights": "int4", "packing": "awq", "group_size": 32},
    {"weights": "int4", "packing": "gptq", "act_order": True, "dtype": "bf16"},
    {"weights": "mxfp4", "dtype": "bf16"},
    {"weights": "mxfp4", "dtype": "fp16"},
    {"weights": "int4", "packing": "int4pack", "dtype": "bf16", "group_size": 32},
]


def words(value, *shape):
    return np.full(shape, value, np.uint32).view(np.int32)


def halves(value, *shape):
    return np.full(shape, value, np.float16)


def passes(record):
    assert record.tested and not record.failures, record.failures


@pytest.mark.parametrize(
    ("packing", "b", "zero", "expected"),
    [
        ("compressed-tensors", words(0xFFFFFFFF, 8, 16), None, [448] * 8),
        ("awq", words(0xFFFFFFFF, 128, 1), 0x88888888, [448] * 8),
        ("gptq", words(0xFFFFFFFF, 16, 8), 0x77777777, [448] * 8),
        ("awq", words(0x76543210, 128, 1), 0, [64 * x for x in (0, 4, 1, 5, 2, 6, 3, 7)]),
        ("gptq", words(0x88888888, 16, 8), 0x77777770, [448] + [0] * 7),
    ],
)
def test_each_packing_gives_its_known_values(compute, packing, b, zero, expected):
    inputs = {"a": halves(1, 1, 128), "b": b, "scale_b": halves(0.5, 8, 1)}
    if zero is not None:
        inputs |= {"scale_b": inputs["scale_b"].T, "zero_b": words(zero, 1, 1)}
    flags = {"weights": "int4", "packing": packing, "instance": MMA}
    assert compute("gemm", inputs, m=1, n=8, k=128, **flags)["d"][0].tolist() == expected


def test_each_term_takes_the_scale_of_its_own_group(compute):
    g_idx = np.random.default_rng(0).permutation(np.arange(256, dtype=np.int32) // 128)
    inputs = {"a": np.eye(16, 256, dtype=np.float16), "b": words(0x99999999, 32, 8), "g_idx": g_idx}
    inputs |= {"zero_b": words(0x77777777, 2, 1), "scale_b": np.float16([[3] * 8, [5] * 8])}
    flags = {"weights": "int4", "packing": "gptq", "act_order": True, "instance": MMA}
    d = compute("gemm", inputs, m=16, n=8, k=256, **flags)["d"]
    assert d[:, 0].tolist() == [(3, 5)[group] for group in g_idx[:16]]


def test_pytorchs_packing_gives_its_known_values(compute):
    """Lane 4r + l has terms 2l and 2l + 1 of every eight in row r, and a word has 32 of a row."""
    b = words(0x88888888, 1, 1, 32, 4)
    b[0, 0, 4 * 5 + 3, 2] += 7 << 20  # the second term of the second eight
    scales = np.broadcast_to(np.float16([0.5, 0.25]), (1, 8, 2))
    inputs = {"a": np.arange(128, dtype=np.float16)[None] % 100, "b": b, "scale_b": scales}
    flags = {"weights": "int4", "packing": "int4pack", "instance": DIRECT}
    d = compute("gemm", inputs, m=1, n=8, k=128, **flags)["d"][0]
    assert (d - d[0]).tolist() == pytest.approx([0] * 5 + [3.5 * (64 + 8 + 7), 0, 0], abs=1)


def test_mxfp4_gives_its_known_values(compute):
    b = np.uint8([[0xF7] * 16, [0x77] * 16, *([code] + [0] * 15 for code in range(16))])
    inputs = {"a": halves(1, 1, 32), "b": b, "scale_b": np.full((18, 1), 128, np.uint8)}
    d = compute("gemm", inputs, m=1, n=18, k=32, weights="mxfp4", instance=MMA)["d"]
    doubled = [0, 1, 2, 3, 4, 6, 8, 12]
    assert d[0].tolist() == [0, 384, *doubled, *(-x for x in doubled)]


@pytest.mark.parametrize("flags", FORMATS, ids=lambda flags: " ".join(map(str, flags.values())))
def test_each_format_passes_on_any_shape(profile, flags):
    unit = 32 if flags["weights"] == "mxfp4" else flags.get("group_size", 128) or 8
    unit = 128 if flags.get("packing") == "int4pack" else unit

    @settings(max_examples=3)
    @given(st.integers(1, 40), st.integers(1, 25), st.integers(1, 520 // unit))
    def check(m, eights, units):
        passes(profile("gemm", m=m, n=8 * eights, k=unit * units, **flags, **EACH_KERNEL))

    check()


@pytest.mark.parametrize(
    "instance",
    [
        "wgmma_128x32_coop_c2x1_s3_streamk_w4",
        "wgmma_256x48_coop_c1x2_s2_w4",
        "wgmma_64x16_pingpong_k3_s4_w4_r3",
        "mma_128x128_w32x64_k256_s2_v16_w4_split3",
        "mma_16x4_direct_w4_s1_w4",
    ],
)
def test_ways_to_share_the_work(profile, instance):
    flags = {"bias": True, "activation": "silu", "instance": instance, "edge_draws": True}
    record = profile("gemm", m=50, n=264, k=896, **INT4, **flags)
    assert not record.failures and (record.tested or "wgmma needs" in record.instances[0].reason)


@pytest.mark.parametrize("packing", ["awq", "gptq", "compressed-tensors"])
def test_any_rows_of_a_checkpoint_are_those_of_the_whole(packing):
    flags = {"n": 24, "k": 32, "weights": "int4", "packing": packing, "group_size": 32}
    whole, part = (
        ops.built_in("gemm").problem.of(**flags | {"n": n}).matmul.b.checkpoint for n in (24, 8)
    )
    drawn = np.random.default_rng(0).integers
    inputs = {x.name: drawn(1 << 10, size=x.shape).astype(x.dtype.numpy) for x in whole.tensors}
    rows = part.dequantized(whole.rows(inputs, 8, 16), np, np.float64)
    assert np.array_equal(rows, whole.dequantized(inputs, np, np.float64)[8:16])


def test_odd_sizes_and_strides(profile):
    flags = {"lda": 137, "beta": 0.5, "instance": MMA.replace("v16", "v2")}
    passes(profile("gemm", m=5, n=13, k=128, **INT4, **flags))


@pytest.mark.parametrize(
    ("op", "flags"),
    [
        ("gemm-gated", INT4),
        ("grouped-gemm", {"weights": "mxfp4", "groups": 37, "routing": "skewed"}),
        ("grouped-gemm", {**FORMATS[3], "groups": 3, "gated": True}),
    ],
)
def test_gated_and_grouped(profile, op, flags):
    instances = [f"{MMA}_split2", WGMMA, WGMMA.replace("c1x1", "k2"), DIRECT]
    passes(profile(op, m=45, n=88, k=256, **flags, instance=instances))


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_89", "sm_90a", "sm_120"])
def test_every_gpu_has_an_instance(arch):
    target = Target.of(arch)
    shapes = [("gemm", 1, 2880, 2880), ("gemm-gated", 7, 8, 32), ("grouped-gemm", 4, 5760, 2880)]
    for name, m, n, k in shapes:
        op = ops.built_in(name)
        for flags in FORMATS[1], FORMATS[2], FORMATS[5]:
            problem = op.problem.of(m=m, n=n, k=k, **{"dtype": "fp16", **flags})
            first = next(x.instance for x in survey(op, problem, target) if not x.reason)
            assert op.instance(first.name) == first


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"weights": "int4", "k": 2880}, "no multiple of its groups of 128"),
        ({"weights": "mxfp4", "k": 48}, "no multiple of its groups of 32"),
        ({"weights": "int4", "group_size": 48}, "32, 64, 128 or 0"),
        ({"weights": "int4", "packing": "awq", "n": 12}, "no multiple of 8"),
        ({"weights": "int4", "layout": "NN"}, "--layout NT"),
        ({"weights": "int4", "dtype": "fp32"}, "fp16 or bf16"),
        ({"weights": "int4", "act_order": True}, "--packing gptq"),
        ({"weights": "mxfp4", "zero_point": True}, "for --weights int4"),
        ({"group_size": 0}, "for --weights int4"),
    ],
)
def test_what_no_checkpoint_has_is_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        ops.built_in("gemm").problem.of(**flags)


def test_a_g_idx_with_unequal_groups_is_refused_or_gives_nan(profile, npy):
    flags = {"n": 8, "k": 256, "weights": "int4", "packing": "gptq", "act_order": True}
    g_idx = (np.arange(256) > 100).astype(np.int32)
    with pytest.raises(UsageError, match="each group 128 terms"):
        profile("gemm", m=1, **flags, load=npy(g_idx=g_idx))
    tuned = api.autotune("gemm", m=1, **flags, instance=MMA, backend="emulator", edge_draws=False)
    d = tuned(halves(1, 1, 256), words(0, 32, 8), halves(1, 2, 8), words(0, 2, 1), g_idx)
    assert np.isnan(d).all()


def test_a_bound_function_repacks_once_and_serves_any_m():
    flags = {"n": 24, "k": 128, "weights": "int4", "backend": "emulator", "edge_draws": False}
    tuned, random = api.autotune("gemm", m=[1, 16], instance=MMA, **flags), np.random.default_rng(0)
    values = random.integers(16, size=(24, 128), dtype=np.uint32)
    b = (values.reshape(24, 16, 8) << np.arange(0, 32, 4)).sum(-1).astype(np.uint32).view(np.int32)
    layer = tuned.bind(b=b, scale_b=halves(0.5, 24, 1))
    b[:] = 0  # which a function that repacked at each call would see
    for m in 1, 7, 50:
        a = random.integers(-2, 3, (m, 128)).astype(np.float16)
        assert np.array_equal(layer(a), a @ (values.T - 8.0) / 2)


@pytest.mark.parametrize(
    "flags", [*FORMATS[:5], FORMATS[6]], ids=lambda flags: " ".join(map(str, flags.values()))
)
def test_pytorch_dequantises_as_the_reference_does(flags):
    torch = pytest.importorskip("torch", reason="needs the torch extra")
    op = ops.built_in("gemm")
    problem, random = op.problem.of(m=2, n=16, k=256, **flags), np.random.default_rng(0)
    weights = problem.matmul.b.checkpoint
    inputs = {"a": random.normal(size=(2, 256))}
    for tensor in weights.tensors:
        drawn = random.integers(256, size=tensor.nbytes, dtype=np.uint8).view(tensor.dtype.numpy)
        is_float = not tensor.dtype.is_integer
        inputs[tensor.name] = (
            random.random(tensor.shape) if is_float else drawn.reshape(tensor.shape)
        )
    problem.completed(inputs, (), 0)
    d = op.formula(problem, torch, {name: torch.tensor(x) for name, x in inputs.items()})["d"]
    assert np.allclose(d, inputs["a"] @ weights.dequantized(inputs, np, np.float64).T)


@pytest.mark.gpu
@pytest.mark.parametrize("flags", FORMATS[:5:2], ids=["compressed-tensors", "awq", "mxfp4"])
def test_the_gpus_reference_agrees_with_the_hosts(profile, flags):
    record = profile("gemm", m=4096, n=2056, k=4096, **flags, instance=MMA)
    assert record.gpu_reference and record.tested and not record.failures
