"""A PyTorch extension is tuned as it is, and its headers are compiled once."""

import numpy as np
import pytest
from paths import KERNELS

import ckprof as api
from ckprof import In, Out, Tunable, compilers
from ckprof.compilers import auto, nvcc
from ckprof.core.target import Target

torch = pytest.importorskip("torch", reason="needs the torch extra")
needs_nvcc = pytest.mark.skipif("nvcc" not in auto.versions(), reason="needs the nvcc extra")


def extension(**params):
    return Tunable(
        KERNELS / "extension.cu",
        host="forward",
        problem={"n": 1000},
        params=params,
        arguments=lambda n: {
            "y": Out("fp32", n),
            "x": In("fp32", n),
            "factor": 2.0,
            "negated": Out("fp32", n),
        },
        reference=lambda x: (np.maximum(2 * x, 0), -x),
    )


@needs_nvcc
def test_its_instances_are_compiled_in_one_unit(monkeypatch, tmp_path):
    op, units, compile_unit = extension(THREADS=[64, 256], FAULT=[0, 1]).op, [], nvcc.compile_unit
    monkeypatch.setenv("CKPROF_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        nvcc, "compile_unit", lambda *x, **named: units.append(x) or compile_unit(*x, **named)
    )
    kernels = [each.planned(op.problem(), Target.of("sm_90a")).kernels[0] for each in op.instances]
    compilers.build_together(kernels, "sm_90a", line_info=False)
    binaries = [compilers.build(kernel, "sm_90a") for kernel in kernels]
    assert len(units) == 1 and len({binary.symbol for binary in binaries}) == 4
    assert binaries[0].ptx.count(b".entry ") == 4


@needs_nvcc
@pytest.mark.gpu
def test_it_is_checked_timed_and_served(profile):
    kernel = extension(THREADS=[128, 16], FAULT=[0, 1, 2, 3])
    record = profile(kernel.op, time=True)
    right, unwritten, overrun, short, *too_small = record.instances
    assert right.time_us and right.registers and not right.uncaptured, right.reason
    assert "1 of 1,000 elements of y are wrong" in unwritten.reason
    assert "wrote past a tensor" in overrun.reason and "returns 1 tensors" in short.reason
    assert [each.status for each in (unwritten, overrun, short)] == ["wrong"] * 3
    assert all(x.status == "unsupported" and "needs a warp" in x.reason for x in too_small)
    tuned, x = api.autotune(kernel, results=[record]), torch.randn(1000, device="cuda")
    for stream in torch.cuda.default_stream(), torch.cuda.Stream():
        with torch.cuda.stream(stream):
            y, negated = tuned(x)
            assert y.equal((2 * x).relu()) and negated.equal(-x)


def test_what_it_allocates_is_poisoned_and_guarded():
    from ckprof.verify.pytorch.allocations import Allocations

    allocations, made = Allocations(), []

    def allocate():
        made.extend([torch.empty(3, 2), torch.empty(4, dtype=torch.int8), torch.ones(2, 3).t() * 2])

    allocations.watch(allocate)
    allocations.watch(allocate)
    assert made[3].isnan().all() and made[1].ne(made[4]).all() and made[5].eq(2).all()
    assert made[5].stride() == (1, 3) and not allocations.faults()
    made[3].as_strided([7], [1])[6] = 1
    assert allocations.faults() == ["it wrote past a tensor of 24 bytes that it made"]


def test_it_is_drafted_with_what_it_returns(ckprof, tmp_path):
    assert ckprof("init", KERNELS / "extension.cu", "-o", tmp_path / "draft.py").status == 0
    draft = (tmp_path / "draft.py").read_text()
    assert 'host="forward"' in draft and '"THREADS": [128, 64, 256]' in draft
    assert all(f'"{name}": Out("fp32", ...)' in draft for name in ("y", "negated"))
    assert '"x": In("fp32", ...)' in draft
