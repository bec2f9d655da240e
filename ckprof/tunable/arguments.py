"""What a user's kernel is called with: tensors and scalars."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from ckprof.core.dtypes import Array, DType
from ckprof.core.errors import UsageError
from ckprof.core.plan import Argument, Pointer
from ckprof.core.tensor import Role, Tensor
from ckprof.core.values import MAX_ELEMENTS, types

DTYPES = types(*(dtype for dtype in DType if dtype is not DType.TF32 and "complex" not in dtype))
_ROUNDED = (DType.FP16, DType.BF16, DType.FP32, DType.FP64)  # other outputs must be exact
_INTEGER_SPREAD = 16.0


@dataclass(frozen=True)
class In:
    """A contiguous tensor that the kernel reads. `adapt` turns the drawn values into fit ones."""

    role: ClassVar[Role] = Role.INPUT
    dtype: Any
    shape: int | Sequence[int]
    _: KW_ONLY
    adapt: Callable[[Array], Any] | None = None

    def tensor(self, name: str) -> Tensor:
        try:
            named = isinstance(self.dtype, str)
            dtype = DTYPES.parse(self.dtype if named else np.dtype(self.dtype).name)
            shape = tuple(map(operator.index, np.atleast_1d(np.array(self.shape, object))))
        except (TypeError, UsageError) as error:
            raise UsageError(f"the tensor {name} takes a type and a shape: {error}") from None
        if min(shape, default=0) < 0 or math.prod(shape) > MAX_ELEMENTS:
            raise UsageError(f"the tensor {name} cannot have the shape {shape}")
        scale = _INTEGER_SPREAD if dtype.is_integer else 1.0
        return Tensor(
            name, dtype, shape or (1,), self.role, scale=scale, exact=dtype not in _ROUNDED
        )


class Out(In):
    """A tensor that the kernel writes, all of it."""

    role = Role.OUTPUT


class InOut(In):
    """A tensor that the kernel updates in place."""

    role = Role.IN_PLACE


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


# Its names are unlikely ones, as the user's macros are in force.
_SIGNATURE = """#line 1 "arguments"
template <class ckprof_t> constexpr int ckprof_kind = sizeof(ckprof_t);
template <class ckprof_t> constexpr int ckprof_kind<ckprof_t*> = 0;
template <> constexpr int ckprof_kind<float> = -4;
template <> constexpr int ckprof_kind<double> = -8;
template <class> struct ckprof_signature;
template <class... ckprof_t> struct ckprof_signature<void (*)(ckprof_t...)> {
  static constexpr int ckprof_count = sizeof...(ckprof_t);
  static constexpr int ckprof_kinds[] = {ckprof_kind<ckprof_t>..., 0};
};
"""


def signature_check(entry: str, arguments: Mapping[str, Argument]) -> str:
    """C++ that refuses arguments which the kernel would read as something else."""
    of, count = f"ckprof_signature<decltype(&{entry})>", len(arguments)
    checks = [(f"{of}::ckprof_count == {count}", f"the kernel does not take {count} arguments")]
    for place, (name, value) in enumerate(arguments.items()):
        kind, what = 0, "a tensor"
        if isinstance(value, np.generic):
            kind = -value.itemsize if value.dtype in ("f4", "f8") else value.itemsize
            what = f"{value.dtype}: a NumPy scalar, such as numpy.int64({name}), sets its type"
        condition = f"{of}::ckprof_count != {count} || {of}::ckprof_kinds[{place}] == {kind}"
        checks.append((condition, f"parameter {place + 1} does not fit {name}, which is {what}"))
    asserts = (f'static_assert({condition}, "{message}");\n' for condition, message in checks)
    return _SIGNATURE + "".join(asserts)
