"""Defines the instances of `layernorm.cu`, in a family for each place where a row is kept."""

from dataclasses import dataclass
from pathlib import Path

from ckprof.core.instance import Instance
from ckprof.core.plan import Argument, Kernel, KernelLaunch, Plan, Pointer, ceil_div
from ckprof.core.symbols import int64
from ckprof.core.target import Target
from ckprof.ops.layernorm.problem import Layernorm

_SOURCE = Path(__file__).with_suffix(".cu")
_POINTERS = ("x", "residual", "gamma", "beta", "y", "s", "mean", "inv_std")
_MAX_HELD_RUNS = 8
_FEW_RUNS = 4  # fit the registers of even the largest block
_REGISTER_FILE = 65536


@dataclass(frozen=True)
class _Rows(Instance[Layernorm]):
    vector: int  # elements in one access
    threads_per_row: int
    rows_per_block: int
    cluster: int  # blocks that share a row

    @property
    def name(self) -> str:
        spread = f"c{self.cluster}" if self.cluster > 1 else f"r{self.rows_per_block}"
        return f"{self.family}_t{self.threads_per_row}_{spread}_v{self.vector}"

    @property
    def threads(self) -> int:
        return self.threads_per_row // self.cluster * self.rows_per_block

    def _runs(self, problem: Layernorm) -> int:
        """Returns the number of vectors that each thread handles."""
        bulk = problem.n // self.vector - (1 if self._is_ragged(problem) else 0)
        return max(1, ceil_div(bulk, self.threads_per_row))

    def _is_ragged(self, problem: Layernorm) -> bool:
        return bool(problem.n % self.vector or (problem.row_stride or 0) % self.vector)

    def unsupported(self, problem: Layernorm, target: Target) -> str | None:
        if problem.dtype.nbytes(self.vector) > 16:
            return f"{self.vector} {problem.dtype} elements are wider than one 16-byte access"
        if self._is_ragged(problem) and self.threads_per_row < 2 * self.vector:
            return "it has too few threads for the ends of a misaligned row"
        return None

    def estimate(self, problem: Layernorm, target: Target) -> float:
        """Returns the time of a copy, doubled for each drawback."""
        time = target.copy_us(problem.bytes)
        if self.vector == 4 and problem.dtype.bits == 16 and problem.n > 1024:
            time *= 2  # 8-byte accesses only pay on narrow rows
        if self.threads_per_row > 32 and problem.n <= self.threads_per_row * self.vector // 2:
            time *= self.threads_per_row * self.vector / max(problem.n, 1)  # most threads idle
        if self.family != "rows" and self._runs(problem) <= _FEW_RUNS:
            time *= 2  # a row this narrow is better kept in registers
        return time

    def _plan(
        self, problem: Layernorm, registers: int, held: int = 0, shared_bytes: int = 0
    ) -> Plan:
        kernel = Kernel.of(
            _SOURCE,
            "layernorm",
            **vars(self),
            held=held,
            stashed=shared_bytes > 0,
            ragged=self._is_ragged(problem),
            resident_blocks=max(1, min(_REGISTER_FILE // registers, 1536) // self.threads),
            input=problem.dtype.cuda,
            weight=(problem.weight_dtype or problem.dtype).cuda,
            output=(problem.out_dtype or problem.dtype).cuda,
            residual=problem.residual,
            rms=problem.rms,
        )
        present = {tensor.name for tensor in problem.tensors()}
        argument: Argument = (
            *(Pointer(name if name in present else None) for name in _POINTERS),
            int64(problem.row_stride or problem.n),
            problem.m,
            problem.n,
            float(problem.epsilon),
        )
        grid = (ceil_div(problem.m, self.rows_per_block) * self.cluster,)
        return Plan(
            (KernelLaunch(kernel, grid, (self.threads,), (argument,), shared_bytes, self.cluster),)
        )


@dataclass(frozen=True)
class InRegisters(_Rows):
    family = "rows"

    def unsupported(self, problem: Layernorm, target: Target) -> str | None:
        most = _FEW_RUNS if self.threads == 1024 else _MAX_HELD_RUNS
        if self._runs(problem) > most:
            return "a row does not fit its threads' registers"
        return super().unsupported(problem, target)

    def plan(self, problem: Layernorm, target: Target) -> Plan:
        runs = self._runs(problem)
        # Beside the row, first the residual is in flight, and then a group of weights.
        words = runs * ceil_div(problem.dtype.nbytes(self.vector), 4)
        return self._plan(problem, registers=words + max(words, 2 * min(words, 16)) + 24, held=runs)


@dataclass(frozen=True)
class InSharedMemory(_Rows):
    family = "stash"

    def _shared_bytes(self, problem: Layernorm) -> int:
        return problem.dtype.nbytes(self._runs(problem) * self.threads * self.vector)

    def unsupported(self, problem: Layernorm, target: Target) -> str | None:
        if self._shared_bytes(problem) > target.shared_bytes - 4096:
            return "a row does not fit its blocks' shared memory"
        return super().unsupported(problem, target)

    def plan(self, problem: Layernorm, target: Target) -> Plan:
        return self._plan(problem, registers=64, shared_bytes=self._shared_bytes(problem))


@dataclass(frozen=True)
class Reread(_Rows):
    family = "reread"

    def plan(self, problem: Layernorm, target: Target) -> Plan:
        return self._plan(problem, registers=64)


def _family(
    kind: type[_Rows], vectors: list[int], shapes: list[tuple[int, int, int]]
) -> list[_Rows]:
    return [kind(vector, *shape) for vector in vectors for shape in shapes]


# Threads a row, rows a block, blocks a cluster. Small blocks do best in clusters.
_NARROW = [(8, 16, 1), (16, 8, 1), (32, 4, 1), (32, 8, 1), (64, 2, 1), (128, 1, 1)]
_ONE_BLOCK = [(256, 1, 1), (512, 1, 1), (1024, 1, 1)]
_CLUSTERS = [(512, 1, 4), (1024, 1, 4), (1024, 1, 8), (2048, 1, 8), (8192, 1, 16)]

INSTANCES = (
    *_family(InRegisters, [8, 4], _NARROW + _ONE_BLOCK + _CLUSTERS),
    *_family(InRegisters, [2, 1], [(32, 4, 1), (128, 1, 1)]),
    *_family(InSharedMemory, [8, 4], [*_ONE_BLOCK, (512, 1, 2), *_CLUSTERS, (4096, 1, 16)]),
    *_family(Reread, [8, 4], [(1024, 1, 1), (4096, 1, 8)]),
)
