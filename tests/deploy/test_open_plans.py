"""A plan whose size is left open equals the plan that is made at each size that it fits."""

import random

import pytest
from arrays import FLAGS, SIMT, assert_product, integers

import ckprof
from ckprof import ops
from ckprof.backends.arguments import Arguments
from ckprof.core.symbols import Trace, filler, smaller
from ckprof.core.target import Target
from ckprof.deploy.open_plan import closed_plan, open_plan
from ckprof.profiler.profiler import Profiler

HOPPER = Target.of("sm_90a")


def as_bytes(launch, size):
    arguments = Arguments(launch.arguments, lambda *given: repr(given).encode().ljust(256)[20:148])
    arguments.at_size(size)(Addresses())
    return bytes(arguments._view)


class Addresses(dict):
    def __missing__(self, name):
        return 4096 * sum(name.encode())


@pytest.mark.parametrize(
    ("name", "size", "fields"),
    [
        ("gemm", "m", {"n": 4096, "k": 4096, "layout": "NT"}),
        ("gemm", "m", {"layout": "TN", "batch_count": 2}),
        ("gemm", "m", {"dtype": "e4m3", "scale": "block", "layout": "NT"}),
        ("gemm-gated", "m", {}),
        ("grouped-gemm", "m", {}),
        ("spmm", "n", {}),
        ("layernorm", "m", {}),
        ("gelu", "n", {}),
        ("quantize", "m", {}),
        ("prune", "m", {}),
    ],
)
def test_a_few_open_plans_give_every_size_its_own_plan(name, size, fields):
    op, drawn = ops.built_in(name), random.Random(0)
    problem = op.problem.of(**fields)
    offered, step = list(op.offered(problem, HOPPER)), 8 if name == "spmm" else 1

    def at(value):
        return problem.replaced(**{size: value})

    for instance in drawn.sample(offered, min(8, len(offered))):
        plans = []
        for value in 0, *(step * int(2 ** drawn.uniform(0, 17)) for _ in range(25)):
            if not (opened := next((each for each in plans if each.fits(value)), None)):
                plans.append(opened := open_plan(instance, at, value, HOPPER))
            closed = closed_plan(instance, at(value), value, HOPPER)
            plan, tensors = filler((opened.plan, opened.tensors))(value)
            assert plan == closed.plan and [x.view for x in tensors] == [
                x.view for x in closed.tensors
            ]
            for one, other in zip(opened.plan.launches, plan.launches, strict=True) if plan else ():
                assert as_bytes(one, value) == as_bytes(other, 0)
        assert len(plans) <= 8 and all(each.trace for each in plans)


def test_a_branch_becomes_a_guard_and_other_uses_fix_the_size():
    trace = Trace(100)
    result = smaller(trace.size // 8, 20) if trace.size % 4 == 0 else 0
    fits = trace.close()
    assert [fits(size) for size in (100, 1000, 1001)] == [True, True, False]
    assert [filler(result)(size) for size in (100, 1000)] == [12, 20]
    trace = Trace(100)
    assert f"{trace.size}" == "100" and trace.is_fixed and not trace.close()(101)


def test_shipped_winners_start_no_worker_until_a_check_is_needed(monkeypatch, tmp_path):
    flags = {**FLAGS, "instance": SIMT}
    records = [ckprof.profile("gemm", m=m, **{"baselines": False, **flags}) for m in (8, 40)]
    (tmp_path / "r.jsonl").write_text("".join(f"{each.to_json()}\n" for each in records))
    monkeypatch.setenv("CKPROF_RESULTS", str(tmp_path / "r.jsonl"))
    monkeypatch.setattr("ckprof.deploy.tuner.remembered", lambda _: None)
    opened, start = [], Profiler.open
    monkeypatch.setattr(Profiler, "open", lambda self, x: opened.append(x) or start(self, x))
    tuned, b = ckprof.autotune("gemm", m=[8, 40], **FLAGS), integers(64, 256)
    assert_product(tuned(a := integers(19, 256), b), a, b)
    assert not opened
    other = ckprof.autotune("gemm", m=20, **FLAGS)
    assert [*other.winners.values()] == [SIMT] and opened and opened[0].time is False
    with pytest.raises(ckprof.CkprofError, match="no record"):
        ckprof.autotune("gemm", m=8, beta=1.0, strict=True, **FLAGS)
