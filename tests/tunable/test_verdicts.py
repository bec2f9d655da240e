"""A user's CUDA kernel is ok, and is served, only where a check could have failed it."""

import numpy as np
import pytest
from paths import EXAMPLES
from scaling import SCALE, statuses

import ckprof as api
from ckprof import In, Out, UsageError

ZEROS = SCALE.replace("x[i] * TYPE(factor)", "0")
BY_FOURS = """
__global__ void scale(float* y, const float* x, float factor, int n) {
  const int i = (blockIdx.x * blockDim.x + threadIdx.x) * WIDTH;
  if (i + WIDTH <= n)
    for (int j = 0; j < WIDTH; ++j) y[i + j] = x[i + j] * factor;
}
"""
RUNNING_SUM = """
__global__ void scale(float* y, const float* x, int n) {
  float sum = 0;
  for (int i = 0; i < n; ++i) sum += x[i];
  *y = sum;
}
"""
ATTENTION_WEIGHTS = """
__global__ void scale(float* y, const float* q, const float* k) {
  const int row = (blockIdx.x * 64 + threadIdx.x) * 64;
  float scores[64] = {}, top = -INFINITY, total = 0;
  for (int j = 0; j < 64; ++j) {
    for (int i = 0; i < 64; ++i) scores[j] += q[row + i] * k[(blockIdx.x * 64 + j) * 64 + i];
    top = fmaxf(top, scores[j] /= 8);
  }
  for (int j = 0; j < 64; ++j) total += expf(scores[j] - SHIFT);
  for (int j = 0; j < 64; ++j) y[row + j] = expf(scores[j] - SHIFT) / total;
}
"""
QUICK = {"time": False, "baselines": False}


def test_zeros_are_not_tested_where_no_draw_could_fail_them(scale):
    kernel = scale(ZEROS, reference=lambda x: np.maximum(x - 1e9, 0))
    record = api.profile(kernel, **QUICK)
    assert record.failures == record.untested and "cannot fail" in record.failures[0].reason
    assert not api.profile(kernel, **QUICK, allow_untested=True).failures


def test_zeros_are_wrong_where_an_edge_shows_it(scale):
    record = api.profile(scale(ZEROS, reference=lambda x: np.maximum(x - 50, 0)), **QUICK)
    assert statuses(record) == ["wrong"]


def test_constant_inputs_get_a_random_draw(profile, scale, npy):
    for flags in {"load": npy(x=np.zeros(100))}, {"init": "ones"}:
        (result,) = profile(scale(SCALE.replace("x[i]", "x[0]")).op, **flags).instances
        assert result.status == "wrong" and "random data" in result.reason
        assert statuses(profile(scale().op, **flags)) == ["ok"]


@pytest.mark.parametrize("flags", [{"alpha": 0}, {"k": 0}])
def test_a_gemm_whose_arguments_make_it_zero_passes(profile, flags):
    record = profile("gemm", **{"m": 8, "n": 8, "k": 8, **flags}, instance="simt_32x32x16_t4x4")
    assert record.tested and not record.failures


def test_a_size_is_served_only_by_an_instance_that_is_right_there(scale):
    def tuned(*widths):
        kernel = scale(BY_FOURS, params={"WIDTH": widths}, defines={})
        return api.autotune(kernel, n=[64, 256], backend="emulator", edge_draws=False)

    x = np.arange(1, 2002, dtype=np.float32)
    both, alone = tuned(4, 1), tuned(4)
    for n in 101, 256, 2001:
        assert np.array_equal(both(x[:n]), 2 * x[:n])
    assert np.array_equal(alone(x[:200]), 2 * x[:200])
    with pytest.raises(UsageError, match=r"n=101.*constraints"):
        alone(x[:101])


@pytest.mark.parametrize("folder", [".", "headers"])
def test_a_header_that_a_macro_names_is_followed(profile, scale, tmp_path, folder):
    text = '#define HEADER "op.cuh"\n#include HEADER\n' + SCALE.replace("factor);", "FACTOR);")
    (tmp_path / folder).mkdir(exist_ok=True)
    for factor, status in (2, "ok"), (3, "wrong"):
        (tmp_path / folder / "op.cuh").write_text(f"#define FACTOR {factor}\n")
        kernel = scale(text, include_dirs=[tmp_path / folder])
        assert statuses(api.profile(kernel, **QUICK, edge_draws=False)) == [status]


def test_a_pass_is_not_resumed_once_the_references_file_changes(ckprof, sweep, tmp_path):
    sweep(SCALE, "scale.cu")
    table, out = tmp_path / "table.npy", tmp_path / "out.jsonl"
    plugin = sweep(
        f"""
        import ckprof, numpy
        op = ckprof.Tunable("scale.cu", defines=dict(TYPE="float", SKIP=0), grid=1, block=64,
            arguments=dict(y=ckprof.Out("fp32", 9), x=ckprof.In("fp32", 9), factor=2.0, n=9),
            reference=lambda x: x * numpy.load({str(table)!r}))
        """,
        "mine.py",
    )
    cases = sweep("cases: [{op: scale}]")
    for factor, status, count in (2.0, 0, 1), (2.0, 0, 1), (3.0, 1, 2):
        np.save(table, factor)
        done = ckprof("sweep --no-time --resume --out", out, cases, "--plugin", plugin)
        assert done.status == status
        assert len(api.read_records(out)) == count


def test_a_parameter_replaces_the_sources_own_define(profile, scale):
    kernel = scale(f"#define SKIP 0\n{SCALE}", params={"SKIP": [0, 1]})
    assert statuses(profile(kernel.op)) == ["ok", "wrong"]


def test_a_parameter_that_nothing_uses_is_an_error(scale):
    with pytest.raises(UsageError, match="nothing uses the parameter BLOK"):
        api.profile(scale(params={"SKIP": [0], "BLOK": [1, 2]}), **QUICK)
    kernel = scale(params={"SKIP": [0], "BLOK": [64]}, block=lambda BLOK: BLOK)
    assert not api.profile(kernel, **QUICK).failures


def test_a_long_serial_sum_passes_the_edges_or_is_told_its_tolerance(scale):
    def result(n, **more):
        kernel = scale(
            RUNNING_SUM,
            params={},
            problem={"n": n},
            arguments=lambda n: {"y": Out("fp32", 1), "x": In("fp32", n), "n": n},
            grid=1,
            block=1,
            reference=lambda x: x.sum(),
            **more,
        )
        return api.profile(kernel, **QUICK, full_size=True).instances[0]

    assert result(400_000).is_ok
    reason = result(1_000_000).reason
    assert "looks like the rounding" in reason
    assert result(1_000_000, tolerance=float(reason.split("tolerance=")[1].split()[0])).is_ok


def test_a_wrong_instance_is_not_exported(ckprof, tmp_path):
    text = (EXAMPLES / "axpy.cu").read_text()
    (tmp_path / "axpy.py").write_text((EXAMPLES / "axpy.py").read_text())
    for source, status in (text.replace("alpha *", "-alpha *"), 1), (text, 0):
        (tmp_path / "axpy.cu").write_text(source)
        flags = "--n", 1000, "--instance-index", 0, "-o", tmp_path / "out.cu"
        assert ckprof("export", tmp_path / "axpy.py", *flags).status == status
        assert (tmp_path / "out.cu").exists() == (status == 0)


@pytest.mark.parametrize(("shift", "status"), [("top", "ok"), ("0", "wrong")])
def test_an_edge_allows_the_rounding_of_a_sum_that_a_softmax_magnifies(scale, shift, status):
    def reference(q, k):
        scores = q @ k.mT / 8
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    shape = 96, 64, 64
    kernel = scale(
        ATTENTION_WEIGHTS.replace("SHIFT", shift),
        problem={},
        params={},
        arguments=lambda: {"y": Out("fp32", shape), "q": In("fp32", shape), "k": In("fp32", shape)},
        grid=shape[0],
        reference=reference,
    )
    assert statuses(api.profile(kernel, **QUICK)) == [status]
