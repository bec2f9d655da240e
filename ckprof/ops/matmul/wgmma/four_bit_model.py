"""Estimates the time of a wgmma GEMM with 4-bit weights, to rank instances.

Times are in microseconds, and rates in bytes a microsecond. The constants are a least-squares fit
to timings on Hopper.
"""

from ckprof.core.estimates import slowest
from ckprof.core.plan import ceil_div
from ckprof.core.target import Target
from ckprof.ops.matmul.description import Matmul
from ckprof.ops.matmul.four_bit import slab
from ckprof.ops.matmul.model import as_plain, operand_bytes
from ckprof.ops.matmul.wgmma.config import LINE, Config, steps_of

_START = 3.54
_CLUSTER_START = 0.331
_MEMORY_SHARE = 0.9  # of its peak
# One warpgroup's step: its own instructions, each slab's unpacking, and each column's wgmmas.
_STEP, _UNPACKING, _COLUMN = 0.162, 0.071, 0.00159
# What a slab takes of an SM, which all its warpgroups share: to unpack, and for each column.
_SM_UNPACKING, _SM_COLUMN = 0.16, 0.00231
_E2M1 = 1.1  # MXFP4's unpacking, over int4's
_CUT = 2.53  # the launch that cuts groups into tiles
_LATENCY = 1.03  # of a load, which the stages in flight have to cover
_INTO_A_BLOCK = 97.1e3
_FROM_L2 = 145e3  # for each SM, with all of them loading
_STORE = 40.4e3
_GATHER, _GATHER_RATE = 0.32, 57e3
_FLAG, _HANDOVER_RATE = 6.24, 81.8e3


def microseconds(c: Config, p: Matmul, target: Target) -> float:
    memory = operand_bytes(p) / (_MEMORY_SHARE * 1e3 * target.peak_gbps)
    cut = _CUT if p.groups and c.split_k == 1 else 0
    unpacking = _E2M1 if p.constants["is_mxfp4"] else 1
    p = as_plain(p, c.tile_n * c.cluster_n)
    places = target.resident_clusters(c.cluster)
    tiles, steps, slots = c.tiles(p), steps_of(p), c.resident * places
    full_waves, last_wave = divmod(tiles, slots)
    each = last_steps = ceil_div(steps, c.split_k)
    later_waves = full_waves if last_wave else full_waves - 1
    sums = 4 * c.tile_m * c.tile_n
    fixed = _START + cut + (_CLUSTER_START if c.cluster > 1 else 0)
    if c.split_k > 1:
        fixed += _GATHER + sums / _GATHER_RATE + later_waves * _START
    if c.stream_k and (split := c.split(p, slots)).parts > 1:
        last_wave = split.tiles * split.owners + split.helpers
        last_steps = ceil_div(steps - split.helped_steps, split.owners)
        fixed += _FLAG + split.parts * sums / _HANDOVER_RATE

    slabs = c.tile_m // slab.ROWS
    a, b = slabs * slab.LEAST_BYTES, 2 * LINE * p.n / ceil_div(p.n, c.tile_n)
    of_a_warpgroup = _STEP + slabs * 4 / c.warps * slowest(
        unpacking * _UNPACKING, _COLUMN * c.tile_n
    )
    of_an_sm = slowest(
        slabs * unpacking * _SM_UNPACKING, slabs * _SM_COLUMN * c.tile_n, (a + b) / _INTO_A_BLOCK
    )
    from_l2 = (a / c.cluster_n + b / c.cluster_m) / _FROM_L2 * c.cluster / target.multiprocessors

    def step(clusters: int) -> float:
        on_an_sm = ceil_div(clusters, places)
        waiting = _LATENCY / (c.stages - 1)
        return slowest(of_a_warpgroup, waiting, on_an_sm * of_an_sm, clusters * from_l2)

    busy = full_waves * each * step(slots) + (last_steps * step(last_wave) if last_wave else 0)
    store = p.out_dtype.nbytes(c.tile_m * c.tile_n) / p.stacked / _STORE
    busy += 0 if c.is_pingpong else later_waves * store
    return fixed + store + slowest(busy, memory)
