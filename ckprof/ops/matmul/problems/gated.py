"""Defines the problem of `gemm-gated`."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from ckprof.core.dtypes import DType
from ckprof.core.options import option
from ckprof.core.symbols import example
from ckprof.core.tensor import Content, Role
from ckprof.core.values import STRIDE, Choice, Integer, Switch, types
from ckprof.ops.matmul.activations import SMOOTH, Activation
from ckprof.ops.matmul.description import Matmul
from ckprof.ops.matmul.problems.strided import StridedGemm

GATES = Choice([*SMOOTH, "relu"])


@dataclass(frozen=True)
class GemmGated(StridedGemm):
    _leading: ClassVar[dict[str, str]] = {name: f"ld{name}" for name in "abd"}

    m: int = option(4096, Integer(), "Rows of d.", size=True)
    n: int = option(14336, Integer(), "Columns of d, and of each weight.", size=True)
    k: int = option(4096, Integer(), "Terms in each sum.", size=True)
    dtype: DType = option(DType.BF16, types(DType.BF16, DType.FP16), "Of every tensor.")
    layout: str = option(
        "NT", Choice(["NN", "NT", "TN", "TT"]), "Of a, then the weights. T is stored transposed."
    )
    activation: str = option("silu", GATES, "Of the gate.")
    fast_math: bool = option(True, Switch(), "Use tanh.approx, under a wider bound.")
    lda: int | None = option(None, STRIDE, "Elements between rows of a.  [default: tight]")
    ldb: int | None = option(None, STRIDE, "Likewise for each weight.")
    ldd: int | None = option(None, STRIDE, "Likewise for d.")

    @cached_property
    def matmul(self) -> Matmul:
        b = self._matrix(
            "b", self.dtype, content=Content.WEIGHTS, scale=max(example(self.k), 1) ** -0.5
        )
        return Matmul(
            m=self.m,
            n=self.n,
            k=self.k,
            batches=1,
            a=self._matrix("a", self.dtype),
            b=self._as_weights(b, "b_gate"),
            up=self._as_weights(b, "b_up"),
            d=self._matrix("d", self.dtype, role=Role.OUTPUT),
            activation=Activation(self.activation, fast_math=self.fast_math),
        )
