"""This is the one loop.

It compiles, checks and times a job's candidates, and reports each result.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from ckprof import compilers
from ckprof.backends.base import Backend, Timer
from ckprof.compilers.base import Binary
from ckprof.core.errors import InstanceError, Status, Untested
from ckprof.core.plan import Kernel
from ckprof.core.record import MAIN
from ckprof.profiler import files
from ckprof.profiler.candidates import Candidate
from ckprof.profiler.events import Event, Job, Progress, Running, Settled
from ckprof.profiler.figures import compiled_figures, timed_figures
from ckprof.profiler.harness import Harness, Stage, Timed
from ckprof.profiler.rounds import race
from ckprof.profiler.selection import in_turn
from ckprof.verify.draws import trials
from ckprof.verify.verdict import Note, Verdict


class _Stop(Exception):
    """The job ends early, because of --fail-fast or a broken device."""


class Loop:
    running: Running  # the candidate that is to blame for whatever happens now

    def __init__(
        self,
        job: Job,
        backend: Backend,
        build: Callable[[Kernel], Future[Binary]],
        emit: Callable[[Event], None],
    ) -> None:
        self._job, self._settings, self._backend = job, job.settings, backend
        self._build, self._emit, self.busy = build, emit, False
        self._candidates: list[Candidate] = []
        self._builds: dict[Kernel, Future[Binary]] = {}
        was_shown = any(result.status is Status.WRONG for result in job.settled.values())
        self._is_to_show = bool(job.settings.save or job.settings.log) and not was_shown

    def enter(self, candidates: Iterable[Candidate]) -> None:
        """Adds candidates, and starts to compile their kernels."""
        kernels: list[tuple[str | None, Kernel]] = []
        for candidate in candidates:
            candidate.result = self._job.settled.get(candidate.key, candidate.result)
            self._candidates.append(candidate)
            if not candidate.is_ok or self._job.problem.is_empty:
                self._settle(candidate)
            else:
                family = candidate.instance.family if candidate.instance else None
                kernels += ((family, kernel) for kernel in candidate.plan.kernels)
        # Families take turns, since the last one's kernels may take the longest to compile.
        for kernel in in_turn(kernels):
            if kernel not in self._builds:
                self._builds[kernel] = self._build(kernel)

    def run(self, harness: Harness, baselines: Future[list[Candidate]]) -> None:
        self._harness, instances = harness, list(self._candidates)
        timer = self._backend.timer if self._settings.time else None
        with suppress(_Stop):
            for first in range(0, len(instances), harness.group_size):
                group = instances[first:][: harness.group_size]
                stages = harness.stages(self._job.draws)
                for number, stage in enumerate(stages, 1):
                    draws = harness.prepare(stage, [each for each in group if each.is_ok])
                    if (first, number) == (0, 1):  # they have loaded while the data was made
                        self.enter(baselines.result())
                    waiting = [c for c in (*group, *self._candidates[len(instances) :]) if c.is_ok]
                    self._verify(
                        waiting, stage._replace(draws=draws), is_last=number == len(stages)
                    )
                if timer:
                    self._time([each for each in waiting if each.is_ok], timer)
            self._show_best()
        for note in dict.fromkeys(harness.notes):
            self._emit(note)
        self._emit(harness.self_test)

    def cancel_builds(self) -> None:
        for build in self._builds.values():
            build.cancel()

    def _verify(self, waiting: Sequence[Candidate], stage: Stage, *, is_last: bool) -> None:
        for done, candidate in enumerate(waiting):
            self._emit(Progress(stage.title, done, len(waiting)))
            with self._blame(candidate):
                self._compile(candidate)
                if candidate.key in self._job.settled:
                    continue
                for draw, when in trials(stage.draws, self._settings):
                    self.running = Running(candidate.key, candidate.result, when)
                    self._judge(candidate, self._harness.verdict(candidate, draw))
                if is_last:
                    self._settle(candidate)

    def _compile(self, candidate: Candidate) -> None:
        target = self._backend.target
        binaries = {kernel: self._builds[kernel].result() for kernel in candidate.plan.kernels}
        candidate.plan = compilers.fitted(candidate.plan, binaries, target)
        if candidate.is_instance:
            figures = compiled_figures(candidate.plan, binaries, target)
            candidate.result = replace(candidate.result, **figures)
            if self._settings.dump and candidate.plan.launches:
                files.dump(self._settings.dump, candidate.key.name, binaries)

    def _judge(self, candidate: Candidate, verdict: Verdict) -> None:
        result = verdict.applied_to(candidate.result)
        if candidate.is_timed_if_wrong and not result.is_ok:
            candidate.fault = candidate.fault or result.reason
            return
        candidate.result = result
        if not candidate.is_ok:
            if candidate.is_instance:
                self._show()
            raise InstanceError(result.status, result.reason or "")

    def _time(self, passed: Sequence[Candidate], timer: Timer) -> None:
        self._emit(Progress("timing"))
        self.busy |= timer.is_shared()
        timer.prime()
        timed: dict[Candidate, Timed] = {}
        for candidate in passed:
            with self._blame(candidate):
                best = min((x.rough for c, x in timed.items() if c.is_instance), default=math.inf)
                timed[candidate] = self._harness.timed(timer, candidate, best)
        if count := sum(each.is_uncaptured for c, each in timed.items() if c.is_instance):
            how = "timed between events, with the host's time: no graph can hold the host code"
            self._emit(Note("notices", f"{count} of the instances are {how}"))

        def burst(candidate: Candidate) -> float | None:
            with self._blame(candidate):
                self._emit(self.running)  # it holds until the next burst
                return timed[candidate].seconds_per_launch()
            return None

        groups = {each: "" if each.is_instance else each.key.name for each in timed}
        timings = race(groups, burst, self._settings.seed)
        self._emit(None)
        self.busy |= not self._backend.broken and timer.is_shared()
        slowest_first = sorted(timings, key=timings.__getitem__, reverse=True)
        leaders = {groups[candidate]: candidate for candidate in slowest_first}.values()
        for candidate, timing in timings.items():
            with self._blame(candidate, "once timed, "):
                metrics = dict(candidate.result.metrics)
                if self._settings.sustained and candidate in leaders:
                    metrics |= timer.power(timed[candidate].seconds_per_launch)
                if self._settings.verify:
                    self._judge(candidate, timed[candidate].check())
                figures = timed_figures(
                    candidate.problem, timing, self._backend.target, self._settings
                )
                figures |= {"uncaptured": timed[candidate].is_uncaptured, "metrics": metrics}
                self._settle(candidate, **timed[candidate].figures, **figures)

    def _show_best(self) -> None:
        """Where no instance was wrong, --save and --log get the best one's tensors."""
        passed, draw = (
            [c for c in self._candidates if c.is_ok and c.is_instance],
            self._job.draws[0],
        )
        if self._is_to_show and passed and draw.name == MAIN:
            best = min(passed, key=lambda each: each.result.time_us or 0)
            with self._blame(best):
                if len(self._candidates) > 1 or not self._settings.debug:  # which launches once
                    self._judge(best, self._harness.verdict(best, draw))
                self._show()

    def _show(self) -> None:
        if not self._is_to_show:
            return
        self._is_to_show, arrays = False, self._harness.arrays()
        if self._settings.save:
            files.save(self._settings.save, arrays)
        if self._settings.log:
            self._emit("\n".join(f"{k} =\n{files.readable(v)}" for k, v in arrays.items()))

    def _settle(self, candidate: Candidate, **changes: Any) -> None:
        result = candidate.result = replace(candidate.result, **changes)
        if candidate.fault and result.is_ok:  # only a result that is ok has a time of its own
            times = (
                {"time_us": result.time_us, "noise": result.noise or 0} if result.time_us else {}
            )
            result = replace(result.failing(Status.WRONG, candidate.fault), metrics=times)
        self._emit(Settled(candidate.key, result))

    @contextmanager
    def _blame(self, candidate: Candidate, when: str = "") -> Iterator[None]:
        """Makes a fault in the block cost this candidate alone."""
        self.running = Running(candidate.key, candidate.result, when)
        try:
            yield
        except InstanceError as error:
            candidate.result = candidate.result.failing(error.status, f"{self.running.when}{error}")
            self._settle(candidate, untested=isinstance(error, Untested))
            fails_fast = self._settings.fail_fast and candidate.is_instance and error.status.failed
            if fails_fast or self._backend.broken:
                raise _Stop from None
