"""Holds the host's half of each tile scheduler: its grid, its parameters and its workspace."""

from typing import Any, NamedTuple

from ckprof.core.plan import Argument, Pointer, ceil_div, divisor, scratch_bytes
from ckprof.core.symbols import larger, smaller, uint32
from ckprof.core.tensor import Tensor

_MOST_OWNERS = 8  # the last to arrive adds all their accumulators alone
_LEAST_STEPS = 2  # of a part


class Schedule(NamedTuple):
    scheduler: str  # its name on the device
    clusters: int  # in the grid
    parameters: Argument
    scratch: tuple[Tensor, ...] = ()


class Split(NamedTuple):
    """Says how stream-K shares out the tiles of the last wave."""

    waves: int  # that are full
    tiles: int
    owners: int  # of each
    helpers: int
    helped_steps: int  # of each

    @classmethod
    def of(cls, tiles: int, steps: int, slots: int, handover_steps: int) -> "Split":
        """`handover_steps` is the cost of leaving one part's accumulators in the workspace."""
        waves, left = divmod(tiles, slots)
        if not left:
            return cls(waves, 0, 0, 0, 0)
        owners = larger(1, smaller(slots // left, smaller(steps // _LEAST_STEPS, _MOST_OWNERS)))
        each = ceil_div(left, larger(1, slots - owners * left))  # tiles for a helper
        # A helper should have handed over its last accumulators just as the owners end.
        helped = (steps - owners * each * handover_steps) // (owners * each + 1)
        if owners * left == slots or helped < _LEAST_STEPS:
            return cls(waves, left, owners, 0, 0)
        return cls(waves, left, owners, ceil_div(left, each), helped)

    @property
    def parts(self) -> int:
        return self.owners + 1 if self.helpers else self.owners


def persistent(tiles: int, steps: int, slots: int) -> Schedule:
    return Schedule("Persistent", smaller(tiles, slots), (_count(tiles), steps))


def over_groups(most_tiles: int, steps: int, slots: int, order: Argument) -> Schedule:
    return Schedule("OverGroups", smaller(most_tiles, slots), (_count(most_tiles), steps, order))


def cluster_split(tiles: int, steps: int, parts: int) -> Schedule:
    return Schedule("ClusterSplit", tiles, (divisor(parts), divmod(steps, parts)))


def first_pass(tiles: int, steps: int, parts: int) -> Schedule:
    return Schedule("FirstPass", tiles * parts, (divisor(tiles), divmod(steps, parts)))


def stream_k(split: Split, steps: int, slots: int, warps: int, tile_bytes: int) -> Schedule:
    """`warps` and `tile_bytes`, which counts fp32 accumulators, are those of a whole cluster."""
    scratch = (
        scratch_bytes("arrivals", 8 * larger(1, split.tiles) * warps),
        scratch_bytes("partials", larger(1, split.tiles * split.parts) * tile_bytes),
    )
    parameters: Argument = (
        *(Pointer(tensor.name) for tensor in scratch),
        *(_count(split.waves * slots), steps, divisor(split.tiles)),
        *(split.owners, split.helpers, split.helped_steps),
        divmod(steps - split.helped_steps, larger(1, split.owners)),
    )
    clusters = slots if split.waves else split.tiles * split.owners + split.helpers
    return Schedule("StreamK", clusters, parameters, scratch)


def _count(tiles: int) -> Any:
    """Clips the count. A problem with more tiles fits no GPU's memory, but may still be listed."""
    return uint32(smaller(tiles, 2**31 - 1))
