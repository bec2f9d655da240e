"""Instances of `wgmma.cu`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ckprof.core.device import HOPPER, Device, shared_memory_limit
from ckprof.core.dtypes import DType
from ckprof.core.op import Instance
from ckprof.core.plan import Launch, Plan, TensorMap, round_up
from ckprof.core.tensor import Tensor
from ckprof.ops.matmul.problem import Gemm
from ckprof.ops.matmul.product import batch_stride, misalignment, slab_bytes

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

    def _ring_bytes(self, a_row_bytes: int) -> int:
        return self.stages * (round_up(self.tile_m * a_row_bytes, 1024) + self.tile_n * _LINE + 16)

    def store_buffers(self, a_row_bytes: int) -> int:
        """Two a warp where the ring leaves room."""
        return min(2, (shared_memory_limit(HOPPER) - self._ring_bytes(a_row_bytes)) // _STORE_BYTES)

    @property
    def _sums(self) -> int:
        """Registers a thread."""
        return self.tile_m * self.tile_n // (128 if self.schedule == "pingpong" else 256)

    @property
    def is_legal(self) -> bool:
        return (
            self.tile_m % (64 if self.schedule == "pingpong" else 128) == 0
            and self._sums <= _MAX_SUMS
            and self.cluster_m * self.cluster_n <= 2
        )

    def unsupported(self, problem: Gemm, arch: str) -> str | None:
        p = problem.product
        if arch != HOPPER:
            return f"wgmma needs {HOPPER}"
        if p.dtype is DType.FP32:
            return "tensor cores would round fp32; --dtype tf32 allows that"
        if p.dtype.size != 2 and not (p.constants["a_k_major"] and p.constants["b_k_major"]):
            return f"wgmma takes dense {p.dtype} only with k contiguous, as in the NT layout"
        if p.dtype.is_fp8 and (
            self.schedule == "pingpong" or self._sums + self.tile_n // 2 > _MAX_SUMS
        ):
            return "fp8 needs room for partial sums, and a second warpgroup to hide their addition"
        if p.k == 0:
            return "there is no product to sum"
        if p.d.tensor.shape[-1] * p.out_dtype.size % 16:
            return "the copy engine stores whole 16 bytes, and would write past a row's end"
        return misalignment(16, *p.dense_operands, p.d.tensor)

    def plan(self, problem: Gemm, device: Device) -> Plan:
        p = problem.product
        a_row_bytes = slab_bytes(p.dtype) // 64 if p.a.sparse else _LINE
        buffers = max(1, self.store_buffers(a_row_bytes))
        kernel = p.kernel(
            _SOURCE,
            "gemm_wgmma",
            **vars(self),
            pingpong=self.schedule == "pingpong",
            store_buffers=buffers,
        )
        cluster = self.cluster_m * self.cluster_n
        rows, columns = self.tile_m * self.cluster_m, self.tile_n * self.cluster_n
        clusters = min(p.tiles(rows, columns), device.multiprocessors // cluster)
        depth, piece = _LINE // p.dtype.size, min(64, _LINE // p.out_dtype.size)
        a_rows = (depth if p.a.transposed else self.tile_m) // self.cluster_n
        b_rows = (self.tile_n if p.b.transposed else depth) // self.cluster_m
        arguments = (
            p.compressed if p.a.sparse else _tensor_map(p.a.tensor, (depth, a_rows)),
            _tensor_map(p.b.tensor, (depth, b_rows)),
            _tensor_map(p.d.tensor, (16, piece) if p.d.transposed else (piece, 16)),
            p.argument,
            p.band(columns),
        )
        shared_bytes = self._ring_bytes(a_row_bytes) + buffers * _STORE_BYTES
        return p.plan(
            Launch(kernel, (clusters * cluster,), (384,), arguments, shared_bytes, cluster)
        )


def _tensor_map(tensor: Tensor, box: tuple[int, int]) -> TensorMap:
    size = tensor.dtype.size
    batches, rows, columns = tensor.extents
    row_bytes = tensor.strides[1] * size
    strides = row_bytes, batch_stride(tensor) * size or row_bytes  # unused for a single batch
    return TensorMap(tensor.name, size, (columns, rows, batches), strides, box)


def _deepest(
    schedule: str, tiles: dict[tuple[int, int], str], a_row_bytes: Sequence[int] = (_LINE,)
) -> Iterator[Wgmma]:
    """Each tile in each of its clusters, with as many stages as fit each size of a's rows."""
    for (tile_m, tile_n), clusters in tiles.items():
        for cluster in clusters.split():
            shape = Wgmma(schedule, tile_m, tile_n, int(cluster[0]), int(cluster[2]), stages=2)
            rings = [replace(shape, stages=stages) for stages in range(_MAX_STAGES, 1, -1)]
            deepest = (next(r for r in rings if r.store_buffers(size) > 0) for size in a_row_bytes)
            yield from (ring for ring in dict.fromkeys(deepest) if ring.is_legal)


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

# A sparse a is half the size, so tall tiles that share b move the least.
_SPARSE_ROW_BYTES = [slab_bytes(dtype) // 64 for dtype in (DType.FP16, DType.INT8)]
SPARSE_INSTANCES = (
    *_deepest(
        "cooperative",
        {
            (256, 192): "2x1 1x2",
            (384, 128): "2x1 1x2",
            (256, 128): "2x1 1x2 1x1",
            (128, 256): "2x1 1x1",
            (128, 192): "2x1",
            (128, 128): "2x1 1x1",
            (256, 64): "1x2",
            (128, 64): "1x1",
        },
        _SPARSE_ROW_BYTES,
    ),
    *_deepest(
        "pingpong",
        {(128, 192): "2x1", (192, 128): "2x1 1x2", (128, 128): "2x1", (64, 64): "1x1"},
        _SPARSE_ROW_BYTES,
    ),
)
