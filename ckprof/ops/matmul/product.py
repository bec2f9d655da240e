"""The one description that every product lowers to. `product.cuh` is its twin on the device."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from ckprof.core.plan import Argument, Kernel, Pointer, ceil_div
from ckprof.core.tensor import Tensor

ACTIVATIONS = ("none", "gelu")  # in the order of the device's enum

_BAND_COLUMNS = 3072  # wide enough that a transformer's weights are one band


@dataclass(frozen=True)
class Operand:
    tensor: Tensor
    k_major: bool  # k is its contiguous axis


@dataclass(frozen=True, kw_only=True)
class Product:
    m: int
    n: int
    k: int
    batches: int
    a: Operand
    b: Operand
    c: Tensor | None
    d: Tensor
    bias: Tensor | None
    alpha: float
    beta: float
    activation: str
    fast_math: bool

    @property
    def epilogue(self) -> str:
        if self.c is None and self.activation == "gelu":
            return "BIAS_GELU"
        return "GENERAL" if self.c or self.bias or self.activation != "none" else "PLAIN"

    def kernel(self, source: Path, entry: str, **constants: object) -> Kernel:
        return Kernel.of(
            source,
            entry,
            input=self.a.tensor.dtype.cuda,
            output=self.d.dtype.cuda,
            a_k_major=self.a.k_major,
            b_k_major=self.b.k_major,
            epilogue=self.epilogue,
            fast_math=self.fast_math,
            **constants,
        )

    @cached_property
    def argument(self) -> Argument:
        return (
            *map(_matrix, (self.a.tensor, self.b.tensor, self.c, self.d)),
            Pointer(self.bias.name if self.bias else None),
            *(self.m, self.n, self.k, self.batches),
            *(float(self.alpha), float(self.beta), ACTIVATIONS.index(self.activation)),
        )

    def tiles(self, rows: int, columns: int) -> int:
        return ceil_div(self.m, rows) * ceil_div(self.n, columns) * self.batches

    def band(self, columns: int) -> int:
        """The tile columns in each band of `TileOrder`, with the bands about equally wide."""
        return ceil_div(ceil_div(self.n, columns), ceil_div(self.n, _BAND_COLUMNS))


def batch_stride(tensor: Tensor) -> int:
    """In elements; 0 where one matrix serves every batch."""
    return tensor.strides[0] if len(tensor.shape) == 3 else 0


def misalignment(needed: int, *tensors: Tensor) -> str | None:
    """Why some row of `tensors` does not start on a multiple of `needed` bytes."""
    for tensor in tensors:
        step = math.gcd(tensor.strides[1], batch_stride(tensor)) * tensor.dtype.size
        if step % needed:
            return f"rows of {tensor.name} do not start on multiples of {needed} bytes"
    return None


def _matrix(tensor: Tensor | None) -> Argument:
    if tensor is None:
        return Pointer(None), np.int64(0), np.int64(0)
    return Pointer(tensor.name), np.int64(tensor.strides[1]), np.int64(batch_stride(tensor))
