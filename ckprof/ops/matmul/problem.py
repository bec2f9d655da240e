"""The problems of `gemm` and `gemm-fastgelu`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from ckprof.core.dtypes import DType
from ckprof.core.errors import UsageError
from ckprof.core.op import Chunk, Problem, Sample
from ckprof.core.options import option
from ckprof.core.plan import round_up
from ckprof.core.tensor import Content, Role, Tensor
from ckprof.core.values import Choice, Integer, Real, Switch, types
from ckprof.ops.matmul import reference
from ckprof.ops.matmul.product import ACTIVATIONS, Operand, Product

_STRIDE = Integer(0, 2**48)
_ACTIVATION = Choice(ACTIVATIONS, {"fastgelu": "gelu"})

_EMULATED_WORK = 1 << 29  # multiply-adds, with m and n rounded up to a typical tile
# Three by two of the largest tiles, and nine steps of k: one more than any ring holds.
_EMULATED_SIZES = {"m": 576, "n": 320, "k": 576}


@dataclass(frozen=True)
class Gemm(Problem):
    m: int = option(384, Integer(), "Rows of d.", size=True)
    n: int = option(3072, Integer(), "Columns of d.", size=True)
    k: int = option(768, Integer(), "Terms in each sum.", size=True)
    dtype: DType = option(
        DType.FP16, types(DType.FP16, DType.BF16, DType.FP32, DType.TF32), "Of every tensor."
    )
    layout: str = option(
        "NN", Choice(["NN", "NT", "TN", "TT"]), "Of a, then b. T is stored transposed."
    )
    alpha: float = option(1.0, Real(), "Scales the product. With 0, a and b are not read.")
    beta: float = option(0.0, Real(), "Scales c. With 0, c is not read.")
    bias: bool = option(False, Switch(), "Add a bias of length n.")
    activation: str = option("none", _ACTIVATION, "Applied last.")
    fast_math: bool | None = option(
        None, Switch(), "GELU by tanh.approx, under a wider bound.  [default: for 16-bit types]"
    )
    batch_count: int = option(1, Integer(), "Independent products.")
    lda: int | None = option(None, _STRIDE, "Elements between rows of a.  [default: tight]")
    ldb: int | None = option(None, _STRIDE, "Likewise for b.")
    ldc: int | None = option(None, _STRIDE, "Likewise for c.")
    ldd: int | None = option(None, _STRIDE, "Likewise for d.")
    stride_a: int | None = option(
        None, _STRIDE, "Elements between batches of a; 0 broadcasts.  [default: tight]"
    )
    stride_b: int | None = option(None, _STRIDE, "Likewise for b.")
    stride_c: int | None = option(None, _STRIDE, "Likewise for c.")
    stride_d: int | None = option(None, _STRIDE, "Likewise for d, which cannot be broadcast.")

    def __post_init__(self) -> None:
        """Refuses overlaps. Values equal to their defaults become None: a problem has one form."""
        if self.fast_math == (self.dtype.size == 2):
            object.__setattr__(self, "fast_math", None)
        for name in "abcd":
            ld, stride = getattr(self, f"ld{name}"), getattr(self, f"stride_{name}")
            if ld is None and stride is None:
                continue
            rows, columns = self._stored_shape(name)
            if ld is not None and ld < columns:
                raise UsageError(f"--ld{name} {ld} is less than the {columns} columns of {name}")
            span = (rows - 1) * (ld or columns) + columns
            broadcast = stride == 0 and name != "d"
            if self.batch_count > 1 and stride is not None and stride < span and not broadcast:
                raise UsageError(
                    f"--stride-{name} {stride} makes the batches of {name} overlap: "
                    f"each spans {span} elements"
                )
            if ld == columns:
                object.__setattr__(self, f"ld{name}", None)
            if self.batch_count == 1 or stride == rows * (ld or columns):
                object.__setattr__(self, f"stride_{name}", None)

    def _stored_shape(self, name: str) -> tuple[int, int]:
        if name == "a":
            return (self.m, self.k) if self.layout[0] == "N" else (self.k, self.m)
        if name == "b":
            return (self.k, self.n) if self.layout[1] == "N" else (self.n, self.k)
        return self.m, self.n

    def _matrix(self, name: str, **traits: Any) -> Tensor:
        stride = getattr(self, f"stride_{name}")
        batched = self.batch_count != 1 and (stride != 0 or name == "d")
        return Tensor(
            name,
            self.dtype if name in "ab" else self._output_type,
            (self.batch_count,) * batched + self._stored_shape(name),
            row_stride=getattr(self, f"ld{name}"),
            batch_stride=stride or None,
            **traits,
        )

    @property
    def _output_type(self) -> DType:
        return DType.FP32 if self.dtype is DType.TF32 else self.dtype

    @cached_property
    def product(self) -> Product:
        weights = self._matrix("b", content=Content.WEIGHTS, scale=max(self.k, 1) ** -0.5)
        bias = Tensor("bias", self._output_type, (self.n,), content=Content.PARAMETERS)
        return Product(
            m=self.m,
            n=self.n,
            k=self.k if self.alpha else 0,
            batches=self.batch_count,
            a=Operand(self._matrix("a"), k_major=self.layout[0] == "N"),
            b=Operand(weights, k_major=self.layout[1] == "T"),
            c=self._matrix("c", content=Content.ADDEND) if self.beta else None,
            d=self._matrix("d", role=Role.OUTPUT),
            bias=bias if self.bias else None,
            alpha=self.alpha,
            beta=self.beta,
            activation=self.activation,
            fast_math=self.dtype.size == 2 if self.fast_math is None else self.fast_math,
        )

    def tensors(self) -> Sequence[Tensor]:
        p = self.product
        return [tensor for tensor in (p.a.tensor, p.b.tensor, p.c, p.bias, p.d) if tensor]

    def unread_inputs(self) -> Sequence[str]:
        return [name for name, read in (("c", self.beta), ("bias", self.bias)) if not read]

    def reference(self, sample: Sample) -> Iterable[Chunk]:
        return reference.chunks(self.product, sample)

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.product.k * self.batch_count

    @property
    def bytes(self) -> int:
        unread = 0 if self.alpha else self.product.a.tensor.nbytes + self.product.b.tensor.nbytes
        return super().bytes - unread

    @property
    def reference_bytes(self) -> int:
        return 8 * self.product.b.tensor.count

    @property
    def needs_exact_pass(self) -> bool:
        return self.product.k > 1024

    def reduced(self) -> Self:
        work = round_up(self.m, 128) * round_up(self.n, 128) * max(self.k, 64) * self.batch_count
        if work <= _EMULATED_WORK:
            return self
        # Whatever decides edges and alignment is kept modulo 64.
        sizes: dict[str, Any] = {
            name: min(getattr(self, name), most + getattr(self, name) % 64)
            for name, most in _EMULATED_SIZES.items()
        }
        small = replace(self, **sizes, batch_count=min(self.batch_count, 2))
        strides: dict[str, Any] = {}
        for name in "abcd":
            rows, columns = small._stored_shape(name)
            ld, stride = getattr(self, f"ld{name}"), getattr(self, f"stride_{name}")
            ld = strides[f"ld{name}"] = ld and _congruent(ld, columns)
            strides[f"stride_{name}"] = stride and _congruent(stride, rows * (ld or columns))
        return replace(small, **strides)


def _congruent(stride: int, tight: int) -> int:
    """A stride with a little padding that equals `stride` modulo 64."""
    return min(stride, tight + 64 + (stride - tight) % 64)


@dataclass(frozen=True)
class GemmFastGelu(Gemm):
    bias: bool = option(True, Switch(), "Add a bias of length n.")
    activation: str = option("gelu", _ACTIVATION, "Applied last.")
