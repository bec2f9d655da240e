"""The one loop. It runs a job in this process, and tells of each result as it is settled."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from threadpoolctl import ThreadpoolController

from ckprof.backends import nvrtc, open_backend, sources
from ckprof.backends.base import Compiled, Timer
from ckprof.core.errors import InstanceError, Status
from ckprof.core.fills import Fill
from ckprof.core.op import STANDARD, Problem
from ckprof.core.plan import Kernel
from ckprof.core.settings import Settings
from ckprof.profiler import candidates, checker, npy
from ckprof.profiler.bench import Bench, Watch
from ckprof.profiler.bursts import Burst, sets_wanted
from ckprof.profiler.candidates import Candidate
from ckprof.profiler.checker import Verdict
from ckprof.profiler.events import (
    Busy,
    Event,
    Finished,
    Idle,
    Job,
    Machine,
    Printout,
    Progress,
    Running,
    Settled,
)
from ckprof.profiler.rounds import race


class Workshop:
    """A backend, and the threads that compile and compute references for it."""

    def __init__(self, settings: Settings) -> None:
        backend = self.backend = open_backend(settings)
        self.machine = Machine(backend.name, backend.device, backend.versions, backend.gpu_id)
        cores = len(os.sched_getaffinity(0))
        self.compilers = ThreadPoolExecutor(cores, initializer=backend.attach_thread)
        self.pool = ThreadPoolExecutor(min(cores, 32), initializer=backend.attach_thread)
        self._libraries = ThreadpoolController()
        self.benches: dict[Problem, Bench] = {}
        self._spare_compilers = ThreadPoolExecutor(max(1, cores // 2))
        self._ahead: dict[Kernel, Future[Compiled]] = {}

    def build(self, kernel: Kernel) -> Future[Compiled]:
        begun = self._ahead.pop(kernel, None)
        if begun and not begun.cancel():
            return begun
        return self.compilers.submit(self.backend.build, kernel)

    def run(self, job: Job, emit: Callable[[Event], None]) -> None:
        sources.forget_edited_files()
        for kernel in job.upcoming:
            if kernel not in self._ahead:
                self._ahead[kernel] = self._spare_compilers.submit(self.backend.build, kernel)
        run = _Run(self, job, emit)
        try:
            # The reference's chunks already fill the cores.
            with self._libraries.limit(limits=1, user_api="blas"):
                run.all_stages()
        except _Spoilt:
            emit(Finished(whole=False))
        except _FailedFast:
            emit(Finished(whole=not self.backend.broken))
        else:
            emit(Finished(whole=True))
        finally:
            for build in run.builds.values():
                build.cancel()
            self.benches = run.benches if job.has_sequel else {}


class _Spoilt(Exception):
    pass


class _FailedFast(Exception):
    pass


class _Run:
    def __init__(self, workshop: Workshop, job: Job, emit: Callable[[Event], None]) -> None:
        self.workshop, self.job, self.emit = workshop, job, emit
        self.backend, self.settings = workshop.backend, job.settings
        self.timer = self.backend.timer if job.settings.time else None
        self.candidates: list[Candidate] = []
        self.builds: dict[Kernel, Future[Compiled]] = {}
        self.benches = workshop.benches
        self.shown = any(result.status is Status.WRONG for result in job.settled.values())

    def all_stages(self) -> None:
        job, device = self.job, self.backend.device
        if job.problem.is_empty:
            for candidate in candidates.instances(job, device):
                self.settle(candidate)
            return
        # Kernels compile, and vendor libraries load, while the reference is computed.
        compilers = self.workshop.compilers
        baselines = compilers.submit(lambda: list(candidates.baselines(job, device)))
        compilers.submit(list, map(self.backend.build, checker.KERNELS.values()))
        self.enter(candidates.instances(job, device))
        self.emit(Progress("reference"))
        self.bench(job.problem)
        self.enter(baselines.result())
        self.verify()
        if self.timer:
            self.time(self.timer)
        self.show_best()

    def enter(self, newcomers: Iterable[Candidate]) -> None:
        for candidate in newcomers:
            candidate.result = self.job.settled.get(candidate.key, candidate.result)
            self.candidates.append(candidate)
            if not candidate.is_ok:
                self.settle(candidate)
                continue
            for kernel in candidate.kernels:
                if kernel not in self.builds:
                    self.builds[kernel] = self.workshop.build(kernel)

    # ---- Verify

    def verify(self) -> None:
        waiting = [c for c in self.candidates if c.is_ok and c.key not in self.job.settled]
        problem, settings = self.job.problem, self.settings
        exact = None
        if problem.needs_exact_pass and settings.verify and not settings.debug:
            exact = self.new_bench(problem, Fill.EXACT, sets=1)
        for done, candidate in enumerate(waiting):
            self.emit(Progress("compiling and checking", done, len(waiting)))
            with self.blame(candidate):
                self.compile(candidate)
                self.check(candidate, self.bench(candidate.problem), settings.verify_repeat)
                if settings.norm_check:
                    whole = self.bench(candidate.problem).frobenius()
                    candidate.result = replace(candidate.result, frobenius=whole)
                if exact and candidate.problem == problem:
                    self.check(candidate, exact, 1, "on small integers, ")
                self.settle(candidate)

    def compile(self, candidate: Candidate) -> None:
        kernels = candidate.kernels
        if not kernels:
            return
        source = sources.source_hash(kernels, self.backend.device.arch)
        candidate.result = replace(candidate.result, source=source)
        compiled = [self.builds[kernel].result() for kernel in kernels]
        if candidate.is_instance:
            registers, spilled = map(max, zip(*map(nvrtc.resources, compiled), strict=True))
            candidate.result = replace(candidate.result, registers=registers, spill_bytes=spilled)
            if self.settings.dump:
                _dump(self.settings.dump, candidate, compiled)

    def check(self, candidate: Candidate, bench: Bench, repeats: int, context: str = "") -> None:
        wired = bench.bind(candidate.plan)
        calls = [call for part in (wired.setup, wired.steps) if part for call in part[0]]
        for repeat in range(repeats):
            when = f"in run {repeat + 1} of {repeats}, " if repeat else context
            with self.showing_faults(candidate, bench):
                verdict = bench.trial(calls, wired, candidate.bound, self.watch(candidate))
                self.judge(candidate, verdict, when)

    def judge(self, candidate: Candidate, verdict: Verdict, when: str) -> None:
        errors = [error for error in (candidate.result.error, verdict.error) if error is not None]
        error = None if verdict.error is None else float(f"{max(errors):.4g}")
        candidate.result = replace(candidate.result, error=error)
        if verdict.faults:
            raise InstanceError(Status.WRONG, when + "; ".join(verdict.faults))

    def bench(self, problem: Problem) -> Bench:
        if problem not in self.benches:
            sets = sets_wanted(problem, self.backend.device, self.settings) if self.timer else 1
            self.benches[problem] = self.new_bench(problem, self.settings.init, sets)
        return self.benches[problem]

    def new_bench(self, problem: Problem, fill: Fill, sets: int) -> Bench:
        settings, bounds = self.settings, frozenset([STANDARD])
        if problem == self.job.problem:
            bounds = bounds.union(*(b.bounds(problem) for b in self.job.baselines if b.bounds))
        else:
            settings = replace(settings, load=())
        pool = self.workshop.pool
        return Bench(self.backend, pool, problem, settings, fill=fill, bounds=bounds, sets=sets)

    # ---- Time

    def time(self, timer: Timer) -> None:
        self.emit(Progress("timing"))
        if timer.is_shared():
            self.emit(Busy())
        bursts: dict[Candidate, Burst] = {}
        for candidate in [c for c in self.candidates if c.is_ok]:
            with self.blame(candidate):
                bench, watch = self.bench(candidate.problem), self.watch(candidate)
                device = self.backend.device
                bursts[candidate] = Burst(
                    timer, device, bench, candidate.plan, self.settings, watch
                )

        def burst(candidate: Candidate) -> float | None:
            with self.blame(candidate):
                self.emit(Running(candidate.key, candidate.result))  # until the next burst's
                return bursts[candidate].seconds_a_launch()
            return None

        groups = {c: "" if c.is_instance else c.key.name for c in bursts}
        timings = race(groups, burst, self.settings.seed)
        self.emit(Idle())
        for candidate, (seconds, noise, rounds) in timings.items():
            problem = candidate.problem
            with self.blame(candidate), self.showing_faults(candidate, self.bench(problem)):
                if self.settings.verify:
                    self.judge(candidate, bursts[candidate].check(candidate.bound), "once timed, ")
                self.settle(
                    candidate,
                    time_us=round(seconds * 1e6, 4),
                    noise=round(noise, 5),
                    rounds=rounds,
                    gbps=float(f"{problem.bytes / seconds / 1e9:.6g}"),
                    tflops=float(f"{problem.flops / seconds / 1e12:.6g}") or None,
                )

    # ---- --save and --log

    @contextmanager
    def showing_faults(self, candidate: Candidate, bench: Bench) -> Iterator[None]:
        try:
            yield
        except InstanceError as error:
            if error.status is Status.WRONG and candidate.is_instance:
                self.show(bench)
            raise

    def show_best(self) -> None:
        passed = [c for c in self.candidates if c.is_ok and c.is_instance]
        if self.shown or not passed or not (self.settings.save or self.settings.log):
            return
        best, bench = min(passed, key=lambda c: c.result.time_us or 0), self.bench(self.job.problem)
        with self.blame(best):
            if len(self.candidates) > 1 or self.timer:  # else its outputs are still there
                self.check(best, bench, 1)
            self.show(bench)

    def show(self, bench: Bench) -> None:
        if self.shown or not (self.settings.save or self.settings.log):
            return
        self.shown, arrays = True, bench.arrays()
        if self.settings.save:
            npy.save(self.settings.save, arrays)
        if self.settings.log:
            self.emit(Printout("\n".join(f"{k} =\n{npy.readable(v)}" for k, v in arrays.items())))

    # ---- Results

    def settle(self, candidate: Candidate, **changes: Any) -> None:
        candidate.result = replace(candidate.result, **changes)
        self.emit(Settled(candidate.key, candidate.result))

    @contextmanager
    def blame(self, candidate: Candidate) -> Iterator[None]:
        """A fault in here costs this candidate alone."""
        try:
            yield
        except InstanceError as error:
            candidate.result = candidate.result.failing(error.status, str(error))
            self.settle(candidate)
            if self.settings.fail_fast and candidate.is_instance and error.status.failed:
                raise _FailedFast from None
            if self.backend.broken:
                raise _Spoilt from None

    def watch(self, candidate: Candidate) -> Watch:
        return partial(self._watching, candidate)

    @contextmanager
    def _watching(self, candidate: Candidate) -> Iterator[None]:
        self.emit(Running(candidate.key, candidate.result))
        try:
            yield
        finally:
            self.emit(Idle())


def _dump(folder: str, candidate: Candidate, compiled: list[Compiled]) -> None:
    with npy.writing_into(folder, "--dump") as path:
        for number, (kernel, files) in enumerate(zip(candidate.kernels, compiled, strict=True)):
            stem = candidate.key.name + (f".{number}" if number else "")
            (path / f"{stem}.cu").write_text(sources.kernel_text(kernel), "utf-8")
            (path / f"{stem}.ptx").write_bytes(files.ptx)
            (path / f"{stem}.cubin").write_bytes(files.cubin)
