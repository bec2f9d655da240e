"""A product's time from its waves of tiles and its traffic. It ranks instances, and no more."""

from dataclasses import dataclass

from ckprof.core.plan import ceil_div
from ckprof.core.target import Target
from ckprof.ops.matmul.product import Product

# Bytes a microsecond between the L2 and one multiprocessor: alone, and with all of them loading.
_L2_ALONE, _L2_SHARED = 70e3, 45e3
_STORE_RATE = 40e3
_START_US = 1.5  # from launch to the first operands


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    cluster_m: int = 1  # blocks along m, which share their b
    cluster_n: int = 1
    parts: int = 1  # of k

    def blocks(self, p: Product) -> int:
        """With those that only fill up a cluster."""
        clusters = p.tiles(self.rows * self.cluster_m, self.columns * self.cluster_n)
        return clusters * self.cluster_m * self.cluster_n * self.parts

    def microseconds(
        self, p: Product, target: Target, tflops: float, *, hides_epilogue: bool = False
    ) -> float:
        """`tflops` is what the main loop reaches on the whole GPU."""
        blocks, slots = self.blocks(p), target.multiprocessors
        if self.cluster_m * self.cluster_n > 2:
            slots = max(1, slots * 10 // 11)  # a GPC's last few multiprocessors stay idle
        depth = ceil_div(p.k, self.parts)
        multiply = 2 * self.rows * self.columns * depth * target.multiprocessors / tflops / 1e6
        rows = self.rows / 2 if p.a.sparse else self.rows
        loaded = (rows / self.cluster_n + self.columns / self.cluster_m) * depth * p.dtype.size
        load = loaded / min(_L2_ALONE, _L2_SHARED * max(1, slots / max(blocks, 1)))
        store = self.rows * self.columns * p.out_dtype.size / _STORE_RATE
        waves = ceil_div(blocks, slots)
        busy = waves * max(multiply, load) + (store if hides_epilogue else waves * store)
        memory = target.copy_us(sum(each.tensor.nbytes for each in (p.a, p.b, p.d)))
        # Neither hides the other fully, and among instances bound by memory the lighter one wins.
        return _START_US + max(busy, memory) + min(busy, memory) / 4


def tensor_core_tflops(p: Product, target: Target) -> float:
    return target.peak_tflops * 2 / p.dtype.size * (2 if p.a.sparse else 1)
