"""A task with its record, and whether that is a pass."""

from dataclasses import dataclass
from functools import cached_property

from ckprof.core.record import Record
from ckprof.core.task import Task


@dataclass(frozen=True)
class Outcome:
    task: Task
    record: Record
    resumed: bool = False  # the record was stored by an earlier run
    printouts: tuple[str, ...] = ()  # for --log

    @cached_property
    def unmet(self) -> list[str]:
        applying = (each for each in self.task.requirements if each.applies_to(self.record))
        complaints = [each.complaint(self.record) for each in applying]
        if (answer := self.record.answer) and not answer["holds"]:
            complaints.append(answer["text"])
        return list(filter(None, complaints))

    @cached_property
    def verdict(self) -> str:
        if self.record.failures or self.unmet:
            return "failed"
        if self.record.tested:
            return "passed"
        return "skipped" if self.task.settings.filters_instances else "failed"

    @property
    def complaints(self) -> list[str]:
        untested = [] if self.record.tested else ["no chosen instance supports this problem"]
        failures = (f"{r.name}: {r.status}: {r.reason}" for r in self.record.failures)
        return [*untested, *failures, *self.unmet]
