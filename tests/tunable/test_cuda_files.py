"""Users' CUDA files as they are: headers, host code, launchers, and every kind of argument."""

import numpy as np
import pytest
from paths import EXAMPLES

import ckprof as api
from ckprof import In, Launch, Out, Scratch, Tunable, UsageError
from ckprof.backends.cuda.driver import why_no_gpu
from ckprof.compilers import auto
from ckprof.core.target import Target
from ckprof.tunable.files import load

HAS_GPU = not why_no_gpu()
TWICE = "__global__ void twice(float* y, const float* x, int n) { y[threadIdx.x] = 2 * x[threadIdx.x]; }\n"  # noqa: E501
needs_nvcc = pytest.mark.skipif("nvcc" not in auto.versions(), reason="needs the nvcc extra")


@pytest.fixture
def describe(tmp_path):
    """describe(text, **changes) gives a Tunable of y = 2 x over 32 floats. None drops a key."""

    def make(text=TWICE, **changes):
        (tmp_path / "mine.cu").write_text(text)
        arguments = {"y": Out("fp32", 32), "x": In("fp32", 32), "n": 32}
        usual = {"arguments": arguments, "grid": 1, "block": 32, "reference": lambda x: 2 * x}
        given = {key: value for key, value in (usual | changes).items() if value is not None}
        return Tunable(tmp_path / "mine.cu", **given)

    return make


@pytest.fixture
def run(profile, describe):
    def only_result(*text, **changes):
        (result,) = profile(describe(*text, **changes).op).instances
        return result

    return only_result


def assert_passes(result):
    assert result.status == "ok", result.reason


@needs_nvcc
def test_a_whole_program_builds_and_its_kernel_is_checked(run):
    text = """
        #include <cuda.h>
        #include <stdio.h>
        #include <vector>
        struct Timer { cudaEvent_t event; Timer() { cudaEventCreate(&event); } };
        static std::vector<int> sizes = {1, 2};
        namespace mine { enum { ONE = 1 }; struct Two { static constexpr int value = 2 * ONE; }; }
        using namespace mine;
        template <class T = float> __device__ T doubled(T x) { return x * Two::value; }
        __global__ void twice(float* y, const float* x, int n) {
          y[threadIdx.x] = doubled(x[threadIdx.x]);
        }
        #if 0
        __global__ void old(float* y) {}
        #endif
        // __global__ void older(float* y) {}
        int main() { Timer timer; twice<<<1, sizes[0]>>>(0, 0, 0); puts("} __global__ f("); }
    """
    result = run(text)
    assert_passes(result)
    assert result.registers > 0 and run(text, compiler="nvrtc").status == "compile-error"


def test_nvrtc_has_the_toolkits_headers_and_the_c_librarys_constants(run):
    headers = "stdint.h cub/block/block_reduce.cuh cstdint mma.h cooperative_groups.h cfloat"
    text = "".join(f"#include <{header}>\n" for header in headers.split())
    text += "constexpr float MOST = INFINITY;\n"
    text += TWICE.replace("{", "{ uint i = INT32_MAX; std::uint32_t j = i; if (MOST < j) return;")
    assert_passes(run(text, compiler="nvrtc"))


@pytest.mark.parametrize("compiler", ["nvrtc", pytest.param("nvcc", marks=needs_nvcc)])
def test_the_cache_follows_every_header(run, tmp_path, compiler):
    (library := tmp_path / "my include, $HOME" / "mylib").mkdir(parents=True)
    (library / "ops.cuh").write_text("#pragma once\n#include <mylib/factor.cuh>\n")
    (tmp_path / "beside.cuh").write_text("// größe\r\n#define ZERO 0\r\n", "utf-8-sig")
    text = '#include "mylib/ops.cuh"\n#include <beside.cuh>\n'
    text += TWICE.replace("2 *", "ZERO + SIGN * FACTOR *")
    for factor, status in ("2", "ok"), ("3.0f", "wrong"):
        (library / "factor.cuh").write_text(f"#define FACTOR {factor}\n")
        how = {"include_dirs": library.parent, "options": ["-DSIGN=1", "--use_fast_math", "-O3"]}
        assert run(text, compiler=compiler, **how).status == status


def test_a_parameter_that_clashes_with_a_header_is_named(run):
    text, flags = (
        "#include <cuda_fp16.h>\n" + TWICE,
        {"params": {"width": [4]}, "grid": lambda width: 1},
    )
    result = run(text, **flags)
    assert result.status == "compile-error" and "the parameter width is a macro" in result.reason
    assert_passes(run(text, **flags, runtime="width"))


def test_errors_point_at_the_users_own_line(run, tmp_path):
    assert "mine.cu(3)" in run("\n\n" + TWICE.replace("2 *", "2 * *")).reason
    text = (EXAMPLES / "axpy.py").read_text().replace('"axpy.cu"', repr(str(EXAMPLES / "axpy.cu")))
    (file := tmp_path / "mine.py").write_text(text.replace('In("fp32", n)', "1 // 0"))
    with pytest.raises(UsageError, match=r"mine.py:\d+: ZeroDivision") as caught:
        load(file)
    assert "functools" not in str(caught.value)


def test_two_kernels_share_scratch_and_32_run_time_instances_compile_once(profile):
    op, target = load(EXAMPLES / "norm.py"), Target.of("sm_90a")
    kernels = {kernel for i in op.instances for kernel in i.plan(op.problem(), target).kernels}
    assert sorted(k.entry for k in kernels) == ["finish", "sum_squares"]
    record = profile(op, n=5000, where="blocks=66", verify_repeat=2)
    assert [result.status for result in record.instances] == ["ok"] * 4


def test_a_cub_template_runs_as_far_as_the_backend_allows(profile):
    (result,) = profile(load(EXAMPLES / "row_sort.py"), m=4, instance_index=0).instances
    assert result.registers > 0 and (result.status == "ok" if HAS_GPU else result.untested)


KINDS = """
struct Scale { float by; int shift; };
__global__ void kinds(float2* y, unsigned* counts, bool* odd, const float2* x, const float* table,
                      const int* picks, const bool* keep, const float* absent, Scale scale) {
  const int i = threadIdx.x;
  const float factor = absent ? 0 : table[picks[i] + 10 * (i % 3)] * scale.by;
  y[i] = make_float2(-x[i].y * factor, x[i].x * factor);
  counts[i] = keep[i] ? 0xfffffff0u + scale.shift : 0;
  odd[i] = picks[i] % 2;
}
"""


def kinds(describe, strides=(1, 10)):
    def reference(x, table, picks, keep, scale):
        factor = table[picks, np.arange(32) % 3] * scale["by"]
        return 1j * x * factor, keep * (0xFFFFFFF0 + int(scale["shift"])), picks % 2 == 1

    arguments = {
        **{"y": Out("complex64", 32), "counts": Out("uint32", 32), "odd": Out("bool", 32)},
        "x": In("complex64", 32),
        "table": In("fp32", (8, 3), strides=strides),
        "picks": In("int32", 32, make=lambda rng, table: rng.integers(len(table), size=32)),
        "keep": In("bool", 32),
        "absent": None,
        "scale": np.array((0.5, 3), [("by", "f4"), ("shift", "i4")])[()],
    }
    return describe(KINDS, arguments=arguments, reference=reference), reference, arguments


def test_every_kind_of_argument_is_checked_and_served(profile, describe):
    kernel, reference, arguments = kinds(describe)
    assert_passes(profile(kernel.op).instances[0])
    assert profile(kinds(describe, strides=(1, 11))[0].op).instances[0].status == "wrong"
    xp = pytest.importorskip("cupy") if HAS_GPU else np
    host = {"x": np.arange(32, dtype="c8") + 2j, "picks": np.arange(32, dtype="i4") % 8}
    host |= {"keep": np.arange(32) > 5, "table": np.arange(30, dtype="f4").reshape(3, 10)}
    arrays = {name: xp.asarray(values) for name, values in host.items()}
    tuned = api.autotune(kernel, backend="cuda" if HAS_GPU else "emulator")
    outputs = tuned(**arrays | {"table": arrays["table"][:, :8].T})
    expected = reference(**host | {"table": host["table"][:, :8].T}, scale=arguments["scale"])
    assert [each.tolist() for each in outputs] == [each.tolist() for each in expected]
    with pytest.raises(UsageError, match="strides"):
        tuned(**arrays | {"table": xp.zeros((8, 3), "f4")})


def test_a_reference_and_baselines_in_pytorch_and_cupy(profile, describe):
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    baselines = {"eager": lambda x: x.mul(2), "array": lambda x: cupy.add(x, x)}
    baselines["thrice"] = lambda x: torch.mul(x, 3)
    kernel = describe(reference=api.torch.reference(lambda x: x.mul(2)), baselines=baselines)
    record = profile(kernel.op, baselines=True, time=True)
    assert_passes(record.instances[0])
    expected = ["ok", "ok", "wrong"] if HAS_GPU else ["unsupported"] * 3
    assert [result.status for result in record.baselines[:3]] == expected, record.baselines
    assert not HAS_GPU or record.rival.name == "eager"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"host": "launch"}, "or else `host`"),
        ({"block": None}, "give `grid` and `block`"),
        ({"runtime": ["threads"]}, "'threads', which is no parameter"),
        ({"compiler": "clang"}, "`compiler` is auto"),
        ({"include_dirs": ["nowhere"]}, "nowhere, which is no folder"),
        ({"options": ["-Iinclude"]}, "as `include_dirs`"),
        ({"reference": ...}, "still to be filled in"),
        ({"arguments": {"y": Out("fp32", (4, 4), strides=(2, 1))}}, "must not overlap"),
        ({"arguments": {"y": Out("fp32", (4, 4), strides=1)}}, "for each axis"),
        ({"params": {"N": [1, 2]}, "arguments": lambda N: {"y": Out("fp32", N)}}, "only scalars"),
        ({"grid": None, "block": None, "launches": [Launch("twice", 1, 32, ["z"])]}, "takes 'z'"),
        ({"grid": None, "block": None, "launches": lambda: 3}, "not a list of ckprof.Launch"),
    ],
)
def test_a_bad_description_names_its_cause(run, changes, cause):
    with pytest.raises(UsageError, match=cause):
        run(**changes)


def test_a_write_past_scratch_is_caught(run):
    text = TWICE.replace("int n) {", "float* spare) { spare[threadIdx.x] = 0;")
    for size, passes in (32, True), (31, False):
        tensors = {"y": Out("fp32", 32), "x": In("fp32", 32), "spare": Scratch("fp32", size)}
        assert (run(text, arguments=tensors).status == "ok") == passes


@needs_nvcc
def test_a_launcher_is_checked_on_a_gpu_and_compiled_without_one(profile):
    record = profile(load(EXAMPLES / "softmax.py"), m=100, n=77, time=True)
    assert len(record.instances) == 8
    for result in record.instances:
        assert (result.time_us and not result.uncaptured) if HAS_GPU else result.untested


LAUNCHER = """
#include <cstdlib>
#include <stdexcept>
void launch(float* y, const float* x, int way) {
  if (way == 1) exit(3);
  if (way == 2) throw std::runtime_error("no such way");
  twice<<<1, way == 3 ? 2048 : 32>>>(y, x, 32);
  if (way == 4 && cudaDeviceSynchronize()) exit(1);
  void* spare;
  if (way == 5 && !cudaMalloc(&spare, 64)) cudaFree(spare);
}
"""


@needs_nvcc
@pytest.mark.gpu
def test_a_launcher_may_wait_and_its_failure_costs_it_alone(profile, describe):
    import cupy

    kernel = describe(
        TWICE + LAUNCHER,
        **{"host": "launch", "grid": None, "block": None},
        **{"params": {"way": [1, 2, 3, 4, 5, 0]}, "runtime": "way"},
        arguments=lambda way: {"y": Out("fp32", 32), "x": In("fp32", 32), "way": way},
    )
    record = profile(kernel.op, time=True)
    results = {result.params["way"]: result for result in record.instances}
    for way, cause in (1, "called exit(3)"), (2, "threw no such way"), (3, "left cudaError"):
        assert results[way].status == "crash" and cause in results[way].reason
    assert all(results[way].time_us for way in (0, 4, 5)), results
    assert [results[way].uncaptured for way in (0, 4, 5)] == [False, True, True]
    assert any("between events" in notice for notice in record.notices)
    tuned = api.autotune(kernel, results=[record])
    for stream in cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True):
        with stream:
            assert tuned(cupy.arange(32, dtype="f4")).tolist() == list(range(0, 64, 2))


KEEPING = """
void launch(float* y, const float* x, float* scratch) {
  static float *first_y = y, *first_scratch = scratch;
  static const float* first_x = x;
  twice<<<1, 32>>>(KEEPS == 3 ? first_scratch : scratch, KEEPS == 1 ? first_x : x, 32);
  cudaMemcpyAsync(KEEPS == 2 ? first_y : y, KEEPS == 3 ? first_scratch : scratch, 128,
                  cudaMemcpyDeviceToDevice);
}
"""


@needs_nvcc
@pytest.mark.gpu
def test_a_launcher_that_keeps_an_address_is_wrong(profile, describe):
    kernel = describe(
        TWICE + KEEPING,
        **{"host": "launch", "grid": None, "block": None, "params": {"KEEPS": [1, 2, 3, 0]}},
        arguments={"y": Out("fp32", 32), "x": In("fp32", 32), "scratch": Scratch("fp32", 32)},
    )
    for _ in range(2):  # the second run has other buffers
        *keepers, twin = profile(kernel.op, time=True).instances
        assert all(x.status == "wrong" and "keeps an address" in x.reason for x in keepers), keepers
        assert twin.time_us, twin.reason
