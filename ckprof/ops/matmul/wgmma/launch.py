"""Makes the launch of `wgmma.cu` for a GEMM whose operands TMA can read."""

from dataclasses import replace
from pathlib import Path
from typing import cast

from ckprof.core.plan import Argument, KernelLaunch, TensorMap
from ckprof.core.target import Target
from ckprof.core.tensor import Tensor
from ckprof.ops.matmul.description import Matmul, batch_stride
from ckprof.ops.matmul.model import as_plain
from ckprof.ops.matmul.wgmma import schedulers
from ckprof.ops.matmul.wgmma.config import LINE, STORE_ROWS, Config, steps_of

_SOURCE = Path(__file__).with_name("wgmma.cu")
_FEW_ACCUMULATORS = 96  # with so many, a thread's own 168 registers will do
_UNPACKED_REGISTERS = 32  # that 4-bit weights take of those
_HEAVY_EPILOGUES = "RESIDUAL", "GENERAL"
_LONG_SUM = 96  # steps, beside which a block's start costs little


def schedule_of(c: Config, p: Matmul, target: Target) -> schedulers.Schedule:
    tiles, steps, slots = c.tiles(p), steps_of(p), target.persistent_clusters(c.multicast_blocks)
    slots *= 1 if target.emulated else c.resident
    if p.groups and c.split_k == 1:
        # Persistent blocks drift apart over a long k, and then no longer share b in the L2.
        is_long = steps >= _LONG_SUM and not c.is_pingpong
        return schedulers.over_groups(tiles, steps, tiles if is_long else slots, _order(c, p))
    if c.two_pass:
        return schedulers.first_pass(tiles, steps, c.first_pass_parts(p, target))
    if c.split_k > 1:
        return schedulers.cluster_split(tiles, steps, c.split_k)
    if not c.stream_k:
        return schedulers.persistent(tiles, steps, slots)
    split = c.split(p, slots, free_handover=target.emulated)  # so that a short k have helpers
    accumulator_bytes = 4 * c.tile_m * c.tile_n * c.multicast_blocks
    return schedulers.stream_k(split, steps, slots, c.warps * c.multicast_blocks, accumulator_bytes)


def launch(c: Config, p: Matmul, target: Target, schedule: schedulers.Schedule) -> KernelLaunch:
    room = c.store_room(p, target)
    width = c.tile_n // p.weights
    widest = min(width, room, p.out_dtype.count_in(LINE))
    piece = next((columns for columns in (64, 32) if columns <= widest), 16)
    buffers = 2 if room >= 2 * piece else 1
    shared_bytes = c.pipeline_bytes(p) + p.out_dtype.nbytes(STORE_ROWS * buffers * piece)
    warps_store = c.repack and not c.two_pass
    few = _FEW_ACCUMULATORS - (_UNPACKED_REGISTERS if p.a.checkpoint else 0)
    is_light = c.accumulators <= few and not p.dtype.is_fp8 and p.epilogue not in _HEAVY_EPILOGUES
    threads = 288 if is_light or c.resident > 1 else 384
    kernel = p.kernel(
        _SOURCE,
        "gemm_wgmma",
        **{k: getattr(c, k) for k in ("tile_m", "tile_n", "cluster_m", "cluster_n", "stages")},
        pingpong=c.is_pingpong,
        resident=c.resident,
        scheduler=schedule.scheduler,
        threads=threads,
        piece=piece,
        store_buffers=buffers,
        warps_store=warps_store,
    )
    weights = (each for each in (p.b, p.up)[: p.weights] if each)
    b = [x for w in weights for x in _operand_maps(w.tensor, w.transposed, width, c.cluster_m)]
    a: tuple[Argument, Argument]
    if p.slabs:
        a = p.slabs, b[0]  # where a map is not used, any will do
    else:
        a = _operand_maps(p.a.tensor, not p.a.transposed, c.tile_m, c.cluster_n)
    d_box = (16, piece) if p.d.transposed else (piece, 16)
    d = b[0] if warps_store else _tensor_map(p.d.tensor, d_box)
    whole = cast(TensorMap, a[0]) if p.a.parts else b[0]
    later = (whole._replace(tensor=str(x.tensor), offset=x.offset) for x, _ in p.later_parts)
    arguments = *a, *b, *later, d, p.argument, _order(c, p), schedule.parameters
    grid = (schedule.clusters * c.cluster,)
    extent = c.tile_n * c.cluster_n if p.has_column_groups else c.tile_m * c.cluster_m
    tiles = c.tiles(as_plain(p, extent)) * c.cluster * c.first_pass_parts(p, target)
    launch = KernelLaunch(kernel, grid, (threads,), arguments, shared_bytes, c.cluster, pdl=True)
    return replace(launch, tiles=tiles, shares_last_wave=c.stream_k)


def _order(c: Config, p: Matmul) -> Argument:
    return p.tile_order(c.tile_m * c.cluster_m, c.tile_n * c.cluster_n, patches=c.cluster == 1)


def _operand_maps(
    tensor: Tensor, k_major: bool, extent: int, multicast_blocks: int
) -> tuple[TensorMap, TensorMap]:
    """Returns the tensor maps `whole` and `edge` of `TmaTile` in `tma_tile.cuh`."""
    depth = tensor.dtype.count_in(LINE)
    share = (extent if k_major else depth) // multicast_blocks
    whole = _tensor_map(tensor, (depth, share))
    in_last_box = (tensor.extents[1] - 1) % share + 1 if k_major else share
    return whole, whole._replace(box=(depth, in_last_box))


def _tensor_map(tensor: Tensor, box: tuple[int, int]) -> TensorMap:
    nbytes = tensor.dtype.nbytes
    batches, rows, columns = tensor.extents
    row_bytes = nbytes(tensor.strides[1])
    strides = row_bytes, nbytes(batch_stride(tensor)) or row_bytes  # unused for a single batch
    return TensorMap(tensor.name, nbytes(1), (columns, rows, batches), strides, box)
