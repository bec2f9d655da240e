"""Computes the activations on the host. `epilogue.cuh` has the same ones for the device."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ckprof.core.dtypes import Array, U
from ckprof.ops.gelu import formula


class Traits(NamedTuple):
    flops: int  # for each output
    defaults: tuple[float, ...] = ()  # of the arguments that it takes


ACTIVATIONS = {  # in the order of the device's enum
    "none": Traits(0),
    "gelu": Traits(9, (1.0,)),
    "relu": Traits(1),
    "abs": Traits(1),
    "sigmoid": Traits(3),
    "leakyrelu": Traits(2, (0.01,)),
    "clippedrelu": Traits(2, (0.0, math.inf)),
    "tanh": Traits(3, (1.0, 1.0)),
    "silu": Traits(4),
    "gelu-erf": Traits(9),
    "gelu-quick": Traits(5),
}
# Each of these has an epilogue of its own, with no branch.
SMOOTH = ("gelu", "gelu-erf", "silu", "gelu-quick")
QUICK_GELU = 1.702  # the factor of x in its sigmoid
QUICK_ROUNDING = 4 * U * formula.MOST_SLOPE  # what that factor adds to the error, as a share of x


@dataclass(frozen=True)
class Activation:
    name: str = "none"
    arg1: float = 1.0
    arg2: float = 1.0
    fast_math: bool = False

    @property
    def flops(self) -> int:
        return ACTIVATIONS[self.name].flops + (1 if self.name == "gelu" and self.arg1 != 1 else 0)

    @property
    def slope(self) -> float:
        """Returns its largest slope, away from any step."""
        return {
            "gelu": formula.MOST_SLOPE * abs(self.arg1),
            "gelu-erf": formula.MOST_SLOPE,
            "silu": formula.MOST_SLOPE,
            "gelu-quick": formula.MOST_SLOPE,
            "sigmoid": 0.25,
            "leakyrelu": max(1.0, abs(self.arg1)),
            "tanh": abs(self.arg1 * self.arg2),
        }.get(self.name, 1.0)

    @property
    def has_step(self) -> bool:
        return self.name == "clippedrelu" and min(self.arg1, self.arg2) != min(0, self.arg2)

    @property
    def is_zero(self) -> bool:
        """Says whether it gives zero for every input."""
        return not self.slope or (self.name == "clippedrelu" and self.arg2 == 0 <= self.arg1)

    @property
    def lifts_zero(self) -> bool:
        return self.name == "sigmoid" or (self.name == "clippedrelu" and self.arg2 < 0)

    def other_side(self, x: Array, error: Array) -> Array:
        """Returns `clippedrelu` on the other side of its step, wherever `error` can reach that."""
        missed = np.abs(x - self.arg1) <= error
        return np.asarray(np.minimum(np.where((x > self.arg1) ^ missed, x, 0), self.arg2))

    def apply(self, x: Array, error: Array) -> Array:
        """Adds its own error to `error`, and may overwrite x."""
        share = formula.error_share(self.fast_math)
        match self.name:
            case "gelu":
                scratch = np.abs(x)
                scratch *= share if self.arg1 == 1 else (share + 2 * U) * abs(self.arg1)
                error += scratch
                formula.gelu_in_place(x, scratch)
                return x if self.arg1 == 1 else x * self.arg1
            case "gelu-erf" | "silu":
                function = formula.silu if self.name == "silu" else formula.erf_gelu
                x, own = function(x, self.fast_math)
                error += own
            case "gelu-quick":  # is a SiLU between two more roundings
                scaled = np.maximum(QUICK_GELU * x, -128)
                x, own = (each / QUICK_GELU for each in formula.silu(scaled, self.fast_math))
                error += own + QUICK_ROUNDING * np.abs(scaled) / QUICK_GELU
            case "relu":
                return np.maximum(x, 0)
            case "abs":
                return np.abs(x)
            case "sigmoid":
                error += 2.0**-21  # the fast exponential, and the fast division
                return np.asarray(1 / (1 + np.exp(-x)))
            case "leakyrelu":
                error += U * np.abs(self.arg1 * np.minimum(x, 0))
                return np.where(x > 0, x, self.arg1 * x)
            case "clippedrelu":
                return np.minimum(np.where(x > self.arg1, x, 0), self.arg2)
            case "tanh":
                error += (2 * share + 2 * U) * abs(self.arg2)
                return np.asarray(self.arg2 * np.tanh(self.arg1 * x))
        return x
