"""Finds an op's winners in the file that a program ships with. It never times anything."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from ckprof.backends import open_backend
from ckprof.backends.base import Backend
from ckprof.compilers.base import Binary
from ckprof.core.errors import CkprofError, InstanceError
from ckprof.core.op import Op
from ckprof.core.plan import Kernel
from ckprof.core.problem import Problem
from ckprof.core.record import Record
from ckprof.core.settings import Settings
from ckprof.core.target import Machine
from ckprof.deploy.tuner import Tuner, Winner
from ckprof.profiler.profiler import Profiler
from ckprof.profiler.selection import chosen_for
from ckprof.store import program
from ckprof.store.winners import Unusable, current, ranking

_BATCH = 32  # instances that are checked together, once the first choice has failed


def tuner_for(
    op: Op[Any],
    settings: Settings,
    notify: Callable[[str], None],
    shipped: Sequence[Record] | None,
    profiler: Profiler | None = None,
) -> Tuner:
    if shipped is None:
        return Tuner(op, settings, notify, profiler)
    return ShippedTuner(op, settings, notify, shipped, profiler)


class ShippedTuner(Tuner):
    """It starts a worker only to check what the records do not vouch for."""

    is_shipped = True

    def __init__(
        self,
        op: Op[Any],
        settings: Settings,
        notify: Callable[[str], None],
        records: Sequence[Record],
        profiler: Profiler | None = None,
    ) -> None:
        super().__init__(op, settings, notify, profiler)
        self._records = [x for x in records if (x.op, x.built_in) == (op.name, op.built_in)]
        self._has_checked = False

    @cached_property
    def _backend(self) -> Backend:
        return open_backend(self.settings)

    @cached_property
    def machine(self) -> Machine:
        return self._backend.machine()

    def compile(self, kernels: Iterable[Kernel]) -> dict[Kernel, Binary]:
        if self._has_checked:  # with the worker's NVRTC, which may not be this process's
            return super().compile(kernels)
        try:
            return {kernel: self._backend.build(kernel) for kernel in kernels}
        except InstanceError as error:
            raise CkprofError(f"the winner cannot be compiled: {error}") from None

    def check(self, problem: Problem, names: Sequence[str], **changes: Any) -> Record:
        self._has_checked = True
        return super().check(problem, names, **changes | {"time": False, "baselines": False})

    def stored(self, records: Sequence[Record], machine: Machine) -> Winner:
        """A winner that has changed keeps its stored time, once it has passed again."""
        ranked = ranking(self.op, records, machine.target)
        (record, best), winner = ranked[0], Winner.of(self.op, *ranked[0])
        if best.name in current(self.op, record, machine):
            program.note(self.op.name, "stored")
            return winner
        names = [result.name for _, result in ranked]
        if not (passed := self._first_to_pass(winner.problem, names, "it has changed")):
            raise Unusable(f"no stored instance of {self.op.name} {winner.problem.label} passes")
        return Winner.of(self.op, *ranked[names.index(passed.instance.name)])

    def tuned(self, problem: Problem) -> Winner:
        if same := [each for each in self._records if each.problem == problem.values()]:
            with suppress(Unusable):
                return self.stored(same, self.machine)
        entries = chosen_for(self.op, problem, target := self.machine.target, self.settings)
        offered = [entry.instance for entry in entries if not entry.reason]
        offered.sort(key=lambda instance: instance.estimate(problem, target) or 0)
        nearest = program.nearest_winners(problem.values(), self._records)
        why = "the results lack this key" if nearest else "the results hold no record of it"
        if not nearest:
            if self.settings.strict:
                raise CkprofError(f"{self.op.name} {problem.label} fails under strict: {why}")
            self.notify(f"{self.op.name} {problem.label} is checked, but not tuned: {why}")
        names = [*filter(self.op.instance, nearest), *(instance.name for instance in offered)]
        if not (winner := self._first_to_pass(problem, names, why)):
            raise CkprofError(f"no instance of {self.op.name} passes on {problem.label}")
        return winner

    def _first_to_pass(self, problem: Problem, names: Sequence[str], why: str) -> Winner | None:
        first, *others = [*dict.fromkeys(names)] or [""]
        batches = (others[start : start + _BATCH] for start in range(0, len(others), _BATCH))
        for batch in ([first], *batches) if first else ():
            record = self.check(problem, batch)
            for result in filter(None, map(record.result, batch)):
                if result.is_ok:
                    program.note(self.op.name, "checked", record, why)
                    return Winner.of(self.op, record, result)
        return None
