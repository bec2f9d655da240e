"""What an instance of `wgmma.cu` supports, and how it is launched."""

from dataclasses import dataclass, replace
from pathlib import Path

from ckprof.core.device import HOPPER, Device, most_multiprocessors, shared_memory_limit
from ckprof.core.dtypes import DType
from ckprof.core.op import Instance
from ckprof.core.plan import Launch, Plan, TensorMap, ceil_div, round_up
from ckprof.core.tensor import Tensor
from ckprof.ops.matmul.problems.dense import Gemm
from ckprof.ops.matmul.product import Product, batch_stride, misalignment, slab_bytes
from ckprof.ops.matmul.wgmma import two_pass
from ckprof.ops.matmul.wgmma.repack import readable

_SOURCE = Path(__file__).with_name("wgmma.cu")
_LINE = 128  # bytes in a row of shared memory
_WARPS = 8  # that multiply
_MAX_SUMS = 192  # registers a thread, which leaves 48 for the epilogue
_MULTIPROCESSORS = most_multiprocessors(HOPPER)  # support may not depend on the GPU at hand


@dataclass(frozen=True)
class Wgmma(Instance[Gemm]):
    family = "wgmma"
    schedule: str  # pingpong or cooperative
    tile_m: int
    tile_n: int
    cluster_m: int
    cluster_n: int
    stages: int
    split_k: int = 1  # the blocks of a cluster that share one tile's k
    two_pass: bool = False  # splits k over the whole GPU instead
    flip: bool = False  # computes d^T = b^T a^T, so that tile_n, which can be short, is along m
    repack: bool = False  # takes what TMA cannot

    @property
    def name(self) -> str:
        schedule = "pingpong" if self.schedule == "pingpong" else "coop"
        sharing = f"k{self.split_k}" if self.split_k > 1 else f"c{self.cluster_m}x{self.cluster_n}"
        sharing = "2pass" if self.two_pass else sharing
        tile, traits = f"{self.tile_m}x{self.tile_n}", "_flip" * self.flip + "_repack" * self.repack
        return f"wgmma_{tile}_{schedule}_{sharing}_s{self.stages}{traits}"

    @property
    def _sums(self) -> int:
        """Registers a thread."""
        return self.tile_m * self.tile_n // (128 if self.schedule == "pingpong" else 256)

    @property
    def _sharers(self) -> int:
        """The blocks that fetch one operand together."""
        return self.cluster_m * self.cluster_n

    def _tiles(self, p: Product) -> int:
        """With those that only fill up a cluster."""
        return p.tiles(self.tile_m * self.cluster_m, self.tile_n * self.cluster_n) * self._sharers

    @property
    def is_legal(self) -> bool:
        sharings = self.cluster_m > 1, self.cluster_n > 1, self.split_k > 1, self.two_pass
        return (
            self.tile_m % (64 if self.schedule == "pingpong" else 128) == 0
            and self._sums <= _MAX_SUMS
            and sum(sharings) <= 1
            and not (self.two_pass and self.flip)
        )

    def unsupported(self, problem: Gemm, arch: str) -> str | None:
        p = self._product(problem)
        if arch != HOPPER:
            return f"wgmma needs {HOPPER}"
        if p.dtype is DType.FP32:
            return "tensor cores would round fp32; --dtype tf32 allows that"
        if p.dtype.is_fp8 and (
            self.schedule == "pingpong" or self._sums + self.tile_n // 2 > _MAX_SUMS
        ):
            return "fp8 needs room for partial sums, and a second warpgroup to hide their addition"
        if p.k == 0:
            return "there is no product to sum"
        if self.tile_n % 64 and not p.b.transposed:
            return "a tile of this width needs k contiguous in the operand along its width"
        obstacle = _beyond_tma(p, stores=not self.two_pass)
        if self.repack:
            obstacle = None if obstacle else "nothing needs repacking"
        return obstacle or self._misfit(p)

    def _misfit(self, p: Product) -> str | None:
        """Instances for small problems stay out of large ones, which keeps tuning quick."""
        tiles, parts = self._tiles(p), 3 if self.two_pass else self.split_k
        if parts > 1 and tiles * parts > _MULTIPROCESSORS:
            return "its tiles, once split, would be more than the GPU runs at a time"
        if _steps(p) < parts:
            return "k is too short to split so many ways"
        if self._sharers > 2 and tiles > _MULTIPROCESSORS:
            return "clusters of four leave multiprocessors idle, and this problem needs them all"
        if (self.tile_n < 128 or self.flip) and tiles > 4 * _MULTIPROCESSORS:
            return "its tiles are meant for a smaller problem"
        return None

    def _product(self, problem: Gemm) -> Product:
        return problem.product.flipped() if self.flip else problem.product

    def plan(self, problem: Gemm, device: Device) -> Plan:
        p, parts, used = self._product(problem), self.split_k, 0
        if p.a.sparse:
            return p.plan(self._launch(p, device, parts, 0, 0))
        second_pass: list[Launch] = []
        if self.two_pass:
            parts = min(_MULTIPROCESSORS // self._tiles(p), ceil_div(_steps(p), 2))
            p, *second_pass = two_pass.passes(p, parts)
            used = round_up(p.d.tensor.nbytes, _LINE)
        a = readable(p.a, k_major=not p.a.transposed, start=used)
        b = readable(p.b, k_major=p.b.transposed, start=a.end)
        launch = self._launch(replace(p, a=a.matrix, b=b.matrix), device, parts, a.start, b.start)
        return Plan((*a.launches, *b.launches, launch, *second_pass), (), b.end)

    def _launch(self, p: Product, device: Device, parts: int, a_start: int, b_start: int) -> Launch:
        a_row_bytes = slab_bytes(p.dtype) // 64 if p.a.sparse else _LINE
        stage_bytes = round_up(self.tile_m * a_row_bytes, 1024) + self.tile_n * _LINE
        pipeline_bytes = self.stages * (stage_bytes + 16) + 8  # with the mbarriers
        # Each warp stores 16 rows at a time, through as many as two buffers.
        room = (shared_memory_limit(HOPPER) - pipeline_bytes) // (_WARPS * 16 * p.out_dtype.size)
        widest = min(self.tile_n, room, _LINE // p.out_dtype.size)
        piece = next((columns for columns in (64, 32) if columns <= widest), 16)
        buffers = 2 if room >= 2 * piece else 1
        shared_bytes = pipeline_bytes + _WARPS * buffers * 16 * piece * p.out_dtype.size

        warps_store = self.repack and not self.two_pass
        kernel = p.kernel(
            _SOURCE,
            "gemm_wgmma",
            **{k: getattr(self, k) for k in ("tile_m", "tile_n", "cluster_m", "cluster_n")},
            stages=self.stages,
            pingpong=self.schedule == "pingpong",
            split_k=2 if self.two_pass else parts > 1,
            piece=piece,
            store_buffers=buffers,
            warps_store=warps_store,
        )
        depth = _LINE // p.dtype.size
        a_box = depth, (depth if p.a.transposed else self.tile_m) // self.cluster_n
        b_box = depth, (self.tile_n if p.b.transposed else depth) // self.cluster_m
        d_box = (16, piece) if p.d.transposed else (piece, 16)
        a = p.compressed if p.a.sparse else _tensor_map(p.a.tensor, a_box, a_start)
        b = _tensor_map(p.b.tensor, b_box, b_start)
        d = b if warps_store else _tensor_map(p.d.tensor, d_box, 0)  # then any map will do

        cluster, blocks = self._sharers * self.split_k, self._tiles(p) * parts
        if parts == 1:
            blocks = min(blocks, device.multiprocessors // cluster * cluster)
        arguments = a, b, d, p.argument, p.band(self.tile_n * self.cluster_n), parts
        return Launch(kernel, (blocks,), (384,), arguments, shared_bytes, cluster, pdl=True)


def _steps(p: Product) -> int:
    return ceil_div(p.k * p.dtype.size, _LINE)


def _beyond_tma(p: Product, *, stores: bool) -> str | None:
    if p.dtype.size != 2 and not (p.constants["a_k_major"] and p.constants["b_k_major"]):
        return f"wgmma takes dense {p.dtype} only with k contiguous, as in the NT layout"
    if stores and p.d.tensor.shape[-1] * p.out_dtype.size % 16:
        return "TMA stores whole 16 bytes, and would write past a row's end"
    return misalignment(16, *p.dense_operands, *[p.d.tensor] * stores)


def _tensor_map(tensor: Tensor, box: tuple[int, int], offset: int) -> TensorMap:
    size = tensor.dtype.size
    batches, rows, columns = tensor.extents
    row_bytes = tensor.strides[1] * size
    strides = row_bytes, batch_stride(tensor) * size or row_bytes  # unused for a single batch
    return TensorMap(tensor.name, size, (columns, rows, batches), strides, box, offset)
