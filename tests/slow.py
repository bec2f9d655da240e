"""Describes the kernels of `kernels/slow.cu`, each with a fault and without it."""

import numpy as np
from paths import ROOT

from ckprof import In, InOut, Out, Tunable

SOURCE = ROOT / "tests" / "kernels" / "slow.cu"
FAULTY, TWIN = "FAULT=1", "FAULT=0"


def described(entry, source=SOURCE, **changes):
    usual = {
        "problem": {"n": 1 << 24},
        "params": {"FAULT": [1, 0]},
        "constraints": lambda n: n % 1024 == 0,
        "arguments": lambda n: {"y": Out("fp32", n), "x": In("fp32", n), "n": n},
        "grid": lambda n: n // 256,
        "block": 256,
        "reference": lambda x: x,
    }
    return Tunable(source, entry=entry, **usual | changes)


def total_of(n):
    return {"y": InOut("fp32", 1, adapt=np.zeros_like), "x": In("fp32", n, within=(1, 2)), "n": n}


def gemm_of(n):
    return {"d": Out("fp32", (n, n)), "a": In("fp16", (n, n)), "b": In("fp16", (n, n)), "n": n}


def planted(kind, target):
    """Returns the kernel whose fault is of that kind."""
    count, wave = target.multiprocessors, target.multiprocessors * target.resident_warps // 8
    return {
        "uncoalesced": lambda: described("copy"),
        "bank-conflicts": lambda: described("through_shared"),
        "local-memory": lambda: described("look_up"),
        "fp64": lambda: described("scale"),
        "divergence": lambda: described("wait"),
        "atomics": lambda: described(
            "total",
            problem={"n": 1 << 22},  # a serial sum in fp32 goes wrong once it passes 2^24
            arguments=total_of,
            reference=lambda x: x.sum(keepdims=True),
            tolerance=0.005,
        ),
        "small-grid": lambda: described("strided", grid=lambda FAULT: 8 if FAULT else 8 * count),
        "tail-wave": lambda: described("strided", grid=lambda FAULT: wave + 8 * FAULT),
        "low-occupancy": lambda: described(
            "strided", shared_bytes=lambda FAULT: FAULT * target.shared_bytes * 3 // 4
        ),
        "no-tensor-cores": lambda: described(
            "gemm",
            problem={"n": 2048},
            constraints=lambda n: n % 128 == 0,
            arguments=gemm_of,
            grid=lambda n: (n // 128, n // 16),
            reference=lambda a, b: a @ b,
            flops=lambda n: 2 * n**3,
            tolerance=1e-3,
        ),
        "serialized-wgmma": lambda: described("serialized", SOURCE.with_name("serialized.cu")),
    }[kind]()
