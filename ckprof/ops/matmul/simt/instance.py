"""Defines the instances of `simt.cu`."""

from dataclasses import dataclass, replace
from pathlib import Path

from ckprof.core.plan import KernelLaunch, Plan
from ckprof.core.target import Target
from ckprof.ops.matmul.instance import MatmulInstance
from ckprof.ops.matmul.model import Tiling
from ckprof.ops.matmul.problems.base import MatmulProblem

_SOURCE = Path(__file__).with_name("simt.cu")
_TFLOPS_PER_SM = 0.35


@dataclass(frozen=True)
class Simt(MatmulInstance):
    family = "simt"
    name_format = "simt_{tile_m}x{tile_n}x{tile_k}_t{thread_m}x{thread_n}"
    tile_m: int
    tile_n: int
    tile_k: int
    thread_m: int
    thread_n: int

    @property
    def threads(self) -> int:
        return self.tile_m // self.thread_m * (self.tile_n // self.thread_n)

    @property
    def is_legal(self) -> bool:
        """Each thread must fetch whole vectors of four elements from both operands."""
        runs = (extent * self.tile_k // 4 for extent in (self.tile_m, self.tile_n))
        return 64 <= self.threads <= 256 and all(count % self.threads == 0 for count in runs)

    def misfit(self, problem: MatmulProblem, target: Target) -> str | None:
        halves = replace(self, tile_n=self.tile_n // 2, thread_n=self.thread_n // 2)
        if problem.matmul.up and not (halves.thread_n >= 4 and halves.is_legal):
            return "its tile cannot be halved between two weights"
        return problem.matmul.straddling(self.tile_m, self.tile_n)

    def estimate(self, problem: MatmulProblem, target: Target) -> float:
        share = min(1, self.thread_m * self.thread_n / 64) ** 0.4
        tflops = share * _TFLOPS_PER_SM * target.multiprocessors
        return Tiling(self.tile_m, self.tile_n).microseconds(problem.matmul, target, tflops)

    def plan(self, problem: MatmulProblem, target: Target) -> Plan:
        p = problem.matmul
        kernel = p.kernel(_SOURCE, "gemm_simt", **vars(self))
        grid = (p.tiles(self.tile_m, self.tile_n),)
        arguments = p.argument, p.tile_order(self.tile_m, self.tile_n)
        return p.plan(KernelLaunch(kernel, grid, (self.threads,), arguments), self.tile_m)


INSTANCES = (
    Simt(256, 128, 8, 16, 8),
    Simt(128, 128, 16, 16, 8),
    *Simt.space(tile_m=[128], tile_n=[128, 64], tile_k=[8], thread_m=[8], thread_n=[8]),
    *Simt.space(tile_m=[64, 32], tile_n=[64, 32], tile_k=[16], thread_m=[4], thread_n=[4]),
)
SPARSE_INSTANCES = INSTANCES[-4:]
GATED_INSTANCES = (*INSTANCES, Simt(64, 64, 16, 4, 8))
