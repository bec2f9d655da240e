"""The emulator reports faults that a GPU may run without a sign."""

import pytest
from planted import move, mutated

from ckprof.core.errors import Status


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("race", "wrong", "shared memory in a race"),
        ("deadlock", "timeout", "deadlock"),
        ("stray_read", "wrong", "past the end of x"),
        ("shared_overrun", "crash", "of dynamic shared memory"),
        ("misaligned", "crash", "misaligned 8-byte access"),
    ],
)
def test_a_planted_fault_is_named_with_its_line(profile, fault, status, words):
    (result,) = profile(move(fault), backend="emulator").instances
    assert result.status == status
    assert words in result.reason and "planted.cu:" in result.reason


WGMMA = "wgmma_64x64_pingpong_c1x2_s8"
MMA = "mma_64x64_w32x32_k128_s4_v16"
WAIT_FULL = "mbarrier_wait(pipeline.full(index), state.parity);"
WAIT_EMPTY = "pipeline.await_empty(state);\n    mbarrier_arrive_expecting"


@pytest.mark.parametrize(
    ("instance", "file", "old", "new", "status"),
    [
        (WGMMA, "mainloop.cuh", WAIT_FULL, "", Status.WRONG),
        (WGMMA, "pipeline.cuh", WAIT_EMPTY, "mbarrier_arrive_expecting", Status.WRONG),
        (
            WGMMA,
            "mainloop.cuh",
            "wgmma_wait<0>();\n  pipeline.release",
            "pipeline.release",
            Status.WRONG,
        ),
        (WGMMA, "store.cuh", "async_proxy_fence();", "", Status.WRONG),
        (
            WGMMA,
            "mainloop.cuh",
            "if (step && !part) pipeline.release(previous);",
            "",
            Status.TIMEOUT,
        ),
        (MMA, "mma/mma.cu", "__syncthreads();\n        free_stage", "free_stage", Status.WRONG),
        (MMA, "mma/mma.cu", "        copy_async_wait<STAGES - 2>();", "", Status.WRONG),
        (MMA, "epilogue.cuh", "at.row >= p.rows_of_d() || ", "", Status.WRONG),
    ],
)
def test_a_real_kernel_that_lacks_one_line_fails(
    profile, tmp_path, instance, file, old, new, status
):
    op = mutated("gemm", instance, tmp_path, file, old, new)
    (result,) = profile(op, backend="emulator", m=136, n=264, k=640).instances
    assert result.status == status, result.reason


def test_it_reports_registers_but_never_a_time_or_a_best(profile):
    record = profile("layernorm", backend="emulator", m=4, n=64, instance_index=0, time=True)
    (result,) = record.tested
    assert result.status == "ok" and result.registers > 0
    assert (result.time_us, result.gbps, record.best) == (None, None, None)


def test_a_large_problem_is_checked_at_a_smaller_shape(profile):
    record = profile("gemm", backend="emulator", m=49153, n=3072, k=72, instance=MMA)
    assert (record.verified, record.problem["m"]) == ("reduced", 49153)
    assert [record.checked_problem[size] for size in "mnk"] == [577, 320, 72]
