"""Defines the problem of `layernorm`, with its reference and bound."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from ckprof.core.dtypes import Array, DType, U
from ckprof.core.errors import UsageError
from ckprof.core.options import option
from ckprof.core.problem import STANDARD, Chunk, Expected, Problem, Sample
from ckprof.core.tensor import Content, Role, Tensor
from ckprof.core.values import STRIDE, Integer, Real, Switch, types

_TYPES = types(DType.FP16, DType.BF16, DType.FP32)
_CHUNK = 1 << 18  # elements
_EMULATED_ELEMENTS = 1 << 18
_EMULATED_ROWS = 67  # several blocks of the tallest instance, and a ragged last one


@dataclass(frozen=True)
class Layernorm(Problem):
    m: int = option(4096, Integer(), "Rows.", size=True)
    n: int = option(8192, Integer(), "Elements in a row.", size=True)
    dtype: DType = option(DType.FP16, _TYPES, "Of x and residual.")
    epsilon: float = option(1e-4, Real(0), "Added to the variance.")
    residual: bool = option(True, Switch(), "Add a residual to x first.")
    rms: bool = option(False, Switch(), "Take the mean as zero, as RMSNorm does.")
    stats: bool = option(False, Switch(), "Also write each row's mean and inv_std, in fp32.")
    write_sum: bool = option(False, Switch(), "Also write s = x + residual.")
    row_stride: int | None = option(None, STRIDE, "Elements between rows.  [default: tight]")
    weight_dtype: DType | None = option(None, _TYPES, "Of gamma and beta.  [default: --dtype]")
    out_dtype: DType | None = option(None, _TYPES, "Of y.  [default: --dtype]")

    def __post_init__(self) -> None:
        if self.row_stride is not None and self.row_stride < self.n:
            raise UsageError(f"--row-stride {self.row_stride} is less than the width, {self.n}")
        if self.stats and self.m and not self.n:
            raise UsageError("--stats needs --n of at least 1: an empty row has no mean")
        # Values equal to their defaults become None, so that a problem has one form.
        usual = {"row_stride": self.n, "weight_dtype": self.dtype, "out_dtype": self.dtype}
        for name, value in usual.items():
            self._unset_if(name, value)

    def tensors(self) -> Sequence[Tensor]:
        rows = partial(Tensor, shape=(self.m, self.n), row_stride=self.row_stride)
        tensors = [rows("x", self.dtype)]
        if self.residual:
            tensors.append(rows("residual", self.dtype, content=Content.ADDEND))
        tensors += [
            Tensor(name, self.weight_dtype or self.dtype, (self.n,), content=Content.PARAMETERS)
            for name in ("gamma", "beta")
        ]
        is_beta = self.n == 1 and not self.rms
        tensors.append(rows("y", self.out_dtype or self.dtype, role=Role.OUTPUT, trivial=is_beta))
        if self.write_sum:
            tensors.append(rows("s", self.dtype, role=Role.OUTPUT, trivial=not self.residual))
        if self.stats:
            of_rows = partial(Tensor, dtype=DType.FP32, shape=(self.m,), role=Role.OUTPUT)
            tensors += [of_rows("mean", trivial=self.rms), of_rows("inv_std")]
        return tensors

    def stride_fields(self, tensor: str, strides: tuple[int, ...] | None) -> dict[str, int | None]:
        has_rows = tensor in ("x", "residual", "y", "s")
        return {"row_stride": (strides or [0])[-1] or None} if has_rows else {}

    def reference(self, sample: Sample) -> Iterator[Chunk]:
        gamma, beta = (sample.inputs[name].astype(np.float64) for name in ("gamma", "beta"))
        factor = (8 + min(self.n, 256) / 2) * U

        def chunk(rows: slice) -> list[Expected]:
            def expected(name: str, values: Array, error: Array) -> Expected:
                return Expected(name, rows.start * values.shape[1], values, {STANDARD: error})

            s = sample.inputs["x"][rows].astype(np.float64)
            if self.residual:
                s += sample.inputs["residual"][rows].astype(np.float64)
                s = s.astype(np.float32).astype(self.dtype.numpy).astype(np.float64)
            mean = np.zeros((len(s), 1)) if self.rms else s.mean(axis=1, keepdims=True)
            z = s - mean
            inv_std = (np.square(z).mean(axis=1, keepdims=True) + np.float32(self.epsilon)) ** -0.5
            z *= inv_std
            magnitude = np.abs(s).mean(axis=1, keepdims=True)
            error = factor * (np.abs(gamma) * (inv_std * magnitude + np.abs(z)) + np.abs(beta))
            outputs = [expected("y", z * gamma + beta, error)]
            if self.write_sum:
                outputs.append(expected("s", s, np.zeros_like(s)))
            if self.stats:
                # An error in the mean enters the variance squared.
                relative = factor + np.square(factor * magnitude * inv_std) / 2
                outputs.append(expected("mean", mean, factor * magnitude))
                outputs.append(expected("inv_std", inv_std, relative * inv_std))
            return outputs

        height = max(1, _CHUNK // self.n)
        return (partial(chunk, slice(top, top + height)) for top in range(0, self.m, height))

    def reduced(self) -> Self:
        # Each row costs the emulator a block's worth of threads, however narrow it is.
        affordable = _EMULATED_ELEMENTS // max(self.n, 256)
        if self.m <= max(affordable, 3):
            return self
        return replace(self, m=max(3, min(affordable - 1 | 1, _EMULATED_ROWS)))
