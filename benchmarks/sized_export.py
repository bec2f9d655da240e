"""A layer that is exported with its size at run time, beside the tuned function it came from.

python -m benchmarks.sized_export
"""

import ctypes
import random
import subprocess
import sys
import tempfile
from functools import partial

import torch

import ckprof
from benchmarks.racing import captured, race

TUNED, WIDTH, MOST = (1, 16, 128, 1024, 8192), 4096, 20_000
FLAGS = {"n": WIDTH, "k": WIDTH, "dtype": "bf16", "layout": "NT"}


def built(folder):
    """Tunes and exports the layer, and returns nvcc's build of it as a function like `Tuned`."""
    source, path = f"{folder}/layer.cu", f"{folder}/layer.so"
    flags = [f"--{name}={value}" for name, value in FLAGS.items()]
    export = ["export", "gemm", "--m", ",".join(map(str, TUNED)), *flags, "-o", source]
    subprocess.run([sys.executable, "-m", "ckprof", *export], check=True)
    options = "-std=c++17 -gencode arch=compute_90a,code=sm_90a -shared -Xcompiler=-fPIC"
    subprocess.run(["nvcc", *options.split(), source, "-o", path], check=True)
    library = ctypes.CDLL(path)
    library.ckprof_gemm_workspace_bytes.restype = ctypes.c_size_t

    def exported(a, b):
        d, size = a.new_empty(len(a), WIDTH), ctypes.c_int64(len(a))
        workspace = a.new_empty(library.ckprof_gemm_workspace_bytes(size), dtype=torch.uint8)
        *tensors, scratch = (ctypes.c_void_p(x.data_ptr()) for x in (a, b, d, workspace))
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        assert library.ckprof_gemm(*tensors, size, scratch, stream) == 0
        return d

    return exported


def is_right_in_a_graph(calls, expected):
    """Checks the last call of a second replay, which meets whatever earlier launches have left."""
    outputs = []
    graph = captured([*calls[:-1], lambda: outputs.append(calls[-1]())])
    graph.replay()
    outputs[-1].fill_(torch.nan)
    graph.replay()
    return torch.equal(outputs[-1], expected)


@torch.no_grad()
def main():
    with tempfile.TemporaryDirectory() as folder:
        exported = built(folder)
    tuned = ckprof.autotune("gemm", m=list(TUNED), **FLAGS)
    draw = partial(torch.randint, -2, 3, dtype=torch.bfloat16, device="cuda")
    x, weights, drawn = draw((MOST, WIDTH)), draw((16, WIDTH, WIDTH)), random.Random(0)
    expected = (x.double() @ weights[-1].double().T).bfloat16()  # sums of integers are exact
    sizes = [drawn.randint(1, MOST) for _ in range(100)]
    sizes += [round(MOST ** drawn.random()) for _ in range(100)]
    right = sum(torch.equal(exported(x[:m], weights[-1]), expected[:m]) for m in sizes)
    print(f"exact at {right} of {len(sizes)} random sizes")
    for m in *TUNED, *sizes[-5:]:
        functions = {"exported": exported, "tuned": tuned}
        calls = {name: [partial(f, x[:m], w) for w in weights] for name, f in functions.items()}
        ours, theirs = race(calls).values()
        is_right = all(is_right_in_a_graph(each, expected[:m]) for each in calls.values())
        print(f"m={m}: exported {ours:.2f} us, tuned {theirs:.2f} us, right in a graph: {is_right}")


if __name__ == "__main__":
    main()
