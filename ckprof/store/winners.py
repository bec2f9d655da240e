"""Says whether a stored result still holds, and which stored results answer a request."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from ckprof.core.errors import CkprofError, UsageError
from ckprof.core.op import Op
from ckprof.core.problem import Problem
from ckprof.core.record import Record, Result
from ckprof.core.settings import Settings
from ckprof.core.target import Machine, Target
from ckprof.disk import are_unchanged
from ckprof.store.fingerprint import fingerprinter


class Unusable(CkprofError):
    """The stored results give no winner."""


def current(op: Op[Any], record: Record, machine: Machine) -> set[str]:
    """Returns the names of the results that a run today would reach in the same way.

    `--resume`, `autotune` and `export` all go by this.
    """
    try:
        checked = op.problem.of(**record.checked_problem or record.problem)
        settings = Settings.of(**{name: record.settings[name] for name in ("init", "seed", "pdl")})
    except UsageError:
        return set()
    if not _is_from(record, machine.target) or not are_unchanged(record.files):
        return set()
    fingerprint = fingerprinter(op.harness, checked, settings, machine)
    return {
        result.name
        for result in record.instances
        if result.source or checked.is_empty
        if (instance := op.instance(result.name)) and fingerprint(instance) == result.source
    }


def outranked(record: Record, records: Sequence[Record]) -> set[str]:
    """Returns the instances that passed in `record`, and failed in a later one of `records`."""
    place = next(i for i, each in enumerate(records) if each is record)
    failed = {result.name for later in records[place + 1 :] for result in later.faulty}
    return failed & {result.name for result in record.instances if result.is_ok}


def ranking(op: Op[Any], records: Sequence[Record], target: Target) -> list[tuple[Record, Result]]:
    """Returns the passes that may win one problem, from the newest record on, fastest first."""
    ranked, complaints = [], []
    for record in reversed(records):
        try:
            ranked += [(record, result) for result in _passes(op, record, records, target)]
        except Unusable as complaint:
            complaints.append(complaint)
    if not ranked:
        label = op.problem.of(**records[0].problem).label
        raise Unusable(f"the record of {op.name} {label} {complaints[0]}; profile it again")
    return ranked


def _passes(op: Op[Any], record: Record, records: Sequence[Record], target: Target) -> list[Result]:
    if not _is_from(record, target):
        raise Unusable(f"is from {record.device['name']}, not {target.name}")
    on_emulator = record.backend == "emulator"
    if record.verified != "full" and not (on_emulator and record.verified == "reduced"):
        raise Unusable("was not verified at its full size")
    passed = [r for r in record.instances if r.is_ok and (r.time_us or on_emulator)]
    passed.sort(key=lambda result: result.time_us or 0)
    if not passed:
        raise Unusable("has no instance that passed and was timed on a GPU")
    failed = outranked(record, records)
    if kept := [r for r in passed if r.name not in failed and op.instance(r.name)]:
        return kept
    fate = "failed later" if passed[0].name in failed else "is gone"
    raise Unusable(f"was won by {passed[0].name}, which {fate}")


def _is_from(record: Record, target: Target) -> bool:
    return (record.device["name"], record.device["arch"]) == (target.name, target.arch)


def require_sizes(
    op: Op[Any], axes: Mapping[str, Sequence[Any]], found: Collection[Problem]
) -> None:
    """Raises if a size that was asked for is in none of the problems that were found."""
    for name, axis in axes.items():
        absent = [v for v in axis if all(problem.values()[name] != v for problem in found)]
        if absent and op.problem.options()[name].size:
            raise UsageError(f"the results hold no record of {op.name} with {name}={absent[0]}")


def records_for(
    op: Op[Any], axes: Mapping[str, Sequence[Any]], records: Iterable[Record]
) -> dict[Problem, list[Record]]:
    """Returns matching records, oldest first. Only a size that is not given may have any value."""
    options, found = op.problem.options(), dict[Problem, list[Record]]()
    sizes = [name for name, option in options.items() if option.size]
    others = {name: axis[0] for name, axis in axes.items() if name not in sizes}
    for record in records:
        if (record.op, record.built_in) != (op.name, op.built_in):
            continue
        try:
            problem = op.problem.of(**record.problem)
            own = {name: problem.values()[name] for name in sizes}
            asked = op.problem.make(**own, **others)
        except UsageError:
            continue
        if problem == asked and all(own[name] in axes[name] for name in sizes if name in axes):
            found.setdefault(problem, []).append(record)
    return found
