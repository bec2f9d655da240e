"""Decides at which sizes ckprof's kernel for a layer beats PyTorch's."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ckprof.core.problem import Problem
from ckprof.core.record import Record, Result, fastest
from ckprof.core.target import Target
from ckprof.deploy.dispatch import NEAR, Dispatch, Size, distance
from ckprof.deploy.tuner import Tuner, Winner
from ckprof.graphs.costs import Cost
from ckprof.graphs.nodes import example
from ckprof.ops.matmul.four_bit.checkpoint import INT4PACK

_LEAST_GAIN = 1.01
_SATURATED = 4096  # tokens. The GPU is full from here on, and one count is like another.
_NO_RIVAL = "no rival was timed"


class Extra(NamedTuple):
    """Holds a cost, as the bytes that it moves."""

    what: str
    nbytes: int
    is_by_size: bool  # it moves so many for each unit of the layer's size

    @classmethod
    def of(cls, cost: Cost, extent: Any) -> "Extra":
        nbytes = cost.passes * cost.value.numel() * cost.value.element_size()
        if cost.value.dim() == 1:
            return cls(cost.what, int(nbytes), False)
        return cls(cost.what, example(nbytes) // example(extent), True)

    def microseconds(self, size: int, target: Target) -> float:
        return target.copy_us(self.nbytes * (size if self.is_by_size else 1))


class Layer(NamedTuple):
    op: str
    problem: Problem  # at any size
    size: str  # the field that holds it
    value: int | None  # None in a graph that takes any
    device: int
    rival: str = "torch"
    extras: tuple[Extra, ...] = ()
    has_free_batch: bool = False  # its problem has the example's, and each call its own

    @property
    def tokens_in_a_unit(self) -> int:
        """Returns the tokens that one more of its size adds."""
        other = {"seq": "batch", "batch": "seq"}.get(self.size)
        return int(self.problem.values()[other]) if other else 1

    @property
    def label(self) -> str:
        return f"{self.op} {self.problem.replaced(**{self.size: self.value or 1}).label}"


class Contest(NamedTuple):
    """Holds the times at one size. A rival is None where it was not timed."""

    value: int
    record: Record  # of the winner alone
    compiled: Result | None  # what runs if the nodes are left to Inductor
    eager: Result | None  # what a replacement falls back on
    extra_us: float

    @classmethod
    def of(cls, winner: Winner, layer: Layer) -> "Contest":
        record, values = winner.record, winner.problem.values()
        assert record
        # PyTorch's kernel is the rival even where it misses ckprof's bound.
        timed = {each.name: x for each in record.baselines if (x := _with_time(each)).time_us}
        if values.get("packing") == INT4PACK:  # is private, so PyTorch has to read it the same way
            timed = {name: x for name, x in timed.items() if name == "torch" and x.is_ok}
        # A sweep's records have the library that PyTorch calls, unless they asked for PyTorch.
        library = timed.get("cublaslt" if values.get("activation") == "none" else "unfused")
        eager = timed.get("torch", library)
        own = timed.get(layer.rival, eager)
        compiled = fastest(filter(None, [timed.get("torch.compile"), own]))
        value, target = values[layer.size], Target.recorded(record.device)
        extra_us = sum(each.microseconds(value, target) for each in layer.extras)
        return cls(value, record, compiled, eager, extra_us)

    @property
    def ours(self) -> Result:
        return self.record.instances[0]

    @property
    def total_us(self) -> float:
        return self.ours.time_us + self.extra_us if self.ours.time_us else 0

    @property
    def rival_us(self) -> float:
        return (self.compiled and self.compiled.time_us) or self.total_us

    @property
    def gain(self) -> float | None:
        return self.rival_us / self.total_us if self.compiled and self.total_us else None

    def beats(self, rival: Result | None, extra_us: float = 0) -> bool:
        """Says whether ours is faster. The emulator has no times, and stands in for tests."""
        if not (rival and rival.time_us and self.ours.time_us):
            return self.record.backend == "emulator"
        ours = replace(self.ours, time_us=self.ours.time_us + extra_us)
        return rival.time_us > _LEAST_GAIN * (ours.time_us or 0) and not ours.ties_with(rival)


def _with_time(result: Result) -> Result:
    if "time_us" not in result.metrics:
        return result
    time_us, noise = (float(result.metrics.get(name, 0)) for name in ("time_us", "noise"))
    return replace(result, time_us=time_us, noise=noise)


class Choice:
    """Holds a problem's winners, for all the layers that have it."""

    def __init__(self, tuner: Tuner, winners: Sequence[Winner], size: str) -> None:
        self.op, self.problem, self._size = tuner.op, winners[0].problem, size
        self._winners = sorted(winners, key=lambda each: each.problem.values()[size])
        self._tuner, self._dispatches = tuner, dict[bool, Dispatch]()

    def dispatch(self, value: int | None) -> Dispatch:
        """It is made on demand, as serving other sizes than the tuned one takes checks."""
        is_general = [each.problem.values()[self._size] for each in self._winners] != [value]
        if is_general not in self._dispatches:
            leader, axis = self.problem.tensors()[0].name, int(self._size == "seq")
            size = Size(self._size, leader, axis) if is_general else None
            self._dispatches[is_general] = Dispatch(self._tuner, self._winners, size)
        return self._dispatches[is_general]

    def contests(self, layer: Layer) -> list[Contest]:
        """Returns those that bear on a layer: all, or the nearest if that is near its size."""
        every = [Contest.of(winner, layer) for winner in self._winners]
        if (value := layer.value) is None:
            return every
        nearest, most = (
            min(every, key=lambda x: distance(value, x.value)),
            _SATURATED // layer.tokens_in_a_unit + 1,
        )
        is_near = distance(min(value, most), min(nearest.value, most)) <= NEAR
        return [nearest] if is_near or nearest.record.backend == "emulator" else []

    def why_left(self, layer: Layer) -> str | None:
        """Returns None if the layer's nodes are to be taken from Inductor."""
        if not (contests := self.contests(layer)):
            return "no tuned size is near"
        if layer.value is not None:
            pays = contests[0].beats(contests[0].compiled, contests[0].extra_us)
        elif gains := [x.gain / _loss_to_eager(x) for x in contests if x.gain]:
            pays = statistics.geometric_mean(gains) > _LEAST_GAIN
        else:
            pays = all(each.record.backend == "emulator" for each in contests)
        if pays:
            return None
        if not any(each.gain for each in contests):
            return _NO_RIVAL
        is_faster = layer.extras and all(each.beats(each.compiled) for each in contests)
        return f"it does not pay for {layer.extras[0].what}" if is_faster else "kept PyTorch's"

    def runs(self, layer: Layer, value: int) -> bool:
        """Says whether a replacement calls ckprof's kernel at this size, rather than PyTorch's."""
        if layer.value is not None:
            return True
        return any(each.beats(each.eager) for each in self.contests(layer._replace(value=value)))


def _loss_to_eager(contest: Contest) -> float:
    """Returns the factor by which falling back changes a replacement's time."""
    return 1 if contest.beats(contest.eager) else contest.record.speedup(contest.eager) or 1
