"""Implements the regression gate, which compares two files of records problem by problem."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from ckprof.core.errors import CkprofError, Status, UsageError
from ckprof.core.outcome import not_tested
from ckprof.core.record import Record, Result
from ckprof.reports.tables import title
from ckprof.reports.terminal import plural

# These change no instance's time.
_HARMLESS_SETTINGS = {"timeout", "fail_fast", "verify", "verify_repeat", "baseline"}
_HARMLESS_SETTINGS |= {"edge_draws", "host_reference", "allow_untested"}

Key: TypeAlias = tuple[str, str | None]


@dataclass(frozen=True)
class Gate:
    threshold: float = 0.03
    instance: str | None = None  # whose time counts, rather than the best's
    baseline: str | None = None  # compare the ratios to it, rather than the times
    strict: bool = False
    allow_untested: bool = False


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
    is_ratio: bool = True  # under a gate on ratios

    @property
    def slowdown(self) -> float | None:
        return self.new.value / self.old.value - 1 if self.old and self.new else None


def latest(records: Iterable[Record]) -> list[Record]:
    return [runs[-1] for runs in _runs(*_told_apart(list(records))).values()]


def _told_apart(*files: Sequence[Record]) -> list[list[Record]]:
    """Where a file has namesakes from several folders, makes the folder part of their variant.

    It takes only as much of the path as that needs, so that two checkouts still match.
    """
    depths: dict[str, int] = {}
    for file in files:
        origins: dict[str, set[str]] = {}
        for record in (record for record in file if record.origin):
            origins.setdefault(record.key, set()).add(record.origin or "")
        for key, paths in origins.items():
            while len({_ending(path, depths.get(key, 0)) for path in paths}) < len(paths):
                depths[key] = depths.get(key, 0) + 1

    def marked(record: Record) -> Record:
        ending = _ending(record.origin or "", depths.get(record.key, 0))
        variant = " ".join(filter(None, [record.variant, ending]))
        return (
            replace(record, case={**(record.case or {}), "variant": variant}) if ending else record
        )

    return [[marked(record) for record in file] for file in files]


def _ending(path: str, depth: int) -> str:
    return "/".join(path.split("/")[-depth:]) if depth else ""


def _runs(records: Iterable[Record]) -> dict[Key, list[Record]]:
    """Returns each problem's last record under each set of conditions, with the newest last."""
    runs: dict[Key, dict[str, Record]] = {}
    for record in records:
        of_problem = runs.setdefault((record.key, record.variant), {})
        of_problem.pop(_conditions(record), None)
        of_problem[_conditions(record)] = record
    return {key: list(each.values()) for key, each in runs.items()}


def _conditions(record: Record) -> str:
    """Returns what must be equal for a run to supersede the failures of an earlier one."""
    settings = {**record.settings, "timeout": None, "allow_untested": None}
    return repr((record.device["name"], sorted(settings.items())))


def compare(
    old: Iterable[Record], new: Iterable[Record], gate: Gate, *, old_is_torn: bool = False
) -> list[Change]:
    before, after = map(_runs, _told_apart(list(old), list(new)))
    timed = [
        record for runs in (*before.values(), *after.values()) for record in runs if record.best
    ]
    if gate.baseline and timed and not any(gate.baseline in _rivals(each) for each in timed):
        raise CkprofError(f"{gate.baseline} was not timed in both files, for any problem")
    changes = []
    for key, runs in (before | after).items():
        changes.append(change := Change(title(runs[-1])))
        if key not in after:
            change.faults.append("missing from the new file")
            continue
        _judge(change, before.get(key, []), after[key], gate)
        if old_is_torn and key not in before:
            change.faults.append("cannot be judged: its old record may be the damaged line")
    return changes


def _judge(change: Change, olds: Sequence[Record], news: Sequence[Record], gate: Gate) -> None:
    pairs = [(old, new) for new in news for old in olds if _conditions(old) == _conditions(new)]
    old, new = pairs[-1] if pairs else (olds[-1] if olds else None, news[-1])
    change.faults += _new_failures(olds, news)
    if new.untested and not gate.allow_untested:
        change.faults.append(not_tested(new.untested))
    if old is None:
        change.note = "new"
    elif not new.tested and new.untested:
        change.note = "not tested"
    elif len(new.faulty) == len(new.tested) and len(old.faulty) < len(old.tested):
        change.faults.append("no instance passes any more")
    elif (old.best is None) != (new.best is None) and len(old.faulty) < len(old.tested):
        change.faults.append(f"timed in the {'old' if old.best else 'new'} file alone")
    elif old.best is None:
        _compare_statuses(change, old, new, gate)
    elif gate.baseline:
        _compare_ratios(change, old, new, gate)
    elif not (difference := _difference(old, new)):
        _compare_times(change, old, new, gate)
    elif not change.faults:
        raise UsageError(
            f"{change.problem}: times cannot be compared, as {difference}; "
            "--ratio-to BASELINE compares ratios instead"
        )
    if warnings := new.warnings_of():
        change.note += f"; {plural(len(warnings), 'warning')}"
        change.faults += [f"warning: {warning}" for warning in warnings if gate.strict]
    if old and (lost := _now_unsupported(old, new)):
        more = f" and {len(lost) - 1} more" if len(lost) > 1 else ""
        change.note += f"; now unsupported: {lost[0]}{more}"
    if new.faulty and not change.faults:
        change.note += f"; {len(new.faulty)} failing as before"


def _new_failures(olds: Iterable[Record], news: Iterable[Record]) -> Iterator[str]:
    failed_before = {result.name for old in olds for result in old.faulty}
    failed = {result.name: result.status for new in news for result in new.faulty}
    return (f"{k} newly fails: {status}" for k, status in failed.items() if k not in failed_before)


def _now_unsupported(old: Record, new: Record) -> list[str]:
    passed = {result.name for result in old.instances if result.is_ok}
    return [r.name for r in new.instances if r.status is Status.UNSUPPORTED and r.name in passed]


def _compare_statuses(change: Change, old: Record, new: Record, gate: Gate) -> None:
    had, has = (any(gate.instance in (None, r.name) for r in x.tested) for x in (old, new))
    change.compared, change.note = had and has, "status alone" if had and has else "not compared"
    if had and not has:
        change.faults.append(f"{gate.instance or 'its instances'} no longer ran")
    if new.verified == "none" and old.verified != "none":
        change.faults.append("the new record was not verified")


def _rivals(record: Record) -> list[str]:
    return [result.name for result in record.baselines if result.time_us]


def _compare_ratios(change: Change, old: Record, new: Record, gate: Gate) -> None:
    """Where neither record has the gate's baseline, uses the next best thing that they share."""
    if gate.baseline in (*_rivals(old), *_rivals(new)):
        _compare_times(change, old, new, gate)
    elif shared := [name for name in _rivals(old) if name in _rivals(new)]:
        _compare_times(change, old, new, replace(gate, baseline=shared[0]))
        change.note += f", by its ratio to {shared[0]}"
    elif _difference(old, new):
        _compare_statuses(change, old, new, gate)
    else:
        _compare_times(change, old, new, replace(gate, baseline=None))
        change.note, change.is_ratio = f"{change.note}, by its time", False


def _compare_times(change: Change, old: Record, new: Record, gate: Gate) -> None:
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
    allowed = max(gate.threshold, change.old.noise + change.new.noise)
    # Rounded, so that exactly the threshold passes.
    if round(slowdown, 9) > allowed:
        change.faults.append("slower")
    elif old.busy or new.busy:
        change.faults.append("cannot be judged: it was timed on a busy GPU")
    elif (noise := max(change.old.noise, change.new.noise)) > gate.threshold:
        change.faults.append(f"cannot be judged: its noise of {noise:.1%} is past the threshold")
    else:
        change.note = "faster" if round(slowdown, 9) < -allowed else "same"


def _timed(record: Record, name: str | None) -> Result | None:
    if name is None:
        return record.best
    return next((r for r in record.instances if r.name == name and r.time_us), None)


def _difference(old: Record, new: Record) -> str | None:
    pairs = {
        f"the GPU's {k}": (old.device.get(k), new.device.get(k))
        for k in ("name", "arch", "multiprocessors")
    }
    for name in sorted((old.settings.keys() | new.settings.keys()) - _HARMLESS_SETTINGS):
        pairs["--" + name.replace("_", "-")] = old.settings.get(name), new.settings.get(name)
    pairs["the method of timing"] = old.method, new.method
    for what, (before, after) in pairs.items():
        if before != after:
            return f"{what} is {before} in the old file and {after} in the new"
    return None
