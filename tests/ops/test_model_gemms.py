"""Gated, scaled and grouped products, `quantize`, and the activations of today's models."""

import math

import ml_dtypes
import numpy as np
import pytest
from arrays import BACKEND, xp
from hypothesis import given, settings
from hypothesis import strategies as st

import ckprof as api

SIMT, MMA = "simt_64x64x16_t4x8", "mma_64x64_w32x32_k128_s4_v16"
COOP, PINGPONG = "wgmma_128x128_coop_c1x1_s4", "wgmma_64x64_pingpong_c1x1_s8"
WIDE = "wgmma_128x256_coop_c2x1_s4"
FLIPPED, THREE_WARPGROUPS = "wgmma_256x40_coop_c1x2_s4_flip", "wgmma_192x160_coop_c1x1_s4"
SCALED = ["simt_64x64x16_t4x4", MMA, COOP]


def assert_all_pass(record, count):
    needs_hopper = sum("sm_90a" in (result.reason or "") for result in record.instances)
    assert not record.failures, record.failures
    assert len(record.tested) + needs_hopper == count, [r.reason for r in record.instances]


@pytest.fixture
def each(compute, profilers):
    """The `d` of each instance that this GPU has."""

    def run(op, instances, inputs, **flags):
        has_wgmma = profilers("auto").machine.target.wgmma
        names = [name for name in instances if has_wgmma or not name.startswith("wgmma")]
        return [compute(op, inputs, instance=name, **flags)["d"] for name in names]

    return run


@pytest.mark.parametrize("op", ["gelu", "gelu-backward"])
@pytest.mark.parametrize("fast_math", [True, False])
def test_the_erf_form_holds_for_every_fp16(compute, op, fast_math):
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    x = np.append(x[np.isfinite(x)], np.float32([3e38, -3e38]))
    flags = {"n": len(x), "dtype": "fp32", "approximate": "none", "instance": "v16_t128_u1"}
    saved = compute(op, {"x": x}, fast_math=fast_math, **flags)
    if op == "gelu":
        exact = [0.5 * v * math.erfc(-v / 2**0.5) for v in x.tolist()]
        np.testing.assert_allclose(saved["y.expected"], exact, rtol=1e-6, atol=1e-40)


@pytest.mark.parametrize(
    "flags",
    [
        {"activation": "silu"},
        {"activation": "gelu-erf", "beta": 0.5, "fast_math": False},
        {"activation": "gelu-quick", "fast_math": False, "edge_draws": True},
    ],
)
def test_the_new_activations_in_each_family(profile, flags):
    record = profile("gemm", m=70, n=72, k=80, bias=True, alpha=4, instance=SCALED, **flags)
    assert_all_pass(record, 3)


def test_a_residual_is_added_at_ragged_edges(profile):
    instances = [MMA, WIDE, PINGPONG, f"{PINGPONG}_flip", "wgmma_256x48_coop_k2_s4"]
    record = profile(
        "gemm", m=150, n=264, k=136, layout="NT", beta=1, bias=True, instance=instances
    )
    assert_all_pass(record, 5)


@pytest.mark.parametrize("parts", [(256, 128), (128, 256, 128)])
def test_weights_in_parts(profile, parts):
    instances = [*SCALED[:2], "wgmma_128x128_coop_c1x2_s4", "wgmma_128x32_coop_c2x1_s4_flip", WIDE]
    sizes = {"m": 40, "n": sum(parts), "k": 72, "parts": parts}
    record = profile("gemm", **sizes, layout="NT", bias=True, instance=instances)
    assert_all_pass(record, 4 if record.device["wgmma"] else 5)
    assert not record.result(WIDE).is_ok


@pytest.mark.parametrize(
    "flags", [{"parts": (64, 32)}, {"parts": (128,)}, {"parts": (64, 64), "layout": "NN"}]
)
def test_parts_that_no_kernel_takes_are_refused(profile, flags):
    with pytest.raises(api.UsageError, match="--parts takes"):
        profile("gemm", **{"m": 1, "n": sum(flags["parts"]), "k": 8, "layout": "NT"} | flags)


@pytest.mark.parametrize(
    ("activation", "gates", "ups", "expected"),
    [
        ("silu", [1, 2, -100, -12], [3, 4, 1, 1], [2.19318, 7.04638, 0, -7.373e-5]),
        ("silu", [-8, 100, 0, 0], [1] * 4, [-2.6828e-3, 100, 0, 0]),
        ("gelu", [-1, 0, 0, 0], [2] * 4, [-0.31762, 0, 0, 0]),
    ],
)
def test_gates_keep_their_negative_tail(each, activation, gates, ups, expected):
    weights = {"b_gate": np.tile(np.c_[gates * 2] / 8, 8), "b_up": np.tile(np.c_[ups * 2] / 8, 8)}
    flags = {"m": 1, "n": 8, "k": 8, "activation": activation, "fast_math": False}
    for d in each("gemm-gated", [SIMT, MMA, PINGPONG], {"a": np.ones((1, 8)), **weights}, **flags):
        np.testing.assert_allclose(d[0, :4], expected, rtol=2**-8, atol=1e-30)


@pytest.mark.parametrize(
    ("flags", "instances"),
    [
        ({"n": 200}, [SIMT, MMA, WIDE, "wgmma_128x80_pingpong_c1x2_s4"]),
        ({"n": 72, "k": 1600}, [f"{PINGPONG}_streamk", "wgmma_64x64_pingpong_k3_s8"]),
        ({"layout": "TN", "ldb": 272, "activation": "gelu-erf"}, [SIMT, MMA, WIDE]),
        ({"m": 77, "k": 456}, [FLIPPED, "wgmma_128x24_pingpong_k2_s5_flip", THREE_WARPGROUPS]),
        ({"m": 45, "layout": "NN"}, [FLIPPED]),
        ({"n": 37, "k": 51, "dtype": "fp16"}, [SIMT, "mma_64x64_w32x32_k64_s3_v2"]),
    ],
)
def test_gated_products(profile, flags, instances):
    record = profile("gemm-gated", **{"m": 264, "n": 136, "k": 200, **flags}, instance=instances)
    assert_all_pass(record, len(instances))


@pytest.mark.parametrize(
    ("flags", "more"),
    [
        (
            {"scale": "row", "bias": True},
            ["wgmma_128x48_coop_c1x1_s4_flip", "wgmma_128x64_coop_2pass_s4"],
        ),
        ({"scale": "tensor", "dtype": "int8", "out_dtype": "int32"}, []),
        ({"scale": "block"}, ["wgmma_256x128_coop_c1x2_s4", "wgmma_128x64_coop_2pass_s4"]),
        ({"scale": "block", "m": 21}, ["wgmma_128x32_coop_c1x4_s8", "wgmma_128x128_coop_k2_s5"]),
        ({"scale": "block", "k": 3216, "m": 65}, ["wgmma_128x64_coop_c1x1_s8_streamk"]),
    ],
)
def test_scaled_products(profile, flags, more):
    sizes = {"m": 271, "n": 272, "k": 400, "dtype": "e4m3", "layout": "NT"}
    assert_all_pass(profile("gemm", **sizes | flags, instance=SCALED + more), 3 + len(more))


@pytest.mark.parametrize(
    ("op", "flags"),
    [
        ("gemm", {"dtype": "int8", "layout": "NT"}),
        ("grouped-gemm", {"groups": 5, "routing": "skewed", "dtype": "e4m3", "scale": "block"}),
    ],
)
def test_three_warpgroups_take_other_formats(profile, op, flags):
    record = profile(op, m=420, n=144, k=400, instance="wgmma_192x64_coop_c1x2_s4", **flags)
    assert_all_pass(record, 1)


def test_scales_worked_by_hand(each):
    inputs = {"a": np.ones((1, 192)), "b": np.ones((144, 192)), "scale_a": [[1.0], [4]]}
    inputs["scale_b"] = [[1, 0.5], [2, 8]]
    flags = {"m": 1, "n": 144, "k": 192, "layout": "NT", "dtype": "e4m3", "scale": "block"}
    for d in each("gemm", SCALED, inputs, **flags):
        assert d[0].tolist() == [256] * 128 + [2304] * 16
    for dtype, value, scale, expected in ("e4m3", 448, 2**-9, 98), ("int8", 127, 2**-7, 126):
        inputs = dict.fromkeys("ab", np.full((8, 128), value)) | {
            "scale_a": [scale],
            "scale_b": [scale],
        }
        flags = {"m": 8, "n": 8, "k": 128, "layout": "NT", "out_dtype": "fp16", "scale": "tensor"}
        assert all(
            (d == expected).all() for d in each("gemm", SCALED, inputs, dtype=dtype, **flags)
        )


def test_a_block_of_zeros_quantizes_to_zeros(compute):
    made = compute("quantize", {"x": np.repeat([[0, 448]], 128, 1)}, m=1, k=256, scale="block")
    inputs = {
        "a": made["a"],
        "scale_a": made["scale_a"],
        "b": np.ones((8, 256)),
        "scale_b": [[1, 1]],
    }
    flags = {"m": 1, "n": 8, "k": 256, "layout": "NT", "dtype": "e4m3", "scale": "block"}
    assert made["scale_a"].tolist() == [[1], [1]]
    assert (compute("gemm", inputs, instance=SCALED[0], **flags)["d"] == 57344).all()


@settings(max_examples=10)
@given(st.integers(1, 40), st.integers(0, 5000), st.sampled_from(["row", "block"]))
def test_quantize_at_any_shape(profile, m, k, scale):
    record = profile("quantize", m=m, k=k, scale=scale, instance=["l8_r2", "l128_r2"])
    assert not record.failures, record.failures


def test_quantize_rounds_as_the_format_does_and_takes_tiny_rows(compute):
    values = np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)
    values = values[np.abs(values) <= 448]
    x = np.stack([values, np.full_like(values, 1e-40)])
    a = compute("quantize", {"x": x}, m=2, k=len(values), instance="l128_r2")["a"]
    assert (a[0] == values.astype(ml_dtypes.float8_e4m3fn)).all() and (a[1] == 448).all()


@pytest.mark.parametrize(
    ("k", "n", "offsets", "m"),
    [
        (16, 8, [0, 2, 2, 5, 5], 5),
        (16, 8, [2, 5], 8),
        (72, 24, [1, 130, 131], 131),
    ],
)
def test_each_row_has_its_own_groups_weights_and_the_rest_stay(each, k, n, offsets, m):
    a, groups = np.ones((m, k)), np.arange(1, len(offsets) + 1)
    a[offsets[-1] :] = np.nan
    inputs = {"a": a, "b": np.ones((len(groups), n, k)) * groups[:, None, None], "offsets": offsets}
    expected = k * groups.repeat(np.diff(offsets, prepend=0))
    for d in each("grouped-gemm", [SIMT, MMA, COOP], inputs, groups=len(groups), m=m, n=n, k=k):
        assert (d[: offsets[-1]] == expected[:, None]).all()


def test_where_no_group_has_a_row_nothing_is_written_and_nothing_is_proved(profile, npy):
    flags = {"groups": 5, "m": 5, "n": 8, "k": 16, "load": npy(offsets=[0] * 5)}
    record = profile("grouped-gemm", **flags, instance=[SIMT, MMA, COOP])
    assert ["cannot fail" in result.reason for result in record.instances] == [True] * 3


@pytest.mark.parametrize(
    ("flags", "instances"),
    [
        ({"routing": "skewed"}, [SIMT, MMA, WIDE, PINGPONG, "wgmma_256x96_coop_c1x2_s4"]),
        ({"groups": 2, "m": 2500, "n": 136, "k": 64}, [PINGPONG]),  # more than one band
        ({"groups": 4, "m": 150, "n": 136, "k": 6144}, [WIDE]),  # a cluster for each tile
        ({"gated": True}, [SIMT, MMA, COOP]),
        ({"dtype": "e4m3", "scale": "block", "k": 272}, [SIMT, MMA, COOP]),
    ],
)
def test_grouped_products(profile, flags, instances):
    sizes = {"groups": 9, "m": 700, "n": 264, "k": 136}
    assert_all_pass(profile("grouped-gemm", **sizes | flags, instance=instances), len(instances))


@pytest.mark.parametrize("family", ["simt", "mma", "wgmma"])
def test_a_tuned_call_leaves_later_rows_and_survives_bad_offsets(family, profilers):
    if family == "wgmma" and not profilers("auto").machine.target.wgmma:
        pytest.skip("wgmma needs Hopper")
    flags = {"groups": 2, "m": 8, "n": 8, "k": 16, "dtype": "fp16", "edge_draws": False}
    instance = {"simt": SIMT, "mma": MMA, "wgmma": COOP}[family]
    tuned = api.autotune("grouped-gemm", instance=instance, **BACKEND, **flags)
    a, b = xp.ones((8, 16), "float16"), xp.ones((2, 8, 16), "float16")
    b[1] = 2
    cases = {
        (2, 5): [16, 16, 32, 32, 32, -7, -7, -7],
        (3, 1): [16] * 3 + [-7] * 5,
        (-9, 99): [32] * 8,
    }
    for offsets, rows in cases.items():
        d = xp.full((8, 8), -7, "float16")
        assert tuned(a, b, xp.array(offsets, "int32"), d)[:, 0].tolist() == rows


@pytest.mark.parametrize(
    ("op", "flags", "message"),
    [
        ("gemm", {"scale": "row"}, "not fp16"),
        ("gemm", {"scale": "block", "dtype": "e4m3"}, "--layout NT"),
        ("grouped-gemm", {"dtype": "e4m3"}, "go together"),
        ("spmm", {"scale": "row"}, "no option 'scale'"),
    ],
)
def test_what_does_not_go_together_is_refused(op, flags, message):
    with pytest.raises(api.UsageError, match=message):
        api.profile(op, **flags)


@pytest.mark.parametrize("offsets", [[3, 2], [2, 9], [-1, 2]])
def test_offsets_that_fall_or_pass_m_are_refused(profile, npy, offsets):
    with pytest.raises(api.UsageError, match="must rise"):
        profile("grouped-gemm", groups=2, m=8, n=8, k=8, instance=SIMT, load=npy(offsets=offsets))


@pytest.mark.gpu
def test_a_group_past_two_to_the_31_elements(profile, npy):
    flags = {"groups": 513, "m": 1, "n": 2048, "k": 2048, "instance": [SIMT, MMA, COOP]}
    assert_all_pass(profile("grouped-gemm", load=npy(offsets=[0] * 512 + [1]), **flags), 3)
