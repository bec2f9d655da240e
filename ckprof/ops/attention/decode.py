"""Defines the instances of `decode.cu`."""

from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

from ckprof.core.instance import Instance
from ckprof.core.occupancy import share_of_sm
from ckprof.core.plan import (
    Argument,
    Kernel,
    KernelLaunch,
    Plan,
    Pointer,
    ceil_div,
    divisor,
    scratch_bytes,
)
from ckprof.core.symbols import larger, smaller
from ckprof.core.target import Target
from ckprof.ops.attention.heads import LENGTH
from ckprof.ops.attention.mma import lacks_type, pitch
from ckprof.ops.attention.paged import Decode

_SOURCE, _JOIN = (Path(__file__).with_name(name) for name in ("decode.cu", "join.cu"))
_WARPS, _MOST_JOINING_WARPS = 2, 8  # in a block
_HEADS = 16  # of queries, that one warp takes
_LATENCY_US = 1.0  # of a load, which the bytes in flight have to cover
_PART_US = 0.01  # to join each


@dataclass(frozen=True)
class Streams(Instance[Decode]):
    family = "mma"
    name_format = "mma_k{keys}_s{stages}_w{warps}"
    keys: int  # in a step
    stages: int
    warps: int  # on each SM

    def _shared_bytes(self, p: Decode) -> int:
        return _WARPS * (_HEADS + 2 * self.stages * self.keys) * pitch(p)

    def unsupported(self, problem: Decode, target: Target) -> str | None:
        if self._shared_bytes(problem) > share_of_sm(target.shared_bytes, self.warps // _WARPS):
            return f"an SM lacks the shared memory for {self.warps} such warps"
        if problem.batch * ceil_div(problem.kv_seq, self.keys) >= 1 << 30:
            return "there are too many steps to number"
        return lacks_type(problem, target)

    def _shares(self, p: Decode, target: Target) -> int:
        """Returns as many as fill the GPU, but no more than there can be steps."""
        most = p.batch * ceil_div(smaller(p.kv_seq, p.window or LENGTH.most), self.keys)
        workers = self.warps * target.persistent_clusters(1)
        return larger(1, smaller(workers // _warps_a_share(p), most))

    @property
    def approach(self) -> Hashable:
        return self.warps

    def estimate(self, problem: Decode, target: Target) -> float:
        shares = self._shares(problem, target.whole_gpu)
        steps = ceil_div(problem.seen_keys, self.keys * shares)
        waiting = _LATENCY_US * (1 + steps / (self.stages - 1))
        joining = target.copy_us(0) + _PART_US * shares / max(1, len(problem.drawn_lengths))
        streaming = target.copy_us(problem.bytes)
        return max(waiting, streaming) + min(waiting, streaming) / 8 + joining

    def plan(self, problem: Decode, target: Target) -> Plan:
        p, shares = problem, self._shares(problem, target)
        scratch = (
            scratch_bytes("parts", (shares + p.batch) * p.heads * (4 * p.head_dim + 16)),
            scratch_bytes("shares", 8 * p.batch),
        )
        paged: Argument = (
            *map(Pointer, ("page_table", "lengths", "parts", "shares")),
            *(p.batch, p.heads, p.kv_heads, p.cache_pages, p.table_width),
            *(p.window or (1 << 31) - 1, divisor(p.page_size), p.scoring),
        )
        sizes = {"step_keys": self.keys, "stages": self.stages, "warps": _WARPS, "fragments": 1}
        summing = KernelLaunch(
            Kernel.of(_SOURCE, "attention_decode", **p.constants, **sizes),
            (ceil_div(shares * _warps_a_share(p), _WARPS),),
            (32 * _WARPS,),
            (*map(Pointer, "qkv"), paged, shares),
            self._shared_bytes(p),
        )
        join = Kernel.of(_JOIN, "join_parts", **p.constants)
        grid, arguments = (p.batch * p.heads,), (Pointer("o"), paged)
        team = smaller(ceil_div(shares, 2 * p.batch), _MOST_JOINING_WARPS)
        joining = KernelLaunch(join, grid, (32 * team,), arguments)
        return Plan((summing, joining), scratch=scratch)


def _warps_a_share(p: Decode) -> int:
    return p.kv_heads * ceil_div(p.heads // p.kv_heads, _HEADS)


INSTANCES = tuple(Streams.space(keys=[16, 32], stages=[2, 3, 4, 6], warps=[2, 4, 6, 8, 12]))
