"""Defines the harness for built-in ops and Tunables, whose plans use the problem's own tensors."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ckprof.backends.base import Timer
from ckprof.core.dtypes import Array
from ckprof.core.problem import STANDARD, Problem
from ckprof.core.record import MAIN
from ckprof.profiler import files
from ckprof.profiler.bursts import Burst, sets_wanted, unrestored_by
from ckprof.profiler.candidates import Candidate
from ckprof.profiler.events import Job
from ckprof.profiler.harness import Stage
from ckprof.verify.addresses import moved_trial
from ckprof.verify.draws import Draw
from ckprof.verify.verdict import Note, Verdict
from ckprof.verify.workload import BoundPlan, Context, Workload


class PlanHarness:
    group_size = sys.maxsize

    def __init__(self, context: Context, job: Job) -> None:
        self._context, self.problem, self._settings = context, job.problem, job.settings
        self._workload = self._new_workload(job)
        self._workloads = {job.problem: self._workload}  # a baseline may have a problem of its own
        self.notes, self.self_test = self._workload.notes, self._workload.self_test
        self._last_bound: dict[Candidate, BoundPlan] = {}
        if warning := job.problem.warning:
            self.notes.append(Note("warnings", warning))

    def _new_workload(self, job: Job) -> Workload:
        problem, settings = job.problem, job.settings
        given = files.load_inputs(problem, dict(settings.load))
        bounds = frozenset([STANDARD]).union(
            *(b.bounds(problem) for b in job.baselines if b.bounds)
        )
        sizes = {"draws": len(job.draws), "sets": self._sets(problem)}
        return Workload(self._context, problem, settings, given, bounds=bounds, **sizes)

    def _sets(self, problem: Problem) -> int:
        backend, settings = self._context.backend, self._settings
        return (
            sets_wanted(problem, backend.target, settings) if settings.time and backend.timer else 1
        )

    def _workload_of(self, candidate: Candidate) -> Workload:
        if (problem := candidate.problem) not in self._workloads:
            sets = self._sets(problem)
            self._workloads[problem] = Workload(
                self._context, problem, self._settings, {}, sets=sets
            )
        return self._workloads[problem]

    def stages(self, draws: Sequence[Draw]) -> Sequence[Stage]:
        title, size = "edge draws" if draws[0].edge else "checking", self._workload.capacity
        return [Stage(title, draws[first : first + size]) for first in range(0, len(draws), size)]

    def prepare(self, stage: Stage, group: Sequence[Candidate]) -> Sequence[Draw]:
        return self._workload.hold(stage.draws)

    def verdict(self, candidate: Candidate, draw: Draw) -> Verdict:
        workload = self._workload_of(candidate)
        if workload is not self._workload and draw.name != MAIN:
            return Verdict()
        plan, bound = candidate.plan, candidate.bound
        is_first = candidate not in self._last_bound
        if is_first:  # its scratch lasts from one draw to the next
            self._last_bound.clear()
            self._last_bound[candidate] = workload.bind(plan)
        verdict = workload.trial(self._last_bound[candidate], draw, bound)
        if plan.has_launcher and is_first and self._settings.verify and not self._settings.debug:
            if not verdict.faults:
                verdict = moved_trial(workload, plan, self._last_bound[candidate], draw, bound)
            if verdict.faults:  # an address that it keeps would soon be another tensor's
                workload.backend.reset_launchers()
        if self._settings.norm_check and draw.name == MAIN and not verdict.faults:
            return replace(verdict, frobenius=workload.frobenius())
        return verdict

    def timed(self, timer: Timer, candidate: Candidate, best: float) -> Burst:
        self._last_bound.clear()
        if flag := unrestored_by(self.problem, self._settings):
            cause = "timed launches find their in-place tensors as the launch before left them"
            self.notes.append(Note("warnings", f"under {flag}, {cause}"))
        return Burst(timer, self._workload_of(candidate), candidate.plan, candidate.bound, best)

    def arrays(self) -> Mapping[str, Array]:
        return self._workload.arrays()
