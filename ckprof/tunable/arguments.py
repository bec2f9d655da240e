"""What a user's kernel is called with: tensors and scalars."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np

from ckprof.core.dtypes import Array, DType
from ckprof.core.errors import UsageError
from ckprof.core.plan import Argument, Pointer
from ckprof.core.tensor import Role, Tensor
from ckprof.core.values import MAX_ELEMENTS, types

DTYPES = types(*(dtype for dtype in DType if dtype is not DType.TF32 and "complex" not in dtype))
_ROUNDED = (DType.FP16, DType.BF16, DType.FP32, DType.FP64)  # others are exact by default
_INTEGER_SPREAD = 16.0


@dataclass(frozen=True)
class In:
    """A contiguous tensor that the kernel reads. `adapt` turns the drawn values into fit ones."""

    role: ClassVar[Role] = Role.INPUT
    dtype: Any
    shape: int | Sequence[int]
    _: KW_ONLY
    adapt: Callable[[Array], Any] | None = None
    # Of an output alone: a share of its size, and steps of its type.
    tolerance: float | None = None
    ulps: int | None = None

    @property
    def has_own_bound(self) -> bool:
        return self.tolerance is not None or self.ulps is not None

    def tensor(self, name: str) -> Tensor:
        if self.has_own_bound and self.role is Role.INPUT:
            raise UsageError(f"{name} is an input, which takes no `tolerance` or `ulps`")
        check_tolerance(self.tolerance)
        if self.ulps is not None and not (isinstance(self.ulps, Integral) and self.ulps >= 0):
            raise UsageError(f"`ulps` of {name} is a whole number of steps, not {self.ulps!r}")
        try:
            named = isinstance(self.dtype, str)
            dtype = DTYPES.parse(self.dtype if named else np.dtype(self.dtype).name)
            shape = tuple(map(operator.index, np.atleast_1d(np.array(self.shape, object))))
        except (TypeError, UsageError) as error:
            raise UsageError(f"the tensor {name} takes a type and a shape: {error}") from None
        if min(shape, default=0) < 0 or math.prod(shape) > MAX_ELEMENTS:
            raise UsageError(f"the tensor {name} cannot have the shape {shape}")
        scale = _INTEGER_SPREAD if dtype.is_integer else 1.0
        exact = dtype not in _ROUNDED and not (self.tolerance or self.ulps)
        return Tensor(name, dtype, shape or (1,), self.role, scale=scale, exact=exact)


class Out(In):
    """A tensor that the kernel writes, all of it."""

    role = Role.OUTPUT


class InOut(In):
    """A tensor that the kernel updates in place."""

    role = Role.IN_PLACE


def check_tolerance(tolerance: Any) -> None:
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= float(tolerance) < 1):
        raise UsageError(f"`tolerance` is a share, from 0 to below 1, not {tolerance}")


def lowered(name: str, value: Any) -> Argument:
    if not (isinstance(name, str) and name.isidentifier()):
        raise UsageError(f"{name!r} cannot name an argument")
    if isinstance(value, In):
        return Pointer(name)
    if isinstance(value, np.integer | np.floating | np.bool_):
        return value
    if isinstance(value, bool):
        return np.bool_(value)
    if isinstance(value, float):
        return np.float32(value)
    if isinstance(value, int) and -(2**31) <= value < 2**31:
        return np.int32(value)
    raise UsageError(
        f"the argument {name} is {value!r}; give In, Out, InOut, a float, a 32-bit int, "
        "or a NumPy scalar such as numpy.int64(n)"
    )
