"""Instances of `wgmma.cu`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ckprof.core.device import HOPPER, Device, shared_memory_limit
from ckprof.core.dtypes import DType
from ckprof.core.op import Instance
from ckprof.core.plan import Launch, Plan, TensorMap
from ckprof.core.tensor import Tensor
from ckprof.ops.matmul.problem import Gemm
from ckprof.ops.matmul.product import Operand, batch_stride, misalignment

_SOURCE = Path(__file__).with_suffix(".cu")
_LINE = 128  # bytes in a row of shared memory
_STORE_BYTES = 8 * 16 * _LINE  # one outgoing buffer for each multiplying warp
_MAX_SUMS = 192  # registers a thread, which leaves 48 for the epilogue
_MAX_STAGES = 8


@dataclass(frozen=True)
class Wgmma(Instance[Gemm]):
    family = "wgmma"
    schedule: str  # pingpong or cooperative
    tile_m: int
    tile_n: int
    cluster_m: int
    cluster_n: int
    stages: int

    @property
    def name(self) -> str:
        schedule = "pingpong" if self.schedule == "pingpong" else "coop"
        return (
            f"wgmma_{self.tile_m}x{self.tile_n}_{schedule}"
            f"_c{self.cluster_m}x{self.cluster_n}_s{self.stages}"
        )

    @property
    def _ring_bytes(self) -> int:
        return self.stages * ((self.tile_m + self.tile_n) * _LINE + 16)

    @property
    def _store_buffers(self) -> int:
        """Two a warp where the ring leaves room."""
        return min(2, (shared_memory_limit(HOPPER) - self._ring_bytes) // _STORE_BYTES)

    @property
    def is_legal(self) -> bool:
        rows = self.tile_m if self.schedule == "pingpong" else self.tile_m // 2
        return (
            rows % 64 == 0
            and rows * self.tile_n // 128 <= _MAX_SUMS
            and self.cluster_m * self.cluster_n <= 2
            and self._store_buffers >= 1
        )

    def unsupported(self, problem: Gemm, arch: str) -> str | None:
        p = problem.product
        if arch != HOPPER:
            return f"wgmma needs {HOPPER}"
        if problem.dtype is DType.FP32:
            return "tensor cores would round fp32; --dtype tf32 allows that"
        if problem.dtype.size != 2 and not (p.a.k_major and p.b.k_major):
            return f"wgmma takes {problem.dtype} in the NT layout only"
        if p.k == 0:
            return "there is no product to sum"
        if p.n * p.d.dtype.size % 16:
            return "the copy engine stores whole 16 bytes, and would write past a row's end"
        return misalignment(16, p.a.tensor, p.b.tensor, p.d)

    def plan(self, problem: Gemm, device: Device) -> Plan:
        p = problem.product
        kernel = p.kernel(
            _SOURCE,
            "gemm_wgmma",
            **vars(self),
            pingpong=self.schedule == "pingpong",
            store_buffers=self._store_buffers,
        )
        cluster = self.cluster_m * self.cluster_n
        rows, columns = self.tile_m * self.cluster_m, self.tile_n * self.cluster_n
        clusters = min(p.tiles(rows, columns), device.multiprocessors // cluster)
        arguments = (
            _operand_map(p.a, self.tile_m, sharers=self.cluster_n),
            _operand_map(p.b, self.tile_n, sharers=self.cluster_m),
            _tensor_map(p.d, box_rows=16),
            p.argument,
            p.band(columns),
        )
        shared_bytes = self._ring_bytes + self._store_buffers * _STORE_BYTES
        return Plan(
            (Launch(kernel, (clusters * cluster,), (384,), arguments, shared_bytes, cluster),)
        )


def _operand_map(operand: Operand, extent: int, sharers: int) -> TensorMap:
    panel_rows = extent if operand.k_major else _LINE // operand.tensor.dtype.size
    return _tensor_map(operand.tensor, panel_rows // sharers)


def _tensor_map(tensor: Tensor, box_rows: int) -> TensorMap:
    size = tensor.dtype.size
    batches, rows, columns = tensor.extents
    row_bytes = tensor.strides[1] * size
    strides = row_bytes, batch_stride(tensor) * size or row_bytes  # unused for a single batch
    return TensorMap(
        tensor.name, size, (columns, rows, batches), strides, (_LINE // size, box_rows)
    )


def _deepest(schedule: str, tiles: dict[tuple[int, int], str]) -> Iterator[Wgmma]:
    """Each tile in each of its clusters, with as many stages as fit."""
    for (tile_m, tile_n), clusters in tiles.items():
        for cluster in clusters.split():
            shape = Wgmma(schedule, tile_m, tile_n, int(cluster[0]), int(cluster[2]), stages=2)
            rings = (replace(shape, stages=stages) for stages in range(_MAX_STAGES, 1, -1))
            yield next(ring for ring in rings if ring.is_legal)


INSTANCES = (
    *_deepest(
        "pingpong",
        {
            (128, 192): "2x1 1x2 1x1",
            (192, 128): "2x1 1x2",
            (128, 128): "2x1 1x1",
            (64, 256): "2x1",
            (64, 192): "1x1",
            (64, 128): "2x1 1x1",
            (64, 64): "1x2 1x1",
        },
    ),
    Wgmma("pingpong", 128, 192, 2, 1, 4),
    *_deepest(
        "cooperative",
        {
            (128, 256): "2x1 1x2 1x1",
            (256, 128): "1x2",
            (256, 192): "2x1",
            (128, 192): "2x1",
            (128, 128): "1x1",
            (128, 64): "1x2 1x1",
        },
    ),
)
