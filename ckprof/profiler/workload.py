"""One problem's data on the device, on which plans are run and checked."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
import psutil

from ckprof.backends.base import Backend, Work
from ckprof.core.dtypes import Array
from ckprof.core.errors import InstanceError, MachineError, Status
from ckprof.core.fills import Fill, generate
from ckprof.core.plan import Plan
from ckprof.core.problem import Problem, Sample
from ckprof.core.settings import Settings
from ckprof.core.tensor import Role
from ckprof.profiler import files
from ckprof.profiler.check.buffers import GUARD_BYTES, Buffer, footprint
from ckprof.profiler.check.checker import Checker, Verdict
from ckprof.profiler.check.reference import Reference, resident_bytes

# Surrounds the time in which a candidate's own kernels run.
Watch: TypeAlias = Callable[[], AbstractContextManager[None]]

_HEADROOM = 0.85  # of free memory; the rest is for workspaces, graphs and code


def require_room(needed: int, available: int, what: str) -> None:
    if needed > available:
        raise MachineError(
            f"this problem needs {needed / 1e9:,.1f} GB of {what} memory, past the limit of "
            f"{available / 1e9:,.1f} GB that is free; use a smaller one"
        )


@dataclass(frozen=True)
class Runs:
    """An executable on a workload's buffers: its setup and its steps on each set."""

    setup: Sequence[Work]
    steps: Sequence[Work]
    collect: Work  # of set 0
    scratch: list[Buffer]


class Workload:
    def __init__(
        self,
        backend: Backend,
        pool: Executor,
        watch: Watch,
        problem: Problem,
        settings: Settings,
        bounds: frozenset[str],
        sets: int,
    ) -> None:
        """`sets` is a wish, which memory may cut."""
        self._backend, self.watch, self.problem, self.settings = backend, watch, problem, settings
        self.target, fill = backend.target, settings.init
        # compute-sanitizer sees a stray access only if no guard band takes it.
        self._guard = 0 if settings.debug else GUARD_BYTES
        tensors = problem.tensors()
        free, least = backend.free_bytes(), footprint(tensors)
        require_room(least, free, "host" if backend.target.emulated else "GPU")
        on_host = sum(
            t.nbytes + (t.span_bytes if t.span > t.count else 0) for t in tensors if t.is_read
        )
        on_host += problem.reference_bytes + (least if backend.target.emulated else 0)
        require_room(on_host, psutil.virtual_memory().available, "host")
        room = int(free * _HEADROOM) - least
        reference_bytes = resident_bytes(problem, len(bounds)) if settings.verify else 0
        resident = reference_bytes <= room
        if resident:
            room -= reference_bytes
        self.sets = max(1, min(sets, room // max(least, 1)))

        loaded = {} if fill is Fill.EXACT else files.load_inputs(problem, dict(settings.load))
        self._inputs = {
            t.name: loaded[t.name]
            if t.name in loaded
            else problem.adapted(t.name, generate(t, fill, settings.seed, pool))
            for t in tensors
            if t.is_read
        }
        self._buffers = {
            t.name: Buffer(backend, t, self._inputs.get(t.name), self.sets, self._guard)
            for t in tensors
        }
        self._reference = self._checker = None
        if settings.verify:
            sample = Sample(self._inputs, None if loaded else fill, bounds)
            self._reference = Reference(backend, problem, sample, pool, resident=resident)
            self._checker = Checker(backend, self._buffers, self._reference)
        self._clean = True

    @property
    def works_in_place(self) -> bool:
        return any(buffer.tensor.role is Role.IN_PLACE for buffer in self._buffers.values())

    def bind(self, plan: Plan, sets: int = 1) -> Runs:
        backend = self._backend
        executable = backend.bind(plan, self.problem.tensors(), backend.build)
        own_sets = sets if plan.setup else 1  # only what setup prepares is data, and has to rotate
        try:
            scratch = [Buffer(backend, t, None, own_sets, self._guard) for t in plan.scratch]
        except MachineError:
            raise InstanceError(Status.UNSUPPORTED, "the GPU has no room for its scratch") from None
        buffers = [*self._buffers.values(), *scratch]
        addresses = [
            {each.tensor.name: each.addresses[i % len(each.addresses)] for each in buffers}
            for i in range(sets)
        ]
        setup, steps, collect = (
            [partial(call, at, backend.stream) for at in addresses]
            for call in (executable.setup, executable.steps, executable.collect)
        )
        return Runs(setup, steps, collect[0], scratch)

    def trial(self, calls: Sequence[Work], runs: Runs, bound: str) -> Verdict:
        """Runs `calls` on fresh inputs and poisoned outputs, and checks set 0."""
        for buffer in self._buffers.values():
            if not self._clean or buffer.tensor.role is Role.IN_PLACE:
                buffer.restore()
        if self._checker:
            self._checker.poison()
        self._clean = False
        with self.watch():
            for call in *calls, runs.collect:
                call()
            self._backend.synchronize()
        verdict = self._checker.check(bound, runs.scratch) if self._checker else Verdict(None, [])
        self._clean = not verdict.faults
        return verdict

    def frobenius(self) -> float | None:
        """The worst output's relative error as a whole, where that is finite."""

        def relative(name: str, expected: Array) -> float:
            exact, got = expected.astype(np.float64), self._buffers[name].read().astype(np.float64)
            error = np.linalg.norm(got - exact)
            return float(error and error / np.linalg.norm(exact))

        with np.errstate(all="ignore"):
            errors = [relative(*pair) for pair in self._expected().items()]
        return float(f"{max(errors):.4g}") if errors and np.isfinite(errors).all() else None

    def _expected(self) -> dict[str, Array]:
        return self._reference.read() if self._reference else {}

    def arrays(self) -> Mapping[str, Array]:
        """Inputs, outputs and references, under the names that --save gives them."""
        arrays = dict(self._inputs)
        for name, buffer in self._buffers.items():
            if buffer.tensor.is_written:
                arrays[f"{name}.out" if name in self._inputs else name] = buffer.read()
        return arrays | {f"{name}.expected": values for name, values in self._expected().items()}
