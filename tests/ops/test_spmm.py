import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from planted import mutated
from test_gemm import assert_passes, supporters

from ckprof import ops
from ckprof.core.errors import UsageError

SPMM = ops.find("spmm")
# One small instance of each family: they compile and emulate quickest.
SMALL = ("wgmma_64x64_pingpong_c1x1_s8", "mma_64x64_w32x32_k128_s3_v16", "simt_32x32x16_t4x4")
SIMT = SMALL[-1]


def two_of_four(random, rows, columns):
    kept = random.random((rows, columns // 4, 4)).argsort().reshape(rows, columns) < 2
    return kept * random.choice([-3, -2, -1, 1, 2, 3], (rows, columns))


def test_every_instance_gives_a_back_from_the_identity(profile, npy):
    a = two_of_four(np.random.default_rng(0), 128, 128)
    record = profile(SPMM, m=128, n=128, k=128, all=True, load=npy(a=a, b=np.eye(128)))
    assert_passes(record, "mma simt")
    assert {result.error for result in record.tested} == {0}
    assert len(record.tested) == len(supporters(SPMM, record.device["arch"], m=128, n=128, k=128))


def test_a_group_with_fewer_than_two_values(compute):
    a, b = np.zeros((8, 8)), np.zeros((8, 8))
    a[0, 3], a[1, 2], b[:4, 0] = 5, 5, [1, 2, 3, 4]
    assert compute(SPMM, {"a": a, "b": b}, m=8, n=8, k=8, instance=SMALL)["d"][:3, 0].tolist() == [
        20,
        15,
        0,
    ]


@pytest.mark.parametrize(
    ("instance", "flags"),
    [
        ("wgmma_256x192_coop_c1x2_s4", {"k": 456}),
        ("wgmma_128x192_pingpong_c2x1_s6", {"k": 456}),
        ("wgmma_256x128_coop_c2x1_s6", {"k": 848, "dtype": "e4m3", "layout": "NT"}),
    ],
)
def test_persistent_clusters_go_round_their_ring_and_their_tiles(profile, instance, flags):
    record = profile(SPMM, m=528, n=272, instance=instance, **flags)
    if record.device["arch"] != "sm_90a":
        pytest.skip("wgmma needs Hopper")
    assert_passes(record, "wgmma")


# Each way to store d, in each size of element; each way to read b.
@pytest.mark.parametrize(
    "flags",
    [
        {"dtype": "bf16", "layout": "NT", "sparse_b": True, "bias": True, "activation": "gelu"},
        {"dtype": "fp16", "layout": "TN", "order": "col", "sparse_b": True},
        {"dtype": "int8", "layout": "NT", "alpha": 0.25},
        {"dtype": "int8", "layout": "NT", "sparse_b": True, "bias": True, "activation": "gelu"},
        {"dtype": "int8", "layout": "TN", "order": "col", "out_dtype": "int32"},
        {"dtype": "e4m3", "layout": "NT", "out_dtype": "fp32", "bias": True, "activation": "gelu"},
        {"dtype": "e5m2", "layout": "TT", "out_dtype": "bf16", "order_d": "col"},
    ],
    ids=lambda flags: "-".join(map(str, flags.values())),
)
def test_types_layouts_and_orders_run_on_tensor_cores(profile, flags):
    flags |= {"m": 144, "n": 80, "k": 400}
    chosen = ("wgmma_128x64_coop_c1x1_s8", *SMALL[1:])
    assert {i.name for i in supporters(SPMM, **flags)} >= set(chosen)
    assert_passes(profile(SPMM, instance=chosen, **flags), "mma simt")


@pytest.mark.parametrize(("flags", "family"), [({"layout": "NN"}, "mma"), ({"ldb": 83}, "simt")])
def test_what_wgmma_cannot_read_has_another_instance(profile, flags, family):
    flags |= {"m": 48, "n": 80, "k": 144, "dtype": "int8", "out_dtype": "fp16"}
    assert "wgmma" not in {instance.family for instance in supporters(SPMM, **flags)}
    assert_passes(profile(SPMM, instance=SMALL, **flags), family)


@st.composite
def epilogues(draw):
    m, n, k = (8 * draw(st.integers(1, 12)) for _ in range(3))
    name, count = draw(
        st.sampled_from(
            [
                ("relu", 0),
                ("abs", 0),
                ("sigmoid", 0),
                ("leakyrelu", 1),
                ("gelu", 1),
                ("clippedrelu", 2),
                ("tanh", 2),
            ]
        )
    )
    flags = {f"activation_arg{i + 1}": draw(st.sampled_from([-1, 0.5, 3])) for i in range(count)}
    return flags | {
        "m": m,
        "n": n,
        "k": k,
        "activation": name,
        "alpha": draw(st.sampled_from([1, 0, -0.5])),
        "beta": draw(st.sampled_from([0, 2])),
        **{name: draw(st.booleans()) for name in ("alpha_vector", "bias", "gate_residual")},
        "order_c": draw(st.sampled_from(["row", "col"])),
        "batch_count": draw(st.integers(1, 2)),
        "bias_stride": draw(st.sampled_from([0, -1, 101])),
        **{ld: draw(st.sampled_from([None, 104])) for ld in ("lda", "ldb", "ldc", "ldd", "ldg")},
        **{
            f"stride_{name}": draw(st.sampled_from([None, 0, 12000])) for name in ("a", "b", "gate")
        },
        "init": draw(st.sampled_from(["normal", "rand_int", "hpl", "trig_float"])),
    }


@settings(max_examples=25)
@given(epilogues(), st.booleans())
def test_any_epilogue_batches_and_strides(profile, flags, sparse_b):
    assert_passes(profile(SPMM, instance=SMALL, sparse_b=sparse_b, **flags), "mma simt")


def strips(matrix):
    """Prunes each row, one group at a time."""
    pruned = matrix.astype(float)
    for row, first in itertools.product(pruned, range(0, matrix.shape[1], 4)):
        group = row[first : first + 4]
        group[sorted(range(4), key=lambda i: -abs(group[i]))[2:]] = 0
    return pruned


@pytest.mark.parametrize("sparse_b", [False, True])
@pytest.mark.parametrize(
    ("name", "arguments", "formula"),
    [
        ("relu", (), lambda x: np.maximum(x, 0)),
        ("abs", (), np.abs),
        ("sigmoid", (), lambda x: 1 / (1 + np.exp(-x))),
        ("leakyrelu", (0.5,), lambda x: np.where(x > 0, x, 0.5 * x)),
        ("clippedrelu", (0.5, 2), lambda x: np.where(x > 0.5, np.minimum(x, 2), 0)),
        ("tanh", (0.5, 3), lambda x: 3 * np.tanh(0.5 * x)),
        ("gelu", (2,), lambda x: x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))),
    ],
)
def test_the_reference_is_the_textbook_formula(compute, sparse_b, name, arguments, formula):
    flags = {f"activation_arg{i}": value for i, value in enumerate(arguments, 1)}
    flags |= dict.fromkeys(["alpha_vector", "bias", "gate_residual"], True)
    flags |= {"alpha": 0, "beta": -1, "activation": name, "order_c": "col", "sparse_b": sparse_b}
    saved = {
        k: v.astype(float)
        for k, v in compute(SPMM, {}, m=8, n=16, k=24, instance=SIMT, **flags).items()
    }
    a, b = (saved["a"], strips(saved["b"].T).T) if sparse_b else (strips(saved["a"]), saved["b"])
    x = formula(saved["alpha"][:, None] * (a @ b) - saved["c"].T + saved["bias"][:, None])
    np.testing.assert_allclose(
        saved["d.expected"], saved["gate"] * x + saved["gate"], rtol=1e-6, atol=1e-9
    )


def test_int8_rounds_half_to_even_and_saturates(compute):
    a, b = np.zeros((16, 16)), np.zeros((16, 16))
    a[0, 0], a[1, 0], b[0, :6] = 1, 100, [1, 3, 5, -1, -3, 127]
    flags = {"dtype": "int8", "layout": "NT", "alpha": 0.5, "instance": SMALL[1:]}
    d = compute(SPMM, {"a": a, "b": b.T}, m=16, n=16, k=16, **flags)["d"]
    assert d[:2, :6].tolist() == [[0, 2, 2, 0, -2, 64], [50, 127, 127, -50, -128, 127]]


def test_alpha_zero_hides_nan_operands(compute):
    saved = compute(SPMM, {}, m=8, n=8, k=8, alpha=0, beta=2, nan_operands=True, instance=SMALL)
    assert np.isnan(saved["a"]).all() and np.array_equal(saved["d"], 2 * saved["c"])


@pytest.mark.parametrize(("init", "status"), [("rand_int", "ok"), ("normal", "wrong")])
def test_either_side_of_a_step_is_right_only_at_the_step(profile, tmp_path, init, status):
    # Integers land on the step itself, where >= differs from >.
    edit = "x >= first ? x" if status == "ok" else "x >= first - 0.1f ? x"
    op = mutated("spmm", SIMT, tmp_path, "epilogue.cuh", "x > first ? x", edit)
    record = profile(op, m=32, n=32, k=16, activation="clippedrelu", activation_arg1=1, init=init)
    assert [result.status for result in record.instances] == [status]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"m": 100}, "--m 100 is not a multiple of 8"),
        ({"k": 24, "dtype": "int8"}, "--k 24 is not a multiple of 16"),
        ({"out_dtype": "int8"}, "does not go with fp16"),
        ({"order": "col", "lda": 383}, "--lda 383 is less than the 384 columns"),
        ({"batch_count": 2, "bias_stride": 5}, "--bias-stride 5 is less than"),
        ({"activation": "relu", "activation_arg1": 2}, "relu takes no --activation-arg1"),
    ],
)
def test_a_bad_problem_is_refused_with_its_cause(flags, cause):
    with pytest.raises(UsageError, match=cause):
        SPMM.problem.of(**flags)


def test_flops_count_the_activation_and_bytes_the_compressed_operand():
    problem = SPMM.problem.of(m=64, n=32, k=16, activation="gelu", activation_arg1=2)
    assert problem.flops == 2 * 64 * 32 * 16 + 10 * 64 * 32
    assert problem.bytes == 64 * 16 + 64 * 16 // 8 + 2 * 16 * 32 + 2 * 64 * 32


def test_solution_index_is_instance_index_and_a_zero_reference_is_pointed_out(ckprof):
    index = [i.name for i in supporters(SPMM, m=8, n=8, k=8)].index(SIMT)
    line = "spmm --m 8 --n 8 --k 8 --activation tanh --activation-arg2 0 --backend emulator"
    status, out, _ = ckprof(line, "--solution-index", index, "--norm-check")
    assert status == 0 and SIMT in out and "frobenius" in out
    assert "warning: the whole reference is zero" in out


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags",
    [
        {"dtype": "bf16", "order": "col", "bias": True, "activation": "relu", "beta": 1},
        {"sparse_b": True, "layout": "NT", "batch_count": 2},
        {"dtype": "int8", "layout": "NT"},
        {"dtype": "e4m3", "layout": "NT"},
    ],
    ids=lambda flags: "-".join(map(str, flags.values())),
)
def test_the_vendors_kernels_pass_the_same_check(profile, flags):
    pytest.importorskip("nvmath", reason="needs the vendor extra")
    record = profile(SPMM, m=256, n=128, k=512, instance=SIMT, baselines=True, **flags)
    assert [(r.name, r.reason) for r in record.baselines] == [
        ("cusparselt", None),
        ("cublaslt", None),
    ]
