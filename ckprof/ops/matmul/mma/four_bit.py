"""Defines the instances of `mma.cu` for 4-bit weights, which always take the place of a."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from ckprof.core.estimates import slowest
from ckprof.core.plan import Argument, Plan, Pointer, ceil_div, scratch_bytes
from ckprof.core.symbols import larger
from ckprof.core.target import Target
from ckprof.ops.matmul.description import Matmul
from ckprof.ops.matmul.four_bit import slab
from ckprof.ops.matmul.mma.instance import Mma
from ckprof.ops.matmul.model import as_plain, operand_bytes
from ckprof.ops.matmul.problems.base import MatmulProblem
from ckprof.ops.matmul.repack_weights import after_repacking, repacking_us

_K_BYTES = 2 * slab.DEPTH
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
# Each is a tile, a warp's part of it, and the depths of its pipeline.
_TILES = (
    ((64, 16), (16, 16), (4, 6)),
    ((128, 16), (32, 16), (3, 5)),
    ((128, 16), (16, 16), (3, 5)),
    ((256, 16), (32, 16), (3, 4)),
    ((128, 32), (32, 32), (3, 4)),
    ((128, 32), (16, 32), (3, 4)),
    ((256, 32), (32, 32), (3, 4)),
    ((128, 48), (32, 48), (3, 4)),
    ((128, 64), (32, 64), (2, 3, 4)),
    ((256, 64), (32, 64), (3,)),
    ((256, 64), (64, 64), (3,)),
    ((128, 128), (32, 64), (2, 4)),
    ((256, 128), (64, 64), (2, 3)),
)

# These are a fit to timings on Hopper. Times are in microseconds, and work in an SM's cycles.
_START, _MEETING, _PART = 4.58, 0.651, 0.531
_LATENCY = 0.822  # of a load, which the stages in flight have to cover
_MEMORY_SHARE = 0.9  # of its peak
_STEP_CYCLES, _FRAGMENT_CYCLES, _MMA_CYCLES = 461, 59, 4.92  # of one warp's step
_SM_FRAGMENT_CYCLES, _SM_COLUMN_CYCLES, _SM_BYTES_A_CYCLE = 44.4, 1.53, 22.9
_HOPPER_SHARE = 0.48  # of the tensor cores' peak, which takes wgmma
_SUMS_RATE = 52.6e3  # bytes a microsecond, that one block stores or adds


@dataclass(frozen=True)
class Mma4(Mma):
    takes_four_bits = True
    split_k: int = 1  # the blocks that share one tile's k

    @property
    def name(self) -> str:
        return f"{super().name}_w4" + (f"_split{self.split_k}" if self.split_k > 1 else "")

    def misfit(self, problem: MatmulProblem, target: Target) -> str | None:
        p = problem.matmul
        if p.up and self.warp_m % 32:
            return "a gated GEMM needs two fragments of weights in each warp"
        if self.split_k > 1 and ceil_div(p.k, slab.DEPTH) < self.split_k:
            return "k is too short to split so many ways"
        return self._misfit(problem.flipped_matmul, target)

    def is_useful(self, problem: MatmulProblem, target: Target) -> bool:
        """Says that a split has SMs to fill, and that no wider load would do."""
        p = as_plain(problem.flipped_matmul, self.tile_n)
        blocks = p.tiles(self.tile_m, self.tile_n) * self.split_k
        is_wanted = self.vector_bytes == 16 or p.dtype.nbytes(p.b.tensor.strides[1]) % 16
        return bool(is_wanted) and (self.split_k == 1 or blocks <= 8 * target.multiprocessors)

    @property
    def approach(self) -> Hashable:
        return self.tile_m, self.tile_n, self.warp_m

    def estimate(self, problem: MatmulProblem, target: Target) -> float:
        p = problem.flipped_matmul
        memory = operand_bytes(p) / (_MEMORY_SHARE * 1e3 * target.peak_gbps)
        start = _START + repacking_us(p, target)
        p, sms = as_plain(p, self.tile_n), target.multiprocessors
        blocks, warps = p.tiles(self.tile_m, self.tile_n) * self.split_k, self.threads // 32
        registers = self.threads * (self.warp_m * self.warp_n // 32 + self.warp_n + 56)
        resident = max(1, min(target.shared_bytes // self._shared_bytes(p), 65536 // registers))
        full_waves, last_wave = divmod(ceil_div(blocks, sms), resident)

        cycles, fragments = 1e3 * target.ghz, self.warp_m // 16
        of_a_warp = _STEP_CYCLES + fragments * (_FRAGMENT_CYCLES + _MMA_CYCLES * self.warp_n)
        rate = 1e6 * target.peak_tflops * (_HOPPER_SHARE if target.wgmma else 1) / sms
        unpacking = warps * fragments * _SM_FRAGMENT_CYCLES / cycles
        of_an_sm = slowest(
            2 * self.tile_m * self.tile_n * slab.DEPTH / rate + unpacking,
            warps * self.warp_n * _SM_COLUMN_CYCLES / cycles + unpacking,
            self._shared_bytes(p) / self.stages / _SM_BYTES_A_CYCLE / cycles,
        )
        alone = slowest(of_a_warp / cycles, _LATENCY / (self.stages - 1))
        step = full_waves * slowest(alone, resident * of_an_sm)
        step += slowest(alone, last_wave * of_an_sm) if last_wave else 0
        busy = step * ceil_div(p.k, slab.DEPTH * self.split_k) * (16 / self.vector_bytes) ** 0.6
        sums = 4 * self.tile_m * self.tile_n / _SUMS_RATE
        busy += (full_waves + (last_wave > 0) - 1) * (_LATENCY + sums)
        meeting = _MEETING + self.split_k * (_PART + sums) if self.split_k > 1 else 0
        return start + sums + meeting + slowest(busy, memory)

    def _shared_bytes(self, p: Matmul) -> int:
        assert p.a.checkpoint
        weights = self.tile_m // slab.ROWS * slab.nbytes(p.a.checkpoint)
        return self.stages * (weights + self.tile_n * self.k_bytes)

    def plan(self, problem: MatmulProblem, target: Target) -> Plan:
        return after_repacking(problem.flipped_matmul, self._plan)

    def _plan(self, p: Matmul) -> Plan:
        if self.split_k == 1:
            return p.plan(self._launch(p), self.tile_n)
        p = p.with_groups_uncut()
        tiles = larger(1, p.tiles(self.tile_m, self.tile_n))
        scratch = (
            scratch_bytes("arrivals", 8 * tiles * (self.threads // 32)),
            scratch_bytes("partials", 4 * tiles * self.split_k * self.tile_m * self.tile_n),
        )
        split: Argument = tuple(Pointer(tensor.name) for tensor in scratch)
        launch = self._launch(p, "SplitK", split, self.split_k)
        return p.plan(launch, self.tile_n).then(Plan((), scratch=scratch))


def _instances() -> Iterator[Mma4]:
    for tile, warp, depths in _TILES:
        for stages in depths:
            yield from (Mma4(*tile, *warp, _K_BYTES, stages, 16, parts) for parts in _SPLITS)
    # These take activations whose rows start anywhere.
    yield from (Mma4(128, 16, 32, 16, _K_BYTES, 3, vector_bytes) for vector_bytes in (4, 2))


INSTANCES = tuple(_instances())
