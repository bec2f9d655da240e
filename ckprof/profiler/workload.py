"""One problem's data on the device, on which plans are run and checked."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import psutil

from ckprof.backends.base import Backend, Memory, Work
from ckprof.core.dtypes import Array
from ckprof.core.errors import InstanceError, MachineError, Status
from ckprof.core.fills import Edge, Fill, generate
from ckprof.core.plan import Plan
from ckprof.core.problem import Problem, Sample
from ckprof.core.record import EXACT, MAIN, SECOND
from ckprof.core.settings import Settings
from ckprof.profiler import files
from ckprof.profiler.check.buffers import GUARD_BYTES, Buffer, footprint, slot_bytes
from ckprof.profiler.check.checker import Checker, Verdict
from ckprof.profiler.check.draw import Draw, self_test
from ckprof.profiler.check.reference import Reference, resident_bytes
from ckprof.profiler.events import Note

# Surrounds the time in which a candidate's own kernels run.
Watch: TypeAlias = Callable[[], AbstractContextManager[None]]

_HEADROOM = 0.85  # of free memory; the rest is for workspaces, graphs and code
# The flops and bytes past which the GPU computes a reference, if it can: seconds, and a moment.
_HOST_LIMITS, _FURTHER_HOST_LIMITS = (2.5e11, 4e8), (2e9, 2e7)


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
        edge: Edge | None = None,
        pilot: Plan | None = None,
        *,
        further: bool,
    ) -> None:
        """`sets` is a wish, which memory may cut. Without `further` there is one draw."""
        self._backend, self._pool, self.watch = backend, pool, watch
        self.problem, self.settings, self.target = problem, settings, backend.target
        self._bounds, self._edge, self._pilot = bounds, edge, pilot
        # compute-sanitizer sees a stray access only if no guard band takes it.
        self._guard = 0 if settings.debug else GUARD_BYTES
        self.warnings: list[str] = []
        self._notes: list[Note] | None = None
        wanted = {MAIN: (settings.init, settings.seed)}
        if further and problem.is_drawn:
            wanted[SECOND] = settings.init, settings.seed + 1
            if problem.needs_exact_pass:
                wanted[EXACT] = Fill.EXACT, settings.seed
        resident, self.sets = self._share_memory(wanted, sets)
        self._loaded = problem.own_inputs() | files.load_inputs(problem, dict(settings.load))
        self._buffers = {
            t.name: Buffer(backend, t, self.sets, self._guard) for t in problem.tensors()
        }
        self.draws = [self._draw(name, *how, name in resident) for name, how in wanted.items()]
        self._held, self._clean = self.draws[0], False  # what set 0 holds
        self.restore()
        for name in self._held.inputs:
            self._buffers[name].spread()

    def _share_memory(self, draws: dict[str, Any], sets: int) -> tuple[list[str], int]:
        """The draws whose references stay on the device, and the sets. It may drop a draw."""
        problem, tensors, emulated = self.problem, self.problem.tensors(), self.target.emulated
        free, least = self._backend.free_bytes(), footprint(tensors)
        require_room(least, free, "host" if emulated else "GPU")
        inputs = [tensor for tensor in tensors if tensor.is_read]
        drawn = sum(t.nbytes + (t.span_bytes if t.span > t.count else 0) for t in inputs)
        on_host = drawn + problem.reference_bytes + (least if emulated else 0)
        require_room(on_host, available := psutil.virtual_memory().available, "host")
        room, host_room = int(free * _HEADROOM) - least, available - on_host
        for name in list(draws)[1:]:
            if (pristine := sum(map(slot_bytes, inputs))) <= room and drawn <= host_room:
                room, host_room = room - pristine, host_room - drawn
            else:
                del draws[name]
                self.warnings.append(f"it was not checked on {name}: there is no memory for that")
        each = resident_bytes(problem, len(self._bounds)) if self.settings.verify else 0
        resident = list(draws)[: max(0, room) // max(each, 1)]
        return resident, max(1, min(sets, (room - each * len(resident)) // max(least, 1)))

    def _draw(self, name: str, fill: Fill, seed: int, resident: bool) -> Draw:
        problem, buffers, edge = self.problem, self._buffers, self._edge
        loaded = {} if fill is Fill.EXACT else self._loaded
        inputs = {
            t.name: loaded[t.name]
            if t.name in loaded
            else problem.adapted(t.name, generate(t, fill, seed, self._pool, edge))
            for t in problem.tensors()
            if t.is_read
        }
        problem.completed(inputs, loaded, seed)
        pristine = {k: buffers[k].pristine(values) for k, values in inputs.items()}
        if not self.settings.verify:
            return Draw(name, inputs, pristine)
        sample = Sample(inputs, None if loaded or edge else fill, self._bounds, bool(edge))
        if self._pilot:
            sample = replace(sample, piloted=self._outputs_of(self._pilot, pristine))
        addresses = {k: memory.ptr + buffers[k].lead for k, memory in pristine.items()}
        on_device = addresses if self._prefers_gpu_reference(name) else None
        reference = Reference(
            self._backend, problem, sample, self._pool, resident=resident, on_device=on_device
        )
        checker = Checker(self._backend, buffers, pristine, reference)
        return Draw(name, inputs, pristine, reference, checker)

    def _outputs_of(self, plan: Plan, pristine: Mapping[str, Memory]) -> dict[str, Array]:
        runs = self.bind(plan)
        for name, buffer in self._buffers.items():
            buffer.restore(pristine.get(name))
        self._finish([*runs.setup, *runs.steps, runs.collect])
        return {name: each.read() for name, each in self._buffers.items() if each.tensor.is_written}

    def _finish(self, calls: Sequence[Work]) -> None:
        with self.watch():
            for call in calls:
                call()
            self._backend.synchronize()

    def _prefers_gpu_reference(self, draw: str) -> bool:
        if self.settings.host_reference or self.target.emulated or self._edge:
            return False
        flops, nbytes = _HOST_LIMITS if draw == MAIN else _FURTHER_HOST_LIMITS
        return self.problem.flops > flops or self.problem.bytes > nbytes

    def notes(self) -> Iterator[Note]:
        """What the record has to say of the data and of the check."""
        self._notes = [*self._find_notes()] if self._notes is None else self._notes
        return iter(self._notes)

    def _find_notes(self) -> Iterator[Note]:
        main, warnings = self.draws[0], list(self.warnings)
        if warning := self.problem.warning:
            warnings.append(warning)
        elif self.settings.checks_further:
            warnings += self_test(self._backend, self._buffers, main)
            self._clean = False
        drawn = {name: x for name, x in main.inputs.items() if name not in self._loaded}
        yield from (Note("warnings", warning) for warning in warnings)
        yield from (Note("notices", notice) for notice in self.problem.notices(drawn))
        for draw in self.draws:
            if draw.reference and draw.reference.is_from_gpu:
                yield Note("gpu_reference", draw.name)

    def bind(self, plan: Plan, sets: int = 1) -> Runs:
        backend = self._backend
        executable = backend.bind(plan, self.problem.tensors(), backend.build)
        own_sets = sets if plan.setup else 1  # only what setup prepares is data, and has to rotate
        try:
            scratch = [Buffer(backend, t, own_sets, self._guard) for t in plan.scratch]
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

    def restore(self, draw: Draw | None = None) -> None:
        """Gives set 0 the inputs of a draw, by default the main one."""
        draw = draw or self.draws[0]
        for name, buffer in self._buffers.items():
            is_stale = draw is not self._held and name in draw.pristine
            if is_stale or not self._clean or buffer.tensor.is_updated or buffer.tensor.partial:
                buffer.restore(draw.pristine.get(name))
        self._held, self._clean = draw, True

    def restore_all_sets(self) -> None:
        self.restore()
        for buffer in self._buffers.values():
            if buffer.tensor.is_updated:
                buffer.spread()

    def trial(self, calls: Sequence[Work], runs: Runs, bound: str, draw: Draw) -> Verdict:
        """Runs `calls` on fresh inputs and poisoned outputs, and checks set 0."""
        self.restore(draw)
        if draw.checker:
            draw.checker.poison()
        self._clean = False
        self._finish([*calls, runs.collect])
        verdict = draw.checker.check(bound, runs.scratch) if draw.checker else Verdict(None, [])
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
        return self._held.reference.read() if self._held.reference else {}

    def arrays(self) -> Mapping[str, Array]:
        """Inputs, outputs and references, under the names that --save gives them."""
        arrays = dict(self._held.inputs)
        for name, buffer in self._buffers.items():
            if buffer.tensor.is_written:
                arrays[f"{name}.out" if buffer.tensor.is_read else name] = buffer.read()
        return arrays | {f"{name}.expected": values for name, values in self._expected().items()}
