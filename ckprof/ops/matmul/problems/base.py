"""Holds what the problems of all GEMMs have in common."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ckprof.core.dtypes import Array, DType
from ckprof.core.plan import round_up
from ckprof.core.problem import Chunk, DeviceReference, Problem, Sample
from ckprof.core.target import Target
from ckprof.core.tensor import Tensor
from ckprof.ops.matmul.description import Matmul
from ckprof.ops.matmul.model import operand_bytes
from ckprof.ops.matmul.problems import composite, gpu_reference

_EMULATED_WORK = 1 << 29  # multiply-adds, with m and n rounded up to a typical tile


@dataclass(frozen=True)
class MatmulProblem(Problem):
    @cached_property
    @abstractmethod
    def matmul(self) -> Matmul: ...

    @cached_property
    def flipped_matmul(self) -> Matmul:
        return self.matmul.flipped()

    def tensors(self) -> Sequence[Tensor]:
        p = self.matmul
        factors = (p.b, p.a) if p.a.tensor.name == "b" else (p.a, p.b)
        matrices = (x for each in (*factors, p.up, p.c, p.gate) if each for x in each.tensors)
        vectors = (
            p.groups and p.groups.offsets,
            *(p.scales[1:] if p.scales else ()),
            p.alphas,
            p.bias,
        )
        return [*matrices, *filter(None, vectors), p.d.tensor]

    def adapted(self, name: str, drawn: Array) -> Array:
        """Scales lie from 1/8 to 2. Small integers give powers of two, so their sums stay exact."""
        return np.exp2(drawn % 4 - 3) if name.startswith("scale_") else drawn

    def reference(self, sample: Sample) -> Iterable[Chunk]:
        return composite.chunks(self.matmul, sample)

    def device_reference(self, sample: Sample) -> DeviceReference | None:
        return gpu_reference.of(self.matmul, sample)

    def peak_tflops(self, target: Target) -> float:
        p = self.matmul
        if p.dtype is DType.FP32:
            return target.peak_fp32_tflops
        gain = 2 if p.dtype.is_integer and target.halves_fp32_sums else 1
        return gain * target.peak_tflops * 16 / p.dtype.bits * (2 if p.a.sparse else 1)

    @property
    def flops(self) -> int:
        p = self.matmul
        return 2 * p.m * p.n * p.k * p.batches * p.weights

    @property
    def bytes(self) -> int:
        p = self.matmul
        others = super().bytes - p.a.nbytes - p.b.nbytes * p.weights
        if p.a.sparse and p.k:  # read as half of its values, and a bit for each element
            others += p.a.tensor.count // 8 - p.a.tensor.nbytes // 2
        return others + operand_bytes(p) if p.k else others

    @property
    def reference_bytes(self) -> int:
        p = self.matmul.with_d_row_major()
        at_once = min(p.b.tensor.count, 32 * p.n * p.k) if p.groups else p.b.tensor.count
        return 8 * at_once * p.weights

    @property
    def needs_exact_pass(self) -> bool:
        p = self.matmul
        return not p.dtype.is_integer and p.k > (0 if p.dtype.is_fp8 or p.b.checkpoint else 1024)

    def _emulated_sizes(self, m: int, n: int, k: int, copies: int) -> dict[str, int] | None:
        """Returns smaller sizes, or None if the emulator can afford so many `copies` of these."""
        if round_up(m, 128) * round_up(n, 128) * max(k, 64) * copies <= _EMULATED_WORK:
            return None
        # Three by two of the largest tiles, and nine steps of k: one more than any pipeline holds.
        # Whatever decides edges and alignment is kept modulo 64.
        sizes = {
            "m": (m, 576),
            "n": (n, 320),
            "k": (k, 1152 if self.matmul.dtype.bits == 8 else 576),
        }
        return {name: min(size, most + size % 64) for name, (size, most) in sizes.items()}
