"""One timed burst of a plan: a graph over rotating sets of buffers."""

import time

from ckprof.backends.base import Timer
from ckprof.core.plan import Plan, ceil_div
from ckprof.core.problem import Problem
from ckprof.core.settings import Settings
from ckprof.core.target import Target
from ckprof.profiler.check.checker import Verdict
from ckprof.profiler.workload import Workload

_MOST_SETS = 64
_MOST_LAUNCHES = 64  # in one graph
_LEAST_FLUSHED = 16  # launches after a flush, over which the cost of the events is spread
_BURST_SECONDS = 1e-3  # long enough for the events' resolution, too short to reach the power limit
_SUSTAINED_SECONDS = 0.1
_MOST_REST = 2e-3
_LOW_POWER_BYTES = 1 << 20  # a smaller problem leaves most of the GPU idle, and needs no rest


def sets_wanted(problem: Problem, target: Target, settings: Settings) -> int:
    """Enough that a set has left the L2 by its next turn."""
    if settings.cache == "hot":
        return 1
    return min(_MOST_SETS, 2 + 2 * target.l2_bytes // _touched_bytes(problem))


def _touched_bytes(problem: Problem) -> int:
    return min(problem.bytes, sum(tensor.nbytes for tensor in problem.tensors()))


class Burst:
    def __init__(self, timer: Timer, workload: Workload, plan: Plan) -> None:
        self._timer, self._workload = timer, workload
        target, settings, watch = workload.target, workload.settings, workload.watch
        sets = workload.sets
        self._runs = workload.bind(plan, sets)
        rotation = sets * _touched_bytes(workload.problem)
        self._flush = settings.cache == "cold" and (sets == 1 or rotation <= 2 * target.l2_bytes)
        self._rests = not settings.sustained and workload.problem.bytes > _LOW_POWER_BYTES
        with watch():
            for call in self._runs.setup:
                call()
            rough = timer.seconds(self._runs.steps[:1])
        if settings.sustained:
            wanted = settings.repeat or round(_SUSTAINED_SECONDS / rough)
        else:
            wanted = settings.repeat or round(_BURST_SECONDS / rough)
        asked = settings.repeat or settings.sustained
        laps = max(1, min(wanted, _MOST_LAUNCHES) // sets)
        if self._flush:  # each set is cold once, however few of them are visited
            laps, sets = 1, sets if asked else min(sets, max(_LEAST_FLUSHED, wanted // 4))
        self._launches = laps * sets
        self._replays = max(1, ceil_div(wanted, self._launches)) if asked else 1
        self._graph = timer.capture(list(self._runs.steps[:sets]) * laps)
        if settings.warmup:
            with watch():
                timer.seconds([self._graph] * ceil_div(settings.warmup, self._launches))

    def seconds_a_launch(self) -> float:
        if self._flush:
            seconds = sum(
                self._timer.seconds([self._graph], flush=True) for _ in range(self._replays)
            )
        else:
            seconds = self._timer.seconds([self._graph] * self._replays)
        if self._rests and seconds > _BURST_SECONDS / 2:
            time.sleep(min(seconds, _MOST_REST))
        return seconds / (self._launches * self._replays)

    def check(self, bound: str) -> Verdict:
        """Of the very graph that was timed, unless it would update its inputs more than once."""
        once = self._workload.works_in_place and self._launches > self._workload.sets
        calls = self._runs.steps[:1] if once else [self._graph]
        return self._workload.trial(calls, self._runs, bound)
