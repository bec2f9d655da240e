"""Copies of dense operands in the workspace, for those that TMA cannot read."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ckprof.core.plan import WORKSPACE, Kernel, Launch, Pointer, ceil_div, round_up
from ckprof.ops.matmul.product import Matrix, batch_stride, misalignment

_SOURCE = Path(__file__).with_suffix(".cu")
_LINE = 128  # bytes
_THREADS, _BLOCK_ROWS, _BLOCK_BYTES = 256, 32, 4 * _LINE


class Readable(NamedTuple):
    matrix: Matrix
    launches: tuple[Launch, ...] = ()
    start: int = 0  # of the copy, in bytes of the workspace
    end: int = 0


def readable(matrix: Matrix, *, k_major: bool, start: int) -> Readable:
    """`matrix` itself where it will do. Tensor cores turn only 16-bit operands."""
    tensor, size = matrix.tensor, matrix.tensor.dtype.size
    transpose = not k_major and size != 2
    if not transpose and not misalignment(16, tensor):
        return Readable(matrix, end=start)
    batches, rows, columns = tensor.extents
    if transpose:
        rows, columns = columns, rows
    row_bytes = round_up(columns * size, _LINE)
    blocks = ceil_div(rows, _BLOCK_ROWS) * ceil_div(row_bytes, _BLOCK_BYTES)
    arguments = (
        *(Pointer(WORKSPACE, start), Pointer(tensor.name)),
        *(np.int64(tensor.strides[1]), np.int64(batch_stride(tensor))),
        *(rows, columns),
    )
    kernel = Kernel.of(_SOURCE, "repack", element=f"u{8 * size}", turn=transpose)
    copy = replace(
        tensor,
        name=WORKSPACE,
        shape=(*tensor.shape[:-2], rows, columns),
        row_stride=row_bytes // size,
        batch_stride=None,
    )
    launch = Launch(kernel, (batches * blocks,), (_THREADS,), arguments, pdl=True)
    end = start + batches * rows * row_bytes
    return Readable(Matrix(copy, matrix.transposed != transpose), (launch,), start, end)
