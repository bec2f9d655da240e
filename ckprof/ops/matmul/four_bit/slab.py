"""Says how large the slabs of `slab.cuh` are, and what a kernel has to know of them."""

from ckprof.core.plan import Argument, Pointer, ceil_div
from ckprof.core.symbols import int64
from ckprof.ops.matmul.four_bit.checkpoint import INT4PACK, MXFP4, Checkpoint

ROWS, DEPTH = 64, 128
SLABS = "repacked"  # the scratch tensor that holds them
LEAST_BYTES = ROWS * DEPTH // 2 + 2 * ROWS


def constants(weights: Checkpoint) -> dict[str, object]:
    return {
        "is_mxfp4": weights.packing == MXFP4,
        "group_size": weights.group_size or DEPTH,
        "has_zeros": weights.has_zeros or weights.packing == INT4PACK,
        "is_int4pack": weights.packing == INT4PACK,
    }


def nbytes(weights: Checkpoint) -> int:
    for_a_group = {MXFP4: 1, INT4PACK: 4}.get(weights.packing, 3 if weights.has_zeros else 2)
    return ROWS * (DEPTH // 2 + DEPTH // (weights.group_size or DEPTH) * for_a_group)


def count(weights: Checkpoint, stacked_rows: int) -> int:
    """Returns the number of one expert's slabs."""
    return ceil_div(stacked_rows, ROWS) * ceil_div(weights.k, DEPTH)


def argument(weights: Checkpoint, stacked_rows: int) -> Argument:
    """Returns the struct `Slabs` of `compressed.cuh`."""
    stride = count(weights, stacked_rows) if weights.experts else 0
    return Pointer(SLABS), int64(stride), ceil_div(stacked_rows, ROWS)
