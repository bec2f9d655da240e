"""Timed calls of a candidate. Each gets inputs that it has never seen."""

import math
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ckprof.core.errors import InstanceError
from ckprof.core.target import Target
from ckprof.judge.examiner import Examiner
from ckprof.judge.reference import Inputs
from ckprof.judge.remote import Remote
from ckprof.profiler.check.checker import Verdict

_MOST_REST = 2e-3
_SHORT = 2e-3  # a call whose time the host's own may swamp
_ROUND_TRIP = 3e-3  # seconds for messages, waking a process, and emptying the L2
_KEPT_ON_DEVICE = 1 << 31  # bytes of outputs, while a truth needs the room


class Clock:
    """What all that are timed together share."""

    def __init__(self, examiner: Examiner, target: Target) -> None:
        self.examiner = examiner
        self.between_events = False  # for all, once one cannot be captured
        self.timed: list[TimedCalls] = []
        self.output_bytes = sum(slot.nbytes for slot in examiner.arena.layout.outputs)
        # Outside its own time, a process copies the outputs, perhaps with their axes in any order.
        self.slack = _ROUND_TRIP + 10 * self.output_bytes / (target.peak_gbps * 1e9)

    def fresh_inputs(self) -> Inputs:
        inputs = self.examiner.inputs(secrets.randbits(31))
        self.examiner.present(inputs)
        return inputs


class TimedCalls:
    """A call that skips its work is the fastest, so the fastest call's outputs are judged."""

    def __init__(self, clock: Clock, remote: Callable[[], Remote], *, is_checked: bool) -> None:
        self._clock, self._remote, self._is_checked = clock, remote, is_checked
        self.rough = self._unaccounted = math.inf
        self._fastest: tuple[int, list[Any]] = 0, []
        self._faults: list[str] = []
        self._is_warm = self._is_short = False
        clock.timed.append(self)
        clock.between_events = clock.between_events or not self._survives_capture()

    @property
    def is_uncaptured(self) -> bool:
        return self._clock.between_events

    def _survives_capture(self) -> bool:
        """A graph leaves out work on another stream, and all that the host decides."""
        examiner = self._clock.examiner
        draw = examiner.latest_draw()
        try:
            self._remote().ask("capture", self._clock.fresh_inputs().form)
            examiner.give_back()
            examiner.present(draw.inputs)
            self._remote().ask("replay")
        except InstanceError:
            return False
        return examiner.passes(draw)

    def seconds_a_launch(self) -> float:
        clock, examiner, remote = self._clock, self._clock.examiner, self._remote()
        examiner.forget()
        if clock.between_events and not self._is_warm:
            remote.ask("release")
            for _ in range(2):
                self._is_short = remote.ask("call", clock.fresh_inputs().form)[0] < _SHORT
            if self._is_short:
                remote.ask("warm_call", clock.fresh_inputs().form)
            self._is_warm = True
        seed = secrets.randbits(31)
        examiner.present(inputs := examiner.inputs(seed))
        time.sleep(min(self.rough, _MOST_REST))
        began = time.perf_counter()
        seconds: float
        if not clock.between_events:
            seconds = remote.ask("replay")
        elif self._is_short:
            seconds = remote.ask("warm_call", inputs.form)
        else:
            seconds, _ = remote.ask("call", inputs.form)
        self._unaccounted = min(self._unaccounted, time.perf_counter() - began - seconds)
        if self._is_checked:
            self._faults = self._faults or examiner.changed(inputs)
            if seconds < self.rough:
                self._fastest = 0, []  # for its memory
                self._fastest = seed, [x.clone() for x in examiner.arena.outputs]
        self.rough = min(self.rough, seconds)
        return max(seconds, 1e-9)

    def check(self, bound: str) -> Verdict:
        clock, examiner = self._clock, self._clock.examiner
        while clock.timed:
            (each := clock.timed.pop()).make_room(keeps_outputs=each is self)
        if not self._is_checked:
            return Verdict(0.0, [])
        if self._unaccounted > clock.slack + self.rough:
            hidden = f"{self._unaccounted * 1e3:.3g} ms"
            self._faults.append(
                f"by the worker's clock, each call took {hidden} more than by its own"
            )
        (seed, outputs), self._fastest = self._fastest, (0, [])
        return examiner.verdict(examiner.draw(seed), outputs, self._faults)

    def make_room(self, *, keeps_outputs: bool) -> None:
        if self.rough < math.inf:
            with suppress(InstanceError):
                self._remote().ask("release")
        if self._clock.output_bytes > _KEPT_ON_DEVICE and not keeps_outputs:
            self._fastest = self._fastest[0], [x.cpu() for x in self._fastest[1]]
