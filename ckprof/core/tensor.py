"""Describes a tensor's role in a problem, and its layout in memory."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from types import SimpleNamespace
from typing import Any, NamedTuple

from ckprof.core.dtypes import DType

UNWRITTEN_BYTE = 0xFF  # all through a float of any type, it is NaN


class Role(Enum):
    INPUT = auto()
    OUTPUT = auto()
    IN_PLACE = auto()
    SCRATCH = auto()
    STATE = auto()  # updated in place but never compared, as a lock is


class Content(Enum):
    """Says what an input stands for, which decides how each fill treats it."""

    DATA = auto()  # a, x
    WEIGHTS = auto()  # b
    ADDEND = auto()  # c, residual
    PARAMETERS = auto()  # bias, gate, alphas, gamma, beta
    BITS = auto()  # only ever moved


class View(NamedTuple):
    """Describes a tensor as the caller's array has it."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements


@dataclass(frozen=True)
class Tensor:
    """It is row-major. Its last two axes are rows and columns, and any before them are batches."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    role: Role = Role.INPUT
    content: Content = Content.DATA
    scale: float = 1.0  # the deviation under the normal fill
    within: tuple[float, float] | None = None  # the range that every draw of it keeps to
    row_stride: int | None = None  # in elements; None is tight
    batch_stride: int | None = None
    offset: int = 0  # elements between an aligned address and the first
    exact: bool = False  # an output that is compared bit for bit
    two_valued: bool = False  # an output with a step, near which either side is right
    trivial: bool = False  # an output that may be zero, or equal an input, by its definition
    partial: bool = False  # an output of which some elements may stay as UNWRITTEN_BYTE
    seen_as: View | None = None  # where its axes are in another order, or its pairs complex

    @property
    def view(self) -> View:
        batch, row, _ = self.strides
        rank = len(self.shape)
        batches = (batch * math.prod(self.shape[i + 1 : -2]) for i in range(rank - 2))
        return self.seen_as or View(self.dtype, self.shape, (*batches, row, 1)[-rank:])

    @property
    def is_read(self) -> bool:
        return self.role in (Role.INPUT, Role.IN_PLACE, Role.STATE)

    @property
    def is_updated(self) -> bool:
        return self.role in (Role.IN_PLACE, Role.STATE)

    @property
    def is_written(self) -> bool:
        return self.role in (Role.OUTPUT, Role.IN_PLACE)

    @property
    def transfers(self) -> int:
        """Returns how often a launch moves it through memory."""
        return {Role.IN_PLACE: 2, Role.SCRATCH: 0}.get(self.role, 1)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.count)

    @property
    def extents(self) -> tuple[int, int, int]:
        """Returns the numbers of batches, rows and columns."""
        *batches, rows, columns = (1, 1, *self.shape)
        return math.prod(batches), rows, columns

    @property
    def strides(self) -> tuple[int, int, int]:
        """Returns the strides of batches, rows and columns, in elements."""
        _, rows, columns = self.extents
        row_stride = self.row_stride or columns
        return self.batch_stride or rows * row_stride, row_stride, 1

    @property
    def span(self) -> int:
        """Returns the number of elements from the first to the last, padding included."""
        steps = zip(self.extents, self.strides, strict=True)
        return 1 + sum((extent - 1) * stride for extent, stride in steps) if self.count else 0

    @property
    def span_bytes(self) -> int:
        return self.dtype.nbytes(self.span)

    def in_torch(self, torch: Any, address: int) -> Any:
        """Returns a PyTorch tensor over the device memory at that address."""
        interface = {"shape": (self.span_bytes,), "typestr": "|u1", "data": (address, False)}
        array = SimpleNamespace(__cuda_array_interface__=interface | {"version": 2})
        dtype, shape, strides = self.view
        memory = torch.as_tensor(array).view(getattr(torch, dtype.numpy_name))
        return memory.as_strided(shape, strides)
