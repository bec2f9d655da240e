"""Whether a stored result still speaks for today's kernel, and which records answer a request."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckprof.backends.sources import source_hash
from ckprof.core.device import Device, most_multiprocessors
from ckprof.core.errors import CkprofError, InstanceError, UsageError
from ckprof.core.op import Instance, Op, Problem
from ckprof.core.plan import Plan
from ckprof.core.record import Record
from ckprof.profiler.selection import survey


class Stale(CkprofError):
    """A stored winner that cannot be used unchecked."""


@dataclass(frozen=True)
class Winner:
    problem: Problem
    instance: Instance[Any]
    plan: Plan
    time_us: float | None = None  # None where it was named or emulated, not measured


def plan_of(op: Op[Any], instance: Instance[Any], problem: Problem, device: Device) -> Plan | None:
    """None where the instance does not support the problem."""
    (entry,) = survey(replace(op, instances=(instance,)), problem, device.arch)
    if entry.reason:
        return None
    return Plan(()) if problem.is_empty else instance.plan(problem, device)


def device_of(record: Record) -> Device:
    name, arch = record.device["name"], record.device["arch"]
    count = record.device.get("multiprocessors")
    known = isinstance(count, int) and count >= 2
    return Device(name, arch, count if known and count else most_multiprocessors(arch), 0, 0)


def ranking(op: Op[Any], record: Record, device: Device) -> Iterator[Winner]:
    """The record's winner, or Stale; then those of its runners-up that are still valid."""
    problem = op.problem.of(**record.problem)
    title = f"the record of {op.name} {problem.label}"
    if (record.device["name"], record.device["arch"]) != (device.name, device.arch):
        raise Stale(f"{title} is from {record.device['name']}, not {device.name}")
    passed = [result for result in record.tested if not result.status.failed]
    if not device.emulated:
        passed = [result for result in passed if result.time_us and record.backend == "cuda"]
    if record.verified != "full" and not (device.emulated and record.verified == "reduced"):
        raise Stale(f"{title} was not verified at its full size")
    if not passed:
        raise Stale(f"{title} has no instance that passed and was timed on a GPU")
    checked = op.problem.of(**record.checked_problem) if record.checked_problem else problem
    known = {i.name: i for i in op.instances}
    for place, result in enumerate(sorted(passed, key=lambda result: result.time_us or 0)):
        unlisted = op.space.named([result.name]) if op.space else ()
        instance = known.get(result.name) or next(iter(unlisted), None)
        plan = instance and plan_of(op, instance, problem, device)
        if instance and plan and _hash(instance.plan(checked, device), device) == result.source:
            yield Winner(problem, instance, plan, result.time_us)
        elif place == 0:
            change = "has changed since" if plan else "is gone, or no longer supports it"
            raise Stale(f"{title} was won by {result.name}, which {change}")


def _hash(plan: Plan, device: Device) -> str:
    try:
        return source_hash((launch.kernel for launch in plan.launches), device.arch)
    except InstanceError as error:
        raise UsageError(str(error)) from None


def records_for(
    op: Op[Any], axes: Mapping[str, Sequence[Any]], records: Iterable[Record]
) -> dict[Problem, list[Record]]:
    """Newest first. A size that is not given may be any; other fields must be their defaults."""
    options, found = op.problem.options(), dict[Problem, list[Record]]()
    sizes = [name for name, option in options.items() if option.size]
    others = {name: axis[0] for name, axis in axes.items() if name not in sizes}
    for record in records:
        if record.op != op.name:
            continue
        try:
            problem = op.problem.of(**record.problem)
            own = {name: getattr(problem, name) for name in sizes}
            asked = op.problem(**own, **others)
        except UsageError:
            continue
        if problem == asked and all(own[name] in axes[name] for name in sizes if name in axes):
            found.setdefault(problem, []).insert(0, record)
    return found


def newest_valid(op: Op[Any], records: Sequence[Record], device: Device | None) -> Record:
    """For `device`, or else for the GPU that each record is from."""
    complaints = []
    for record in records:
        try:
            next(ranking(op, record, device or device_of(record)))
        except Stale as complaint:
            complaints.append(complaint)
        else:
            return record
    raise Stale(f"{complaints[0]}; profile it again")
