"""Copies of dense operands in scratch, for those that TMA cannot read."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ckprof.core.plan import Kernel, Launch, Pointer, ceil_div, round_up, scratch_bytes
from ckprof.core.tensor import Tensor
from ckprof.ops.matmul.product import Matrix, batch_stride, misalignment

_SOURCE = Path(__file__).with_suffix(".cu")
_LINE = 128  # bytes
_THREADS, _BLOCK_ROWS, _BLOCK_BYTES = 256, 32, 4 * _LINE


class Readable(NamedTuple):
    matrix: Matrix
    launches: tuple[Launch, ...] = ()
    scratch: tuple[Tensor, ...] = ()


def readable(matrix: Matrix, *, k_major: bool) -> Readable:
    """`matrix` itself where it will do. Tensor cores turn only 16-bit operands."""
    tensor, size = matrix.tensor, matrix.tensor.dtype.size
    transpose = not k_major and size != 2
    if not transpose and not misalignment(16, tensor):
        return Readable(matrix)
    batches, rows, columns = tensor.extents
    if transpose:
        rows, columns = columns, rows
    row_bytes = round_up(columns * size, _LINE)
    blocks = ceil_div(rows, _BLOCK_ROWS) * ceil_div(row_bytes, _BLOCK_BYTES)
    name = f"packed_{tensor.name}"
    arguments = (
        *(Pointer(name), Pointer(tensor.name)),
        *(np.int64(tensor.strides[1]), np.int64(batch_stride(tensor))),
        *(rows, columns),
    )
    kernel = Kernel.of(_SOURCE, "repack", element=f"u{8 * size}", turn=transpose)
    copy = replace(
        tensor,
        name=name,
        shape=(*tensor.shape[:-2], rows, columns),
        row_stride=row_bytes // size,
        batch_stride=None,
    )
    launch = Launch(kernel, (batches * blocks,), (_THREADS,), arguments, pdl=True)
    scratch = scratch_bytes(name, batches * rows * row_bytes)
    return Readable(Matrix(copy, matrix.transposed != transpose), (launch,), (scratch,))
