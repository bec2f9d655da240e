"""Holds the host's half of `tiles.cuh`."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from ckprof.core.dtypes import Array
from ckprof.core.plan import Argument, Kernel, Pointer, ceil_div, divisor
from ckprof.core.symbols import larger, smaller
from ckprof.core.target import Target
from ckprof.ops.attention.problem import Attention

_L2_SHARE = 3  # a section's keys and values take one part in so many of the L2
_USUAL_L2_BYTES = 40 << 20
_STRIP = 16  # queries
_MOST_STRIPS = 1 << 30


class Tiling(NamedTuple):
    rows: int
    keys: int  # in a block

    def kernel(self, p: Attention, source: Path, entry: str, **constants: object) -> Kernel:
        masks = {"causal": p.causal, "windowed": bool(p.window), "ragged": p.ragged}
        sizes = {"strips": self._strips, "tile_n": self.keys}
        return Kernel.of(source, entry, **p.constants, **masks, **sizes, **constants)

    @property
    def _strips(self) -> int:
        return self.rows // _STRIP

    def _lines(self, p: Attention) -> int:
        return p.heads // p.group * (1 if p.ragged else p.batch)

    def _tiles_a_line(self, p: Attention) -> int:
        if p.ragged:
            return (p.rows // _STRIP + p.batch) * p.group // self._strips + p.batch
        return ceil_div(ceil_div(p.rows, _STRIP) * p.group, self._strips)

    def tiles(self, p: Attention) -> int:
        """In a ragged batch, some of them are empty."""
        return self._lines(p) * self._tiles_a_line(p)

    def misfit(self, p: Attention) -> str | None:
        is_too_large = self.tiles(p) * self._strips > _MOST_STRIPS
        return "there are too many tiles to number" if is_too_large else None

    def argument(self, p: Attention, target: Target) -> Argument:
        """Returns the struct `Attention`. Without a mask, no tile has a reason to go first."""
        lines = self._lines(p)
        section = lines if p.ragged else 1
        if p.causal and not p.ragged:
            room = (target.l2_bytes or _USUAL_L2_BYTES) // _L2_SHARE
            fitting = larger(1, room // larger(1, p.dtype.nbytes(2 * p.keys * p.head_dim)))
            section = ceil_div(lines, ceil_div(lines, fitting))
        sizes = p.batch, p.rows, p.keys, smaller(p.window or 0, p.keys)
        heads = divisor(p.group), divisor(p.heads // p.group)
        order = lines, section, self._tiles_a_line(p)
        return Pointer("offsets" if p.ragged else None), *sizes, *heads, *order, p.scoring

    def load(self, p: Attention) -> tuple[int, int, int]:
        """Returns the tiles that have work, all their blocks of keys, and the most that one has."""
        tiles = blocks = longest = 0
        for count, rows, keys in p.lengths:
            each = self._blocks(p, rows, keys)
            tiles, blocks = tiles + count * each.size, blocks + count * int(each.sum())
            longest = max(longest, int(each.max(initial=0)))
        return tiles * p.heads // p.group, blocks * p.heads // p.group, longest

    def _blocks(self, p: Attention, rows: int, keys: int) -> Array:
        ends = np.arange(ceil_div(rows, _STRIP) * p.group, 0, -self._strips)
        top, bottom = np.maximum(ends - self._strips, 0) // p.group, -(-ends // p.group)
        first = np.maximum(_STRIP * top + keys - rows + 1 - (p.window or keys + _STRIP), 0)
        end = np.minimum(_STRIP * bottom + keys - rows, keys) if p.causal else keys
        return np.asarray(np.maximum(-(-(end - first) // self.keys), 1))
