"""Instances of `layernorm.cu`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ckprof.core.device import Device
from ckprof.core.op import Instance
from ckprof.core.plan import Argument, Kernel, Launch, Plan, Pointer, ceil_div
from ckprof.ops.layernorm.problem import Layernorm

_SOURCE = Path(__file__).with_suffix(".cu")
_POINTERS = ("x", "residual", "gamma", "beta", "y", "s", "mean", "inv_std")
_MAX_HELD_RUNS = 16
_STREAMING_THREADS = 512  # fewer threads than this only take rows that fit their registers


@dataclass(frozen=True)
class RowPerGroup(Instance[Layernorm]):
    family = "rows"
    vector: int  # elements in one access
    threads_per_row: int
    rows_per_block: int

    @property
    def name(self) -> str:
        return f"rows_t{self.threads_per_row}_r{self.rows_per_block}_v{self.vector}"

    @property
    def threads(self) -> int:
        return self.threads_per_row * self.rows_per_block

    @property
    def is_legal(self) -> bool:
        """Blocks of 128 or 256 threads, unless one row takes more."""
        return self.threads in (128, 256) or (self.threads > 256 and self.rows_per_block == 1)

    def _held_runs(self, problem: Layernorm) -> int:
        """The runs that each thread keeps in registers; 0 where they do not fit."""
        runs = ceil_div(problem.n, self.threads_per_row * self.vector)
        registers = runs * ceil_div(self.vector * problem.dtype.size, 4)
        # x and residual are in flight together, within half of what a thread may have.
        budget = min(255, 65536 // self.threads) // 4
        return runs if runs <= _MAX_HELD_RUNS and registers <= budget else 0

    def unsupported(self, problem: Layernorm, arch: str) -> str | None:
        if self.vector * problem.dtype.size > 16:
            return f"{self.vector} {problem.dtype} elements are wider than one 16-byte access"
        if problem.n % self.vector or (problem.row_stride or 0) % self.vector:
            return f"the width or the row stride is no multiple of {self.vector}"
        if self.threads_per_row > 32 and problem.n <= self.threads_per_row * self.vector // 2:
            return "half of a row's threads would have nothing to do"
        if problem.n and not self._held_runs(problem) and self.threads_per_row < _STREAMING_THREADS:
            return "a row does not fit its threads' registers"
        return None

    def plan(self, problem: Layernorm, device: Device) -> Plan:
        kernel = Kernel.of(
            _SOURCE,
            "layernorm",
            **vars(self),
            held=self._held_runs(problem),
            input=problem.dtype.cuda,
            weight=(problem.weight_dtype or problem.dtype).cuda,
            output=(problem.out_dtype or problem.dtype).cuda,
            residual=problem.residual,
            rms=problem.rms,
        )
        present = {tensor.name for tensor in problem.tensors()}
        argument: Argument = (
            *(Pointer(name if name in present else None) for name in _POINTERS),
            np.int64(problem.row_stride or problem.n),
            problem.m,
            problem.n,
            float(problem.epsilon),
        )
        grid = (ceil_div(problem.m, self.rows_per_block),)
        return Plan((Launch(kernel, grid, (self.threads,), (argument,)),))


INSTANCES = tuple(
    RowPerGroup.space(
        vector=[8, 4, 2, 1],
        threads_per_row=[8, 32, 64, 128, 256, 512, 1024],
        rows_per_block=[1, 2, 4, 8, 16, 32],
    )
)
