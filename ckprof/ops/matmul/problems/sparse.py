"""Defines the problem of `spmm`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from ckprof.core.dtypes import Array, DType
from ckprof.core.errors import UsageError
from ckprof.core.options import option
from ckprof.core.tensor import Content, Tensor
from ckprof.core.values import ORDER, STRIDE, Integer, Switch, types
from ckprof.ops.matmul.description import Matmul
from ckprof.ops.matmul.problems.dense import Gemm
from ckprof.ops.sparsity.patterns import TYPES, require_multiple

_VECTOR_TYPES = types(DType.FP16, DType.BF16, DType.FP32)
_DEFAULT_TYPE = "  [default: the output's; fp32 for int8 inputs]"


@dataclass(frozen=True)
class Spmm(Gemm):
    _leading: ClassVar[dict[str, str]] = {**Gemm._leading, "gate": "ldg"}

    dtype: DType = option(DType.FP16, TYPES, "Of a and b.")
    bias: bool = option(False, Switch(), "Add a bias of length m.")
    scale: str | None = None  # spmm has none of these six flags
    weights: str | None = None
    packing: str | None = None
    group_size: int | None = None
    zero_point: bool = False
    act_order: bool = False
    sparse_b: bool = option(False, Switch(), "b is the sparse operand, rather than a.")
    order: str = option("row", ORDER, "Of every matrix in memory.")
    order_a: str | None = option(None, ORDER, "Of a alone.")
    order_b: str | None = option(None, ORDER, "Of b alone.")
    order_c: str | None = option(None, ORDER, "Of c alone.")
    order_d: str | None = option(None, ORDER, "Of d and the gate.")
    alpha_vector: bool = option(False, Switch(), "An fp32 alpha for each row replaces --alpha.")
    bias_type: DType | None = option(None, _VECTOR_TYPES, "Of the bias." + _DEFAULT_TYPE)
    bias_stride: int = option(
        0, Integer(-1, STRIDE.most), "Elements between batches of the bias; 0 shares it, -1 is m."
    )
    gate_residual: bool = option(False, Switch(), "d = gate * x + gate, after the activation.")
    gate_type: DType | None = option(None, _VECTOR_TYPES, "Of the gate." + _DEFAULT_TYPE)
    ldg: int | None = option(None, STRIDE, "Elements between rows of the gate.  [default: tight]")
    stride_gate: int | None = option(None, STRIDE, "Elements between its batches; 0 broadcasts.")
    nan_operands: bool = option(False, Switch(), "Fill a and b with NaN, which alpha 0 must hide.")

    def __post_init__(self) -> None:
        for name in "mnk":
            require_multiple(name, getattr(self, name), self.dtype)
        super().__post_init__()
        if self.batch_count == 1 or self.bias_stride == -1:
            object.__setattr__(self, "bias_stride", 0 if self.batch_count == 1 else self.m)
        if 0 < self.bias_stride < self.m:
            raise UsageError(f"--bias-stride {self.bias_stride} is less than its {self.m} elements")
        for name in "abcd":
            self._unset_if(f"order_{name}", self.order)
        for name in ("bias_type", "gate_type"):
            self._unset_if(name, self._bias_type)

    def _is_transposed(self, name: str) -> bool:
        order = getattr(self, "order_d" if name == "gate" else f"order_{name}") or self.order
        return super()._is_transposed(name) ^ (order == "col")

    def _described(self) -> Matmul:
        p = super()._described()
        bias = Tensor(
            "bias",
            self.bias_type or self._bias_type,
            (self.batch_count, self.m) if self.bias_stride else (self.m,),
            content=Content.PARAMETERS,
            row_stride=self.bias_stride or None,
        )
        gate = self._matrix("gate", self.gate_type or self._bias_type, content=Content.PARAMETERS)
        alphas = Tensor("alpha", DType.FP32, (self.m,), content=Content.PARAMETERS)
        return replace(
            p,
            k=self.k if self.alpha_vector else p.k,
            a=p.a._replace(sparse=not self.sparse_b),
            b=p.b._replace(sparse=self.sparse_b),
            bias=bias if self.bias else None,
            gate=gate if self.gate_residual else None,
            alphas=alphas if self.alpha_vector else None,
            by_row=True,
        )

    def unread_inputs(self) -> Sequence[str]:
        read = {"gate": self.gate_residual, "alpha": self.alpha_vector}
        return [*super().unread_inputs(), *(name for name in read if not read[name])]

    def adapted(self, name: str, drawn: Array) -> Array:
        poisoned = self.nan_operands and name in ("a", "b") and not self.dtype.is_integer
        return np.full_like(drawn, np.nan) if poisoned else drawn

    @property
    def flops(self) -> int:
        return super().flops + self.matmul.activation.flops * self.matmul.d.tensor.count

    @property
    def sample_key(self) -> str:
        """There are too many types, layouts and epilogues to compile every instance for each."""
        return str(self.matmul.constants)
