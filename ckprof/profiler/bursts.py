"""Times one burst of a plan, which is a graph over rotating sets of buffers."""

import math
import time
from collections.abc import Mapping
from typing import Any

from ckprof.backends.base import Timer, Work
from ckprof.core.errors import Unsupported
from ckprof.core.plan import Plan, ceil_div
from ckprof.core.problem import Problem
from ckprof.core.settings import Settings
from ckprof.core.target import Target
from ckprof.profiler.figures import launched_figures
from ckprof.verify.draws import main_draw
from ckprof.verify.verdict import Verdict
from ckprof.verify.workload import Workload

_MOST_SETS = 64
_NEGLIGIBLE_SECONDS = 5e-7  # of writing to memory, which any launch takes longer than
_MOST_LAUNCHES = 64  # in one graph
_LEAST_FLUSHED = 16  # launches after a flush, over which the cost of the events is spread
_BURST_SECONDS = 1e-3  # long enough for the events' resolution, too short to reach the power limit
_HOPELESS = 3  # times the best. One launch of so slow a kernel is a burst, if it is long enough.
_SUSTAINED_SECONDS = 0.1
_MOST_REST = 2e-3
_LOW_POWER_BYTES = 1 << 20  # a smaller problem leaves most of the GPU idle, and needs no rest
_IN_PLACE_BYTES = 4 << 30  # in all sets; a burst over so many is long enough


def sets_wanted(problem: Problem, target: Target, settings: Settings) -> int:
    """Returns enough sets of buffers that each has left the L2 by its next turn."""
    if settings.cache == "hot":
        return 1
    sets = 2 + 2 * target.l2_bytes // _touched_bytes(problem)
    # A flush makes reads cold, but not writes: only rotating pushes those out to memory.
    written = min(problem.bytes, sum(t.nbytes for t in problem.tensors() if t.is_written))
    if written < _NEGLIGIBLE_SECONDS * target.peak_gbps * 1e9:
        sets = min(sets, _MOST_SETS)
    if problem.works_in_place:  # a burst then has as many launches as there are sets
        return max(sets, min(_LEAST_FLUSHED, _IN_PLACE_BYTES // _touched_bytes(problem)))
    return sets


def unrestored_by(problem: Problem, settings: Settings) -> str | None:
    """Returns any flag that leaves no chance to restore in-place tensors between launches."""
    if not problem.works_in_place:
        return None
    if settings.sustained:
        return "--sustained"
    return "--cache hot" if settings.cache == "hot" and settings.repeat != 1 else None


def _touched_bytes(problem: Problem) -> int:
    return max(1, min(problem.bytes, sum(tensor.nbytes for tensor in problem.tensors())))


class Burst:
    def __init__(
        self, timer: Timer, workload: Workload, plan: Plan, bound: str, best: float = math.inf
    ) -> None:
        self._timer, self._workload, self._bound = timer, workload, bound
        self._draw = main_draw(workload.settings)
        target, settings, watch = workload.target, workload.settings, workload.watch
        sets = workload.sets
        self._runs = workload.bind(plan, sets)
        rotation = sets * _touched_bytes(workload.problem)
        problem = workload.problem
        self._restores = problem.works_in_place and not unrestored_by(problem, settings)
        stays_in_l2 = self._restores or sets == 1 or rotation <= 2 * target.l2_bytes
        self._flush = settings.cache == "cold" and stays_in_l2
        self._rests = not settings.sustained and workload.problem.bytes > _LOW_POWER_BYTES
        self.is_uncaptured = plan.has_launcher and not self._survives_capture()
        self.figures: Mapping[str, Any] = {}
        if plan.has_launcher and not self.is_uncaptured:
            launched = launched_figures(timer.launches(self._runs.steps[:1]), target)
            self.figures = launched | {"spill_bytes": None}  # which a graph does not tell
        workload.restore_all_sets(self._draw, read_only_too=True)
        with watch():
            for call in self._runs.setup:
                call()
            rough = self.rough = timer.seconds(self._runs.steps[:1], waits=self.is_uncaptured)
        if settings.sustained:
            wanted = settings.repeat or round(_SUSTAINED_SECONDS / rough)
        else:
            wanted = settings.repeat or round(_BURST_SECONDS / rough)
        asked = settings.repeat or settings.sustained
        laps = max(1, min(wanted, _MOST_LAUNCHES) // sets)
        if self._flush:  # each set is cold once, however few of them are visited
            laps, sets = 1, sets if asked else min(sets, max(_LEAST_FLUSHED, wanted // 4))
        if rough > max(_HOPELESS * best, _BURST_SECONDS / 2) and not asked:
            laps, sets, self._flush = 1, 1, settings.cache == "cold"
        self._launches = laps * sets
        self._replays = max(1, ceil_div(wanted, self._launches)) if asked else 1
        calls = list(self._runs.steps[:sets]) * laps
        self._calls: list[Work] = calls if self.is_uncaptured else [timer.capture(calls)]
        if settings.warmup:
            with watch():
                self._seconds(ceil_div(settings.warmup, self._launches))

    def _survives_capture(self) -> bool:
        """Says whether its graph is right. A graph may omit other streams, or read freed memory."""
        workload, runs = self._workload, self._runs
        workload.restore_all_sets(self._draw, read_only_too=True)
        with workload.watch():
            # What it sets up once for each set of buffers need not be captured.
            for call in runs.steps[0], runs.watched, *runs.steps[1:]:
                call()
            try:
                graph = self._timer.capture([runs.watched], strict=True)
            except Unsupported:
                return False
        return not workload.trial(runs, self._draw, self._bound, [graph]).faults

    def seconds_per_launch(self) -> float:
        seconds = self._seconds(self._replays)
        if self._rests and seconds > _BURST_SECONDS / 2:
            time.sleep(min(seconds, _MOST_REST))
        return seconds / (self._launches * self._replays)

    def _seconds(self, replays: int) -> float:
        stretches = [1] * replays if self._flush or self._restores else [replays]
        seconds = 0.0
        for count in stretches:
            self._workload.restore_all_sets(self._draw)
            seconds += self._timer.seconds(
                self._calls * count, flush=self._flush, waits=self.is_uncaptured
            )
        return seconds

    def check(self) -> Verdict:
        """Checks the very graph that was timed, unless it updates its inputs repeatedly."""
        workload = self._workload
        once = workload.problem.works_in_place and self._launches > workload.sets
        workload.restore_all_sets(self._draw)
        calls = self._runs.steps[:1] if once else self._calls
        return workload.trial(self._runs, self._draw, self._bound, calls)
