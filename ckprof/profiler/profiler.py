"""Problems in, records out: chooses what to run, and keeps a worker alive to run it."""

import platform
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, Self, TypeAlias

import numpy as np

from ckprof import __version__
from ckprof.core.errors import CkprofError, MachineError, Status
from ckprof.core.op import Op, Problem
from ckprof.core.plan import Kernel
from ckprof.core.record import Record, Result, fastest
from ckprof.core.settings import Settings
from ckprof.profiler import npy
from ckprof.profiler.bench import require_room
from ckprof.profiler.buffers import footprint
from ckprof.profiler.events import (
    Busy,
    Finished,
    Job,
    Key,
    Machine,
    Printout,
    Progress,
    Running,
    Settled,
)
from ckprof.profiler.search import search
from ckprof.profiler.selection import Entry, chosen_for
from ckprof.profiler.worker import InProcess, Worker, WorkerDied

Listener: TypeAlias = Callable[[Progress | Printout], None]


class Profiler:
    """One device, from the backend settings. The worker and its kernels last between problems."""

    def __init__(self, settings: Settings, listener: Listener = lambda _: None) -> None:
        self._settings, self._listener = settings, listener
        self._worker: Worker | InProcess | None = None
        self._upcoming: list[Kernel] = []
        self._busy = False
        self._start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None

    def expect(self, op: Op[Any], problem: Problem, settings: Settings) -> None:
        """Has the kernels of a later problem compiled beside the next one."""
        device = self.machine.device
        with suppress(CkprofError):  # which its own turn will tell of
            for instance, _, reason in chosen_for(op, problem, device.arch, settings):
                if not reason and not problem.is_empty:
                    self._upcoming += (x.kernel for x in instance.plan(problem, device).launches)

    def profile(self, op: Op[Any], problem: Problem, settings: Settings) -> Record:
        """Where the filters leave nothing to run, the record has no tested instance."""
        device = self.machine.device
        require_room(footprint(problem.tensors()), device.memory_bytes, "GPU")
        whole = not device.emulated or settings.full_size or settings.load or problem.is_empty
        checked = problem if whole else problem.reduced()
        baselines = tuple(filter(settings.runs, op.baselines))
        job = Job(checked, (), baselines, settings, upcoming=tuple(self._upcoming))
        self._upcoming, self._busy = [], False
        if settings.budget and op.space:
            entries, results = search(op, problem, device.arch, job, self._run)
        else:
            entries = chosen_for(op, problem, device.arch, settings)
            chosen = tuple(entry for entry in entries if entry.position is not None)
            results = self._run(replace(job, entries=chosen)) if chosen else {}
        return Record(
            op=op.name,
            problem=problem.values(),
            checked_problem=None if checked == problem else checked.values(),
            backend=self.machine.backend,
            device=asdict(device),
            settings=settings.recorded(),
            versions={
                "ckprof": __version__,
                "python": platform.python_version(),
                "numpy": np.__version__,
                **self.machine.versions,
            },
            verified="none" if not settings.verify else "full" if checked == problem else "reduced",
            instances=tuple(_instance_results(entries, results)),
            baselines=tuple(filter(None, (_baseline_result(b.name, results) for b in baselines))),
            busy=self._busy,
            answer=problem.answer(lambda: npy.load_inputs(problem, dict(settings.load))),
        )

    def _start(self) -> Worker | InProcess:
        self._worker = (InProcess if self._settings.debug else Worker)(self._settings)
        try:
            self.machine: Machine = _raising(self._worker.receive())
        except BaseException as error:
            self.close()
            if isinstance(error, WorkerDied):
                raise MachineError(
                    f"the worker did not start ({error}); try `ckprof doctor`"
                ) from None
            raise
        return self._worker

    def _run(self, job: Job) -> dict[Key, Result]:
        results: dict[Key, Result] = {}
        while True:
            finished = False
            try:
                finished = self._attempt(replace(job, settled=dict(results)), results)
            finally:
                if not finished:
                    self.close()
            failed = any(key.variant is None and r.status.failed for key, r in results.items())
            # Under --debug the spoilt device is this process's own.
            if finished or job.settings.debug or (failed and job.settings.fail_fast):
                return results

    def _attempt(self, job: Job, results: dict[Key, Result]) -> bool:
        """Adds to `results` until the job is finished or the worker is lost."""
        worker, running, limit = self._worker or self._start(), None, job.settings.timeout
        try:
            worker.send(job)
            while True:
                event = _raising(worker.receive(limit if running else None))
                running = event if isinstance(event, Running) else None
                match event:
                    case Settled(key, result):
                        results[key] = result
                    case Progress() | Printout():
                        self._listener(event)
                    case Busy():
                        self._busy = True
                    case Finished(whole):
                        return whole
        except TimeoutError:
            status, reason = Status.TIMEOUT, f"still running after {limit:g} s; see --timeout"
        except WorkerDied as death:
            status, reason = Status.CRASH, f"the worker died ({death})"
        if not running:
            raise MachineError(f"{reason} outside any kernel; the host may be out of memory")
        results[running.key] = running.result.failing(status, reason)
        return False


def _raising(message: Any) -> Any:
    if isinstance(message, CkprofError):
        raise message
    return message


def _instance_results(entries: Iterable[Entry], results: dict[Key, Result]) -> Iterable[Result]:
    """Instances that --fail-fast never reached are left out."""
    for instance, _, reason in entries:
        if reason:
            status = Status.UNSUPPORTED
            yield Result(name=instance.name, params=instance.params, status=status, reason=reason)
        elif result := results.get(Key(instance.name)):
            yield result


def _baseline_result(name: str, results: dict[Key, Result]) -> Result | None:
    """The fastest variant that passed stands for the baseline."""
    variants = [r for key, r in results.items() if key.name == name and key.variant is not None]
    passed = [result for result in variants if result.status is Status.OK]
    if not passed:
        return next(iter(variants), None)
    best = fastest(passed) or passed[0]
    return replace(best, params={**best.params, "tried": len(variants), "passed": len(passed)})
