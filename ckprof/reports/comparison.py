"""The regression gate: what changed between two files of records, problem by problem."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ckprof.core.errors import UsageError
from ckprof.core.record import Record, Result, problem_key
from ckprof.reports.tables import title

# These change no instance's time.
_HARMLESS_SETTINGS = {"timeout", "fail_fast", "verify", "verify_repeat", "baseline"}


@dataclass(frozen=True)
class Gate:
    threshold: float = 0.03
    instance: str | None = None  # whose time counts, rather than the best's
    baseline: str | None = None  # compare the ratios to it, rather than the times


class Measure(NamedTuple):
    value: float  # microseconds, or their ratio to the baseline's
    noise: float


@dataclass
class Change:
    problem: str
    old: Measure | None = None
    new: Measure | None = None
    note: str = ""
    faults: list[str] = field(default_factory=list)
    compared: bool = False

    @property
    def slowdown(self) -> float | None:
        return self.new.value / self.old.value - 1 if self.old and self.new else None


def latest(records: Iterable[Record]) -> dict[tuple[str, str | None], Record]:
    return {(problem_key(r.op, r.problem), r.variant): r for r in records}


def compare(old: Iterable[Record], new: Iterable[Record], gate: Gate) -> list[Change]:
    before, after = latest(old), latest(new)
    return [
        _change(title(record), before.get(key), after.get(key), gate)
        for key, record in (before | after).items()
    ]


def _change(problem: str, old: Record | None, new: Record | None, gate: Gate) -> Change:
    if new is None:
        return Change(problem, faults=["missing from the new file"])
    change = Change(problem, faults=list(_new_failures(old, new)))
    if old is None:
        change.note = "new"
    elif len(new.failures) == len(new.tested) and len(old.failures) < len(old.tested):
        change.faults.append("no instance passes any more")
    elif (old.best is None) != (new.best is None) and len(old.failures) < len(old.tested):
        change.faults.append(f"timed in the {'old' if old.best else 'new'} file alone")
    elif old.best is None:
        _compare_statuses(change, old, new, gate)
    else:
        _compare_times(change, old, new, gate)
    if new.busy or (old and old.busy):
        change.note += "; timed on a busy GPU"
    if new.failures and not change.faults:
        change.note += f"; {len(new.failures)} failing as before"
    return change


def _new_failures(old: Record | None, new: Record) -> Iterator[str]:
    failed_before = {result.name for result in old.failures} if old else set()
    return (
        f"{r.name} newly fails: {r.status}" for r in new.failures if r.name not in failed_before
    )


def _compare_statuses(change: Change, old: Record, new: Record, gate: Gate) -> None:
    had, has = (any(gate.instance in (None, r.name) for r in x.tested) for x in (old, new))
    change.compared, change.note = had and has, "status alone" if had and has else "not compared"
    if had and not has:
        change.faults.append(f"{gate.instance or 'its instances'} no longer ran")
    if new.verified == "none" and old.verified != "none":
        change.faults.append("the new record was not verified")


def _compare_times(change: Change, old: Record, new: Record, gate: Gate) -> None:
    if gate.baseline is None:
        _require_same_conditions(change.problem, old, new)
    if old.verified != "full" or new.verified != "full":
        change.faults.append("a time that was not verified in full passes no gate")
        return
    ours = _timed(old, gate.instance), _timed(new, gate.instance)
    if ours[0] is None or ours[1] is None:
        change.note = "not compared"
        if ours[0]:
            change.faults.append(f"{gate.instance} has no time any more")
        return
    measures = [Measure(r.time_us or 0, r.noise or 0) for r in filter(None, ours)]
    if gate.baseline:
        rivals = [r for x in (old, new) if (r := x.baseline(gate.baseline)) and r.time_us]
        if len(rivals) < 2:
            change.faults.append(f"{gate.baseline} was not timed in both files")
            return
        versions = [rival.params.get("version") for rival in rivals]
        if versions[0] != versions[1]:
            raise UsageError(
                f"{change.problem}: {gate.baseline} is version {versions[0]} in the old file and "
                f"{versions[1]} in the new, so its ratios cannot be compared; record both with one"
            )
        measures = [
            Measure(value / (rival.time_us or 1), noise + (rival.noise or 0))
            for (value, noise), rival in zip(measures, rivals, strict=True)
        ]
    change.old, change.new = measures
    change.compared, slowdown = True, change.slowdown or 0
    # Rounded, so that exactly the threshold passes.
    if round(abs(slowdown), 9) <= max(gate.threshold, change.old.noise + change.new.noise):
        change.note = "same"
    elif slowdown < 0:
        change.note = "faster"
    else:
        change.faults.append("slower")


def _timed(record: Record, name: str | None) -> Result | None:
    if name is None:
        return record.best
    return next((r for r in record.instances if r.name == name and r.time_us), None)


def _require_same_conditions(problem: str, old: Record, new: Record) -> None:
    pairs = {
        f"the GPU's {k}": (old.device.get(k), new.device.get(k))
        for k in ("name", "arch", "multiprocessors")
    }
    for name in sorted((old.settings.keys() | new.settings.keys()) - _HARMLESS_SETTINGS):
        pairs["--" + name.replace("_", "-")] = old.settings.get(name), new.settings.get(name)
    for what, (before, after) in pairs.items():
        if before != after:
            raise UsageError(
                f"{problem}: times cannot be compared, as {what} is {before} in the old file and "
                f"{after} in the new; --ratio-to BASELINE compares ratios instead"
            )
