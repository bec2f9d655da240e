"""Works out how much of a GPU a launch fills, by the rules of CUDA's occupancy calculator."""

import math
from typing import NamedTuple

from ckprof.core.plan import KernelLaunch, ceil_div, round_up
from ckprof.core.target import Target

_QUARTER_REGISTERS = 16384  # a warp's registers all lie in one quarter of an SM
_RESERVED_SHARED = 1024  # bytes for each block


class Occupancy(NamedTuple):
    shared_bytes: int  # of a block, static and dynamic
    occupancy: float  # the share of an SM's warps that can be resident
    waves: float  # its blocks, or the tiles of a persistent kernel, over those that run at once


def importance(launch: KernelLaunch) -> tuple[int, int]:
    """Ranks a plan's launches. Those that only repack or add up have no dynamic shared memory."""
    return launch.shared_bytes, math.prod(launch.grid) * math.prod(launch.block)


def share_of_sm(shared_bytes: int, blocks: int) -> int:
    """Returns the shared memory of each of an SM's blocks, where one alone has `shared_bytes`."""
    return (shared_bytes + _RESERVED_SHARED) // blocks - _RESERVED_SHARED


def block_limits(
    launch: KernelLaunch, registers: int, static_shared: int, target: Target
) -> dict[str, int]:
    """Returns how many blocks an SM has room for, by each thing that limits them."""
    warps, shared = ceil_div(math.prod(launch.block), 32), static_shared + launch.shared_bytes
    by_registers = 4 * (_QUARTER_REGISTERS // round_up(32 * max(registers, 1), 256))
    room, each = (x + _RESERVED_SHARED for x in (target.shared_bytes, round_up(shared, 128)))
    return {
        "block size": min(target.resident_blocks, target.resident_warps // warps),
        "registers": by_registers // warps,
        "shared memory": room // each,
    }


def occupancy(
    launch: KernelLaunch, registers: int, static_shared: int, target: Target
) -> Occupancy:
    warps, shared = ceil_div(math.prod(launch.block), 32), static_shared + launch.shared_bytes
    blocks = min(block_limits(launch, registers, static_shared, target).values())
    grid, at_once = math.prod(launch.grid), max(1, blocks) * target.multiprocessors
    tiles = launch.tiles or grid
    if tiles > grid and not target.emulated:
        at_once = min(at_once, grid)
    share = blocks * warps / target.resident_warps
    return Occupancy(shared, round(share, 4), float(f"{tiles / at_once:.4g}"))
