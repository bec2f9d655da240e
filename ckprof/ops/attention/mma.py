"""Defines the instances of `mma.cu`."""

from dataclasses import dataclass
from pathlib import Path

from ckprof.core.dtypes import DType
from ckprof.core.estimates import slowest
from ckprof.core.instance import Instance
from ckprof.core.plan import KernelLaunch, Plan, Pointer, round_up
from ckprof.core.symbols import int64
from ckprof.core.target import Target
from ckprof.ops.attention.heads import HeadsProblem
from ckprof.ops.attention.problem import Attention
from ckprof.ops.attention.tiles import Tiling

_SOURCE = Path(__file__).with_name("mma.cu")
_MOST_ACCUMULATORS = 200  # registers a thread
# These are a fit to timings on Hopper, but for the share of other GPUs.
_START_US, _MEMORY_SHARE = 5.55, 0.908
_HOPPER_SHARE, _OTHERS_SHARE = 0.412, 0.9  # of the tensor cores' peak; Hopper's takes wgmma
_TILE_KEYS = 92.7  # that take as long as a tile's start and end
# Each is the size at which its cost doubles the time: of reading the keys from shared memory in
# each warp and from the L2 in each block, of a block's barriers, and of the softmax.
_WARP_ROWS, _ROWS, _KEYS, _HEAD_DIM = 4.87, 1.84, 2.13, 10.6


def pitch(problem: HeadsProblem) -> int:
    """Returns the bytes of a row in shared memory, as `warp.cuh` has them."""
    tight = 2 * round_up(vars(problem)["head_dim"], 16)
    return tight + 16 if tight % 128 else tight


def lacks_type(problem: HeadsProblem, target: Target) -> str | None:
    is_lacking = problem.dtype is DType.BF16 and not target.bf16
    return "tensor cores take bf16 from sm_80 on" if is_lacking else None


@dataclass(frozen=True)
class Mma(Instance[Attention]):
    family = "mma"
    name_format = "mma_{rows}x{keys}_w{warp_rows}"
    rows: int
    keys: int
    warp_rows: int

    @property
    def _tiling(self) -> Tiling:
        return Tiling(self.rows, self.keys)

    def unsupported(self, problem: Attention, target: Target) -> str | None:
        if self.warp_rows * (problem.head_dim + self.keys) // 32 > _MOST_ACCUMULATORS:
            return "a warp lacks the registers for heads of this size"
        return lacks_type(problem, target) or self._tiling.misfit(problem)

    def estimate(self, problem: Attention, target: Target) -> float:
        tiles, blocks = self._tiling.load(problem, target.multiprocessors)
        cost = (1 + _WARP_ROWS / self.warp_rows) * (1 + _ROWS / self.rows) * (1 + _KEYS / self.keys)
        share = _HOPPER_SHARE if target.wgmma else _OTHERS_SHARE
        rate = 1e6 * share * target.peak_tflops / target.multiprocessors
        pairs = self.rows * (blocks * self.keys + tiles * _TILE_KEYS)
        busy = 4 * pairs * (round_up(problem.head_dim, 16) + _HEAD_DIM) * cost / rate
        return _START_US + slowest(busy, problem.bytes / (1e3 * _MEMORY_SHARE * target.peak_gbps))

    def plan(self, problem: Attention, target: Target) -> Plan:
        tiling = self._tiling
        kernel = tiling.kernel(problem, _SOURCE, "attention_mma", fragments=self.warp_rows // 16)
        tensors = ((Pointer(x), *map(int64, problem.view(x).strides[:3])) for x in "qkvo")
        arguments = *tensors, tiling.argument(problem, target)
        grid, block = (tiling.tiles(problem, target),), (self.rows // self.warp_rows * 32,)
        shared_bytes = (self.rows + 2 * self.keys) * pitch(problem)
        return Plan((KernelLaunch(kernel, grid, block, arguments, shared_bytes),))


INSTANCES = (
    *Mma.space(rows=[128], keys=[64, 32, 128], warp_rows=[32, 16]),
    *Mma.space(rows=[64], keys=[64, 32, 128, 16], warp_rows=[16]),
    Mma(256, 64, 32),
)
