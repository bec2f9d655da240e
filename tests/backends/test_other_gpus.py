"""GPUs other than the H100."""

import ctypes
import re
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
from stored import FORMAT_1

import ckprof as api
from ckprof import In, Out, Tunable, compilers, ops
from ckprof.backends.cuda import driver, launching
from ckprof.core.gpus import GPUS, gpu_named
from ckprof.core.plan import Kernel, TensorMap
from ckprof.core.requirement import Requirement
from ckprof.core.settings import Settings
from ckprof.core.target import Target
from ckprof.profiler.bursts import sets_wanted
from ckprof.profiler.figures import timed_figures
from ckprof.profiler.rounds import Timing
from ckprof.profiler.selection import chosen_for

T4 = Target.of_gpu(gpu_named("Tesla T4"))
RTX_4090 = Target.of_gpu(gpu_named("NVIDIA GeForce RTX 4090"))
H100 = Target.of_gpu(gpu_named("NVIDIA H100 80GB HBM3"))


def fitting(name, target, **fields):
    op = ops.find(name)
    entries = chosen_for(op, problem := op.problem.of(**fields), target, Settings())
    return problem, [entry.instance for entry in entries if not entry.reason]


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.name)
def test_every_op_has_instances_that_fit(gpu):
    assert gpu_named(gpu.name) is gpu
    target = Target.of_gpu(gpu)
    for name in ops.built_in_names():
        lacks_default = name.startswith("attention") and not target.bf16
        problem, instances = fitting(name, target, **({"dtype": "fp16"} if lacks_default else {}))
        launches = instances[0].planned(problem, target).launches
        assert max(launch.shared_bytes for launch in launches) <= target.shared_bytes


@pytest.mark.parametrize(
    ("name", "reported", "tflops", "gbps"),
    [
        ("NVIDIA GeForce RTX 3090", {"ghz": 1.695, "peak_gbps": 936.1}, 71, 936),
        ("NVIDIA H20", {"ghz": 1.98, "peak_gbps": 4022.8}, 148, 4000),
        ("NVIDIA GB10", {"ghz": 2.42, "peak_gbps": 546.1}, 125, 273),
        ("NVIDIA A100-PCIE-40GB", {"ghz": 1.41, "peak_gbps": 1555.2}, 312, 1555),
        ("NVIDIA A100 80GB MIG 3g.40gb", {"multiprocessors": 42, "peak_gbps": 967.0}, 121, 967),
    ],
)
def test_peaks_are_near_the_data_sheets(name, reported, tflops, gbps):
    target = Target.of_gpu(gpu_named(name), **reported)
    assert (target.peak_tflops, target.peak_gbps) == pytest.approx((tflops, gbps), 0.1)
    assert Target.recorded(vars(target)) == target


def test_an_unknown_gpu_has_no_share_of_its_peak():
    assert not gpu_named("NVIDIA A10G") and not gpu_named("NVIDIA L40")
    problem, timing = ops.find("gemm").problem.of(), Timing(1.0, 0.0, 9)
    for knows in True, False:
        figures = timed_figures(problem, timing, replace(T4, knows_peaks=knows), Settings())
        assert (figures["peak_share"] is not None) == knows


@pytest.mark.parametrize(("name", "peak"), [("NVIDIA B200", 9000), ("RTX 5090", 1676)])
def test_bytes_may_hold_fp4(tmp_path, name, peak):
    (source := tmp_path / "k.cu").write_text("__global__ void k(float*, const void*) {}")
    arguments = {"y": Out("fp32", 1), "x": In("uint8", 8)}
    problem = Tunable(source, arguments=arguments, grid=1, block=1, reference=1).op.problem()
    assert problem.peak_tflops(Target.of_gpu(gpu_named(name))) == pytest.approx(peak, 0.01)


@pytest.mark.parametrize("dtype", ["fp16", "int8", "bf16", "tf32", "e4m3"])
def test_a_t4_has_tensor_cores_for_two_types(dtype):
    problem, instances = fitting("gemm", T4, dtype=dtype)
    families = {instance.family: instance for instance in instances}
    assert families.keys() == {"simt", "mma" if dtype in ("fp16", "int8") else "simt"}
    for instance in families.values():
        assert compilers.build(instance.planned(problem, T4).kernels[0], "sm_75").cubin


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_89"])
@pytest.mark.parametrize("line", ["gemm --m 70 --n 72 --k 99", "layernorm --m 3 --dtype bf16"])
def test_an_older_architecture_runs_on_either_backend(ckprof, arch, line):
    done = ckprof(f"{line} --arch {arch} --sample 2 --no-time --no-baselines --json")
    (record,) = done.records
    assert done.status == 0 and record["device"]["arch"] == arch
    assert bool(record["device"]["runs_on"]) == (record["backend"] == "cuda")


def test_times_of_older_ptx_count_for_neither_architecture():
    record, older = api.read_records(FORMAT_1)[0], H100.running_ptx_of("sm_75")
    assert (older.shared_bytes, older.wgmma, older.multiprocessors) == (64 << 10, False, 132)
    limit = Requirement("tflops", 1, gpus=("H100",))
    assert limit.applies_to(record) and not limit.applies_to(replace(record, device=vars(older)))


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
@pytest.mark.parametrize("arch", ["sm_100a", "sm_120a"])
def test_a_kernel_may_use_its_architectures_own_instructions(tmp_path, compiler, arch):
    (source := tmp_path / "k.cu").write_text(
        "__global__ void k(float* x) { short y; "
        'asm volatile("cvt.rn.satfinite.e2m3x2.f32 %0, %1, %1;" : "=h"(y) : "f"(*x)); *x = y; }'
    )
    kernel = Kernel(source, "k", (), compiler=compiler, foreign=True)
    assert compilers.build(kernel, Settings.of(arch=arch).arch).cubin


def test_writes_rotate_through_twice_the_l2():
    problem = ops.find("gelu").problem.of(n=1 << 19)
    assert sets_wanted(problem, RTX_4090, Settings()) * problem.bytes > 2 * RTX_4090.l2_bytes
    assert sets_wanted(ops.find("gelu").problem.of(n=8), RTX_4090, Settings()) == 64


@pytest.mark.parametrize(
    ("version", "rows", "cleared"), [(13010, 511, True), (13010, 512, False), (13020, 511, False)]
)
def test_small_tensor_maps_are_fixed_for_older_drivers(monkeypatch, version, rows, cleared):
    library = SimpleNamespace(cuTensorMapEncodeTiled=lambda at, *_: ctypes.memset(at, 255, 128) * 0)
    monkeypatch.setattr(driver.driver, "cuDriverGetVersion", lambda: (0, version))
    monkeypatch.setattr(launching, "_library", lambda: library)
    description = TensorMap("a", 1, (256, rows), (256,), (128, 8))
    second_word = int.from_bytes(launching.encoded_map.__wrapped__(description, 0)[8:16], "little")
    assert second_word == 2**64 - 1 - (1 << 21 if cleared else 0)


def test_list_counts_as_this_gpu_does(ckprof, monkeypatch):
    monkeypatch.setattr(driver, "count_gpus", lambda: 1)
    monkeypatch.setattr(driver, "_described", lambda _: RTX_4090)
    text = ckprof("list gemm --m 128").out
    first = fitting("gemm", RTX_4090, m=128)[1][0].name
    assert "on sm_89" in text and re.search(rf"\b0 +{first}", text)
    assert "on sm_90a" in ckprof("list gemm --m 128 --arch sm_90a").out


@pytest.mark.parametrize("raises", [False, True])
def test_a_call_touches_only_its_own_gpu(monkeypatch, raises):
    calls = []
    for name in "cuDevicePrimaryCtxRetain", "cuCtxPushCurrent", "cuCtxPopCurrent":
        monkeypatch.setattr(driver.driver, name, lambda *x, k=name: calls.append((k, *x)) or (0, 7))
    monkeypatch.setattr(driver, "_primary_context", driver._primary_context.__wrapped__)
    with pytest.raises(ZeroDivisionError) if raises else nullcontext(), driver.OnGpu(1):
        assert 1 / (not raises)
    assert calls == [("cuDevicePrimaryCtxRetain", 1), ("cuCtxPushCurrent", 7), ("cuCtxPopCurrent",)]
