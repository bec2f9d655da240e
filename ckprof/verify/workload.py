"""Holds one problem's draws on the device, and runs and checks plans on them."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import psutil

from ckprof.backends.base import Backend, Memory, Work
from ckprof.core.dtypes import Array, DType
from ckprof.core.errors import MachineError, Unsupported, UsageError
from ckprof.core.fills import Fill
from ckprof.core.plan import Plan
from ckprof.core.problem import STANDARD, Problem, Sample
from ckprof.core.record import MAIN
from ckprof.core.settings import Settings
from ckprof.verify.buffers import GUARD_BYTES, Buffer, footprint, slot_bytes
from ckprof.verify.checker import Checker
from ckprof.verify.draws import VARIED, Draw, is_constant
from ckprof.verify.fills import generate, has_edges
from ckprof.verify.reference import OutOfRange, Reference, resident_bytes
from ckprof.verify.self_test import SelfTest
from ckprof.verify.verdict import Note, Verdict

if TYPE_CHECKING:
    from ckprof.verify.pytorch.allocations import Allocations

_HEADROOM = 0.85  # of free memory; the rest is for workspaces, graphs and code
# The GPU computes a reference past these flops or bytes: for the main draw, and for the others.
_HOST_LIMITS, _FURTHER_HOST_LIMITS = (2.5e11, 4e8), (2e9, 2e7)


def require_room(needed: int, available: int, what: str) -> None:
    if needed > available:
        raise MachineError(
            f"this problem needs {needed / 1e9:,.1f} GB of {what} memory, past the limit of "
            f"{available / 1e9:,.1f} GB that is free; use a smaller one"
        )


class Context(NamedTuple):
    """Holds what the worker lends to a harness."""

    backend: Backend
    pool: Executor  # threads that draw data and compute references
    # Surrounds the time in which a candidate's own kernels run, so that a hang is blamed on it.
    watch: Callable[[], AbstractContextManager[None]]
    # Likewise for the reference of that name, which may take so many seconds.
    watch_reference: Callable[[str, float], AbstractContextManager[None]]


@dataclass(frozen=True)
class BoundPlan:
    """Holds a plan on a workload's buffers, with its setup and its steps for each set of them."""

    setup: Sequence[Work]
    steps: Sequence[Work]
    collect: Work  # for set 0
    scratch: list[Buffer]
    allocations: "Allocations | None" = None  # of a PyTorch extension

    def watched(self) -> None:
        """Runs the steps on set 0, with poison and guards in the tensors that they allocate."""
        if self.allocations:
            self.allocations.watch(self.steps[0])
        else:
            self.steps[0]()


@dataclass(eq=False)
class _Data:
    inputs: Mapping[str, Array]
    pristine: Mapping[str, Memory]  # the inputs on the device, with their guard bands
    checker: Checker | None = None


class Workload:
    def __init__(
        self,
        context: Context,
        problem: Problem,
        settings: Settings,
        given: Mapping[str, Array],
        *,
        draws: int = 1,
        sets: int = 1,
        bounds: frozenset[str] = frozenset([STANDARD]),
    ) -> None:
        """Allocates the buffers. The `given` inputs are used as they are, and not drawn.

        It holds up to `draws` draws at once, and up to `sets` sets of buffers, if memory allows.
        """
        self.backend, self._pool, self.watch, _ = context
        self.problem, self.settings, self.target = problem, settings, context.backend.target
        self._given, self._bounds = given, bounds
        self.notes: list[Note] = []
        self.self_test = SelfTest()
        self._share_memory(draws, sets)
        # compute-sanitizer sees a stray access only if no guard band takes it.
        self._guard = 0 if settings.debug else GUARD_BYTES
        self.buffers = {
            t.name: Buffer(self.backend, t, self.sets, self._guard) for t in problem.tensors()
        }
        self._data: dict[Draw, _Data] = {}
        self._in_set_0: Draw | None = None
        self._is_clean = False  # no kernel has written where it should not

    def _share_memory(self, draws: int, sets: int) -> None:
        problem, tensors, emulated = self.problem, self.problem.tensors(), self.target.emulated
        free, least = self.backend.free_bytes(), footprint(tensors)
        require_room(least, free, "host" if emulated else "GPU")
        inputs = [tensor for tensor in tensors if tensor.is_read]
        drawn = sum(t.nbytes + (t.span_bytes if t.span > t.count else 0) for t in inputs)
        on_host = drawn + problem.reference_bytes + (least if emulated else 0)
        require_room(on_host, available := psutil.virtual_memory().available, "host")
        reference = resident_bytes(problem, len(self._bounds)) if self.settings.verify else 0
        room = int(free * _HEADROOM) - least - reference
        self._is_resident, each = room >= 0, 1 + reference + sum(map(slot_bytes, inputs))
        more = max(0, min(draws - 1, room // each, (available - on_host) // max(drawn, 1)))
        self.capacity = 1 + more  # the draws that it holds at once
        self.sets = max(1, min(sets, (room - more * each) // max(least, 1)))

    def hold(self, draws: Sequence[Draw]) -> list[Draw]:
        """Makes the data of up to `capacity` draws, and returns those that say anything."""
        if missing := sum(draw not in self._data for draw in draws):
            others = [draw for draw in self._data if draw not in draws]
            while len(self._data) + missing > self.capacity:
                del self._data[others.pop()]
        for draw in draws:
            try:
                if draw not in self._data and self._applies(draw):
                    self._make(draw)
            except (OutOfRange, UsageError):  # the user's own functions may refuse an edge
                if not draw.edge:
                    raise
        return [draw for draw in draws if draw in self._data]

    def _applies(self, draw: Draw) -> bool:
        floats = [t.name for t in self.problem.tensors() if has_edges(t)]
        has_drawn_floats = any(name not in self._given_for(draw) for name in floats)
        if draw.name != VARIED:
            return has_drawn_floats or not draw.edge
        is_weak = self.settings.init.is_constant or (
            self.settings.init is not Fill.NORMAL and self.self_test.is_blind
        )
        return bool(self._constants) or (is_weak and has_drawn_floats)

    def _given_for(self, draw: Draw) -> Mapping[str, Array]:
        if draw.fill is Fill.EXACT:
            return {}
        replaced = self._constants if draw.name == VARIED or draw.edge else ()
        return {name: values for name, values in self._given.items() if name not in replaced}

    @cached_property
    def _constants(self) -> list[str]:
        floats = (t.name for t in self.problem.tensors() if has_edges(t) and t.name in self._given)
        return [name for name in floats if is_constant(self._given[name])]

    def _make(self, draw: Draw) -> None:
        problem, given = self.problem, self._given_for(draw)
        # Integers may be indices, which only the fill that was asked for keeps valid.
        of_integers = draw._replace(fill=self.settings.init) if draw.name == VARIED else draw
        drawn = {
            t.name: problem.adapted(
                t.name, generate(t, of_integers if t.dtype.is_integer else draw, self._pool)
            )
            for t in problem.tensors()
            if t.is_read and t.name not in given
        }
        inputs = {t.name: {**given, **drawn}[t.name] for t in problem.tensors() if t.is_read}
        problem.completed(inputs, given, draw.seed)
        if draw.fill is Fill.EXACT:
            problem.for_exact_pass(inputs)
        data = _Data(inputs, {k: self.buffers[k].pristine(x) for k, x in inputs.items()})
        if self.settings.verify:
            data.checker = self._checker(draw, data, problem)
        if draw.name == MAIN:
            self.notes += (Note("notices", notice) for notice in problem.notices(drawn))
        self._data[draw] = data
        self.test_itself(draw)

    def checker(self, draw: Draw, problem: Problem) -> Checker:
        """Returns a checker for a held draw, with the reference of a problem like this one."""
        return self._checker(draw, self._data[draw], problem)

    def inputs(self, draw: Draw) -> Mapping[str, Array]:
        return self._data[draw].inputs

    def use(self, draw: Draw, checker: Checker | None) -> None:
        self._data[draw].checker = checker

    def _checker(self, draw: Draw, data: _Data, problem: Problem) -> Checker:
        sample = self._sample(draw, data)
        addresses = {k: memory.ptr + self.buffers[k].lead for k, memory in data.pristine.items()}
        on_device = addresses if self._prefers_gpu_reference(draw) else None
        reference = Reference(
            self.backend, problem, sample, self._pool, on_device, resident=self._is_resident
        )
        if reference.is_from_gpu:
            self.notes.append(Note("gpu_reference", draw.name))
        return Checker(self.backend, self.buffers, data.pristine, reference)

    def _sample(self, draw: Draw, data: _Data) -> Sample:
        fill = None if draw.edge or self._given_for(draw) else draw.fill
        return Sample(data.inputs, fill, self._bounds, bool(draw.edge), draw.name)

    def test_itself(self, draw: Draw) -> None:
        checker = self._data[draw].checker
        if checker and not (self.settings.debug or self.problem.warning):
            self._is_clean = False
            checker.test_itself(self.self_test)

    def _prefers_gpu_reference(self, draw: Draw) -> bool:
        if self.settings.host_reference or self.target.emulated or draw.edge:
            return False
        flops, nbytes = _HOST_LIMITS if draw.name == MAIN else _FURTHER_HOST_LIMITS
        return self.problem.flops > flops or self.problem.bytes > nbytes

    def bind(
        self, plan: Plan, sets: int = 1, buffers: Mapping[str, Buffer] | None = None
    ) -> BoundPlan:
        """Binds the plan to the workload's own buffers, unless others are given."""
        backend = self.backend
        executable = backend.bind(plan, self.problem.tensors())
        own_sets = sets if plan.setup else 1  # only what setup prepares is data, and has to rotate
        try:
            scratch = [Buffer(backend, t, own_sets, self._guard) for t in plan.scratch]
        except MachineError:
            raise Unsupported("the GPU has no room for its scratch") from None
        every = [*(buffers or self.buffers).values(), *scratch]
        addresses = [
            {each.tensor.name: each.addresses[i % len(each.addresses)] for each in every}
            for i in range(sets)
        ]
        setup, steps, collect = (
            [partial(call, at, backend.stream) for at in addresses]
            for call in (executable.setup, executable.steps, executable.collect)
        )
        if not any(kernel.takes_tensors for kernel in plan.kernels):
            return BoundPlan(setup, steps, collect[0], scratch)
        from ckprof.verify.pytorch.allocations import Allocations

        return BoundPlan(setup, steps, collect[0], scratch, Allocations())

    def restore(self, draw: Draw) -> None:
        """Gives set 0 the inputs of a draw."""
        if draw not in self._data:
            self.hold([draw])
        pristine = self._data[draw].pristine
        for name, buffer in self.buffers.items():
            is_stale = draw != self._in_set_0 and name in pristine
            if is_stale or not self._is_clean or buffer.tensor.is_updated or buffer.tensor.partial:
                buffer.restore(pristine.get(name))
        self._in_set_0, self._is_clean = draw, True

    def restore_all_sets(self, draw: Draw, *, read_only_too: bool = False) -> None:
        self.restore(draw)
        for buffer in self.buffers.values():
            if buffer.tensor.is_updated or (read_only_too and buffer.tensor.is_read):
                buffer.spread()

    def trial(self, plan: BoundPlan, draw: Draw, bound: str, calls: Sequence[Work] = ()) -> Verdict:
        """Runs the plan on fresh inputs and poisoned outputs, and checks set 0.

        Any `calls`, such as a graph that was timed, take the place of its setup and its steps.
        """
        self.restore(draw)
        if checker := self._data[draw].checker:
            checker.poison()
        self._is_clean = False
        with self.watch():
            for call in *(calls or [*plan.setup, plan.watched]), plan.collect:
                call()
            self.backend.synchronize()
        verdict = checker.check(bound, plan.scratch) if checker else Verdict()
        if checker and plan.allocations and not calls:
            verdict = replace(verdict, faults=[*verdict.faults, *plan.allocations.faults()])
        self._is_clean = bool(checker) and not verdict.faults
        if not verdict.faults or (verdict.error or 0) <= 1:
            return verdict
        halves = (each.read() for each in plan.scratch if each.tensor.dtype is DType.FP16)
        if draw.edge and any(np.isinf(values).any() for values in halves):
            return Verdict()  # the type of its scratch forces the overflow
        advice = self.problem.advice(self._sample(draw, self._data[draw]), verdict.error or 0)
        return replace(verdict, faults=[*verdict.faults, advice]) if advice else verdict

    def outputs(self) -> dict[str, Array]:
        return {name: each.read() for name, each in self.buffers.items() if each.tensor.is_written}

    def frobenius(self) -> float | None:
        """Returns the relative error of the last trial's worst output, taken as a whole."""
        outputs, errors = self.outputs(), []
        for name, expected in self._expected().items():
            with np.errstate(all="ignore"):
                error = np.linalg.norm(
                    outputs[name].astype(np.float64) - expected.astype(np.float64)
                )
                errors.append(error and error / np.linalg.norm(expected.astype(np.float64)))
        return float(np.max(errors)) if errors else None

    def _expected(self) -> dict[str, Array]:
        checker = self._in_set_0 and self._data[self._in_set_0].checker
        return checker.reference.read() if checker else {}

    def arrays(self) -> Mapping[str, Array]:
        """Returns the last trial's inputs, outputs and references, as --save names them."""
        assert self._in_set_0
        inputs = self._data[self._in_set_0].inputs
        outputs = {f"{k}.out" if k in inputs else k: x for k, x in self.outputs().items()}
        return {**inputs, **outputs, **{f"{k}.expected": x for k, x in self._expected().items()}}
