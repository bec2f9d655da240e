"""The exported headline kernel, built by nvcc, in the same rounds as the instance it came from.

python -m benchmarks.export
"""

import ctypes
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import cupy

import ckprof
from ckprof import ops
from ckprof.core.op import Baseline, Variant
from ckprof.core.plan import HostCall, Plan

M, N, K = 49152, 3072, 768
HEADLINE = Path(__file__).parents[1] / "results" / "h100" / "headline.jsonl"


def launch(library, at, stream):
    addresses = [at[name] for name in ("a", "b", "bias", "d")]
    status = ctypes.CDLL(library).ckprof_gemm_fastgelu(
        *map(ctypes.c_void_p, (*addresses, 0, stream))
    )
    assert status == 0


def variants(library, problem, target):
    return [Variant(Plan((HostCall(partial(launch, library)),)), {})]


def main(records):
    with tempfile.TemporaryDirectory() as folder:
        source, library = f"{folder}/ffn.cu", f"{folder}/ffn.so"
        export = ["export", "gemm-fastgelu", "--from", records, "-o", source]
        subprocess.run([sys.executable, "-m", "ckprof", *export], check=True)
        flags = "-std=c++17 -gencode arch=compute_90a,code=sm_90a -shared -Xcompiler=-fPIC"
        subprocess.run(["nvcc", *flags.split(), source, "-o", library], check=True)

        tuned = ckprof.autotune("gemm-fastgelu", results=records)
        random = cupy.random.default_rng(0)
        shapes = {"a": (M, K), "b": (K, N), "bias": N, "d": (M, N)}
        arrays = {
            k: (random.standard_normal(shape) / 4).astype("f2") for k, shape in shapes.items()
        }
        launch(library, {name: array.data.ptr for name, array in arrays.items()}, 0)
        exported = arrays.pop("d")
        print("the same bits:", bool((exported == tuned(**arrays)).all()))

        baseline = Baseline("exported", partial(variants, library))
        op = replace(ops.find("gemm-fastgelu"), baselines=(baseline,))
        record = ckprof.profile(op, m=M, n=N, k=K, instance=list(tuned.winners.values()))
        for result in record.best, *record.baselines:
            print(f"{result.name}: {result.status}, {result.time_us} us")


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else str(HEADLINE))
