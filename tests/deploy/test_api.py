"""`profile` and `autotune`. Without a GPU the tuned function takes NumPy arrays."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
from arrays import BACKEND, FLAGS, SIMT, assert_product, integers, xp
from paths import EXAMPLES

import ckprof
from ckprof import ops
from ckprof.backends.arguments import Arguments
from ckprof.core.target import Target
from ckprof.profiler.profiler import Profiler

SPLIT = "wgmma_64x64_pingpong_k2_s8"


@pytest.fixture(scope="module")
def gemm():
    return ckprof.autotune("gemm", m=[8, 40], dtype=np.float16, instance=SIMT, **FLAGS)


@pytest.fixture
def axpy(tmp_path):
    for name in "axpy.py", "axpy.cu":
        shutil.copy(EXAMPLES / name, tmp_path)
    return tmp_path / "axpy.py"


@pytest.mark.parametrize("m", [8, 40, 1, 77, 0])
def test_it_serves_measured_and_unmeasured_sizes(gemm, m):
    a, b, d = integers(m, 256), integers(64, 256), integers(m, 64)
    assert_product(deepcopy(gemm)(a, b), a, b)
    assert gemm(-a, b=b, d=d) is d
    assert_product(d, -a, b)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda a, b: (a[:, :254], b), r"a has the shape \(8, 254\), not \(8, 256\)"),
        (lambda a, b: (a, b.astype("f4")), "b has the type float32, not float16"),
        (lambda a, b: (a, b.T.copy().T), r"b has the strides \(1, 64\), not \(256, 1\)"),
        (lambda a, b: (integers(2049)[1:].reshape(8, 256), b), "a has the wrong alignment"),
        (lambda a, b: (a, b, b.reshape(-1, 64)[:8]), "d overlaps b"),
        (lambda a, b: (a, b.tolist()), "not a list"),
        (lambda a, b: (a,), "takes a, b, d, not a"),
        (lambda a, b: (a, b, a, b), "takes each of"),
    ],
)
def test_it_refuses_what_it_was_not_verified_for(gemm, make, cause):
    a, b = integers(8, 256), integers(64, 256)
    gemm(a, b)
    with pytest.raises(ckprof.UsageError, match=cause):
        gemm(*make(a, b))


def test_each_size_gets_the_nearest_winner_that_supports_it(profile):
    flags = {**FLAGS, "time": True}
    records = [
        profile("gemm", m=8, instance=SPLIT, **flags),
        profile("gemm", m=600, instance=SIMT, **flags),
    ]
    if not records[0].tested:
        pytest.skip("wgmma needs Hopper")
    tuned = ckprof.autotune("gemm", results=records, **FLAGS)

    def entry(m):
        return tuned._dispatch.choose(m)[1].plan.launches[0].kernel.entry

    assert [entry(16), entry(500)] == ["gemm_wgmma", "gemm_simt"]
    a, b = integers(16, 256), integers(64, 256)
    assert_product(tuned(a, b), a, b)
    alone = [records[0], profile("gemm", m=9, instance=SPLIT, **flags)]
    a = integers(3001, 256)
    assert_product(ckprof.autotune("gemm", results=alone, **FLAGS)(a, b), a, b)


def test_a_winner_is_tuned_once_and_again_after_its_source_changes(axpy, monkeypatch):
    runs, run = [], Profiler.run

    def counted(*given):
        runs.append(outcome := run(*given))
        return replace(outcome, record=replace(outcome.record, busy=False))  # with other tests

    monkeypatch.setattr(Profiler, "run", counted)
    flags = {"n": 68, "where": {"WIDTH": 2, "THREADS": 128}, "seed": hash(axpy) % 2**32, **BACKEND}
    before, _ = ckprof.autotune(axpy, **flags), ckprof.autotune(axpy, **flags)
    assert len(runs) == 1
    source = axpy.with_suffix(".cu")
    source.write_text(source.read_text().replace("+= alpha", "-= alpha"))
    with pytest.raises(ckprof.CkprofError, match="no instance passed"):
        ckprof.autotune(axpy, **flags)
    source.unlink()
    assert before(xp.ones(68, "f4"), xp.ones(68, "f4")).tolist() == [3] * 68
    with pytest.raises(ckprof.UsageError, match="shape"):
        before(xp.ones(64, "f4"), xp.ones(64, "f4"))


def test_stored_winners_are_validated_one_by_one(profile, tmp_path):
    good, other = (profile("gemm", m=m, instance=SIMT, time=True, **FLAGS) for m in (8, 40))

    def load(record, **flags):
        path = tmp_path / "results.jsonl"
        path.write_text(f"{good.to_json()}\n{record.to_json()}\n")
        return ckprof.autotune("gemm", results=path, **{**FLAGS, **flags})

    def with_result(**changes):
        return replace(other, instances=(replace(other.instances[0], **changes),))

    assert len(load(other).winners) == 2
    with pytest.warns(UserWarning, match="has changed since; it was checked again"):
        assert len(load(with_result(source="0" * 16), m=[8, 40]).winners) == 2
    for stale, cause in [
        (with_result(name="gone"), "is gone"),
        (replace(other, device={**other.device, "name": "A100"}), "is from A100"),
        (replace(other, verified="none"), "not verified"),
    ]:
        assert len(load(stale, m=8).winners) == 1
        with pytest.warns(UserWarning, match=cause):
            assert len(load(stale).winners) == 1
        with pytest.raises(ckprof.CkprofError, match=cause):
            load(stale, m=[8, 40])
    for flags in {"k": 254}, {"dtype": "bf16"}, {"bias": True}, {"m": [8, 9]}:
        with pytest.raises(ckprof.UsageError, match="no record"):
            load(other, **flags)


def test_a_script_needs_no_main_guard(axpy):
    with axpy.open("a") as script:
        script.write("print('once')\nrecord = ckprof.profile(axpy, n=68, instance='*=2,*=128')\n")
        script.write("print(record.instances[0].status)\n")
    assert subprocess.check_output([sys.executable, axpy], text=True) == "once\nok\n"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"mm": 3}, "did you mean 'm'"),
        ({"m": [1, 2]}, "one problem"),
        ({"instance_index": 999}, "passes the filters"),
    ],
)
def test_bad_keywords_are_refused(flags, cause):
    with pytest.raises(ckprof.UsageError, match=cause):
        ckprof.profile("gemm", **flags)


def test_moved_arguments_equal_those_that_are_laid_out_anew():
    op = ops.find("gemm-fastgelu")
    launch = op.instances[0].plan(op.problem(), Target.of("sm_90a")).launches[0]

    def laid_out(*places):
        arguments = Arguments(launch.arguments, lambda _, at: np.full(16, at).tobytes())
        table_for = arguments.at_size()
        for addresses in places:
            table_for(addresses)
        return bytes(arguments._view)

    here, there = (
        {name: start + 256 * i for i, name in enumerate(["a", "b", "bias", "d"])}
        for start in (4096, 1 << 40)
    )
    assert laid_out(here, there) == laid_out(there) != laid_out(here)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [256, 255])  # an odd k takes a workspace
def test_cupy_streams_graphs_and_threads(k):
    tuned = ckprof.autotune(
        "gemm",
        **{**FLAGS, "m": 72, "k": k},
        instance=["*64x64_*c1x1*", "*32x64*"],
        sample=1,
        where={"family": "wgmma"},
    )
    a, b, d = integers(72, k), integers(64, k), integers(72, 64)
    assert_product(ThreadPoolExecutor(1).submit(tuned, a, b).result(), a, b)
    with xp.cuda.Stream() as stream:
        stream.begin_capture()
        tuned(a, b, d)
        graph = stream.end_capture()
        a *= -1
        graph.launch(stream)
        assert_product(d, a, b)
    with pytest.raises(ckprof.UsageError, match="wrong device"):
        tuned(a.get(), b.get())


@pytest.mark.gpu
def test_torch_streams_and_graphs_in_a_chain_of_dependent_launches():
    torch = pytest.importorskip("torch")
    tuned = ckprof.autotune("gemm", m=256, n=256, k=256, instance=["*64x64_*", "*32x64*"])
    x = torch.randn(256, 256, device="cuda").half()
    shift = torch.eye(256, device="cuda").roll(1, 1).half()

    def chain():
        y = x
        for _ in range(50):  # each launch reads what the last one wrote, where the one before read
            y = tuned(y, shift)
        return y

    assert torch.equal(chain(), x.roll(50, 1))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = chain()
    x.normal_()
    graph.replay()
    assert torch.equal(y, x.roll(50, 1))
    with pytest.raises(ckprof.UsageError, match="wrong device"):
        tuned(x.cpu(), shift.cpu())
