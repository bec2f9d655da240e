"""What the loop needs of a problem's data: to check a plan on it, and to time one."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

from ckprof.backends.base import Timer
from ckprof.core.plan import Plan
from ckprof.profiler.bursts import Burst
from ckprof.profiler.check.checker import Verdict
from ckprof.profiler.events import Note
from ckprof.profiler.workload import Workload


class Timed(Protocol):
    rough: float  # seconds a launch

    @property
    def is_uncaptured(self) -> bool: ...

    def seconds_a_launch(self) -> float: ...

    def check(self, bound: str) -> Verdict: ...


class Harness(Protocol):
    """A fault of the plan is an InstanceError."""

    @property
    def at_once(self) -> int:
        """How many instances it can hold. They are checked and timed in groups of so many."""

    @property
    def stages(self) -> Sequence[str]:
        """All of a group go through one before the next."""

    def notes(self) -> Iterator[Note]:
        """So far."""

    def admit(self, plans: Sequence[Plan]) -> None:
        """The next group, with the baselines."""

    def verdicts(self, plan: Plan, bound: str, stage: str) -> Iterator[Verdict]: ...

    def burst(self, timer: Timer, plan: Plan, best: float) -> Timed:
        """`best` is the least `rough` time of the instances so far."""


class KernelHarness(Workload):
    """For plans that work on a problem's own tensors."""

    at_once = sys.maxsize
    stages = ("compiling and checking",)

    def admit(self, plans: Sequence[Plan]) -> None:
        """They need nothing until they are bound."""

    def verdicts(self, plan: Plan, bound: str, stage: str) -> Iterator[Verdict]:
        runs, (main, *further), repeats = self.bind(plan), self.draws, self.settings.verify_repeat
        calls = [*runs.setup, *runs.steps]
        for repeat in range(1, repeats + 1):
            verdict = self.trial(calls, runs, bound, main)
            if self.settings.norm_check and not verdict.faults:
                verdict = replace(verdict, frobenius=self.frobenius())
            yield replace(verdict, when=f"in run {repeat} of {repeats}, " if repeat > 1 else "")
        for draw in further:
            yield replace(self.trial(calls, runs, bound, draw), when=f"on {draw.name}, ")

    def burst(self, timer: Timer, plan: Plan, best: float) -> Burst:
        return Burst(timer, self, plan, best)
