"""Estimates the time of a GEMM with one block for each tile. That serves only to rank instances."""

from dataclasses import replace
from typing import NamedTuple

from ckprof.core.plan import ceil_div
from ckprof.core.symbols import smaller
from ckprof.core.target import Target
from ckprof.ops.matmul.description import Matmul

# Bytes a microsecond between the L2 and one SM: alone, and with all of them loading.
_L2_ALONE, _L2_SHARED = 70e3, 45e3
_STORE_RATE = 40e3
_START_US = 1.5  # from launch to the first operands


def as_plain(p: Matmul, rows: int) -> Matmul:
    """Returns a GEMM with about the same tiles, but with one b and no groups.

    `rows` is a tile's extent along the groups.
    """
    if p.weights == 2:
        p = replace(p, n=2 * p.n, up=None)
    if not p.groups:
        return p
    down = sum(ceil_div(size, rows) for size in p.groups.sizes) or 1
    if p.has_column_groups:
        return replace(p, n=smaller(rows, ceil_div(p.n, down)), batches=down, groups=None)
    return replace(p, m=smaller(rows, ceil_div(p.m, down)), batches=down, groups=None)


def operand_bytes(p: Matmul) -> int:
    """Returns the bytes of a and b that are read, which leaves out the weights of empty groups."""
    activations, each = (p.b, p.a) if p.a.checkpoint or p.stacked == 2 else (p.a, p.b)
    weights = each.nbytes * (2 if p.up else 1)
    if p.groups:
        weights = weights // len(p.groups.sizes) * sum(size > 0 for size in p.groups.sizes)
    return activations.nbytes + weights


class Tiling(NamedTuple):
    rows: int
    columns: int

    def microseconds(self, p: Matmul, target: Target, tflops: float) -> float:
        """Returns the time, where `tflops` is what the main loop reaches on the whole GPU."""
        memory, p = target.copy_us(operand_bytes(p) + p.d.tensor.nbytes), as_plain(p, self.rows)
        blocks, slots = p.tiles(self.rows, self.columns), target.multiprocessors
        multiply = 2 * self.rows * self.columns * p.k * slots / tflops / 1e6
        loaded = (self.rows / (2 if p.a.sparse else 1) + self.columns) * p.dtype.nbytes(p.k)
        load = loaded / min(_L2_ALONE, _L2_SHARED * max(1, slots / max(blocks, 1)))
        store = p.out_dtype.nbytes(self.rows * self.columns) / _STORE_RATE
        busy = ceil_div(blocks, slots) * (max(multiply, load) + store)
        # Neither hides the other fully, and among instances bound by memory the lighter one wins.
        return _START_US + max(busy, memory) + min(busy, memory) / 4
