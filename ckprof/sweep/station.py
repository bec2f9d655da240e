"""One device that takes tasks in turn, and skips those that are already on record."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ckprof.backends.sources import source_hash
from ckprof.core.device import Device
from ckprof.core.outcome import Outcome
from ckprof.core.record import Record
from ckprof.core.settings import Settings
from ckprof.core.task import Task
from ckprof.profiler.events import Printout, Progress
from ckprof.profiler.profiler import Profiler
from ckprof.profiler.selection import chosen_for


class Station:
    def __init__(
        self, device: int | None = None, on_progress: Callable[[Progress], None] = lambda _: None
    ) -> None:
        """`device` overrides that of the tasks."""
        self._device, self._on_progress = device, on_progress
        self._open: tuple[Settings, Profiler] | None = None
        self._printouts: list[str] = []

    def close(self) -> None:
        if self._open:
            self._open[1].close()

    def profiler_for(self, settings: Settings) -> Profiler:
        """The same one, with its worker and kernels, for as long as tasks want the same device."""
        device = settings.device if self._device is None else self._device
        wanted = Settings(
            backend=settings.backend, device=device, arch=settings.arch, debug=settings.debug
        )
        if self._open is None or self._open[0] != wanted:
            self.close()
            self._open = wanted, Profiler(wanted, self._listen)
        return self._open[1]

    def run(self, task: Task, stored: Sequence[Record] = ()) -> Outcome:
        """`stored` are earlier records of the same problem, oldest first."""
        profiler = self.profiler_for(task.settings)
        for record in reversed(stored):
            if _stands_for(record, task, profiler.machine.device):
                return Outcome(task, record, resumed=True)
        self._printouts.clear()
        record = profiler.profile(task.op, task.problem, task.settings)
        return Outcome(task, replace(record, case=task.case), printouts=tuple(self._printouts))

    def _listen(self, event: Progress | Printout) -> None:
        if isinstance(event, Progress):
            self._on_progress(event)
        else:
            self._printouts.append(event.text)


def _stands_for(record: Record, task: Task, device: Device) -> bool:
    problem, settings = task.problem, task.settings
    if (
        settings.load  # the files may have changed
        or record.settings != settings.recorded()
        or record.variant != task.variant
        or (record.device["name"], record.device["arch"]) != (device.name, device.arch)
    ):
        return False
    ran = task.op.problem.of(**record.checked_problem) if record.checked_problem else problem
    sources = {}
    if settings.budget and task.op.space:  # the search chose its own
        settings = replace(settings, instance=tuple(r.name for r in record.instances), sample=None)
    for instance, _, unsupported in chosen_for(task.op, problem, device.arch, settings):
        launches = [] if unsupported or problem.is_empty else instance.plan(ran, device).launches
        kernels = [launch.kernel for launch in launches]
        sources[instance.name] = source_hash(kernels, device.arch) if kernels else None
    return sources == {result.name: result.source for result in record.instances}
