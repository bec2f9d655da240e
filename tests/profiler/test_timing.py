"""The logic of timing. Measured times are benchmarks, and no test sets a limit on one."""

import itertools
from collections import Counter

import pytest

import ckprof as api
from ckprof import ops
from ckprof.core.errors import Status
from ckprof.core.record import Result
from ckprof.profiler.rounds import race


def test_rounds_are_shuffled_and_clear_losers_drop_out():
    seconds, order = {"best": 1.0, "close": 1.02, "slow": 2.0, "rival": 3.0}, []
    groups = {"best": "", "close": "", "slow": "", "rival": "vendor"}
    timings = race(groups, lambda key: order.append(key) or seconds[key], seed=0)
    assert {key: timing.seconds for key, timing in timings.items()} == seconds
    assert Counter(order) == {"best": 9, "close": 9, "slow": 2, "rival": 9}
    assert len({tuple(order[first : first + 3]) for first in range(8, 29, 3)}) > 1


def test_a_noisy_leader_gets_more_rounds_and_its_median():
    bursts = itertools.cycle([1.0, 1.1, 50.0])
    assert race({"a": ""}, lambda _: next(bursts), seed=0)["a"][::2] == (1.1, 21)


def test_a_candidate_comes_back_when_the_leader_was_only_lucky():
    lucky = itertools.chain([0.9] * 3, itertools.repeat(1.1))
    timings = race({"lucky": "", "steady": ""}, lambda x: next(lucky) if x == "lucky" else 1.0, 0)
    assert timings["steady"][::2] == (1.0, 9) and timings["lucky"].seconds == 1.1


def test_a_candidate_that_fails_in_mid_race_has_no_time():
    bursts = {"steady": itertools.repeat(2.0), "failing": iter([1.0, 1.0, 1.0, None])}
    assert list(race(dict.fromkeys(bursts, ""), lambda key: next(bursts[key]), 0)) == ["steady"]


def test_only_instances_within_noise_are_tied():
    best, near, far = (
        Result(name="", status=Status.OK, time_us=time, noise=0.002) for time in (100, 100.3, 101)
    )
    assert near.ties_with(best) and not far.ties_with(best)


def test_work_is_counted_as_the_field_counts_it():
    product = ops.find("gemm-fastgelu").problem(m=49152, n=3072, k=768)
    assert product.flops / 2298.8064e-6 / 1e12 == pytest.approx(100.89, abs=0.005)
    assert product.bytes == 382_212_096  # a, b, the bias and d, once each
    assert ops.find("layernorm").problem(m=10, n=8).bytes == 512  # three matrices, two vectors


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [{}, {"cache": "hot"}, {"sustained": True}, {"repeat": 7}])
def test_rates_follow_from_times_and_baselines_are_never_best(profile, mode):
    record = profile("layernorm", m=64, n=512, sample=2, time=True, baselines=True, **mode)
    assert record.best == min(record.tested, key=lambda result: result.time_us)
    assert record.rival.name == "copy"
    for result in *record.tested, record.rival:
        assert result.gbps * result.time_us * 1e3 == pytest.approx(2 * 512 * 194, rel=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["NN", "NT", "TN", "TT"])
def test_the_vendor_baselines_pass_the_same_check(profile, layout):
    pytest.importorskip("nvmath", reason="needs the vendor extra")
    flags = {"m": 256, "n": 384, "k": 1280, "batch_count": 2, "beta": 0.5, "layout": layout}
    record = profile("gemm-fastgelu", sample=1, baselines=True, **flags)
    assert [(r.name, r.status) for r in record.baselines] == [("cublaslt", "ok"), ("unfused", "ok")]


@pytest.mark.parametrize("pdl", [False, True])
def test_tuned_and_export_launch_as_they_were_timed(ckprof, tmp_path, pdl):
    flags = {"m": 64, "n": 64, "k": 64, "backend": "emulator"}
    name = "wgmma_64x64_pingpong_c1x1_s8"
    record = api.profile("gemm", instance=name, pdl=pdl, edge_draws=False, **flags)
    dispatch = api.autotune("gemm", results=[record], **flags)._dispatch
    plan = dispatch.choose(0)[1].plan
    assert [launch.pdl for launch in plan.launches] == [pdl]
    ckprof(f"export gemm --instance {name} --arch sm_90 {'--pdl' * pdl} -o", tmp_path / "a.cu")
    assert f" {str(pdl).lower()}, arguments, stream" in (tmp_path / "a.cu").read_text()
