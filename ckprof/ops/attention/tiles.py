"""Holds the host's half of `tiles.cuh`."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from ckprof.core.dtypes import Array
from ckprof.core.plan import Argument, Kernel, Pointer, ceil_div, divisor, round_up
from ckprof.core.symbols import larger, smaller
from ckprof.core.target import Target
from ckprof.ops.attention.problem import Attention

_LEAST_LINES = 16  # in a section, so that its tiles come in many of each length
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

    def _sections(self, p: Attention, target: Target) -> tuple[int, int, int]:
        """Returns a section's lines and tiles, and the number of the last one.

        Under a mask it fills pairs of rounds, in which each SM gets a long tile and a short one.
        """
        lines, each = self._lines(p), self._tiles_a_line(p)
        if p.ragged:
            return lines, lines * each, 0
        if not p.causal:  # no tile has a reason to go first
            return 1, each, lines - 1
        tiles = round_up(_LEAST_LINES * each, 2 * target.persistent_clusters(1))
        return tiles // each, tiles, larger(1, lines // (tiles // each)) - 1

    def tiles(self, p: Attention, target: Target) -> int:
        """Some of them may be empty."""
        lines, tiles, last = self._sections(p, target)
        return last * tiles + (self._lines(p) - last * lines) * self._tiles_a_line(p)

    def misfit(self, p: Attention) -> str | None:
        is_too_large = (
            larger(self._lines(p), _LEAST_LINES) * self._tiles_a_line(p) * self._strips
            > _MOST_STRIPS
        )
        return "there are too many tiles to number" if is_too_large else None

    def argument(self, p: Attention, target: Target) -> Argument:
        """Returns the struct `Attention`."""
        sizes = p.batch, p.rows, p.keys, smaller(p.window or 0, p.keys)
        heads = divisor(p.group), divisor(p.heads // p.group)
        order = (
            self._lines(p),
            self._tiles_a_line(p),
            *self._sections(p, target),
            self.tiles(p, target),
        )
        return Pointer("offsets" if p.ragged else None), *sizes, *heads, *order, p.scoring

    def load(self, p: Attention, sms: int) -> tuple[int, float]:
        """Returns the tiles and the blocks of keys that the busiest SM takes."""
        each = [(count, self._blocks(p, rows, keys)) for count, rows, keys in p.lengths if rows]
        lines = p.heads // p.group
        tiles = lines * sum(count * blocks.size for count, blocks in each)
        if not tiles:
            return 0, 0
        mean = lines * sum(count * int(blocks.sum()) for count, blocks in each) / sms
        shortest, longest = (pick(int(pick(x.tolist())) for _, x in each) for pick in (min, max))
        rounds = ceil_div(tiles, sms)
        return rounds, max(longest, mean + (rounds - tiles / sms) * shortest)

    def _blocks(self, p: Attention, rows: int, keys: int) -> Array:
        ends = np.arange(ceil_div(rows, _STRIP) * p.group, 0, -self._strips)
        top, bottom = np.maximum(ends - self._strips, 0) // p.group, -(-ends // p.group)
        first = np.maximum(_STRIP * top + keys - rows + 1 - (p.window or keys + _STRIP), 0)
        end = np.minimum(_STRIP * bottom + keys - rows, keys) if p.causal else keys
        return np.asarray(np.maximum(-(-(end - first) // self.keys), 1))
