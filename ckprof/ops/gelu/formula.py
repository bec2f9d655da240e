"""GELU on the host, and the error that a kernel's tanh may add."""

import numpy as np

from ckprof.core.dtypes import Array

MOST_SLOPE = 1.13

_LINEAR, _CUBIC = 0.7978845608, 0.7978845608 * 0.044715
_LIMIT = 10.0  # past this, GELU is 0 or x


def error_share(fast_math: bool) -> float:
    """Of |x|: half the error of the tanh."""
    return 2.0**-12 if fast_math else 2.0**-22


def gelu_in_place(x: Array, scratch: Array) -> None:
    np.maximum(x, -_LIMIT, out=x)
    np.multiply(x, x, out=scratch)
    scratch *= _CUBIC
    scratch += _LINEAR
    scratch *= x
    np.tanh(scratch, out=scratch)
    scratch += 1
    x *= scratch
    x *= 0.5


def slope(x: Array, fast_math: bool) -> tuple[Array, Array]:
    """The derivative, and its error."""
    x = np.clip(x, -_LIMIT, _LIMIT)
    square = x * x
    tanh = np.tanh(x * (_LINEAR + _CUBIC * square))
    values = 0.5 * (1 + tanh + x * (1 - tanh * tanh) * (_LINEAR + 3 * _CUBIC * square))
    return values, 2 * error_share(fast_math) * (0.5 + 0.8 * np.abs(x) * (1 + 0.135 * square))
