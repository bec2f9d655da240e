"""The checker catches what is wrong, says where, and passes what is right."""

from dataclasses import replace

import numpy as np
import pytest
from planted import Move, move, naive_gemm, statuses

from ckprof import ops
from ckprof.core.errors import MachineError, UsageError
from ckprof.core.op import Baseline
from ckprof.core.settings import Settings
from ckprof.ops.matmul.problems import reference
from ckprof.profiler import connection, profiler
from ckprof.verify import workload


@pytest.mark.parametrize("order", [("half", "none"), ("none", "half")])
def test_a_half_written_output_is_wrong_before_or_after_a_correct_one(profile, order):
    record = profile(move(*order))
    assert statuses(record) == {"half": "wrong", "none": "ok"}
    assert "32 of 64 elements of y are wrong, within columns 32..63" in record.failures[0].reason


@pytest.mark.parametrize(
    ("fault", "place"),
    [
        ("one_nan", "y[7], is nan"),
        ("past_end", "past the end of y"),
        ("before_start", "before the start of y"),
        ("input", "over the input x, first at element 7"),
    ],
)
def test_one_bad_element_is_wrong_with_its_place(profile, fault, place):
    record = profile(move(fault, "none"))
    assert statuses(record) == {fault: "wrong", "none": "ok"}
    assert place in record.failures[0].reason


def test_zeros_are_wrong_where_every_output_is_small(profile, npy):
    small = np.full((64, 64), 2.0**-7)
    record = profile(naive_gemm("zeros", "none"), m=64, n=64, k=64, load=npy(a=small, b=small))
    assert statuses(record) == {"zeros": "wrong", "none": "ok"}


def test_sums_kept_in_fp16_are_wrong(profile):
    record = profile(naive_gemm("half_sums", "none"), m=16, n=16, k=4096, init="ones")
    assert statuses(record) == {"half_sums": "wrong", "none": "ok"}
    assert "is 2048 for 4096" in record.failures[0].reason


@pytest.mark.parametrize("m", [2, pytest.param(512, marks=pytest.mark.gpu)])
def test_one_dropped_step_in_a_very_long_sum_is_wrong(profile, m):
    record = profile(naive_gemm("dropped_step", "none"), m=m, n=8, k=500_000, full_size=True)
    assert statuses(record) == {"dropped_step": "wrong", "none": "ok"}
    assert "on small integers" in record.failures[0].reason


@pytest.mark.parametrize("repeat", [1, 3, 200])
def test_an_update_in_place_starts_from_fresh_inputs(compute, repeat):
    flags = {"verify_repeat": 2, "time": True, "repeat": repeat}
    saved = compute(move("none"), {}, in_place=True, init="ones", **flags)
    assert saved["y.out"].tolist() == [2.0] * 64


def test_repeated_checks_find_an_intermittent_fault(profile):
    (result,) = profile(move("intermittent"), verify_repeat=3).instances
    assert result.status == "wrong"


def test_expected_nans_and_infinities_must_match(profile, npy):
    x = np.resize([np.nan, np.inf, -np.inf, 1.0], 64)
    assert statuses(profile(move("none", "half"), load=npy(x=x))) == {"none": "ok", "half": "wrong"}


def test_an_unverified_record_says_so(profile):
    record = profile(move("half"), verify=False)
    assert (record.verified, record.settings["verify"]) == ("none", False)


def test_the_first_wrong_instance_is_the_one_saved(profile, tmp_path):
    profile(move("none", "one_nan", "half"), save=str(tmp_path))
    x, y, expected = (np.load(tmp_path / f"{name}.npy") for name in ("x", "y", "y.expected"))
    assert np.flatnonzero(y != x).tolist() == [7]
    assert np.array_equal(expected, x)


def test_equal_seeds_give_equal_data(compute):
    first, again, other = (compute(move("none"), {}, seed=seed)["x"] for seed in (5, 5, 6))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


@pytest.mark.parametrize("stored", [np.asfortranarray, lambda x: x.astype(">f2"), np.float64])
def test_any_plain_npy_file_loads_alike(compute, stored):
    x = np.arange(12, dtype=np.float16).reshape(3, 4)
    saved = compute("layernorm", {"x": stored(x)}, m=3, n=4, instance_index=0)
    assert np.array_equal(saved["x"], x)


def test_bf16_comes_back_unchanged(compute):
    flags = {"m": 3, "n": 4, "dtype": "bf16", "instance_index": 0}
    first = compute("layernorm", {}, **flags)
    assert np.array_equal(compute("layernorm", {"x": first["y"]}, **flags)["x"], first["y"])


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": np.array([object()] * 64)}, "without pickled objects"),
        ({"x": np.zeros(63)}, r"the shape \(63,\)"),
        ({"x": np.zeros(64, complex)}, "not real numbers"),
        ({"x": np.full(64, 1e300)}, "too large for fp32"),
        ({"z": np.zeros(64)}, "there is no input 'z'"),
    ],
)
def test_a_bad_npy_file_is_refused(profile, npy, arrays, cause):
    with pytest.raises(UsageError, match=cause):
        profile(move("none"), load=npy(**arrays))


@pytest.mark.parametrize("resident", [True, False])
def test_a_reference_too_large_to_keep_is_compared_in_chunks(monkeypatch, resident):
    monkeypatch.setattr(workload, "resident_bytes", lambda *_: 0 if resident else 10**15)
    monkeypatch.setattr(
        connection, "start_worker", lambda _: connection.InProcess()
    )  # so that the patch reaches it
    settings = Settings(time=False, baselines=False)
    layernorm = ops.find("layernorm")
    with profiler.Profiler(settings) as each:
        planted = each.profile(move("one_nan", "none"), Move(), settings)
        tall = layernorm.problem(m=70, n=8192, stats=True)
        record = each.profile(layernorm, tall, replace(settings, instance_index=0, full_size=True))
    assert statuses(planted) == {"one_nan": "wrong", "none": "ok"}
    assert [0.1 < result.error <= 1 for result in record.tested] == [True]


def test_products_that_underflow_in_fp32_pass(profile, npy):
    a, b = 1e-22 * np.random.default_rng(0).standard_normal((2, 64, 64))
    record = profile("gemm", m=64, n=64, k=64, dtype="fp32", sample=2, load=npy(a=a, b=b))
    assert record.tested and not record.failures and not record.warnings


@pytest.fixture
def with_gpu_reference(monkeypatch):
    """Takes that way at any size, and on the emulator too."""
    monkeypatch.setattr(workload.Workload, "_prefers_gpu_reference", lambda *_: True)
    monkeypatch.setattr(connection, "start_worker", lambda _: connection.InProcess())

    def run(op, **flags):
        settings = Settings(time=False, edge_draws=False, instance=tuple(flags.pop("instance", ())))
        with profiler.Profiler(settings) as each:
            return each.profile(op, op.problem.of(**flags), settings)

    return run


@pytest.mark.parametrize(
    "flags",
    [
        {"layout": "NT", "dtype": "bf16", "k": 1030},
        {"layout": "TN", "bias": True, "activation": "gelu", "alpha": -0.5, "batch_count": 2},
        {"layout": "TT", "dtype": "fp32", "activation": "relu", "lda": 80, "n": 1100},
        {"dtype": "e4m3", "batch_count": 3, "stride_b": 0, "bias": True},
        {"dtype": "e4m3", "scale": "tensor"},
        {"dtype": "e4m3", "scale": "row", "layout": "TN", "n": 1100, "batch_count": 2},
        {"dtype": "e4m3", "scale": "block", "layout": "NT", "n": 1200, "k": 272},
        {"beta": 0.5, "ldc": 80, "activation": "gelu-erf", "batch_count": 2},
        {"layout": "NT", "n": 192, "parts": (128, 64), "bias": True, "activation": "gelu-quick"},
        {"op": "gemm-gated", "n": 1100, "k": 1030, "m": 6, "instance": ["simt_64x64x16_t4x8"]},
        {"op": "grouped-gemm", "groups": 3, "gated": True, "instance": ["simt_64x64x16_t4x8"]},
        {"op": "grouped-gemm", "groups": 9, "m": 300, "routing": "skewed"},
        {"op": "grouped-gemm", "groups": 3, "dtype": "e4m3", "scale": "block", "n": 140, "k": 272},
    ],
)
def test_the_gpus_reference_agrees_with_the_hosts(with_gpu_reference, flags):
    flags = {"m": 70, "n": 67, "k": 35, "instance": ["simt_32x32x16_t4x4"], **flags}
    wider = Baseline("none", lambda *_: (), bounds=lambda _: [reference.UNFUSED, reference.EAGER])
    op = replace(ops.find(flags.pop("op", "gemm")), baselines=(wider,))
    record = with_gpu_reference(op, **flags)
    assert record.gpu_reference[:2] == ("the main draw", "a second draw")
    assert record.tested and not record.failures


@pytest.mark.parametrize(
    "flags",
    [
        {"seq": 20, "kv_seq": 300, "dtype": "fp16", "k_strides": (9600, 32, 16)},
        {"seq": 40, "kv_seq": 19, "causal": True, "softcap": 2},
        {"tokens": 70, "ragged": True, "causal": True, "window": 9},
    ],
    ids=["strides", "queries that see no key", "ragged"],
)
def test_the_gpus_reference_of_attention_agrees_with_the_hosts(with_gpu_reference, flags):
    sizes = {"batch": 3, "heads": 4, "kv_heads": 2, "head_dim": 8, "instance": ["mma_64x32_w16"]}
    record = with_gpu_reference(ops.find("attention"), **sizes, **flags)
    assert len(record.gpu_reference) == 3 and record.tested and not record.failures


def test_the_gpus_reference_fails_a_wrong_kernel_and_is_held_itself(
    with_gpu_reference, monkeypatch
):
    sizes = {"m": 8, "n": 64, "k": 64}
    record = with_gpu_reference(naive_gemm("zeros", "none"), **sizes)
    assert statuses(record) == {"zeros": "wrong", "none": "ok"}
    monkeypatch.setattr(reference, "_factors", lambda _, x: 1.001 * x.astype(float))
    with pytest.raises(MachineError, match="differs from the host's"):
        with_gpu_reference(naive_gemm("none"), **sizes)


@pytest.mark.gpu
def test_the_record_says_which_references_the_gpu_computed(profile):
    sizes = {"m": 2048, "n": 2048, "k": 512, "sample": 1}
    assert profile("gemm", **sizes).gpu_reference == ("a second draw",)
    assert not profile("gemm", host_reference=True, **sizes).gpu_reference


@pytest.mark.parametrize(
    "line",
    [
        "gemm --m 40 --n 72 --k 200 --dtype fp32",
        "gemm-fastgelu --m 40 --n 72 --k 1100",
        "gemm --m 40 --n 80 --k 256 --dtype e4m3 --layout NT",
        "spmm --m 64 --n 64 --k 128 --dtype bf16",
        "layernorm --m 5 --n 777 --rms --no-residual --stats --write-sum",
        "gelu-backward --n 1001 --dtype fp32",
        "transpose --shape 1,77",
        "prune --m 12 --k 208 --check",
    ],
)
def test_the_built_in_kernels_pass_strict(ckprof, line):
    done = ckprof(f"{line} --strict --sample 3 --no-time --no-baselines")
    assert done.status == 0, done.out
