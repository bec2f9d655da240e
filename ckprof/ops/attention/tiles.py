"""Holds the host's half of `tiles.cuh`."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from ckprof.core.dtypes import Array
from ckprof.core.plan import Argument, Kernel, Pointer, ceil_div
from ckprof.core.symbols import larger, smaller
from ckprof.core.target import Target
from ckprof.ops.attention.problem import Attention

_L2_SHARE = 3  # a section's keys and values take one part in so many of the L2
_USUAL_L2_BYTES = 40 << 20
_MOST_TILES = 1 << 30


class Tiling(NamedTuple):
    rows: int
    heads: int
    keys: int  # in a block

    def kernel(self, p: Attention, source: Path, entry: str, **constants: object) -> Kernel:
        masks = {"causal": p.causal, "windowed": bool(p.window), "ragged": p.ragged}
        sizes = {"tile_rows": self.rows, "tile_heads": self.heads, "tile_n": self.keys}
        return Kernel.of(source, entry, **p.constants, **masks, **sizes, **constants)

    def _lines(self, p: Attention) -> int:
        return p.heads // self.heads * (1 if p.ragged else p.batch)

    def _tiles_a_line(self, p: Attention) -> int:
        return p.rows // self.rows + p.batch if p.ragged else ceil_div(p.rows, self.rows)

    def tiles(self, p: Attention) -> int:
        """In a ragged batch, some of them are empty."""
        return self._lines(p) * self._tiles_a_line(p)

    def misfit(self, p: Attention) -> str | None:
        if p.group % self.heads:
            return f"its tiles take {self.heads} query heads of one KV head"
        return "there are too many tiles to number" if self.tiles(p) > _MOST_TILES else None

    def argument(self, p: Attention, target: Target) -> Argument:
        """Returns the struct `Attention`. Without a mask, no tile has a reason to go first."""
        lines, section = self._lines(p), p.group // self.heads
        if p.ragged:
            section = lines
        elif p.causal:
            room = (target.l2_bytes or _USUAL_L2_BYTES) // _L2_SHARE
            fitting = section * larger(
                1, room // larger(1, p.dtype.nbytes(2 * p.keys * p.head_dim))
            )
            section *= ceil_div(lines, section * ceil_div(lines, fitting))
        sizes = p.batch, p.rows, p.keys, p.group, smaller(p.window or 0, p.keys)
        order = p.heads // self.heads, lines, section, self._tiles_a_line(p)
        return Pointer("offsets" if p.ragged else None), *sizes, *order, p.scoring

    def load(self, p: Attention) -> tuple[int, int, int]:
        """Returns the tiles that have work, all their blocks of keys, and the most that one has."""
        tiles = blocks = longest = 0
        for count, rows, keys in p.lengths:
            each = self._blocks(p, rows, keys)
            tiles, blocks = tiles + count * each.size, blocks + count * int(each.sum())
            longest = max(longest, int(each.max(initial=0)))
        return tiles * p.heads // self.heads, blocks * p.heads // self.heads, longest

    def _blocks(self, p: Attention, rows: int, keys: int) -> Array:
        own_keys = np.arange(0, rows, self.rows) + keys - rows
        first = np.maximum(own_keys + 1 - p.window, 0) if p.window else 0 * own_keys
        end = np.minimum(own_keys + self.rows, keys) if p.causal else keys
        return np.asarray(np.maximum(-(-(end - first) // self.keys), 1))
