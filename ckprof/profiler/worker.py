"""Defines what the worker process holds. Kernels run there, so a crash costs one instance."""

import os
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from threadpoolctl import ThreadpoolController

from ckprof import compilers, disk
from ckprof.backends import open_backend
from ckprof.child import send_to_parent
from ckprof.compilers import sources
from ckprof.compilers.base import Binary
from ckprof.core.errors import InstanceError
from ckprof.core.plan import Kernel
from ckprof.core.problem import Problem
from ckprof.core.settings import Settings
from ckprof.core.target import Machine
from ckprof.profiler import candidates
from ckprof.profiler.events import Event, Finished, Job, Progress, RunningReference
from ckprof.profiler.harness import Harness
from ckprof.profiler.loop import Loop
from ckprof.verify import checker
from ckprof.verify.draws import DeviceLost
from ckprof.verify.verdict import Note
from ckprof.verify.workload import Context


class Worker:
    """Holds a backend, the threads that compile and draw for it, and one problem's harness."""

    def __init__(self, emit: Callable[[Event], None] = send_to_parent) -> None:
        self._emit, self._libraries = emit, ThreadpoolController()
        self._ahead: dict[Kernel, Future[Binary]] = {}
        self._harness: Harness | None = None

    def open(self, settings: Settings) -> Machine:
        backend, cores = open_backend(settings), len(os.sched_getaffinity(0))
        self._compilers = ThreadPoolExecutor(cores)
        self._spare_compilers = ThreadPoolExecutor(max(1, cores // 2))
        self._pool = ThreadPoolExecutor(min(cores, 32), initializer=backend.attach_thread)
        self._backend = backend
        return backend.machine()

    def compile(self, kernels: Sequence[Kernel]) -> list[Binary | str]:
        """Returns each kernel's binary, or the reason that it has none."""

        def build(kernel: Kernel) -> Binary | str:
            try:
                return self._backend.build(kernel)
            except InstanceError as error:
                return str(error)

        sources.forget_edited_files()
        return list(self._compilers.map(build, kernels))

    def describe(self, job: Job) -> Problem:
        """Returns the job's problem as its harness finds it. The harness stays for the job."""
        return self._harness_for(job).problem

    def release(self) -> None:
        """Frees the last problem's data."""
        self._harness = None

    def run(self, job: Job) -> Finished:
        sources.forget_edited_files()
        backend = self._backend
        instances = list(candidates.instances(job, backend.target))
        kernels = [*(x for each in instances for x in each.plan.kernels), *job.upcoming]
        compilers.build_together(kernels, backend.target.arch, line_info=backend.line_info)
        for kernel in job.upcoming:
            if kernel not in self._ahead:
                self._ahead[kernel] = self._spare_compilers.submit(backend.build, kernel)
        # Kernels compile, and vendor libraries load, while the references are computed.
        self._compilers.submit(list, map(backend.build, checker.KERNELS.values()))
        loop = self._loop = Loop(job, backend, self._build, self._emit)
        try:
            loop.enter(instances)
            if not job.problem.is_empty:
                baselines = self._pool.submit(list, candidates.baselines(job, backend.target))
                self._emit(Progress("reference"))
                # The reference's chunks already fill the cores.
                with self._libraries.limit(limits=1, user_api="blas"):
                    loop.run(self._harness_for(job), baselines)
            for path, digest in disk.files_read.items():
                self._emit(Note("files", f"{digest} {path}"))
            return Finished(not backend.broken, None, loop.busy)
        except DeviceLost as loss:
            return Finished(False, loss.args[0], loop.busy)
        finally:
            loop.cancel_builds()
            del self._loop  # its plans hold device memory

    def _harness_for(self, job: Job) -> Harness:
        self._backend.attach_thread()
        if not self._harness or self._harness.problem != job.problem:
            self.release()
            context = Context(self._backend, self._pool, self._watch, self._watch_reference)
            self._harness = pkgutil.resolve_name(job.harness)(context, job)
        return self._harness

    def _build(self, kernel: Kernel) -> Future[Binary]:
        begun = self._ahead.pop(kernel, None)
        if begun and not begun.cancel():
            return begun
        return self._compilers.submit(self._backend.build, kernel)

    @contextmanager
    def _watch_reference(self, name: str, seconds: float) -> Iterator[None]:
        self._emit(RunningReference(name, seconds))
        try:
            yield
        finally:
            self._emit(RunningReference(name, None))

    @contextmanager
    def _watch(self) -> Iterator[None]:
        self._emit(self._loop.running)
        try:
            yield
        finally:
            self._emit(None)
