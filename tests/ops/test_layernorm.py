import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from planted import mutated

from ckprof import ops
from ckprof.core.target import Target
from ckprof.profiler.selection import survey

LAYERNORM = ops.find("layernorm")


@pytest.fixture
def normalise(compute):
    def run(row, dtype):
        n = len(row)
        inputs = {"x": np.array([row], float), "gamma": np.ones(n), "beta": np.zeros(n)}
        flags = {"residual": False, "epsilon": 1e-5, "sample": 3}
        return compute(LAYERNORM, inputs, m=1, n=n, dtype=dtype, **flags)["y"][0]

    return run


def test_a_large_mean_does_not_cancel_the_variance(normalise):
    y = normalise([10000, 10001, 10002, 10003], "fp32")
    np.testing.assert_allclose(y, [-1.341635, -0.447212, 0.447212, 1.341635], atol=1e-6)


def test_squares_do_not_overflow_fp16(normalise):
    assert normalise([20000, -20000] * 4, "fp16").tolist() == [1, -1] * 4


@pytest.mark.parametrize("n", [46, 769, 3584])
def test_padding_is_neither_read_nor_written(profile, n):
    # The padding of inputs holds NaN, and that of outputs is guarded.
    record = profile(LAYERNORM, m=5, n=n, row_stride=n + 8, sample=3)
    assert len(record.tested) == 3 and not record.failures, record.failures


def test_every_instance_passes_over_several_blocks(profile):
    """Those with several rows a block get enough for the last block to be ragged."""
    tested = set()
    for m, is_shared in (35, True), (3, False):
        names = [x.name for x in LAYERNORM.instances if (x.rows_per_block > 1) == is_shared]
        record = profile(LAYERNORM, m=m, n=64, instance=names)
        assert not record.failures, record.failures
        tested |= {result.name for result in record.tested}
    if record.device["arch"] == "sm_90a":
        assert len(tested) == len(LAYERNORM.instances)


@pytest.mark.parametrize(
    ("m", "n", "dtype"),
    [
        (5, 1023, "bf16"),
        (2, 3000, "fp32"),
        (2, 8200, "fp16"),
        (2, 20_001, "fp32"),
        (2, 41_000, "bf16"),
        (1, 140_001, "fp32"),
        (1, 270_000, "fp16"),
    ],
)
def test_the_shortlist_passes_at_each_width(profile, m, n, dtype):
    record = profile(LAYERNORM, m=m, n=n, dtype=dtype)
    assert record.tested and not record.failures, record.failures


@settings(max_examples=7)
@given(st.integers(1, 40), st.integers(1, 250), st.integers(0, 9))
def test_every_instance_on_any_shape_and_stride(profile, m, n, padding):
    record = profile(LAYERNORM, m=m, n=n, row_stride=n + padding, stats=True, write_sum=True)
    assert record.tested and not record.failures, record.failures


@given(
    st.integers(1, 70_000) | st.integers(1, 2_000_000),
    st.sampled_from(["fp16", "fp32"]),
    st.sampled_from(["sm_80", "sm_89", "sm_90a"]),
)
def test_every_width_has_an_instance(n, dtype, arch):
    assert any(
        not e.reason
        for e in survey(LAYERNORM, LAYERNORM.problem.of(n=n, dtype=dtype), Target.of(arch))
    )


def test_a_cluster_that_does_not_wait_for_its_sums_is_caught(profile, tmp_path):
    wait = "mbarrier_wait(address_of(&arrived), 0);"
    op = mutated("layernorm", "rows_t512_c4_v8", tmp_path, "layernorm.cu", wait, "")
    assert profile(op, backend="emulator", m=1, n=4096).failures


@settings(max_examples=6)
@given(
    st.fixed_dictionaries(
        {"m": st.integers(1, 40), "n": st.integers(1, 3000), "seed": st.integers(0, 99)}
        | dict.fromkeys(["residual", "rms", "stats", "write_sum"], st.booleans())
        | dict.fromkeys(
            ["dtype", "weight_dtype", "out_dtype"], st.sampled_from(["fp16", "bf16", "fp32"])
        )
    )
)
def test_any_shape_and_options(profile, flags):
    record = profile(LAYERNORM, sample=2, **flags)
    assert record.tested and not record.failures, record.failures


@pytest.mark.parametrize("rms", [False, True])
def test_the_reference_is_the_textbook_formula(compute, rms):
    saved = compute(LAYERNORM, {}, m=3, n=50, rms=rms, stats=True, write_sum=True, sample=1)
    s = (saved["x"] + saved["residual"]).astype(float)
    mean = s.mean(1, keepdims=True) * (not rms)
    inv_std = 1 / np.sqrt(((s - mean) ** 2).mean(1, keepdims=True) + 1e-4)
    y = (s - mean) * inv_std * saved["gamma"] + saved["beta"]
    for name, values in {"s": s, "y": y, "mean": mean[:, 0], "inv_std": inv_std[:, 0]}.items():
        np.testing.assert_allclose(saved[f"{name}.expected"], values, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_120"])
def test_every_built_in_problem_has_four_instances(arch):
    for name in ops.summaries():
        op = ops.find(name)
        for sizes in op.builtin:
            assert sum(not e.reason for e in survey(op, op.problem(**sizes), Target.of(arch))) >= 4


def test_a_row_of_one_element_is_beta_by_definition(ckprof):
    assert ckprof("layernorm --m 1 --n 1 --sample 1 --strict --no-time").status == 0
