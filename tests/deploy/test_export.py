import ctypes
import json
import shutil
import subprocess
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import pytest
from paths import EXAMPLES

import ckprof as api
from ckprof import ops
from ckprof.backends.cuda.driver import why_no_gpu
from ckprof.core.target import Target
from ckprof.tunable.files import load

ROW_SUM = EXAMPLES / "row_sum.py"
SIMT, REPACK = "simt_32x32x16_t4x4", "wgmma_64x64_pingpong_c1x1_s8_repack"
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit's nvcc")


def nvcc(source, *flags):
    """By the command in the file's own header."""
    command = next(x for x in source.read_text().splitlines() if "nvcc" in x).split(":")[1].split()
    command.remove("-c")
    subprocess.run([*command, *flags], cwd=source.parent, check=True)


@needs_nvcc
def test_nvcc_builds_a_users_template_with_the_example(ckprof, tmp_path):
    file = tmp_path / "sums.cu"
    done = ckprof("export", ROW_SUM, "--m", 9, "--instance-index", 3, "-o", file)
    assert done.status == 0 and "unverified" not in done.out
    nvcc(file, "-DCKPROF_EXAMPLE", "-o", "sums")
    ran = subprocess.run([tmp_path / "sums"], capture_output=True, text=True)
    assert ("error: " in ran.stderr) if why_no_gpu() else ("sums: checksum" in ran.stdout)


@needs_nvcc
def test_a_plan_of_several_kernels_is_one_c_function(ckprof, tmp_path):
    file, sizes = tmp_path / "odd.cu", {"m": 70, "n": 51, "k": 93, "instance": REPACK}
    flags = (f"--{name}={value}" for name, value in sizes.items())
    assert ckprof("export gemm-fastgelu --arch sm_90a --name odd -o", file, *flags).status == 0
    nvcc(file, "-shared", "-Xcompiler=-fPIC", "-o", "odd.so")
    library = ctypes.CDLL(tmp_path / "odd.so")
    assert library.odd_workspace_bytes() == 70 * 256 + 93 * 128
    assert library.odd(*[None] * 6) == 1  # cudaErrorInvalidValue
    if why_no_gpu():
        return
    import cupy

    random = np.random.default_rng(0)
    shapes = (70, 93), (93, 51), 51, (70, 51), library.odd_workspace_bytes()
    arrays = [cupy.asarray(random.standard_normal(shape), "f2") for shape in shapes]
    assert library.odd(*(ctypes.c_void_p(x.data.ptr) for x in arrays), None) == 0
    assert (arrays[3] == api.autotune("gemm-fastgelu", **sizes)(*arrays[:3])).all()


def test_a_stored_winner_needs_no_gpu_and_must_be_current(ckprof, profile, tmp_path):
    record = profile("gemm", m=8, n=64, k=256, layout="NT", instance=SIMT)
    timed = replace(record.instances[0], time_us=12.5)
    record = replace(record, backend="cuda", device={**record.device, "name": "H100"})
    records, file = tmp_path / "r.jsonl", tmp_path / "k.cu"

    def export(result, flags="--layout NT"):
        records.write_text(replace(record, instances=(result,)).to_json())
        return ckprof(f"export gemm {flags} --from", records, "-o", file)

    assert "timed on a GPU" in export(replace(timed, time_us=None)).err
    assert "it has 8x64x256 fp16 NT" in export(timed, "--k 254 --layout NT").err
    assert not file.exists()
    assert export(timed).status == export(timed).status == 0
    assert SIMT in file.read_text() and "12.5 us, on H100" in file.read_text()
    assert "has changed since" in export(replace(timed, source="0")).err
    assert "checked on the emulator" in file.read_text() and "12.5 us" not in file.read_text()


def test_it_never_overwrites_a_file_that_it_did_not_write(ckprof, sweep):
    file = sweep("// mine", "mine.cu")
    assert ckprof("export gemm --instance-index 0 -o", file).status == 2
    assert file.read_text() == "// mine"


def test_the_winner_takes_a_gpu(ckprof, tmp_path):
    done = ckprof("export gelu --n 4096 -o", tmp_path / "gelu.cu")
    if why_no_gpu():
        assert done.status == 3 and "--from" in done.err
    else:
        assert done.status == 0 and "Verified" in (tmp_path / "gelu.cu").read_text()


@needs_nvcc
@pytest.mark.parametrize(
    ("op", "flags"),
    [
        ("gemm-gated", {"dtype": "fp16"}),
        ("grouped-gemm", {"groups": 3, "dtype": "e4m3", "scale": "block"}),
    ],
)
def test_composite_products_build(ckprof, tmp_path, op, flags):
    file = tmp_path / "product.cu"
    flags = {"m": 200, "n": 128, "k": 256, "instance": "wgmma_128x128_coop_c1x1_s4", **flags}
    words = (f"--{name}={value}" for name, value in flags.items())
    assert ckprof(f"export {op} --arch sm_90a -o", file, *words).status == 0
    nvcc(file, "-DCKPROF_EXAMPLE", "-o", "product")
    ran = subprocess.run([tmp_path / "product"], capture_output=True, text=True)
    assert ("error: " in ran.stderr) if why_no_gpu() else ("checksum" in ran.stdout)


def timed(record):
    """Returns an untimed record as an H100 would have made it."""
    results = tuple(replace(x, time_us=10.0 + i) for i, x in enumerate(record.instances))
    if record.backend == "cuda":
        return replace(record, instances=results)
    device = asdict(Target.of("sm_90a"))
    return replace(record, backend="cuda", device=device, instances=results, verified="full")


@needs_nvcc
def test_an_export_takes_its_size_at_run_time(ckprof, profile, tmp_path):
    fields, file = {"n": 256, "k": 1024, "layout": "NT"}, tmp_path / "layer.cu"
    winners = {16: "wgmma_64x16_pingpong_k2_s8_flip", 200: "wgmma_128x128_coop_c1x1_s4_streamk"}
    records = [timed(profile("gemm", m=m, instance=name, **fields)) for m, name in winners.items()]
    (tmp_path / "r.jsonl").write_text("\n".join(record.to_json() for record in records))
    done = ckprof("export gemm --layout NT --name layer --from", tmp_path / "r.jsonl", "-o", file)
    assert done.status == 0, done.err
    nvcc(file, "-shared", "-Xcompiler=-fPIC", "-o", "layer.so")
    library, op = ctypes.CDLL(tmp_path / "layer.so"), ops.find("gemm")
    target, size = Target.recorded(records[0].device), ctypes.c_int64
    for m in range(1, 800):  # which are near a winner
        instance = op.instance(winners[16 if m <= 57 else 200])
        plan = instance.planned(op.problem.of(m=m, **fields), target)
        assert library.layer_workspace_bytes(size(m)) == plan.workspace[1], m
    symbols = subprocess.check_output(["nm", "--dynamic", tmp_path / "layer.so"], text=True)
    assert "layer_host" not in symbols  # which another library's export would share
    assert library.layer(None, None, None, size(-1), None, None) == 1  # cudaErrorInvalidValue
    if why_no_gpu():
        return
    import cupy

    b, stream = cupy.random.randint(-1, 2, (256, 1024)).astype("f2"), cupy.cuda.Stream()
    for m in 1, 17, 58, 129, 1000, 9001:
        a, d = cupy.random.randint(-1, 2, (m, 1024)).astype("f2"), cupy.empty((m, 256), "f2")
        workspace = cupy.empty(library.layer_workspace_bytes(size(m)), "u1")
        *tensors, room = (ctypes.c_void_p(x.data.ptr) for x in (a, b, d, workspace))
        stream.begin_capture()
        assert library.layer(*tensors, size(m), room, ctypes.c_void_p(stream.ptr)) == 0
        stream.end_capture().launch()
        assert (d.get() == a.get().astype("f4") @ b.get().astype("f4").T).all()


@needs_nvcc
def test_an_export_prepares_its_weights_once_for_every_size(ckprof, profile, tmp_path):
    fields = {"n": 64, "k": 256, "weights": "int4", "packing": "gptq", "act_order": True}
    name, file = "mma_128x16_w32x16_k256_s3_v16_w4", tmp_path / "layer.cu"
    records = (timed(profile("gemm", m=m, instance=name, **fields)).to_json() for m in (1, 16))
    (tmp_path / "r.jsonl").write_text("\n".join(records))
    flags = "--weights int4 --packing gptq --act-order --name layer"
    done = ckprof(f"export gemm {flags} --from", tmp_path / "r.jsonl", "-o", file)
    assert done.status == 0, done.err
    nvcc(file, "-shared", "-Xcompiler=-fPIC", "-o", "layer.so")
    library, size = ctypes.CDLL(tmp_path / "layer.so"), ctypes.c_int64
    nbytes = library.layer_prepared_bytes()
    assert nbytes > 64 * 256 / 2 and library.layer_workspace_bytes(size(7)) == nbytes + 7 * 256 * 2
    assert library.layer_prepare(*[None] * 6) == 1  # cudaErrorInvalidValue
    if why_no_gpu():
        return
    import cupy

    def at(*arrays):
        return (ctypes.c_void_p(x.data.ptr) for x in arrays)

    tuned, random = api.autotune("gemm", results=tmp_path / "r.jsonl", **fields), cupy.random
    b, zeros = (random.randint(1 << 30, size=shape, dtype="i4") for shape in [(32, 64), (2, 8)])
    g_idx = (random.permutation(256) // 128).astype("i4")
    weights, prepared = (b, random.rand(2, 64).astype("f2"), zeros, g_idx), cupy.empty(nbytes, "u1")
    assert library.layer_prepare(*at(*weights, prepared), None) == 0
    for m in 1, 40:
        a, (once, whole) = random.randn(m, 256).astype("f2"), cupy.empty((2, m, 64), "f2")
        workspace = cupy.empty(library.layer_workspace_bytes(size(m)), "u1")
        assert library.layer_prepared(*at(a, once, prepared), size(m), *at(workspace), None) == 0
        assert library.layer(*at(a, *weights, whole), size(m), *at(workspace), None) == 0
        assert (once == whole).all() and (once == tuned(a, *weights)).all()


@needs_nvcc
def test_ragged_attention_is_exported_for_any_count_of_tokens(ckprof, profile, tmp_path):
    fields = {"batch": 2, "heads": 2, "head_dim": 64, "ragged": True}
    name, file = "wgmma_128x48_q2", tmp_path / "attention.cu"
    records = [profile("attention", tokens=x, instance=name, **fields) for x in (20, 90)]
    if not records[0].tested:
        pytest.skip("wgmma needs Hopper")
    (tmp_path / "r.jsonl").write_text("\n".join(timed(record).to_json() for record in records))
    done = ckprof("export attention --ragged --from", tmp_path / "r.jsonl", "-o", file)
    assert done.status == 0, done.err
    assert "describe(argument1, (const char*)k_ + " in file.read_text()
    nvcc(file, "-DCKPROF_EXAMPLE", "-o", "attention")
    ran = subprocess.run([tmp_path / "attention"], capture_output=True, text=True)
    assert ("error: " in ran.stderr) if why_no_gpu() else ("checksum" in ran.stdout)


def test_a_users_winners_become_a_constexpr_table(ckprof, profile, tmp_path):
    op, records = load(EXAMPLES / "axpy.py"), tmp_path / "r.jsonl"
    pairs = (64, "WIDTH=2,THREADS=128"), (4096, "WIDTH=4,THREADS=256")
    records.write_text("\n".join(timed(profile(op, n=n, instance=x)).to_json() for n, x in pairs))
    export = partial(ckprof, "export", EXAMPLES / "axpy.py", "--from", records, "-o")
    assert ".h or .json" in export(tmp_path / "axpy.cu").err
    assert [export(tmp_path / name).status for name in ("axpy.h", "a.json", "a.json")] == [0, 0, 0]
    winners = json.loads((tmp_path / "a.json").read_text())["winners"]
    assert [(x["problem"]["n"], x["params"]["WIDTH"]) for x in winners] == [(64, 2), (4096, 4)]
    use = "static_assert(ckprof_axpy::lookup(4096, 2)->WIDTH == 4 && !ckprof_axpy::lookup(65, 2));"
    (tmp_path / "use.cpp").write_text(f'#define THREADS 7\n#include "axpy.h"\n{use}\n')
    subprocess.run(["g++", "-std=c++17", "-fsyntax-only", tmp_path / "use.cpp"], check=True)
