"""Defines the instances of `gelu.cu`."""

from dataclasses import dataclass
from pathlib import Path

from ckprof.core.instance import Instance
from ckprof.core.plan import Argument, Kernel, KernelLaunch, Plan, Pointer, ceil_div
from ckprof.core.symbols import int64, larger, smaller
from ckprof.core.target import Target
from ckprof.ops.gelu.problem import Gelu

_SOURCE = Path(__file__).with_suffix(".cu")
_RESIDENT_THREADS = 1024  # on an SM, at up to 64 registers each


@dataclass(frozen=True)
class Elementwise(Instance[Gelu]):
    family = "elementwise"
    vector_bytes: int
    threads: int
    unroll: int  # runs in flight for each thread
    grid_stride: bool

    @property
    def name(self) -> str:
        name = f"v{self.vector_bytes}_t{self.threads}_u{self.unroll}"
        return f"{name}_stride" if self.grid_stride else name

    def unsupported(self, problem: Gelu, target: Target) -> str | None:
        if not problem.dtype.count_in(self.vector_bytes):
            return f"its accesses are narrower than one {problem.dtype} element"
        return None

    def plan(self, problem: Gelu, target: Target) -> Plan:
        vector = problem.dtype.count_in(self.vector_bytes)
        *inputs, output = problem.tensors()
        skewed = {t.name for t in inputs if (t.offset - output.offset) % vector}
        margin = vector if skewed else 0  # a skewed load reaches into the runs on both sides
        head = smaller(problem.n, -output.offset % vector + margin)
        runs = larger(0, problem.n - head - margin) // vector
        kernel = Kernel.of(
            _SOURCE,
            "gelu",
            **vars(self),
            vector=vector,
            element=problem.dtype.cuda,
            backward=len(inputs) == 2,
            fast_math=problem.is_fast,
            erf=problem.is_erf,
            x_skewed="x" in skewed,
            dy_skewed="dy" in skewed,
        )
        blocks = larger(1, ceil_div(runs, self.threads * self.unroll))
        if self.grid_stride:
            resident = target.persistent_clusters() * _RESIDENT_THREADS // self.threads
            blocks = smaller(blocks, resident)
        pointers = map(Pointer, (output.name, "x", "dy" if len(inputs) == 2 else None))
        argument: Argument = (*pointers, *map(int64, (problem.n, head, runs)))
        return Plan((KernelLaunch(kernel, (blocks,), (self.threads,), (argument,)),))


INSTANCES = (
    *Elementwise.space(
        vector_bytes=[16], threads=[128, 256, 512], unroll=[1, 2], grid_stride=[False]
    ),
    *Elementwise.space(vector_bytes=[16], threads=[256], unroll=[4], grid_stride=[False, True]),
    *Elementwise.space(vector_bytes=[8], threads=[128, 256], unroll=[2], grid_stride=[False]),
    *Elementwise.space(vector_bytes=[4, 2], threads=[256], unroll=[8], grid_stride=[False]),
)
