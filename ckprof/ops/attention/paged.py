"""Defines the problem of `attention-decode`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from ckprof.core.dtypes import Array, DType
from ckprof.core.errors import UsageError
from ckprof.core.options import option
from ckprof.core.plan import ceil_div
from ckprof.core.problem import STANDARD, Chunk, Expected, Sample
from ckprof.core.symbols import example
from ckprof.core.tensor import Role, Tensor
from ckprof.core.values import Choice, Integer
from ckprof.ops.attention.heads import HEAD_DIM, HEADS, LENGTH, HeadsProblem
from ckprof.ops.attention.reference import Seen, attended, plant_keys

_MOST_KEYS = 1 << 30  # in the cache
_EMULATED_BATCH, _EMULATED_KEYS, _EMULATED_KV_HEADS = 5, 300, 2


@dataclass(frozen=True)
class Decode(HeadsProblem):
    batch: int = option(16, Integer(0, 1 << 16), "Sequences.", size=True)
    heads: int = option(32, HEADS, "Of q and o.", size=True)
    kv_heads: int = option(8, HEADS, "Of k and v.", size=True)
    kv_seq: int = option(2048, LENGTH, "The most keys in a sequence.", size=True)
    head_dim: int = option(128, HEAD_DIM, "Elements in a head.", size=True)
    page_size: int = option(16, Integer(1, 1 << 20), "Keys in a page.")
    lengths: str = option("even", Choice(["even", "random", "skewed"]), "How they are drawn.")
    pages: int | None = option(None, Integer(1), "In the cache.  [default: as the lengths need]")

    def __post_init__(self) -> None:
        super().__post_init__()
        if example(self.cache_pages) * self.page_size > _MOST_KEYS:
            raise UsageError(f"the cache may hold at most {_MOST_KEYS:,} keys")

    @cached_property
    def drawn_lengths(self) -> Array:
        """A seed only shuffles them, so that the shapes and the bytes hold for every seed."""
        shares = np.ones(count := example(self.batch))
        if self.lengths == "random":
            shares -= np.random.default_rng(0).random(count)
        elif self.lengths == "skewed":  # by Zipf's law
            shares /= np.arange(1, count + 1)
        return np.ceil(shares * example(self.kv_seq)).astype(int)

    @property
    def table_width(self) -> int:
        return ceil_div(self.kv_seq, self.page_size)

    @property
    def cache_pages(self) -> int:
        if self.pages or self.lengths == "even":
            return self.pages or self.batch * self.table_width
        lengths = self.drawn_lengths[: self.batch]  # the slice fixes a batch that was left open
        return int(np.sum(-(-lengths // self.page_size)))

    def tensors(self) -> Sequence[Tensor]:
        queries = self.batch, self.heads, self.head_dim
        cache = self.cache_pages, self.page_size, self.kv_heads, self.head_dim
        return (
            Tensor("q", self.dtype, queries),
            *(Tensor(name, self.dtype, cache) for name in "kv"),
            Tensor("page_table", DType.INT32, (self.batch, self.table_width)),
            Tensor("lengths", DType.INT32, (self.batch,)),
            Tensor("o", self.dtype, queries, Role.OUTPUT, trivial=self.kv_seq <= 1),
        )

    def _is_used(self, lengths: Array) -> Array:
        """Says which entries of the table lie within their sequence's length."""
        return np.asarray(np.arange(self.table_width) * self.page_size < lengths[:, None])

    def completed(self, inputs: dict[str, Array], kept: Collection[str], seed: int) -> None:
        """Shuffles the pages. What lies past a length is -1 in the table, and NaN in the cache."""
        random = np.random.default_rng(seed)
        if "lengths" not in kept:
            inputs["lengths"] = random.permutation(self.drawn_lengths).astype(np.int32)
        is_used = self._is_used(inputs["lengths"])
        if "page_table" not in kept:  # sequences share pages where there are too few
            inputs["page_table"] = np.full(is_used.shape, -1, np.int32)
            pages = random.permutation(self.cache_pages)
            inputs["page_table"][is_used] = np.resize(pages, is_used.sum())
        elif (inputs["page_table"][is_used].view(np.uint32) >= self.cache_pages).any():
            raise UsageError(
                f"--load: within its sequence's length, page_table must name pages from 0 to "
                f"{self.cache_pages - 1}"
            )
        is_stale = np.ones((self.cache_pages, self.page_size), bool)
        for sequence in range(self.batch):
            is_stale[self._places(inputs, sequence)] = False
        for name in {"k", "v"}.difference(kept):
            inputs[name][is_stale] = np.nan

    def _places(self, inputs: Mapping[str, Array], sequence: int) -> tuple[Array, Array]:
        """Returns the page of each key that the sequence's query sees, and the key's row there."""
        length = int(inputs["lengths"][sequence])
        keys = np.arange(max(0, length - (self.window or length)), length)
        return inputs["page_table"][sequence, keys // self.page_size], keys % self.page_size

    def for_exact_pass(self, inputs: dict[str, Array]) -> None:
        for sequence in range(self.batch):
            k = inputs["k"][places := self._places(inputs, sequence)]
            plant_keys(self, inputs["q"][sequence, None], k, (0, -1) if len(k) else ())
            inputs["k"][places] = k

    def check_loaded(self, loaded: Mapping[str, Array]) -> None:
        lengths, most = loaded.get("lengths", np.zeros(1)), self.table_width * self.page_size
        if ((lengths < 0) | (lengths > most)).any():
            raise UsageError(f"--load: lengths must lie from 0 to {most}, which the table holds")

    def reference(self, sample: Sample) -> Iterator[Chunk]:
        group = self.heads // self.kv_heads

        def chunk(sequence: int, kv_head: int) -> list[Expected]:
            places, head = self._places(sample.inputs, sequence), kv_head * group
            k, v = (sample.inputs[name][*places, kv_head][:, None] for name in "kv")
            q = sample.inputs["q"][None, sequence, head : head + group]
            values, errors = attended(self, q, k, v, Seen(np.array([0]), np.array([len(k)])))
            first = (sequence * self.heads + head) * self.head_dim
            return [Expected("o", first, values, {STANDARD: errors})]

        return (partial(chunk, *each) for each in np.ndindex(self.batch, self.kv_heads))

    @property
    def seen_keys(self) -> int:
        """Returns the number of keys that all the queries see, as the lengths are drawn."""
        return int(np.minimum(self.drawn_lengths, self.window or LENGTH.most).sum())

    @property
    def bytes(self) -> int:
        rows = self.seen_keys * self.kv_heads + example(self.batch) * self.heads
        return self.dtype.nbytes(2 * rows * self.head_dim)

    @property
    def warning(self) -> str | None:
        has_keys = self.kv_seq or self.is_empty
        return None if has_keys else "there are no keys, so every output is zero"

    def reduced(self) -> Self:
        if self.bytes < 1 << 21 and self.batch * self.heads <= 256:
            return self
        kv_heads = min(self.kv_heads, _EMULATED_KV_HEADS)
        return replace(
            self,
            batch=min(self.batch, _EMULATED_BATCH),
            heads=min(self.heads // self.kv_heads, 20) * kv_heads,
            kv_heads=kv_heads,
            kv_seq=min(self.kv_seq, _EMULATED_KEYS),
            window=self.window and min(self.window, _EMULATED_KEYS // 2),
            pages=None,
        )

    @property
    def _size_label(self) -> str:
        return f"{self.batch}x{self.heads}/{self.kv_heads}x{self.kv_seq}x{self.head_dim}"
