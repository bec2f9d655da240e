"""The time of a product with a block for each tile. It ranks instances, and no more."""

from typing import NamedTuple

from ckprof.core.plan import ceil_div
from ckprof.core.target import Target
from ckprof.ops.matmul.product import Product

# Bytes a microsecond between the L2 and one multiprocessor: alone, and with all of them loading.
_L2_ALONE, _L2_SHARED = 70e3, 45e3
_STORE_RATE = 40e3
_START_US = 1.5  # from launch to the first operands


class Tiling(NamedTuple):
    rows: int
    columns: int

    def microseconds(self, p: Product, target: Target, tflops: float) -> float:
        """`tflops` is what the main loop reaches on the whole GPU."""
        blocks, slots = p.tiles(self.rows, self.columns), target.multiprocessors
        multiply = 2 * self.rows * self.columns * p.k * slots / tflops / 1e6
        loaded = (self.rows / (2 if p.a.sparse else 1) + self.columns) * p.k * p.dtype.size
        load = loaded / min(_L2_ALONE, _L2_SHARED * max(1, slots / max(blocks, 1)))
        store = self.rows * self.columns * p.out_dtype.size / _STORE_RATE
        busy = ceil_div(blocks, slots) * (max(multiply, load) + store)
        memory = target.copy_us(sum(each.tensor.nbytes for each in (p.a, p.b, p.d)))
        # Neither hides the other fully, and among instances bound by memory the lighter one wins.
        return _START_US + max(busy, memory) + min(busy, memory) / 4
