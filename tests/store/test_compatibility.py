"""What earlier releases wrote still opens, and programs that follow their manuals still run.

Those releases wrote the files in data/release-*. The files are never made again.
"""

import json
import pickle
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from paths import DATA, EXAMPLES

import ckprof as api
from ckprof.sweep.cases import read_sweeps

RELEASE = DATA / "release-0.1"
RECORDS = RELEASE / "records.jsonl"
RELEASE_2 = DATA / "release-0.2"
SOURCES = Path("/tmp/ckprof-0.2")  # where the stored pickles look for their sources
AXPY = EXAMPLES / "axpy.py"
FLAGS = {"n": 64, "k": 256, "layout": "NT", "backend": "emulator"}


@pytest.mark.parametrize("path", [RECORDS, RELEASE_2 / "records.jsonl"], ids=["0.1", "0.2"])
def test_stored_records_open_whole(path):
    lines = path.read_text().splitlines()
    for line, record in zip(lines, api.read_records(path), strict=True):
        stored, again = json.loads(line), json.loads(record.to_json())
        for key in "settings", "problem":  # later fields take their defaults
            assert again.pop(key).items() >= stored.pop(key).items()
        for key in "instances", "baselines":
            pairs = zip(again.pop(key), stored.pop(key), strict=True)
            assert all(result.items() >= before.items() for result, before in pairs)
        inferred = {"built_in": record.op not in ("axpy", "check"), "method": "one-stream"}
        assert again == stored | inferred


def test_a_stored_sweep_gives_the_problems_of_its_stored_records(ckprof, tmp_path):
    records = RELEASE_2 / "records.jsonl"
    swept = [record for record in api.read_records(records) if record.case]
    tasks = read_sweeps([RELEASE_2 / "sweep.yaml"], {})
    assert [(task.key, task.case) for task in tasks] == [(r.key, r.case) for r in swept]
    assert ckprof("compare", records, records).status == 0


def unpickled(name):
    """The winner has changed since, so it is checked again. The result is pickled once more."""
    with pytest.warns(UserWarning, match="checked again"):
        tuned = pickle.loads((RELEASE_2 / f"{name}.pickle").read_bytes())
    return pickle.loads(pickle.dumps(tuned))


def test_a_stored_pickle_of_a_built_in_op_runs_with_its_bound_weight():
    assert (unpickled("gemm")(np.ones((20, 256), "f2")) == 256).all()


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="it holds Python 3.11's bytecode")
@pytest.mark.parametrize(
    ("name", "shapes", "expected"),
    [
        ("axpy", [68, 68], 3),
        ("norm", [1000], 1000**0.5),
        ("scaled", [100], 3),
        ("triton", [(2, 100)], 0.01),
    ],
)
def test_a_stored_pickle_of_a_users_op_runs(name, shapes, expected):
    if library := {"scaled": "torch", "triton": "triton"}.get(name):
        pytest.importorskip(library, reason=f"needs the {library} extra")
    if (source := RELEASE_2 / f"{name}.cu").exists():
        SOURCES.mkdir(exist_ok=True)
        shutil.copy(source, SOURCES)
    assert np.allclose(unpickled(name)(*(np.ones(shape, "f4") for shape in shapes)), expected)


def test_a_new_pickle_names_none_of_the_classes_that_make_an_op():
    tuned = api.autotune(AXPY, n=64, where={"WIDTH": 1, "THREADS": 128}, backend="emulator")
    named = set(re.findall(rb"ckprof(?:\.[a-z]+)+", pickle.dumps(tuned)))
    assert named == {b"ckprof.deploy.tuned", b"ckprof.tunable.arguments"}


def test_its_records_are_compared_reported_and_exported(ckprof, tmp_path):
    assert ckprof("compare", RECORDS, RECORDS).status == 0
    assert ckprof("report", RECORDS, "-o", tmp_path / "page.html").status == 0
    assert ckprof("export gemm-fastgelu --from", RECORDS, "-o", tmp_path / "k.cu").status == 0
    assert api.read_records(RECORDS)[-1].best.name in (tmp_path / "k.cu").read_text()


def test_its_records_give_winners():
    with pytest.warns(UserWarning, match="checked again"):
        gemm = api.autotune("gemm", results=RECORDS, **FLAGS)
        axpy = api.autotune(AXPY, results=RECORDS, backend="emulator")
    assert (gemm(np.ones((20, 256), "f2"), np.ones((64, 256), "f2")) == 256).all()
    assert (axpy(np.ones(68, "f4"), np.ones(68, "f4")) == 3).all()


@pytest.mark.parametrize(
    "name",
    [
        "wgmma_64x64_pingpong_c1x2_s8",
        "wgmma_128x32_coop_c1x1_s10",
        "wgmma_64x16_pingpong_k2_s10_flip",
        "wgmma_128x64_coop_2pass_s8_repack",
        "mma_32x64_w16x32_k128_s6_v16",
        "simt_32x32x16_t4x4",
    ],
)
def test_each_kind_of_instance_name_runs(profile, name):
    (result,) = profile("gemm", m=24, n=72, k=400, layout="NT", instance=name).instances
    assert (result.name, result.status) == (name, "ok") or "needs sm_90a" in result.reason


def test_a_program_that_uses_each_public_name(tmp_path):
    from ckprof import CkprofError, In, InOut, MachineError, Out, Record, Result, Tunable, Tuned

    (tmp_path / "both.cu").write_text(
        "template <int T> __global__ void both(float* y, float* z, const float* x, int n) {\n"
        "  int i = blockIdx.x * T + threadIdx.x;\n"
        "  if (i < n) { y[i] += SCALE * x[i]; z[i] = x[i] + SHIFT; }\n}"
    )
    kernel = Tunable(
        tmp_path / "both.cu",
        name="mine",
        entry="both<{T}>",
        problem={"n": 100, "scale": 2.0},
        params={"T": [32, 64], "SHIFT": [1]},
        constraints=[lambda T: T >= 32, lambda n, T: n >= T],
        defines=lambda scale: {"SCALE": scale},
        arguments=lambda n: {
            "y": InOut("fp32", n),
            "z": Out(np.float32, [n]),
            "x": In("fp32", (n,), adapt=np.abs),
            "n": n,
        },
        grid=lambda n, T: api.ceil_div(n, T),
        block=lambda T: T,
        shared_bytes=0,
        flops=lambda n: 3 * n,
        tolerance=1e-5,
        reference=lambda y, x, scale: (y + scale * x, x + 1),
    )
    record = api.profile(kernel, n=70, where={"T": 64}, backend="emulator")
    (result,) = record.tested
    assert isinstance(record, Record) and isinstance(result, Result)
    assert (result.name, result.status, result.time_us) == ("T=64,SHIFT=1", "ok", None)
    assert not record.failures and record.best is None
    assert record.speedup(record.baseline("copy")) is None
    tuned = api.autotune(kernel, n=70, results=[record], backend="emulator")
    assert isinstance(tuned, Tuned) and tuned.winners == {"70": result.name}
    y, z = tuned(np.ones(70, "f4"), x=np.ones(70, "f4"))
    assert (y.tolist(), z.tolist()) == ([3] * 70, [2] * 70)
    assert issubclass(api.UsageError, CkprofError) and issubclass(MachineError, CkprofError)
    assert api.__version__


def test_a_script_that_uses_each_flag(ckprof, npy, sweep, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sweep("cases: [{op: axpy, n: [64, 66], tags: [a], instance: 'WIDTH=2,THREADS=128'}]")
    lines = [
        "gelu --n 8 --solution-index 0 --param-mask 1 --instance v16* --where threads=128"
        " --sample 1 --budget 1s --backend emulator --device 0 --arch sm_80 --full-size"
        f" --init 2 --seed 3 --load {npy(x=np.ones(8))[0]} --save saved --verify"
        " --verify-repeat 2 --norm-check --timeout 30 --fail-fast --time --baselines"
        " --baseline torch --cache hot --warmup 1 --repeat 2 --sustained --no-debug"
        " --dump dumped --log --json --out a.jsonl --junit a.xml --csv a.csv --verbose",
        f"sweep sweep.yaml --plugin {AXPY} --dry-run --category a",
        f"sweep sweep.yaml --plugin {AXPY} --tag a --shard 1/2 --devices 0 --resume --out b.jsonl",
        f"tune {AXPY} --n 64 --instance_index 0 --no-time",
        f"compare {RECORDS} {RECORDS} --threshold 5% --ratio-to cublaslt --markdown",
        f"compare {RECORDS} {RECORDS} --instance simt_32x32x16_t4x4",
        "report a.jsonl b.jsonl --out page.html",
        "export gelu --n 8 --instance-index 0 --arch sm_80 --name mine --output mine.cu",
        "list gelu --arch sm_89 --param-mask 2 --where unroll=1",
        "doctor",
    ]
    for line in lines:
        done = ckprof(line)
        assert done.status == 0, (line, done.out, done.err)
