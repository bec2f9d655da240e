"""The generated space of the Hopper product, its edges, and its tile schedulers."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
from arrays import BACKEND, assert_product, integers, xp
from hypothesis import given, settings
from hypothesis import strategies as st

import ckprof as api
from ckprof import ops
from ckprof.core.op import MOST_OFFERED
from ckprof.core.plan import TensorMap
from ckprof.core.target import Target
from ckprof.ops.matmul.wgmma.instance import Wgmma
from ckprof.ops.matmul.wgmma.schedulers import Split
from ckprof.profiler.selection import survey

GEMM, FUSED, HOPPER = ops.find("gemm"), ops.find("gemm-fastgelu"), Target.of("sm_90a")
PLAIN = GEMM.problem(layout="NT")
STREAM_K = "wgmma_64x64_pingpong_c1x1_s8_streamk"


@pytest.fixture(autouse=True)
def hopper(profilers):
    if not profilers("auto").machine.target.wgmma:
        pytest.skip("wgmma needs Hopper")


def one_of_each(trait):
    """A seeded choice of the instances, with every value of the trait."""
    drawn = [instance for instance in GEMM.instances if instance.family == "wgmma"]
    drawn = [each for each in drawn if not each.unsupported(PLAIN, HOPPER)]
    random.Random(0).shuffle(drawn)
    return list({trait(instance): instance.name for instance in drawn}.values())


def way(i):
    return i.cluster_m, i.cluster_n, i.split_k, i.two_pass, i.stream_k, i.repack


@pytest.mark.parametrize(
    "trait", [way, lambda i: (i.schedule, i.tile_m, i.flip)], ids=["way", "height"]
)
def test_each_kind_passes_with_ragged_edges(profile, trait):
    names = one_of_each(trait)
    record = profile(FUSED, m=267, n=328, k=584, layout="NT", instance=names)
    assert {r.name for r in record.tested} == set(names) and not record.failures, record.failures


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(1333, 3592, 1096), (8, 40, 520)])
def test_each_width_passes_on_a_whole_gpu(profile, sizes):
    names = one_of_each(lambda instance: instance.tile_n) + one_of_each(way)
    record = profile(FUSED, **dict(zip("mnk", sizes, strict=True)), layout="NT", instance=names)
    assert len(record.tested) == len(set(names)) and not record.failures, record.failures


@settings(max_examples=8)
@given(
    st.integers(1, 300),
    st.integers(1, 37),
    st.integers(1, 140),
    st.integers(1, 2),
    st.sampled_from(["NT", "TN"]),
)
def test_any_shape_in_clusters_and_stream_k(profile, m, eighths, depth, batches, layout):
    names = [STREAM_K, "wgmma_64x64_pingpong_c2x2_s8", "wgmma_128x64_coop_c1x2_s3_streamk_flip"]
    flags = {"m": m, "n": 8 * eighths, "k": 8 * depth, "batch_count": batches, "layout": layout}
    record = profile(GEMM, instance=names, lda=1200, beta=1, verify_repeat=2, **flags)
    assert len(record.tested) == 3 and not record.failures, record.failures


@pytest.mark.parametrize("k", [192, 256, 520])
def test_a_warpgroup_that_lags_is_never_lapped(profile, k):
    """A block has several tiles, with as many steps as stages, one more, and many more."""
    names = ["wgmma_192x128_coop_c1x1_s3_flip", "wgmma_128x128_coop_c1x2_s3_streamk"]
    record = profile(GEMM, m=520, n=392, k=k, layout="NT", instance=names, verify_repeat=2)
    assert len(record.tested) == 2 and not record.failures, record.failures


@given(st.integers(1, 5000), st.integers(1, 5000), st.sampled_from(one_of_each(way)))
def test_no_box_of_an_operand_crosses_its_last_row(m, n, name):
    problem = GEMM.problem(m=m, n=8 * n, k=1024, layout="NT")
    launch = max(GEMM.instance(name).plan(problem, HOPPER).launches, key=lambda x: x.shared_bytes)
    a, a_edge, b, b_edge = (each for each in launch.arguments[:4] if isinstance(each, TensorMap))
    for whole, edge in (a, a_edge), (b, b_edge):
        assert (
            (whole.extents[1] - edge.box[1]) % whole.box[1] == 0 < edge.box[1] <= whole.extents[1]
        )


@given(st.integers(1, 2000), st.integers(1, 600), st.integers(1, 132), st.integers(0, 9))
def test_stream_k_covers_each_tile_within_the_grid(tiles, steps, slots, handover):
    split = Split.of(tiles, steps, slots, handover)
    assert split.waves * slots + split.tiles == tiles
    assert split.owners * split.tiles + split.helpers <= slots
    assert steps - split.helped_steps >= split.owners
    assert bool(split.helpers) == bool(split.helped_steps)


@pytest.mark.parametrize("way", ["k2_s8", "2pass_s8", "c1x1_s8_streamk"])
def test_partial_sums_stay_in_fp32(compute, way):
    column = np.array([5] + [4] * 255 + [-4] * 256)
    inputs = {"a": np.ones((8, 512)), "b": np.tile(column[:, None], 8)}
    flags = {"m": 8, "n": 8, "k": 512, "dtype": "bf16", "instance": f"wgmma_64x64_pingpong_{way}"}
    assert np.all(compute(GEMM, inputs, **flags)["d"] == 1)


def stream_k(m):
    return api.autotune("gemm", m=m, n=192, k=1024, layout="NT", instance=STREAM_K, **BACKEND)


def test_stream_k_needs_no_cleared_workspace():
    tuned, b = stream_k([8, 64]), integers(192, 1024)
    for m in 8, 300, 64, 8, 129:
        a = integers(m, 1024)
        assert_product(tuned(a, b), a, b)


@pytest.mark.gpu
def test_stream_k_on_two_streams_at_once_and_in_a_replayed_graph():
    tuned, b = stream_k([64, 1024]), integers(192, 1024)
    streams = [xp.cuda.Stream(non_blocking=True) for _ in range(2)]
    inputs = [integers(1600, 1024), -integers(1000, 1024)]
    expected = [tuned(a, b) for a in inputs]
    for a, d in zip(inputs, expected, strict=True):
        assert_product(d, a, b)
    wrong = xp.zeros(2, int)
    xp.cuda.Device().synchronize()
    for _, i in itertools.product(range(1000), range(2)):
        with streams[i]:
            wrong[i] += (tuned(inputs[i], b) != expected[i]).any()
    xp.cuda.Device().synchronize()
    assert wrong.tolist() == [0, 0]
    with streams[0] as stream:
        a, d = integers(64, 1024), xp.empty((64, 192), "f2")
        stream.begin_capture()
        tuned(a, b, d)
        graph = stream.end_capture()
        for _ in range(3):
            tuned(inputs[0], b)
            a *= -1
            graph.launch(stream)
            stream.synchronize()
            assert_product(d, a, b)


@settings(max_examples=15)
@given(
    st.fixed_dictionaries({size: st.integers(1, 20_000) for size in "mnk"}),
    st.sampled_from(["NN", "NT", "TN"]),
    st.sampled_from(["bf16", "tf32", "int8", "e4m3"]),
)
def test_the_space_is_bounded_and_every_name_parses(sizes, layout, dtype):
    entries = survey(GEMM, GEMM.problem.of(**sizes, layout=layout, dtype=dtype), HOPPER)
    ours = [entry.instance for entry in entries if entry.instance.family == "wgmma"]
    assert len(entries) <= MOST_OFFERED and len({e.instance for e in entries}) == len(entries)
    assert any(not entry.reason for entry in entries if entry.instance.family == "wgmma")
    assert all(Wgmma.named(instance.name) == instance for instance in ours)


@pytest.mark.parametrize(
    "name",
    [
        "64x60_pingpong_c1x1_s4",
        "64x64_coop_c1x1_s4",
        "128x64_coop_c3x1_s4",
        "64x64_pingpong_k2_s4_streamk",
    ],
)
def test_an_illegal_name_is_refused(ckprof, name):
    assert ckprof(f"list gemm --m 8 --instance wgmma_{name}").status == 2


def test_a_legal_name_runs_though_it_is_not_generated(profile):
    name = "wgmma_64x24_pingpong_k5_s3_flip"
    assert name not in {instance.name for instance in GEMM.instances}
    (result,) = profile(GEMM, m=20, n=72, k=400, layout="NT", instance=name).instances
    assert (result.name, result.status) == (name, "ok") and result.index is not None


def test_the_emulator_numbers_instances_as_the_gpu_does():
    problem = GEMM.problem(m=333, n=4096, k=4096, layout="NT")
    assert survey(GEMM, problem, HOPPER) == survey(GEMM, problem, replace(HOPPER, emulated=True))


def test_a_result_tells_how_it_fills_the_gpu(profile):
    flags = {"m": 512, "n": 512, "k": 64, "backend": "emulator"}
    (result,) = profile(GEMM, instance="wgmma_128x256_coop_c2x1_s4", **flags).instances
    assert 4 * 48 * 1024 < result.shared_bytes <= 227 * 1024
    assert result.occupancy == 12 / 64 and result.waves == pytest.approx(8 / 132, rel=1e-3)
