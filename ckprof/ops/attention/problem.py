"""Defines the problem of `attention`."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from ckprof.core.dtypes import Array, DType
from ckprof.core.errors import UsageError
from ckprof.core.options import option
from ckprof.core.plan import ceil_div
from ckprof.core.problem import STANDARD, Chunk, DeviceReference, Expected, Sample
from ckprof.core.symbols import example
from ckprof.core.tensor import Role, Tensor, View
from ckprof.core.values import Axes, Integer, Switch
from ckprof.ops.attention import gpu_reference
from ckprof.ops.attention.heads import HEAD_DIM, HEADS, LENGTH, HeadsProblem
from ckprof.ops.attention.reference import OneSequence, plant_keys

Strides = tuple[int, ...] | None

_STRIDES = Axes("BATCH,ROW,HEAD", Integer(0, 1 << 40), ",")
_CHUNK_QUERIES = 256  # that share a KV head
_EMULATED_ROWS, _EMULATED_KEYS = 200, 400


@dataclass(frozen=True)
class Attention(HeadsProblem):
    batch: int = option(4, LENGTH, "Sequences.", size=True)
    heads: int = option(32, HEADS, "Of q and o.", size=True)
    kv_heads: int | None = option(None, HEADS, "Of k and v.  [default: --heads]", size=True)
    seq: int = option(2048, LENGTH, "Queries in a sequence.", size=True)
    kv_seq: int | None = option(None, LENGTH, "Keys in a sequence.  [default: --seq]", size=True)
    head_dim: int = option(128, HEAD_DIM, "Elements in a head.", size=True)
    causal: bool = option(False, Switch(), "Query i sees keys up to i + kv-seq - seq.")
    ragged: bool = option(False, Switch(), "Pack sequences of random lengths up to --seq.")
    tokens: int | None = option(None, LENGTH, "In a ragged batch, in place of --seq.", size=True)
    q_strides: Strides = option(None, _STRIDES, "In elements.  [default: tight]")
    k_strides: Strides = option(None, _STRIDES, "Likewise.")
    v_strides: Strides = option(None, _STRIDES, "Likewise.")
    o_strides: Strides = option(None, _STRIDES, "Likewise.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._unset_if("kv_heads", self.heads)
        if self.window and not self.causal:
            raise UsageError("--window needs --causal")
        if self.ragged and self.kv_seq not in (None, self.seq):
            raise UsageError("--ragged takes no --kv-seq: a sequence has as many keys as queries")
        if self.tokens is not None and not (self.ragged and self.batch):
            raise UsageError("--tokens is for --ragged, with at least one sequence")
        if example(self.rows) > LENGTH.most:
            raise UsageError(f"a ragged batch may have at most {LENGTH.most:,} tokens")
        for name in "qkvo":
            self._check_strides(name)

    def _check_strides(self, name: str) -> None:
        if (strides := getattr(self, f"{name}_strides")) is None:
            return
        shape = self._shape(name)
        if len(strides) != len(shape) - 1 or any(stride % 8 for stride in strides):
            raise UsageError(
                f"{name} needs {len(shape) - 1} strides that are multiples of 8 elements, "
                f"and has {_STRIDES.show(strides)}"
            )
        reach = self.head_dim
        for stride, extent in sorted(zip(strides, map(example, shape), strict=False)):
            if name == "o" and extent > 1 and stride < reach:
                raise UsageError(f"the strides {_STRIDES.show(strides)} make heads of o overlap")
            reach += stride * max(extent - 1, 0)

    @property
    def group(self) -> int:
        """Returns the number of query heads that share a KV head."""
        return self.heads // (self.kv_heads or self.heads)

    @cached_property
    def drawn_lengths(self) -> Array:
        """A seed only shuffles them, so that the shapes and the flops hold for every seed."""
        shares = 1 - np.random.default_rng(0).random(example(self.batch))
        if self.tokens is None:
            return np.asarray(np.ceil(shares * int(self.seq)), int)
        ends = np.rint(np.cumsum(shares) / shares.sum() * example(self.tokens)).astype(int)
        return np.asarray(np.diff(ends, prepend=0))

    @property
    def rows(self) -> int:
        """Returns the queries of one sequence, or of a whole ragged batch."""
        if not self.ragged:
            return self.seq
        return int(self.drawn_lengths.sum()) if self.tokens is None else self.tokens

    @property
    def keys(self) -> int:
        return self.rows if self.ragged or self.kv_seq is None else self.kv_seq

    def _shape(self, name: str) -> tuple[int, ...]:
        own = (self.rows, self.heads) if name in "qo" else (self.keys, self.heads // self.group)
        return *(() if self.ragged else (self.batch,)), *own, self.head_dim

    def _tensor(self, name: str) -> Tensor:
        """One with strides is stored as all that lies between its first element and its last."""
        shape, strides = self._shape(name), getattr(self, f"{name}_strides")
        tensor = Tensor(name, self.dtype, shape, Role.OUTPUT if name == "o" else Role.INPUT)
        if name == "o":
            tensor = replace(tensor, partial=self.ragged or bool(strides), trivial=self.keys <= 1)
        if not strides or not tensor.count:
            return tensor
        view = View(self.dtype, shape, (*strides, 1))
        span = 1 + sum((extent - 1) * step for extent, step in zip(*view[1:], strict=True))
        return replace(tensor, shape=(span,), seen_as=view)

    def tensors(self) -> Sequence[Tensor]:
        offsets = [Tensor("offsets", DType.INT32, (self.batch + 1,))] if self.ragged else []
        return *map(self._tensor, "qkv"), *offsets, self._tensor("o")

    def stride_fields(self, tensor: str, strides: Strides) -> Mapping[str, Strides]:
        return {} if tensor == "offsets" else {f"{tensor}_strides": strides}

    def view(self, name: str) -> View:
        """Returns a tensor's four axes. A ragged batch counts as one sequence."""
        dtype, shape, strides = self._tensor(name).view
        return View(dtype, (1, *shape)[-4:], (0, *strides)[-4:])

    def _seen_in(self, name: str, stored: Array) -> Array:
        _, shape, strides = self.view(name)
        steps = [stored.itemsize * stride for stride in strides]
        return np.lib.stride_tricks.as_strided(np.ascontiguousarray(stored), shape, steps)

    def _sequences(self, inputs: Mapping[str, Array]) -> Iterator[OneSequence]:
        qkv = [self._seen_in(name, inputs[name]) for name in "qkv"]
        places = [(i * self.seq, i, slice(0, None)) for i in range(self.batch)]
        if self.ragged:
            ends = itertools.pairwise(inputs["offsets"].tolist())
            places = [(first, 0, slice(first, end)) for first, end in ends]
        strides = [self.view(name).strides for name in "qkv"]
        for start, i, rows in places:
            q, k, v = (each[i, rows] for each in qkv)
            firsts = tuple(i * each[0] + rows.start * each[1] for each in strides)
            yield OneSequence(start, q, k, v, firsts, self.causal)

    def completed(self, inputs: dict[str, Array], kept: Collection[str], seed: int) -> None:
        if self.ragged and "offsets" not in kept:
            lengths = np.random.default_rng(seed).permutation(self.drawn_lengths)
            inputs["offsets"] = np.cumsum([0, *lengths]).astype(np.int32)

    def for_exact_pass(self, inputs: dict[str, Array]) -> None:
        for each in self._sequences(inputs):
            plant_keys(self, each.q, each.k)

    def check_loaded(self, loaded: Mapping[str, Array]) -> None:
        offsets = loaded.get("offsets", np.zeros(1)).astype(np.int64)
        if offsets[0] or (np.diff(offsets, append=self.rows) < 0).any():
            raise UsageError(f"--load: offsets must rise from 0 to at most {self.rows}")

    def reference(self, sample: Sample) -> Iterator[Chunk]:
        width, height = self.heads * self.head_dim, max(16, _CHUNK_QUERIES // self.group)

        def unwritten(start: int) -> list[Expected]:
            values = np.full((self.rows - start) * width, np.nan)
            return [Expected("o", start * width, values, {STANDARD: np.zeros(1)})]

        chunks: list[Chunk] = [
            partial(each.expected, self, top, height)
            for each in self._sequences(sample.inputs)
            for top in range(0, len(each.q), height)
        ]
        if self.ragged and (end := int(sample.inputs["offsets"][-1])) < self.rows:
            chunks.append(partial(unwritten, end))
        return iter([partial(self._with_strides, chunks)] if self.o_strides else chunks)

    def device_reference(self, sample: Sample) -> DeviceReference | None:
        sequences = [each for each in self._sequences(sample.inputs) if len(each.q)]
        is_all_written = sum(len(each.q) for each in sequences) == math.prod(self._shape("o")[:-2])
        if self.o_strides or not (sequences and self.keys and is_all_written):
            return None
        return gpu_reference.of(self, sequences)

    def _with_strides(self, chunks: Sequence[Chunk]) -> list[Expected]:
        found, stored = [x for chunk in chunks for x in chunk()], self._tensor("o").shape
        values, errors = np.full(stored, np.nan), np.zeros(stored)
        for whole, parts in (
            (values, [x.values.ravel() for x in found]),
            (errors, [np.resize(x.errors[STANDARD], x.values.size) for x in found]),
        ):
            self._seen_in("o", whole)[...] = np.concatenate(parts).reshape(self.view("o").shape)
        return [Expected("o", 0, values, {STANDARD: errors})]

    @property
    def lengths(self) -> Sequence[tuple[int, int, int]]:
        """Returns the sequences as drawn: how many have so many queries, and so many keys."""
        if self.ragged:
            return [(1, length, length) for length in self.drawn_lengths.tolist()]
        return [(example(self.batch), example(self.rows), example(self.keys))]

    @property
    def flops(self) -> int:
        """Counts only the pairs of a query and a key that the mask keeps."""

        def up_to(end: int) -> int:  # the pairs of the queries whose own keys come before it
            rising = min(max(end, 0), self.window or max(end, 0))
            return rising * (rising + 1) // 2 + (max(end, 0) - rising) * rising

        pairs = sum(
            count * (up_to(keys) - up_to(keys - rows) if self.causal else rows * keys)
            for count, rows, keys in self.lengths
        )
        return 4 * pairs * self.heads * self.head_dim

    @property
    def bytes(self) -> int:
        return sum(self.dtype.nbytes(math.prod(self._shape(name))) for name in "qkvo")

    @property
    def warning(self) -> str | None:
        return None if self.keys or self.is_empty else "there are no keys, so every output is zero"

    def reduced(self) -> Self:
        """Keeps the count of heads in a group, as far as any instance depends on it."""
        group = math.gcd(self.group, 6)
        kv_heads = min(self.heads // self.group, ceil_div(2, group))
        if self.flops <= 4 * _EMULATED_ROWS * _EMULATED_KEYS * 4 * 128 and self.bytes < 1 << 21:
            return self
        return self.replaced(
            batch=min(self.batch, 3 if self.ragged else 1),
            heads=group * kv_heads,
            kv_heads=kv_heads,
            seq=min(self.seq, _EMULATED_ROWS),
            kv_seq=None if self.ragged or self.kv_seq is None else min(self.keys, _EMULATED_KEYS),
            tokens=self.tokens and min(self.tokens, _EMULATED_KEYS),
            window=self.window and min(self.window, _EMULATED_ROWS // 2),
            **dict.fromkeys(["q_strides", "k_strides", "v_strides", "o_strides"]),
        )

    @property
    def _size_label(self) -> str:
        heads = f"{self.heads}" + (f"/{self.kv_heads}" if self.kv_heads else "")
        seq = f"{self.seq}" + ("" if self.kv_seq is None else f"/{self.kv_seq}")
        length = seq if self.tokens is None else f"({self.tokens} in all)"
        return f"{self.batch}x{heads}x{length}x{self.head_dim}"
