"""A product in float64, and how far each element of a correct kernel may be from it."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from ckprof.core.dtypes import Array, DType, U
from ckprof.core.fills import Fill
from ckprof.core.op import STANDARD, Chunk, Expected, Sample
from ckprof.ops.gelu import formula
from ckprof.ops.matmul.product import Product

UNFUSED = "unfused"  # the bound of a product that is rounded before its bias is added


def chunks(p: Product, sample: Sample) -> Iterator[Chunk]:
    def matrices(name: str, transposed: bool = False) -> Array:
        stored = sample.inputs[name]
        return _batched(stored.swapaxes(-1, -2) if transposed else stored, p.batches)

    a = matrices("a", not p.a.k_major)[:, :, : p.k]
    b = sample.inputs["b"].astype(np.float64)
    b = (b.swapaxes(-1, -2) if p.b.k_major else b)[..., : p.k, :]
    scaled_norms = _sum_factor(p, sample.fill) * abs(p.alpha) * _norms(b, "...kn,...kn->...n")
    b, scaled_norms = _batched(b, p.batches), _batched(scaled_norms[..., None, :], p.batches)
    c = matrices("c") if p.c else None
    bias = sample.inputs["bias"].astype(np.float64) if p.bias else None

    def chunk(batch: int, rows: slice) -> list[Expected]:
        # In place where it can be: these passes cost more than the product itself.
        left = a[batch, rows].astype(np.float64)
        x = left @ b[batch]
        if p.alpha != 1:
            x *= np.float32(p.alpha)
        error = np.abs(x)
        if c is not None:
            addend = c[batch, rows].astype(np.float64) * np.float32(p.beta)
            x += addend
            error += np.abs(addend)
        early_rounding = np.abs(x) if UNFUSED in sample.bounds else None
        if bias is not None:
            x += bias
            error += np.abs(bias)
        slope = formula.MOST_SLOPE if p.activation == "gelu" else 1.0
        error *= 4 * U * slope
        scratch = np.multiply(_norms(left, "mk,mk->m")[:, None] * slope, scaled_norms[batch])
        error += scratch
        if p.activation == "gelu":
            np.abs(x, out=scratch)
            scratch *= formula.error_share(p.fast_math)
            error += scratch
            formula.gelu_in_place(x, scratch)
        errors = {STANDARD: error}
        if early_rounding is not None:
            early_rounding *= p.d.dtype.roundoff * slope
            early_rounding += p.d.dtype.smallest_subnormal / 2 * slope
            errors[UNFUSED] = np.add(early_rounding, error, out=early_rounding)
        return [Expected("d", (batch * p.m + rows.start) * p.n, x, errors)]

    height = _chunk_rows(p)
    for batch in range(p.batches):
        for top in range(0, p.m, height):
            yield partial(chunk, batch, slice(top, top + height))


def _batched(matrices: Array, batches: int) -> Array:
    return np.broadcast_to(matrices, (batches, *matrices.shape[-2:]))


def _norms(matrices: Array, squares: str) -> Array:
    return np.asarray(np.sqrt(np.einsum(squares, matrices, matrices)))


def _chunk_rows(p: Product) -> int:
    """Enough rows to repay BLAS's packing of b, and few enough to share out and stay small."""
    width = max(p.n, p.k)
    return max(1, min(max(128, (1 << 18) // width), (1 << 22) // width, max(32, p.m // 16)))


def _sum_factor(p: Product, fill: Fill | None) -> float:
    """The error of a sum, as a share of the product of its row's and its column's norms."""
    dtype = p.a.tensor.dtype
    if fill is Fill.EXACT:
        return 0.0
    if dtype is DType.FP32 and fill and fill.is_random:
        # Ipsen and Zhou, SIAM J. Matrix Anal. Appl. 41(4), 2020, bound 5.7: fails once in 1e10.
        return math.sqrt(math.log(2 / 1e-10) * U * math.expm1(2 * p.k * math.log1p(U)) / 2)
    # Tensor cores truncate as they accumulate, and tf32 truncates its factors too.
    return (p.k + 32) * 2.0**-25 + (2.0**-9 if dtype is DType.TF32 else 0.0)
