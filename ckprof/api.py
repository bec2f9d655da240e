"""`profile` and `autotune`. Their keywords are the command line's flags."""

import json
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckprof.backends import cache, open_backend, sources
from ckprof.backends.base import Backend
from ckprof.core.device import Device
from ckprof.core.errors import CkprofError, InstanceError, MachineError, UsageError, suggest
from ckprof.core.op import Op, Problem
from ckprof.core.problems import expand
from ckprof.core.record import BUSY, Record
from ckprof.core.settings import Settings
from ckprof.core.task import Task
from ckprof.deploy.tuned import Tuned
from ckprof.deploy.winners import Stale, newest_valid, records_for
from ckprof.profiler.selection import check_filters
from ckprof.reports.record_file import parse_record, read_records
from ckprof.sweep.station import Station
from ckprof.tunable.files import OpLike, resolve


def profile(op: OpLike, /, **flags: Any) -> Record:
    """Checks and times every instance on one problem. Sizes left out take their defaults.

    `op` is a name, a Tunable, or a Python file with one. A failed instance is in the record.
    """
    found = resolve(op)
    axes, settings = _read(found, flags)
    problem, *others = _problems(found, axes)
    if others:
        raise UsageError("profile takes one problem; call it for each, or run a sweep")
    with closing(Station()) as station:
        record = station.run(Task(0, found, problem, settings)).record
    if not record.instances:
        raise UsageError(f"no instance that supports {problem.label} passes the filters")
    return record


def autotune(
    op: OpLike, /, *, results: str | os.PathLike[str] | Iterable[Record] | None = None, **flags: Any
) -> Tuned:
    """The fastest verified kernel as a function. It is tuned once, and remembered in the cache.

    Given a list for one size, such as m, the function serves every value of that size.
    With `results`, a file of records or records themselves, nothing is tuned.
    """
    found = resolve(op)
    axes, settings = _read(found, {"baselines": False, **flags})
    if not settings.verify or not settings.time:
        raise UsageError("autotune has to verify and time; leave out verify, time and debug")
    backend, settings = _open(settings, has_device=flags.get("device") is not None)
    sources.forget_edited_files()
    if results is None:
        problems = _problems(found, axes)
        with closing(Station()) as station:
            records = [
                _tuned(Task(0, found, p, settings), station, backend.device) for p in problems
            ]
    else:
        records = _stored(found, axes, results, backend.device)
    try:
        return Tuned(found, records, backend, settings.device)
    except InstanceError as error:
        raise CkprofError(f"the winner cannot be loaded: {error}") from None


def _read(op: Op[Any], flags: Mapping[str, Any]) -> tuple[dict[str, Sequence[Any]], Settings]:
    fields, known = op.problem.options(), Settings.options()
    given = {name: _as_flag(value) for name, value in flags.items() if value is not None}
    for name in given.keys() - fields.keys() - known.keys():
        raise UsageError(f"there is no option {name!r}; {suggest(name, [*fields, *known])}")
    axes: dict[str, Sequence[Any]] = {}
    for name in given.keys() & fields.keys():
        several = (
            isinstance(given[name], list | tuple | range) and not fields[name].kind.is_sequence
        )
        values = given[name] if several else [given[name]]
        axes[name] = list(dict.fromkeys(each for v in values for each in fields[name].axis(v)))
        if not axes[name]:
            raise UsageError(f"{name} is an empty list")
    chosen = {name: given[name] for name in given.keys() & known.keys()}
    settings = Settings.of(**chosen)
    check_filters(op, settings)
    return axes, settings


def _as_flag(value: Any) -> Any:
    """Types may be NumPy's or PyTorch's, and `where` and `load` may be dicts."""
    if isinstance(value, type) or type(value).__name__ == "dtype":
        return getattr(value, "__name__", str(value).removeprefix("torch."))
    if not isinstance(value, Mapping):
        return value
    lists = {k: v if isinstance(v, list | tuple) else [v] for k, v in value.items()}
    return [f"{name}={','.join(map(str, values))}" for name, values in lists.items()]


def _problems(op: Op[Any], axes: Mapping[str, Sequence[Any]]) -> list[Problem]:
    return list(dict.fromkeys(expand(replace(op, builtin=({},)), axes)))


def _open(settings: Settings, *, has_device: bool) -> tuple[Backend, Settings]:
    """By default, on the caller's current GPU, which stays the current one."""
    from ckprof.backends.cuda.driver import why_no_gpu

    if settings.backend == "emulator":
        return open_backend(settings), settings
    if absence := why_no_gpu():
        raise MachineError(
            f"autotune needs an NVIDIA GPU, but {absence}; "
            'backend="emulator" gives an untimed kernel that takes NumPy arrays'
        )
    import cupy

    with cupy.cuda.Device() as current:
        settings = settings if has_device else replace(settings, device=current.id)
        return open_backend(settings), settings


def _tuned(task: Task, station: Station, device: Device) -> Record:
    space = task.op.space and task.op.space.axes  # a new value deserves a new tuning
    request = task.op.name, space, task.problem.values(), task.settings.recorded()
    key = "winner", device.name, device.arch, json.dumps(request)
    if stored := cache.read(key):
        with suppress(Stale, ValueError, KeyError):
            return newest_valid(task.op, [parse_record(stored["record"].decode())], device)
    outcome = station.run(task)
    if len(outcome.record.failures) == len(outcome.record.tested):
        raise CkprofError(f"no instance passed on {task.label}: {outcome.complaints[0]}")
    for complaint in outcome.complaints + [BUSY] * outcome.record.busy:
        warnings.warn(f"{task.label}: {complaint}", stacklevel=3)
    if not outcome.record.busy:
        cache.write(key, {"record": outcome.record.to_json().encode()})
    return outcome.record


def _stored(
    op: Op[Any],
    axes: Mapping[str, Sequence[Any]],
    results: str | os.PathLike[str] | Iterable[Record],
    device: Device,
) -> list[Record]:
    """Each winner is validated on its own. A stale one that was asked for by size is an error."""
    if isinstance(results, str | os.PathLike):
        results = read_records(Path(results), warnings.warn)
    found = records_for(op, axes, results)
    for name, axis in axes.items() if found else ():
        for value in set(axis) - {getattr(problem, name) for problem in found}:
            if op.problem.options()[name].size:
                raise UsageError(f"the results hold no record of {op.name} with {name}={value}")
    if not found:
        asked = " ".join(f"{name}={','.join(map(str, axis))}" for name, axis in axes.items())
        raise UsageError(f"the results hold no record of {op.name} {asked or 'with its defaults'}")
    records, stale = [], []
    for candidates in found.values():
        try:
            records.append(newest_valid(op, candidates, device))
        except Stale as error:
            stale.append(error)
    if stale and (not records or len(found) == len(_problems(op, axes))):
        raise stale[0]
    for each in stale:
        warnings.warn(f"left out: {each}", stacklevel=3)
    return records
