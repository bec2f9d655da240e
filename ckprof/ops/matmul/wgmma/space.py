"""The instances of `wgmma.cu`. Each wins somewhere on an H100."""

from functools import partial

from ckprof.ops.matmul.wgmma.instance import Wgmma

# Each takes tile_m, tile_n, cluster_m, cluster_n and stages.
_pingpong, _coop = partial(Wgmma, "pingpong"), partial(Wgmma, "cooperative")

INSTANCES = (
    # Short sums, whose epilogue has to hide
    _pingpong(128, 192, 2, 1, 4),
    _pingpong(128, 192, 2, 1, 5),
    _pingpong(128, 192, 1, 2, 5),
    _pingpong(128, 192, 1, 1, 5),
    _pingpong(192, 128, 1, 2, 5),
    _pingpong(128, 128, 2, 1, 6),
    _pingpong(128, 128, 1, 2, 6),
    # Long sums
    _coop(128, 256, 2, 1, 4),
    _coop(256, 128, 1, 2, 4),
    _coop(256, 160, 1, 2, 4),
    _coop(256, 192, 2, 1, 3),
    # About one tile for each multiprocessor
    _coop(128, 208, 2, 1, 5),
    _coop(128, 192, 2, 1, 5),
    _coop(128, 160, 2, 1, 6),
    _coop(128, 144, 2, 1, 6),
    _coop(128, 128, 1, 1, 6),
    _coop(128, 112, 2, 1, 7),
    _coop(128, 112, 1, 1, 7),
    _coop(128, 96, 2, 1, 7),
    _coop(128, 64, 2, 1, 9),
    _coop(128, 32, 1, 1, 10),
    _pingpong(128, 64, 2, 1, 8),
    _pingpong(64, 192, 1, 1, 6),
    _pingpong(64, 128, 2, 1, 8),
    _pingpong(64, 64, 2, 1, 10),
    _pingpong(64, 64, 1, 2, 8),
    _pingpong(64, 64, 1, 1, 8),
    _coop(128, 208, 2, 1, 5, flip=True),
    _coop(128, 160, 2, 1, 6, flip=True),
    _coop(128, 144, 2, 1, 6, flip=True),
    _coop(128, 96, 1, 1, 7, flip=True),
    _coop(128, 80, 1, 1, 8, flip=True),
    _pingpong(64, 96, 2, 1, 8, flip=True),
    _pingpong(64, 48, 1, 1, 10, flip=True),
    # Fewer tiles than that, which leaves room for clusters of four
    _coop(128, 96, 4, 1, 7),
    *(_coop(128, 64, 1, 4, 9, flip=flip) for flip in (False, True)),
    *(_pingpong(64, 96, 4, 1, 10, flip=flip) for flip in (False, True)),
    _pingpong(64, 64, 4, 1, 10),
    # A few rows: these stream b
    *(_coop(128, n, 1, 1, 9, flip=True) for n in (48, 16)),
    *(_pingpong(64, n, 1, 1, 10, split_k=k, flip=True) for n in (32, 16) for k in (1, 2, 4)),
    # Few tiles and a long k
    _coop(128, 128, 1, 1, 6, split_k=2),
    *(_coop(128, 64, 1, 1, 8, split_k=k) for k in (2, 3, 6)),
    *(_pingpong(64, 64, 1, 1, 8, split_k=k) for k in (2, 3, 6)),
    _coop(128, 192, 1, 1, 5, two_pass=True),
    _coop(128, 128, 1, 1, 6, two_pass=True),
    _coop(128, 64, 1, 1, 8, two_pass=True),
    _pingpong(64, 64, 1, 1, 8, two_pass=True),
    # Odd sizes, and layouts that wgmma cannot read
    _pingpong(192, 128, 1, 2, 5, repack=True),
    _coop(128, 256, 2, 1, 4, repack=True),
    _coop(128, 128, 1, 1, 6, repack=True),
    _pingpong(64, 64, 1, 1, 8, repack=True),
    _coop(128, 48, 1, 1, 9, flip=True, repack=True),
    _coop(128, 64, 1, 1, 8, two_pass=True, repack=True),
)

# A sparse a is half the size, so tall tiles that share b move the least.
SPARSE_INSTANCES = (
    _coop(256, 192, 2, 1, 4),
    _coop(256, 192, 1, 2, 4),
    _coop(256, 128, 2, 1, 6),
    _coop(256, 128, 1, 2, 5),
    _coop(128, 256, 2, 1, 5),
    _coop(128, 256, 1, 1, 5),
    _coop(128, 192, 2, 1, 6),
    _coop(128, 128, 2, 1, 8),
    _coop(128, 128, 1, 1, 8),
    _coop(256, 64, 1, 2, 7),
    _coop(128, 64, 1, 1, 8),
    _coop(128, 256, 1, 1, 5, split_k=2),
    _coop(128, 64, 1, 1, 8, split_k=2),
    _pingpong(128, 192, 2, 1, 6),
    _pingpong(128, 192, 2, 1, 5),
    _pingpong(64, 64, 1, 1, 8),
)
