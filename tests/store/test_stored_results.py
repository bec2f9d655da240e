"""A stored result counts only while all that decided it is the same."""

import json
import subprocess
import sys
import textwrap
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
from arrays import BACKEND, FLAGS, SIMT, assert_product, integers, xp
from planted import Planted, move

import ckprof as api
from ckprof import Status, ops
from ckprof.core.plan import Copy, HostCall, Memset, Plan, Pointer, scratch_bytes
from ckprof.core.target import Target
from ckprof.profiler.profiler import Profiler
from ckprof.profiler.selection import survey
from ckprof.store.code import code_digest
from ckprof.store.winners import current

TWICE = """
import ckprof
{before}
twice = ckprof.Tunable(
    "twice.cu",
    problem={{"n": 64, {fields}}},
    arguments=lambda n: {{"y": ckprof.Out("fp32", n), "x": ckprof.In("fp32", n)}},
    grid=lambda n: n,
    block=1,
    {check}
)
"""
RIGHT = "reference=lambda x: 2 * x"


@pytest.fixture
def twice(tmp_path):
    """twice(check) gives the file that describes y = 2 x."""
    kernel = "__global__ void twice(float* y, float* x) { y[blockIdx.x] = 2 * x[blockIdx.x]; }"
    (tmp_path / "twice.cu").write_text(kernel)

    def write(check=RIGHT, before="", fields=""):
        (tmp_path / "twice.py").write_text(TWICE.format(check=check, before=before, fields=fields))
        return tmp_path / "twice.py"

    return write


@pytest.mark.parametrize(
    ("passing", "failing"),
    [
        ([RIGHT], ["reference=lambda x: 3 * x"]),
        (["reference=lambda x: 2.1 * x, tolerance=0.5"], ["reference=lambda x: 2.1 * x"]),
        (["reference=lambda x: K * x", "K = 2"], ["reference=lambda x: K * x", "K = 3"]),
    ],
)
def test_a_changed_check_is_run_again(ckprof, sweep, twice, tmp_path, passing, failing):
    out = tmp_path / "out.jsonl"
    resume = partial(ckprof, "sweep --resume", sweep("cases: [{op: twice}]"), "--out", out)
    assert resume("--plugin", twice(*passing)).status == 0
    first = api.read_records(out)
    again = resume("--plugin", twice(f"# A comment.\n    {passing[0]}", *passing[1:]))
    assert again.status == 0 and "resumed" in again.out
    done = resume("--plugin", twice(*failing))
    assert done.status == 1 and "wrong" in done.out and "resumed" not in done.out
    with pytest.raises(api.CkprofError, match="checked again, it is wrong"):
        api.autotune(twice(*failing), results=first, **BACKEND)


@pytest.mark.parametrize(
    "text",
    [
        "def helper(x): return {} * x\nf = lambda x: helper(x)",
        "f = (lambda k: lambda x: k * x)({})",
        "def f(x, k={}): return k * x",
        "import functools, operator\nf = functools.partial(operator.mul, {})",
        "import functools\n@functools.cache\ndef k(): return {}\nf = lambda x: k() * x",
        "import numpy\nw = numpy.full(5000, 2)\nw[2500] = {}\nf = lambda x: x @ w",
        "class F:\n    def __call__(self, x): return {} * x\nf = F()",
        "class F:\n    k = {}\nf = lambda x: [F.k * v for v in x]",
        "import threading\nlock, k = threading.Lock(), {}\nf = lambda x: lock and k * x",
        "def f(x): return f(x - 1) if x in {{'a', 'b', 'c'}} else {}",
        "import types\nm = types.ModuleType('mine')\nm.k = {}\nf = lambda x: m.k * x",
    ],
)
def test_the_fingerprint_follows_what_a_reference_reaches(text):
    def digest(value, prefix=""):
        exec(prefix + text.format(value), made := {"__name__": "description"})
        return code_digest(made["f"])

    assert digest(2) == digest(2, "# moved down\n\n") != digest(3)


@dataclass(frozen=True)
class Edited(Planted):
    edit: object = None
    params = property(lambda _: {})

    def plan(self, problem, target):
        (launch,) = super().plan(problem, target).steps
        return self.edit(launch)


def edited(edit):
    return move(Edited(edit=edit))


def test_a_changed_launch_or_compiler_is_not_current(profile, profilers):
    record, machine = profile(move("none")), profilers("auto").machine
    assert current(edited(lambda launch: Plan((launch,))), record, machine) == {"none"}
    for edit in [
        lambda launch: Plan((replace(launch, grid=(2,)),)),
        lambda launch: Plan((replace(launch, arguments=launch.arguments[::-1]),)),
        lambda launch: Plan((Memset("y"), launch)),
        lambda launch: Plan((), (launch,)),
        lambda launch: Plan((launch,), scratch=(scratch_bytes("spare", 8),)),
    ]:
        assert not current(edited(edit), record, machine)
    upgraded = replace(machine, versions={**machine.versions, "nvrtc": "99.0.1"})
    assert not current(move("none"), record, upgraded)


def test_a_later_failure_outranks_a_pass(ckprof, profile, sweep, tmp_path):
    flags = {"m": 8, "n": 64, "k": 256, "instance": ["simt_32x32*", "simt_64x64*"]}
    record = profile("gemm", **flags)
    first, second = (replace(r, time_us=1.0 + i) for i, r in enumerate(record.instances))
    passed = replace(record, backend="cuda", instances=(first, second))
    records, file = tmp_path / "r.jsonl", tmp_path / "k.cu"

    def export(*failed):
        wrong = tuple(result.failing(Status.WRONG, "on ones") for result in failed)
        later = replace(record, instances=wrong, settings={**record.settings, "init": "ones"})
        records.write_text(f"{passed.to_json()}\n{later.to_json()}\n")
        return ckprof("export gemm --from", records, "-o", file)

    assert export(first, second).status == 1 and not file.exists()
    assert export(first).status == 0
    assert second.name in file.read_text() and first.name not in file.read_text()
    case = json.dumps({"op": "gemm", **flags, "time": False, "baselines": False})
    resumed = ckprof("sweep --resume", sweep(f"cases: [{case}]"), "--out", records)
    assert resumed.status == 0 and "resumed" not in resumed.out


def through_scratch(launch):
    kernel = replace(launch, arguments=(Pointer("half_way"), *launch.arguments[1:]))
    steps = Memset("y", 255), kernel, Copy("y", "half_way")
    return Plan(steps, scratch=(scratch_bytes("unused", 8), scratch_bytes("half_way", 256)))


def copy_on_the_host(at, stream):
    if xp is np:
        import ctypes

        ctypes.memmove(at["y"], at["x"], 256)
    else:
        xp.cuda.runtime.memcpyAsync(at["y"], at["x"], 256, 3, stream)


def by_a_library(launch):
    return Plan((HostCall(copy_on_the_host),))


@pytest.mark.parametrize("edit", [through_scratch, by_a_library])
def test_a_tuned_function_runs_every_kind_of_step(edit):
    x = xp.arange(64, dtype="f4")
    assert (api.autotune(edited(edit), **BACKEND)(x) == x).all()


def test_an_export_holds_every_step_or_is_refused(ckprof, monkeypatch, tmp_path):
    file = tmp_path / "k.cu"
    monkeypatch.setattr(ops, "find", lambda _: edited(by_a_library))
    done = ckprof("export gemm --instance none -o", file)
    assert done.status == 2 and "calls host code" in done.err and not file.exists()
    monkeypatch.setattr(ops, "find", lambda _: edited(through_scratch))
    assert ckprof("export gemm --instance none -o", file).status == 0
    text = file.read_text()
    steps = "cudaMemsetAsync(y_, 255, 256", "(launch(", "cudaMemcpyAsync(y_, half_way_, 256"
    assert sorted(steps, key=text.rindex) == list(steps)


def test_an_answer_is_read_back(profile, npy, tmp_path):
    record = profile("prune", m=1, k=8, check=True, sample=1, load=npy(a=np.ones((1, 8))))
    (tmp_path / "r.jsonl").write_text(record.to_json())
    (stored,) = api.read_records(tmp_path / "r.jsonl")
    assert stored.answer == record.answer and not stored.answer["holds"]


def test_a_product_tuned_over_n_serves_odd_widths_from_its_reserve(monkeypatch):
    flags = {**FLAGS, "m": 8, "n": [64, 128], "k": 64}
    tuned = api.autotune(
        "gemm",
        instance=["wgmma_64x64_pingpong_c1x1_s8", "wgmma_64x64_pingpong_c1x1_s8_repack", SIMT],
        **flags,
    )
    monkeypatch.setattr(Profiler, "open", None)  # so that no worker can help
    for n in 100, 4100, 5027:
        a, b = integers(8, 64), integers(n, 64)
        assert_product(tuned(a, b), a, b)


@pytest.mark.parametrize("n", [1, 100, 777, 4096, 50257])
def test_layernorm_tuned_over_n_serves_another_width(n):
    flags = {"m": 2, "n": [256, 512], "residual": False, "instance": "rows_t32_r4_v8", **BACKEND}
    x, gamma, beta = integers(2, n), xp.ones(n, "f2"), xp.zeros(n, "f2")
    y, x = api.autotune("layernorm", **flags)(x, gamma, beta), x.astype("f8")
    expected = (x - x.mean(1, keepdims=True)) / xp.sqrt(x.var(1, keepdims=True) + 1e-4)
    assert abs(y - expected).max() < 2e-3


def test_a_winner_with_a_flipped_bit_is_tuned_again(twice, tmp_path, monkeypatch):
    monkeypatch.setenv("CKPROF_CACHE_DIR", str(tmp_path / "cache"))
    api.autotune(twice(), backend="emulator")
    entries = (tmp_path / "cache").iterdir()
    (entry,) = (path for path in entries if b"record" in path.read_bytes()[:40])
    damaged = bytearray(entry.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    entry.write_bytes(damaged)
    assert api.autotune(twice(), backend="emulator")(np.ones(64, "f4")).tolist() == [2] * 64
    assert entry.read_bytes() != damaged


@pytest.mark.parametrize("multiprocessors", [114, 16])
def test_grids_fit_a_smaller_hopper(multiprocessors):
    op, target = ops.find("gemm"), Target.of("sm_90a", multiprocessors=multiprocessors)
    for problem in op.problem(m=8192, n=8192), op.problem(m=64, n=128, k=65536):
        for instance, _, reason in survey(op, problem, target):
            if reason or instance.family != "wgmma" or instance.split_k > 1:
                continue
            launches = instance.plan(problem, target).launches
            (main,) = (each for each in launches if each.kernel.entry == "gemm_wgmma")
            assert main.grid[0] <= multiprocessors or (instance.two_pass and problem.m > 64)
            assert main.grid[0] % main.cluster == 0


def test_what_a_gpu_lacks_is_unsupported(ckprof):
    op = ops.find("layernorm")
    entries = survey(op, op.problem(n=65536), Target.of("sm_90a", largest_cluster=8))
    assert all(entry.reason for entry in entries if entry.instance.cluster == 16)
    line = "layernorm --m 1 --n 65536 --backend emulator --arch sm_110 --no-baselines --json"
    (record,) = ckprof(line, "--instance", "rows_t8192_c16_v8", "--instance", "*_c8_v8").records
    found = {(r["params"]["cluster"], r["status"]) for r in record["instances"]}
    assert found == {(8, "ok"), (16, "unsupported")}


def run_script(text):
    prelude = f"""
        import os, sys, numpy as np, ckprof
        flags = {{"m": 8, "instance": {SIMT!r}, **{FLAGS}}}
        def works(tuned):
            xp = np if "backend" in flags else __import__("cupy")
            return bool((tuned(xp.ones((8, 256), "f2"), xp.ones((64, 256), "f2")) == 256).all())
    """
    script = textwrap.dedent(prelude) + textwrap.dedent(text)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_process_may_fork_after_autotune():
    run_script("""
        tuned = ckprof.autotune("gemm", **flags)
        assert "cupy" not in sys.modules
        if not os.fork():
            os._exit(0 if works(tuned) else 1)
        assert os.wait()[1] == 0 and works(tuned)
    """)


def test_the_callers_process_never_needs_nvrtc():
    """Beside a PyTorch for CUDA 12, it holds another one."""
    run_script("""
        sys.modules["cuda.bindings.nvrtc"] = None
        assert works(ckprof.autotune("gemm", **flags))
    """)


def test_two_threads_tune_and_call_on_the_emulator():
    run_script("""
        from concurrent.futures import ThreadPoolExecutor
        flags["backend"] = "emulator"
        def use(_):
            tuned = ckprof.autotune("gemm", **flags)
            return all(works(tuned) for _ in range(100))
        assert all(ThreadPoolExecutor(2).map(use, range(2)))
    """)


def test_a_users_field_wins_over_a_setting(ckprof, sweep, twice):
    file = twice(fields='"seed": 5, "all": False, "label": "x"')
    (record,) = ckprof(
        "tune", file, *["--seed", "7", "--ckprof-seed", "9", "--all", "--json"]
    ).records
    cases = sweep("cases: [{op: twice, seed: 7, all: true, ckprof_seed: 1}]")
    (swept,) = ckprof("sweep --json --ckprof-seed 9", cases, "--plugin", file).records
    called = json.loads(api.profile(file, seed=7, all=True, ckprof_seed=9).to_json())
    for each in record, swept, called:
        assert (each["problem"]["seed"], each["problem"]["all"]) == (7, True)
        assert (each["settings"]["seed"], each["settings"]["all"]) == (9, False)


def test_a_users_op_wins_where_they_name_it_and_its_record_says_so(ckprof, sweep, twice, tmp_path):
    plugin, out = twice(f"{RIGHT}, name='gemm'"), tmp_path / "out.jsonl"
    line = "sweep --no-time --sample 1 --no-edge-draws --out"
    assert ckprof(line, out, sweep("cases: [{op: gemm}]"), "--plugin", plugin).status == 0
    model = {"model_type": "bert", "hidden_size": 64, "num_attention_heads": 2}
    config = sweep(json.dumps(model | {"intermediate_size": 64}), "config.json")
    assert ckprof(line, out, config, "--tokens=8", "--param-mask=1", "--plugin", plugin).status == 0
    theirs, ours = api.read_records(out)
    assert (theirs.op, theirs.built_in, theirs.problem) == ("gemm", False, {"n": 64})
    assert (ours.op, ours.built_in, ours.problem["m"]) == ("gemm", True, 8)
    with pytest.raises(api.UsageError, match="no record of gemm"):
        api.autotune("gemm", results=[theirs], **BACKEND)
