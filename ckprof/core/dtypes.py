"""Element types, their spellings and their rounding."""

from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

U = 2.0**-24  # the roundoff of fp32, in which every kernel computes


class DType(StrEnum):
    FP16 = "fp16"
    BF16 = "bf16"
    FP32 = "fp32"
    TF32 = "tf32"  # stored as fp32; tensor cores drop 13 of its bits
    BYTE = "byte"

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.BF16:
            import ml_dtypes  # noqa: F401  # registers the type's name; takes up to a second

        return np.dtype(_FORMATS[self].numpy)

    @cached_property
    def cuda(self) -> str:
        """The type's name in `base.cuh`."""
        return _FORMATS[self].cuda

    @cached_property
    def size(self) -> int:
        return _FORMATS[self].size

    @property
    def spellings(self) -> list[str]:
        return [self.value, *_FORMATS[self].aliases.split()]

    @property
    def roundoff(self) -> float:
        return 2.0 ** -_FORMATS[self].precision

    @property
    def largest(self) -> float:
        return (1 - self.roundoff) * 2.0 ** (_FORMATS[self].max_exponent + 1)

    @property
    def smallest_subnormal(self) -> float:
        return self.roundoff * 2.0 ** (2 - _FORMATS[self].max_exponent)


class _Format(NamedTuple):
    numpy: str
    cuda: str
    size: int
    aliases: str
    precision: int = 0
    max_exponent: int = 0


_FORMATS = {
    DType.FP16: _Format("float16", "f16", 2, "f16 half float16 f16_r", 11, 15),
    DType.BF16: _Format("bfloat16", "bf16", 2, "bfloat16 bf16_r", 8, 127),
    DType.FP32: _Format("float32", "float", 4, "f32 float single float32 f32_r", 24, 127),
    DType.TF32: _Format("float32", "tf32", 4, "tfloat32 tensorfloat32 xf32", 24, 127),
    DType.BYTE: _Format("uint8", "u8", 1, "u8 uint8"),
}
