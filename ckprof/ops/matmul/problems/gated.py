"""The problem of `gemm-gated`."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from ckprof.core.dtypes import DType
from ckprof.core.errors import UsageError
from ckprof.core.options import option
from ckprof.core.tensor import Content, Role, Tensor
from ckprof.core.values import STRIDE, Choice, Integer, Switch, types
from ckprof.ops.matmul.activations import SMOOTH, Activation
from ckprof.ops.matmul.problems.base import ProductProblem, congruent
from ckprof.ops.matmul.product import Matrix, Product

GATES = Choice([*SMOOTH, "relu"])


@dataclass(frozen=True)
class GemmGated(ProductProblem):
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

    def __post_init__(self) -> None:
        for name, (_, columns) in self._shapes.items():
            if (ld := getattr(self, f"ld{name}")) is not None and ld < columns:
                raise UsageError(f"--ld{name} {ld} is less than the {columns} columns of {name}")
            self._unset_if(f"ld{name}", columns)

    @property
    def _shapes(self) -> dict[str, tuple[int, int]]:
        a = (self.k, self.m) if self.layout[0] == "T" else (self.m, self.k)
        b = (self.n, self.k) if self.layout[1] == "T" else (self.k, self.n)
        return {"a": a, "b": b, "d": (self.m, self.n)}

    @cached_property
    def product(self) -> Product:
        a, b, d = (
            Tensor(name, self.dtype, shape, row_stride=getattr(self, f"ld{name}"))
            for name, shape in self._shapes.items()
        )
        b = replace(b, content=Content.WEIGHTS, scale=1 / math.sqrt(max(self.k, 1)))
        return Product(
            m=self.m,
            n=self.n,
            k=self.k,
            batches=1,
            a=Matrix(a, self.layout[0] == "T"),
            b=Matrix(replace(b, name="b_gate"), self.layout[1] == "T"),
            up=Matrix(replace(b, name="b_up"), self.layout[1] == "T"),
            d=Matrix(replace(d, role=Role.OUTPUT)),
            activation=Activation(self.activation, fast_math=self.fast_math),
        )

    def row_stride_field(self, tensor: str) -> str:
        return f"ld{tensor[0]}"

    def reduced(self) -> Self:
        sizes: Any = self._emulated_sizes(self.m, self.n, self.k, 2)
        if not sizes:
            return self
        small = replace(self, **sizes)
        for name, (_, columns) in small._shapes.items():
            ld = getattr(self, f"ld{name}")
            sizes[f"ld{name}"] = ld and congruent(ld, columns)
        return replace(self, **sizes)
