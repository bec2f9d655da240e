"""Defines the instances of `patches.cu`."""

from dataclasses import dataclass
from pathlib import Path

from ckprof.core.instance import Instance
from ckprof.core.plan import Argument, Kernel, KernelLaunch, Memset, Plan, Pointer, ceil_div
from ckprof.core.symbols import int64
from ckprof.core.target import Target
from ckprof.core.tensor import Tensor
from ckprof.ops.sparsity.problem import OfOneMatrix

_SOURCE = Path(__file__).with_suffix(".cu")


@dataclass(frozen=True)
class Patches(Instance[OfOneMatrix]):
    family = "patches"
    name_format = "v{vector_bytes}_t{threads}_u{unroll}"
    threads: int
    vector_bytes: int
    unroll: int

    def unsupported(self, problem: OfOneMatrix, target: Target) -> str | None:
        if self.vector_bytes > 16 and (problem.work == "tile" or problem.order == "col"):
            return "a patch of several such rows would not fit a thread's registers"
        return None

    def plan(self, problem: OfOneMatrix, target: Target) -> Plan:
        launch = self.launch(problem.work, problem.order == "row", *problem.tensors())
        if problem.work != "check":
            return Plan((launch,))
        return Plan((Memset("bad_groups"), launch))

    def launch(self, work: str, k_major: bool, a: Tensor, *outputs: Tensor) -> KernelLaunch:
        batches, rows, columns = a.extents
        height = 4 if work == "tile" else 1 if k_major else 8 if work == "compress" else 4
        runs = ceil_div(a.dtype.nbytes(columns), self.vector_bytes)
        # The widest block that leaves few of its threads past a row's end.
        widths = (self.threads >> shift for shift in range(self.threads.bit_length()))
        width = next(w for w in widths if -runs % w <= runs // 8)
        across = ceil_div(runs, width)
        down = ceil_div(rows, height * self.unroll * (self.threads // width))
        kernel = Kernel.of(
            _SOURCE,
            "patches",
            **vars(self),
            element=a.dtype.cuda,
            work=work.upper(),
            k_major=k_major,
            height=height,
        )
        argument = (*map(_strided, (a, outputs[0], outputs[-1])), rows, columns, across, down)
        return KernelLaunch(
            kernel, (batches * down * across,), (width, self.threads // width), (argument,)
        )


def _strided(tensor: Tensor) -> Argument:
    return Pointer(tensor.name), *map(int64, tensor.strides[:2])


INSTANCES = tuple(Patches.space(threads=[128, 256], vector_bytes=[16, 32], unroll=[1, 2]))
