"""Holds the flags that both attention ops have, and what their kernels make of them."""

import math
from dataclasses import dataclass

from ckprof.core.dtypes import DType
from ckprof.core.errors import UsageError
from ckprof.core.options import option
from ckprof.core.plan import Argument
from ckprof.core.problem import Problem
from ckprof.core.values import Integer, Real, types

LENGTH = Integer(0, 1 << 29)  # so that sums of a few stay within an int
HEADS, HEAD_DIM = Integer(1, 1 << 16), Integer(8, 256)

_POSITIVE = Real(1e-12, 1e12)
_LOG2_E = math.log2(math.e)


@dataclass(frozen=True, kw_only=True)
class HeadsProblem(Problem):
    """Its other fields include heads, kv_heads and head_dim."""

    dtype: DType = option(DType.BF16, types(DType.BF16, DType.FP16), "Of q, k, v and o.")
    scale: float | None = option(None, _POSITIVE, "Of the scores.  [default: 1 / sqrt(head-dim)]")
    window: int | None = option(None, Integer(1), "A query sees only its last N keys.")
    softcap: float | None = option(None, _POSITIVE, "A scaled score s becomes X tanh(s / X).")

    def __post_init__(self) -> None:
        heads, kv_heads, head_dim = (vars(self)[x] for x in ("heads", "kv_heads", "head_dim"))
        if heads % (kv_heads or heads):
            raise UsageError(f"--heads {heads} is no multiple of --kv-heads {kv_heads}")
        if head_dim % 8:
            raise UsageError(f"--head-dim {head_dim} is no multiple of 8")
        if self.scale and math.isclose(self.scale, head_dim**-0.5):
            self._unset_if("scale", self.scale)

    @property
    def score_scale(self) -> float:
        return self.scale or 1 / math.sqrt(vars(self)["head_dim"])

    @property
    def needs_exact_pass(self) -> bool:
        """On normal data a long row's softmax is so flat that a lost block hides in the bound."""
        return True

    @property
    def constants(self) -> dict[str, object]:
        """Returns the macros of `softmax.cuh`."""
        head_dim = vars(self)["head_dim"]
        return {"input": self.dtype.cuda, "head_dim": head_dim, "capped": bool(self.softcap)}

    @property
    def scoring(self) -> Argument:
        """Returns the struct `Scoring`."""
        if self.softcap:
            return _LOG2_E * self.softcap, 2 * _LOG2_E * self.score_scale / self.softcap
        return _LOG2_E * self.score_scale, 0.0
