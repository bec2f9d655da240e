"""What an instance of `wgmma.cu` supports, and how it is launched."""

from dataclasses import dataclass, replace
from pathlib import Path

from ckprof.core.dtypes import DType
from ckprof.core.instance import Instance
from ckprof.core.plan import Launch, Plan, TensorMap, ceil_div, round_up
from ckprof.core.target import Target
from ckprof.core.tensor import Tensor
from ckprof.ops.matmul.model import Tiling, tensor_core_tflops
from ckprof.ops.matmul.problems.dense import Gemm
from ckprof.ops.matmul.product import Product, batch_stride, misalignment, slab_bytes
from ckprof.ops.matmul.wgmma import two_pass
from ckprof.ops.matmul.wgmma.repack import readable

_SOURCE = Path(__file__).with_name("wgmma.cu")
_LINE = 128  # bytes in a row of shared memory
_WARPS = 8  # that multiply
_MAX_ACCUMULATORS = 192  # registers a thread, which leaves 48 for the epilogue
_SHARE_OF_PEAK = 0.75  # under the power limit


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
        if self.two_pass:
            sharing = "2pass"
        elif self.split_k > 1:
            sharing = f"k{self.split_k}"
        else:
            sharing = f"c{self.cluster_m}x{self.cluster_n}"
        words = ["wgmma", f"{self.tile_m}x{self.tile_n}", schedule, sharing, f"s{self.stages}"]
        words += [trait for trait in ("flip", "repack") if getattr(self, trait)]
        return "_".join(words)

    @property
    def _accumulators(self) -> int:
        """Registers a thread."""
        return self.tile_m * self.tile_n // (128 if self.schedule == "pingpong" else 256)

    @property
    def _sharers(self) -> int:
        """The blocks that fetch one operand together."""
        return self.cluster_m * self.cluster_n

    def _tiling(self, p: Product, target: Target) -> Tiling:
        whole = Tiling(self.tile_m, self.tile_n, self.cluster_m, self.cluster_n)
        if not self.two_pass:
            return replace(whole, parts=self.split_k)
        parts = min(target.multiprocessors // max(1, whole.blocks(p)), ceil_div(_steps(p), 2))
        return replace(whole, parts=max(1, parts))

    @property
    def is_legal(self) -> bool:
        sharings = self.cluster_m > 1, self.cluster_n > 1, self.split_k > 1, self.two_pass
        return (
            self.tile_m % (64 if self.schedule == "pingpong" else 128) == 0
            and self._accumulators <= _MAX_ACCUMULATORS
            and sum(sharings) <= 1
            and not (self.two_pass and self.flip)
        )

    def unsupported(self, problem: Gemm, target: Target) -> str | None:
        p = self._product(problem)
        if not target.wgmma:
            return "wgmma needs sm_90a"
        if p.dtype is DType.FP32:
            return "tensor cores would round fp32; --dtype tf32 allows that"
        if p.dtype.is_fp8 and (
            self.schedule == "pingpong" or self._accumulators + self.tile_n // 2 > _MAX_ACCUMULATORS
        ):
            return "fp8 needs room for partial sums, and a second warpgroup to hide their addition"
        if p.k == 0:
            return "there is no product to sum"
        if self.tile_n % 64 and not p.b.transposed:
            return "a tile of this width needs k contiguous in the operand along its width"
        if _steps(p) < self.split_k:
            return "k is too short to split so many ways"
        if self.two_pass and not two_pass.can_count(p):
            return "d is too large for the second pass"
        return None if self.repack else _beyond_tma(p, stores=not self.two_pass)

    def estimate(self, problem: Gemm, target: Target) -> float:
        p = self._product(problem)
        tiling = self._tiling(p, target)
        # A narrow wgmma waits for its a from shared memory.
        tflops = _SHARE_OF_PEAK * tensor_core_tflops(p, target) * min(1, self.tile_n / 128) ** 0.5
        time = tiling.microseconds(p, target, tflops, hides_epilogue=self.schedule == "pingpong")
        if self.two_pass:
            time += target.copy_us(4 * tiling.parts * p.d.tensor.count)
        if self.repack:
            time += sum(target.copy_us(2 * each.tensor.nbytes) for each in (p.a, p.b, p.d))
        return time

    def _product(self, problem: Gemm) -> Product:
        return problem.product.flipped() if self.flip else problem.product

    def plan(self, problem: Gemm, target: Target) -> Plan:
        p = self._product(problem)
        tiling = self._tiling(p, target)
        if p.a.sparse:
            return p.plan(self._launch(p, target, tiling))
        a = readable(p.a, k_major=not p.a.transposed)
        b = readable(p.b, k_major=p.b.transposed)
        copies, scratch = (*a.launches, *b.launches), (*a.scratch, *b.scratch)
        if not self.two_pass:
            launch = self._launch(replace(p, a=a.matrix, b=b.matrix), target, tiling)
            return Plan((*copies, launch), scratch=scratch)
        raw, second = two_pass.passes(p, tiling.parts)
        first = self._launch(replace(raw, a=a.matrix, b=b.matrix), target, tiling)
        return Plan((*copies, first, second), scratch=(*scratch, raw.d.tensor))

    def _launch(self, p: Product, target: Target, tiling: Tiling) -> Launch:
        a_row_bytes = slab_bytes(p.dtype) // 64 if p.a.sparse else _LINE
        stage_bytes = round_up(self.tile_m * a_row_bytes, 1024) + self.tile_n * _LINE
        pipeline_bytes = self.stages * (stage_bytes + 16) + 8  # with the mbarriers
        # Each warp stores 16 rows at a time, through as many as two buffers.
        room = (target.shared_bytes - pipeline_bytes) // (_WARPS * 16 * p.out_dtype.size)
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
            split_k=2 if self.two_pass else self.split_k > 1,
            piece=piece,
            store_buffers=buffers,
            warps_store=warps_store,
        )
        depth = _LINE // p.dtype.size
        a_box = depth, (depth if p.a.transposed else self.tile_m) // self.cluster_n
        b_box = depth, (self.tile_n if p.b.transposed else depth) // self.cluster_m
        d_box = (16, piece) if p.d.transposed else (piece, 16)
        a = p.compressed if p.a.sparse else _tensor_map(p.a.tensor, a_box)
        b = _tensor_map(p.b.tensor, b_box)
        d = b if warps_store else _tensor_map(p.d.tensor, d_box)  # then any map will do

        cluster, blocks = self._sharers * self.split_k, tiling.blocks(p)
        if self.split_k == 1 and not self.two_pass:
            blocks = min(blocks, max(1, target.persistent_blocks // cluster) * cluster)
        arguments = a, b, d, p.argument, p.band(self.tile_n * self.cluster_n), tiling.parts
        return Launch(kernel, (blocks,), (384,), arguments, shared_bytes, cluster, pdl=True)


def _steps(p: Product) -> int:
    return ceil_div(p.k * p.dtype.size, _LINE)


def _beyond_tma(p: Product, *, stores: bool) -> str | None:
    if p.dtype.size != 2 and not (p.constants["a_k_major"] and p.constants["b_k_major"]):
        return f"wgmma takes dense {p.dtype} only with k contiguous, as in the NT layout"
    if stores and p.d.tensor.shape[-1] * p.out_dtype.size % 16:
        return "TMA stores whole 16 bytes, and would write past a row's end"
    outputs = [p.d.tensor] if stores else []
    return misalignment(16, *p.dense_operands, *outputs)


def _tensor_map(tensor: Tensor, box: tuple[int, int]) -> TensorMap:
    size = tensor.dtype.size
    batches, rows, columns = tensor.extents
    row_bytes = tensor.strides[1] * size
    strides = row_bytes, batch_stride(tensor) * size or row_bytes  # unused for a single batch
    return TensorMap(tensor.name, size, (columns, rows, batches), strides, box)
