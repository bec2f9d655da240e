from fnmatch import fnmatch
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from planted import mutated

from ckprof import compilers, ops
from ckprof.core.errors import UsageError
from ckprof.core.plan import Kernel, round_up
from ckprof.core.settings import Settings
from ckprof.core.target import Target
from ckprof.profiler.selection import shortlist, survey

HOPPER = "sm_90a"
GEMM, FUSED = ops.find("gemm"), ops.find("gemm-fastgelu")
# One small instance of each family: they compile and emulate quickest.
SMALL = ("wgmma_64x64_pingpong_c1x2_s8", "mma_64x64_w32x32_k64_s3_v2", "simt_32x32x16_t4x4")


def assert_passes(record, families):
    assert not record.failures, record.failures
    assert {result.params["family"] for result in record.tested} >= set(families.split())


def supporters(op, arch=HOPPER, **flags):
    return [e.instance for e in survey(op, op.problem.of(**flags), Target.of(arch)) if not e.reason]


# Several of the family's largest tiles, and enough k to wrap its rings.
@pytest.mark.parametrize(
    ("pattern", "m", "n", "k"), [("mma_*", 264, 264, 392), ("simt_*", 264, 136, 56)]
)
def test_every_portable_instance_passes_with_ragged_edges(profile, pattern, m, n, k):
    record = profile(FUSED, instance=pattern, all=True, m=m, n=n, k=k)
    able = supporters(FUSED, record.device["arch"], m=m, n=n, k=k)
    assert [r.name for r in record.tested] == [i.name for i in able if fnmatch(i.name, pattern)]
    assert able and not record.failures, record.failures


def test_every_instance_is_legal_and_has_a_name_of_its_own():
    for op in map(ops.find, ops.built_in_names()):
        assert all(instance.is_legal for instance in op.instances)
        assert len({instance.name for instance in op.instances}) == len(op.instances)


@pytest.mark.parametrize(
    "flags",
    [
        {"dtype": "int8", "layout": "TN", "out_dtype": "int32", "m": 35, "n": 203, "k": 601},
        {"dtype": "tf32", "m": 70, "n": 9, "k": 301, "batch_count": 2, "stride_b": 0, "beta": 1},
    ],
)
def test_operands_that_wgmma_cannot_read_are_repacked(profile, flags):
    chosen = ("wgmma_64x64_pingpong_c1x1_s8_repack", "wgmma_128x64_coop_2pass_s8_repack", SMALL[-1])
    record = profile(GEMM, instance=chosen, **flags)
    assert len(record.tested) == (3 if record.device["arch"] == HOPPER else 1)
    assert not record.failures, record.failures


@pytest.mark.parametrize(
    "instance", [f"wgmma_64x64_pingpong_{way}" for way in ("k3_s8", "2pass_s8", "c1x1_s8_streamk")]
)
def test_a_split_sum_gives_the_same_bits_every_time(compute, profile, instance):
    flags = {"m": 8, "n": 72, "k": 2000, "batch_count": 2, "instance": instance}
    if not profile(FUSED, **flags).tested:
        pytest.skip("wgmma needs Hopper")
    once, again = (compute(FUSED, {}, verify_repeat=runs, **flags)["d"] for runs in (1, 3))
    assert once.tobytes() == again.tobytes()


@pytest.mark.parametrize(("m", "n"), [(250, 552), (380, 760), (700, 760)])
def test_the_second_pass_adds_outputs_of_any_size(profile, m, n):
    # Four warps, two and one share each output's parts.
    record = profile(FUSED, m=m, n=n, k=328, beta=1, instance="wgmma_128x128_coop_2pass_s6")
    if record.device["arch"] != HOPPER:
        pytest.skip("wgmma needs Hopper")
    assert_passes(record, "wgmma")


@pytest.mark.parametrize(
    ("dtype", "layout"), [("fp16", "NT"), ("fp16", "TN"), ("bf16", "TT"), ("bf16", "NN")]
)
def test_layouts_and_types_run_on_tensor_cores(profile, dtype, layout):
    flags = {"m": 136, "n": 200, "k": 200, "dtype": dtype, "layout": layout}
    assert {i.family for i in supporters(GEMM, **flags)} == {"wgmma", "mma", "simt"}
    assert_passes(profile(GEMM, sample=3, **flags), "mma simt")


@pytest.mark.parametrize(("dtype", "layout"), [("tf32", "NT"), ("tf32", "TN"), ("fp32", "NN")])
def test_32_bit_types(profile, dtype, layout):
    record = profile(FUSED, m=132, n=68, k=100, dtype=dtype, layout=layout, sample=3)
    assert_passes(record, "simt")


@pytest.mark.parametrize(
    ("dtype", "layout", "out_dtype"),
    [("int8", "NT", None), ("e4m3", "NT", None), ("e5m2", "TN", "fp32")],
)
def test_8_bit_types_run_on_tensor_cores(profile, dtype, layout, out_dtype):
    flags = {"m": 131, "n": 80, "k": 400, "lda": 400, "dtype": dtype, "layout": layout}
    chosen = ("wgmma_128x32_coop_c1x1_s10", "mma_32x64_*", SMALL[-1])
    assert_passes(profile(GEMM, out_dtype=out_dtype, instance=chosen, **flags), "mma simt")


def test_int32_sums_are_exact_past_the_bits_of_a_float(compute):
    inputs = {"a": np.full((4, 2049), 127), "b": np.full((4, 2049), -127)}
    flags = {"dtype": "int8", "out_dtype": "int32", "layout": "NT", "lda": 2064, "ldb": 2064}
    assert np.all(
        compute(GEMM, inputs, m=4, n=4, k=2049, instance=SMALL, **flags)["d"] == -2049 * 127**2
    )


@pytest.mark.parametrize(("edit", "status"), [("(!is_fp8<Input>)", "ok"), ("(true)", "wrong")])
def test_fp8_sums_have_to_leave_the_tensor_cores(profile, npy, tmp_path, edit, status):
    op = mutated(
        "gemm", "wgmma_128x32_coop_c1x1_s10", tmp_path, "mainloop.cuh", "(!is_fp8<Input>)", edit
    )
    rows = np.tile(
        [448] + [0.5] * 4095, (8, 1)
    )  # beside the first term, the others lose their bits
    flags = {"dtype": "e4m3", "out_dtype": "fp32", "layout": "NT", "load": npy(a=rows, b=rows)}
    assert [result.status for result in profile(op, m=8, n=8, k=4096, **flags).instances] == [
        status
    ]


def test_fp32_is_never_rounded_to_tf32():
    assert {instance.family for instance in supporters(GEMM, dtype="fp32")} == {"simt"}


@st.composite
def products(draw):
    unit = draw(st.sampled_from([1, 8]))  # strides in multiples of 8 bring wgmma in
    m, k = draw(st.integers(1, 150)), draw(st.integers(1, 150))
    n = draw(st.integers(1, 150) | st.sampled_from(range(8, 150, 8)))
    flags = {"m": m, "n": n, "k": k, "batch_count": draw(st.integers(1, 3))}
    for name, rows, columns in ("a", m, k), ("b", k, n), ("c", m, n), ("d", m, n):
        ld = flags[f"ld{name}"] = round_up(columns, unit) + unit * draw(st.integers(0, 3))
        strides = [rows * ld, rows * ld + 3 * unit, *[0] * (name != "d")]
        flags[f"stride_{name}"] = draw(st.sampled_from(strides))
    return flags | {
        "alpha": draw(st.sampled_from([1, 2.0, -0.5])),
        "beta": draw(st.sampled_from([1, -2])),
        "bias": draw(st.booleans()),
        "activation": draw(st.sampled_from(["none", "gelu"])),
        "init": draw(st.sampled_from(["normal", "int", "decimal", "hpl", "trig_float"])),
    }


@settings(max_examples=18)
@given(products())
def test_any_sizes_strides_and_epilogue(profile, flags):
    assert_passes(profile(GEMM, instance=SMALL, **flags), "mma simt")


def test_the_reference_is_the_textbook_formula(compute):
    flags = {"alpha": 2.0, "beta": -1, "layout": "TT", "dtype": "fp32", "instance": SMALL}
    saved = compute(FUSED, {}, m=5, n=7, k=9, **flags)
    x = 2 * saved["a"].T.astype(float) @ saved["b"].T - saved["c"] + saved["bias"]
    gelu = 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))
    np.testing.assert_allclose(saved["d.expected"], gelu, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize(
    "flags",
    [
        {"m": 64, "n": 64, "k": 4096, "dtype": "bf16"},
        {"m": 8, "n": 8, "k": 65536, "init": "decimal"},
    ],
)
def test_long_sums_pass(profile, flags):
    assert_passes(profile(GEMM, instance=SMALL, full_size=True, **flags), "mma simt")


def test_c_is_not_read_when_beta_is_zero(compute):
    inputs = {"c": np.full((17, 17), np.nan)}
    saved = compute(GEMM, inputs, m=17, n=17, k=16, beta=0, init="ones", instance=SMALL)
    assert np.all(saved["d"] == 16)


def test_a_and_b_are_not_read_when_alpha_is_zero(compute):
    inputs = {"a": np.full((8, 8), np.nan), "c": np.ones((8, 8))}
    assert np.all(compute(GEMM, inputs, m=8, n=8, k=8, alpha=0, beta=3, instance=SMALL)["d"] == 3)


def test_an_empty_sum_leaves_beta_c(compute):
    saved = compute(GEMM, {}, m=5, n=8, k=0, beta=2.0, init="ones", instance=SMALL)
    assert saved["d"].tolist() == [[2] * 8] * 5


def test_an_empty_product_passes_with_no_launch(profile):
    record = profile(GEMM, m=0, time=True)
    assert_passes(record, "simt")
    assert all(r.source is None and r.time_us is None for r in record.tested)


@pytest.mark.parametrize("fast_math", [True, False])
def test_the_gelu_epilogue_at_its_extremes(compute, fast_math):
    bias = [-14, 11, 41, 65504, -np.inf, np.inf, np.nan, 0]
    inputs = {"a": np.zeros((1, 8)), "bias": np.array(bias)}
    saved = compute(FUSED, inputs, m=1, n=8, k=8, fast_math=fast_math, instance=SMALL)
    np.testing.assert_array_equal(saved["d"][0], [0, 11, 41, 65504, 0, np.inf, np.nan, 0])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"lda": 767}, "--lda 767 is less than the 768 columns of a"),
        ({"batch_count": 2, "stride_d": 0}, "batches of d overlap"),
    ],
)
def test_overlapping_tensors_are_refused(flags, cause):
    with pytest.raises(UsageError, match=cause):
        GEMM.problem.of(**flags)


def test_the_headline_has_30_to_60_instances():
    problem, target = FUSED.problem(m=49152, n=3072), Target.of(HOPPER)
    entries = shortlist(survey(FUSED, problem, target), problem, target, Settings())
    run = [entry.instance for entry in entries if not entry.reason]
    assert 30 <= len(run) <= 60
    assert {instance.family for instance in run} == {"wgmma", "mma", "simt"}


@settings(max_examples=25)
@given(
    st.fixed_dictionaries({size: st.integers(1, 30_000) for size in "mnk"}),
    st.sampled_from(["NN", "NT", "TN", "TT"]),
    st.sampled_from(["fp16", "tf32", "fp32"]),
)
def test_a_reduced_shape_keeps_its_instances(sizes, layout, dtype):
    problem = GEMM.problem.of(**sizes, layout=layout, dtype=dtype)
    whole = supporters(GEMM, **problem.values())
    small, target = problem.reduced(), Target.emulating(HOPPER)
    assert len(whole) >= 4 and all(instance.planned(small, target).steps for instance in whole)


@pytest.mark.parametrize("arch", ["sm_80", "sm_100", "sm_120"])
def test_the_portable_families_compile(arch):
    compile_for = partial(compilers.build, arch=arch)
    for op in map(ops.find, ops.built_in_names()):
        last_of_family = {instance.family: instance for instance in supporters(op, arch)}
        assert last_of_family and "wgmma" not in last_of_family
        for instance in last_of_family.values():
            for launch in instance.plan(op.problem(), Target.emulating(arch)).launches:
                assert f".target {arch}".encode() in compile_for(launch.kernel).ptx


def test_the_code_that_only_a_gpu_runs_at_least_builds():
    from ckprof.backends.cuda import backend, timer
    from ckprof.ops.matmul.baselines.variants import epilogue_pass

    assert not backend.Cuda.__abstractmethods__
    kernels = [epilogue_pass(FUSED.problem().matmul).kernel, Kernel(timer._SOURCE, "block")]
    assert all(compilers.build(kernel, HOPPER).cubin for kernel in kernels)
