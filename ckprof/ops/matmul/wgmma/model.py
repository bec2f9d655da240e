"""Estimates a wgmma GEMM's time from its waves, traffic and fixed costs, to rank instances.

Times are in microseconds, and rates in bytes a microsecond. The constants are a least-squares fit
to timings on Hopper.
"""

from ckprof.core.estimates import slowest
from ckprof.core.plan import ceil_div
from ckprof.core.target import Target
from ckprof.ops.matmul.description import GPC_BLOCKS, Matmul
from ckprof.ops.matmul.model import as_plain, operand_bytes
from ckprof.ops.matmul.wgmma.config import LINE, Config, steps_of

_START = 2.6
_CLUSTER_START = 0.056
_CYCLES = 1690  # in a microsecond, under load
_LEAST_STEP = 0.097
_LATENCY = 0.94  # of a load, which the stages in flight have to cover
_INTO_A_BLOCK = 180e3
_FROM_L2_IN_CLUSTERS = 72e3  # for each SM, with all of them loading
_FROM_L2_MERGED = 45e3  # likewise, of what a GPC's blocks ask for between them
_MEMORY_SHARE = 0.9  # of its peak
# Where power sets the clock, a step costs its arithmetic, and more for each byte that it moves.
_POWER = 0.763
_POWER_OF_SLAB = 0.0099
_POWER_OF_LOADS = 880e3
_POWER_OF_L2 = 900e3
_STORE = 42e3
_FLIPPED_STORE = 1.3  # times as long, where a split k has each warp store by itself
_ACTIVATION = 1.4
_GATHER = 0.3
_GATHER_RATE = 35e3
_FLAG = 1.8
_HANDOVER_RATE = 67e3
_SECOND_PASS = 2.9


def microseconds(c: Config, p: Matmul, target: Target) -> float:
    memory = operand_bytes(p) / (_MEMORY_SHARE * 1e3 * target.peak_gbps)
    p = as_plain(p, c.tile_m * c.cluster_m)
    tiles, steps, slots = c.tiles(p), steps_of(p), target.resident_clusters(c.cluster)
    parts, accumulator_bytes = c.first_pass_parts(p, target), 4 * c.tile_m * c.tile_n
    full_waves, last_wave = divmod(tiles * parts, slots)
    each = last_steps = ceil_div(steps, parts * c.split_k)
    later_waves = full_waves if last_wave else full_waves - 1
    fixed = _START + (_CLUSTER_START if c.multicast_blocks > 1 else 0)
    if c.split_k > 1:
        fixed += _GATHER + accumulator_bytes / _GATHER_RATE + later_waves * _START
    if c.two_pass:
        fixed += _SECOND_PASS + 8 * parts * p.d.tensor.count / (_STORE * target.multiprocessors)
    if c.stream_k and (split := c.split(p, slots)).parts > 1:
        last_wave = split.tiles * split.owners + split.helpers
        last_steps = ceil_div(steps - split.helped_steps, split.owners)
        handovers = split.parts - 1 if split.owners == 1 else split.parts
        fixed += handovers * (_FLAG + accumulator_bytes / _HANDOVER_RATE)
    if c.repack:
        fixed += target.copy_us(2 * sum(matrix.tensor.nbytes for matrix in (p.a, p.b, p.d)))

    # A narrow wgmma waits for its a, of 64 rows, from shared memory.
    multiply = c.tile_m / 64 * max(2 * c.tile_n, 64 + c.tile_n) / _CYCLES / (2 if p.a.sparse else 1)
    a, b = _loads(c, p)
    loaded, requested = (a + b) / _INTO_A_BLOCK, a / c.cluster_n + b / c.cluster_m
    from_l2 = requested / _FROM_L2_IN_CLUSTERS if c.cluster > 1 else _merged(c, p, a, b)
    from_l2 *= c.cluster / target.multiprocessors  # for each cluster that is running
    alone = slowest(multiply, _LEAST_STEP, _LATENCY / (c.stages - 1), loaded)
    busy = full_waves * each * slowest(alone, slots * from_l2)
    if last_wave:
        busy += last_steps * slowest(alone, last_wave * from_l2)

    store = p.out_dtype.nbytes(c.tile_m * c.tile_n) / _STORE
    store *= _FLIPPED_STORE if p.d.transposed and (c.stream_k or c.split_k > 1) else 1
    store *= 1 if p.epilogue == "PLAIN" else _ACTIVATION
    busy += later_waves * (max(0, store - steps * alone) if c.is_pingpong else store)
    energy = _POWER * multiply + _POWER_OF_SLAB * c.tile_m / 64
    energy += (a + b) / _POWER_OF_LOADS + requested / _POWER_OF_L2
    power = energy * steps * tiles * c.multicast_blocks / target.multiprocessors
    return (fixed + store + slowest(busy, memory, power)) * _for_stages(c, p, target, later_waves)


def _loads(c: Config, p: Matmul) -> tuple[float, float]:
    """Returns the mean bytes of a and of b in a block's step. Nothing past an edge is loaded."""
    down = ceil_div(p.m, c.tile_m * c.cluster_m) * c.cluster_m
    across = ceil_div(p.n, c.tile_n * c.cluster_n) * c.cluster_n
    return LINE * p.m / down / (2 if p.a.sparse else 1), LINE * p.n / across


def _merged(c: Config, p: Matmul, a: float, b: float) -> float:
    """Returns a step's time to load from the L2, where a GPC's blocks take one patch of tiles."""
    wide = min(ceil_div(p.n, c.tile_n), GPC_BLOCKS / p.patch_height(c.tile_m, c.tile_n))
    high = min(ceil_div(p.m, c.tile_m), GPC_BLOCKS / wide)
    return (a / wide + b / high) / _FROM_L2_MERGED


def _for_stages(c: Config, p: Matmul, target: Target, later_waves: int) -> float:
    """Returns a penalty for the stage count.

    One stage fewer pays only if the epilogue needs room.
    """
    spare = target.shared_bytes - c.pipeline_bytes(p) - c.stage_bytes(p)
    if spare >= 4096:
        return 1.015
    return 1.015 if later_waves and c.store_room(p, target) < 128 and steps_of(p) < 32 else 1
