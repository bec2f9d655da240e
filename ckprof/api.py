"""Defines the Python API's functions, whose keywords are the command line's flags."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ckprof.candidates.problem import SETTINGS, CheckOptions
from ckprof.candidates.source import Source
from ckprof.candidates.task import task_for
from ckprof.core.errors import MachineError, UsageError, suggest
from ckprof.core.op import Op
from ckprof.core.outcome import Outcome
from ckprof.core.problem_list import requested
from ckprof.core.record import Record
from ckprof.core.settings import Settings
from ckprof.core.task import Task
from ckprof.deploy.dispatch import Dispatch
from ckprof.deploy.shipped import tuner_for
from ckprof.deploy.tuned import Tuned
from ckprof.deploy.tuner import Tuner, Winner
from ckprof.profiler.profiler import Profiler
from ckprof.profiler.selection import check_settings
from ckprof.store import program, record_file
from ckprof.store.winners import records_for, require_sizes
from ckprof.tunable.files import OpLike, resolve


def read_records(path: str | os.PathLike[str]) -> list[Record]:
    """Returns the records that `--out` wrote. One that was cut short is skipped, with a warning."""
    return list(record_file.read_records(Path(path), partial(warnings.warn, stacklevel=3)))


def profile(op: OpLike, /, **flags: Any) -> Record:
    """Checks and times every instance on one problem. Sizes left out take their defaults.

    `op` is a name, a Tunable, or a Python file with one. A failed instance is in the record.
    """
    task = _one_task(op, flags)
    with Profiler() as profiler:
        return _not_empty(profiler.run(task))


def explain(op: OpLike, /, *, against: str | None = None, **flags: Any) -> Record:
    """Works as `profile` does, and gives the best instance its `findings` and more `metrics`.

    `against` names an instance or a baseline to explain too. `record.explained` has their names.
    """
    from ckprof.diagnosis import explain as diagnosis

    task = _one_task(op, flags)
    with Profiler() as profiler:
        return _not_empty(diagnosis.explain(profiler, task, against))


def _one_task(op: OpLike, flags: Mapping[str, Any]) -> Task:
    found = resolve(op)
    axes, given = _read(found, flags)
    settings = Settings.of(**given)
    check_settings(found, settings)
    problem, *others = requested(found, axes)
    if others:
        raise UsageError("profile takes one problem; call it for each, or run a sweep")
    return Task(0, found, problem, settings)


def _not_empty(outcome: Outcome) -> Record:
    if not outcome.record.instances:
        label = outcome.task.problem.label
        raise UsageError(f"no instance that supports {label} passes the filters")
    return outcome.record


def autotune(
    op: OpLike, /, *, results: str | os.PathLike[str] | Iterable[Record] | None = None, **flags: Any
) -> Tuned:
    """Returns the fastest verified kernel as a function. It is tuned once, and then cached.

    Given a list for one size, such as m, the function serves every value of that size. With
    `results`, which is a file of records or the records themselves, nothing is tuned. Its
    default is the file that CKPROF_RESULTS names.
    """
    found = resolve(op)
    axes, given = _read(found, flags)
    settings = Settings.of(**{"baselines": False, **given})
    check_settings(found, settings)
    if not settings.verify or not settings.time:
        raise UsageError("autotune has to verify and time; leave out verify, time and debug")
    if "device" not in given and settings.backend != "emulator":
        from ckprof.backends.cuda.driver import current_gpu

        settings = replace(settings, device=current_gpu())
    settings = replace(settings, strict=settings.strict or program.is_strict())
    shipped, notify = (
        program.shipped() if results is None else None,
        partial(warnings.warn, stacklevel=4),
    )
    with closing(tuner_for(found, settings, notify, shipped)) as tuner:
        if tuner.machine.target.emulated and settings.backend != "emulator":
            raise MachineError(
                "autotune needs an NVIDIA GPU, but there is none; "
                'backend="emulator" gives an untimed kernel that takes NumPy arrays'
            )
        if results is None:
            winners = [tuner.tuned(problem) for problem in requested(found, axes)]
        else:
            winners = _stored(tuner, axes, program.as_records(results))
        for winner in winners:
            winner.heed_warnings(found, settings, partial(warnings.warn, stacklevel=3))
        return Tuned(Dispatch(tuner, winners))


def check(reference: Any, candidates: Any, get_inputs: Any = None, **flags: Any) -> Record:
    """Says whether each candidate computes a PyTorch reference, and how fast.

    Each is a function or a Python file. `candidates` may be one, a list, or a dict by name.
    `get_inputs` gives the arguments, and is for a reference that is a function.
    """
    flags = {name: as_flag(value) for name, value in flags.items()}
    known = [*CheckOptions.options(), *SETTINGS]
    if unknown := [name for name in flags if name not in known]:
        raise UsageError(f"there is no option {unknown[0]!r}; {suggest(unknown[0], known)}")
    settings = Settings.of(**{name: flags.pop(name) for name in SETTINGS if name in flags})
    if not isinstance(candidates, Mapping):
        listed = candidates if isinstance(candidates, list | tuple) else [candidates]
        candidates = dict(zip(_distinct_names(listed), listed, strict=True))
    sources = [_source(str(name), "run", each) for name, each in candidates.items()]
    (name,) = _distinct_names([reference])
    truth = _source(name, "reference", reference, get_inputs=get_inputs)
    with Profiler() as profiler:
        task = task_for(truth, sources, CheckOptions.of(**flags), settings, profiler)
        return profiler.run(task).record


def _source(name: str, role: str, given: Any, **more: Any) -> Source:
    if not isinstance(given, str | os.PathLike):
        return Source.of_functions(name, **{role: given}, **more)
    if any(more.values()):
        raise UsageError("a reference's file has its own get_inputs")
    return Source.of_file(given, name)


def _distinct_names(given: Sequence[Any]) -> list[str]:
    names = [
        Path(each).stem
        if isinstance(each, str | os.PathLike)
        else getattr(each, "__name__", type(each).__name__)
        for each in given
    ]
    return [f"{name} {i}" if names.count(name) > 1 else name for i, name in enumerate(names)]


def _read(op: Op[Any], flags: Mapping[str, Any]) -> tuple[dict[str, Sequence[Any]], dict[str, Any]]:
    """Splits keywords into the problem's axes and the settings."""
    fields, known = op.problem.options(), Settings.keys_beside(op.problem)
    axes: dict[str, Sequence[Any]] = {}
    settings = {}
    for name, value in ((k, as_flag(v)) for k, v in flags.items() if v is not None):
        if name in fields:
            several = isinstance(value, list | tuple | range) and not fields[name].kind.is_sequence
            values = (
                each for v in (value if several else [value]) for each in fields[name].axis(v)
            )
            axes[name] = list(dict.fromkeys(values))
            if not axes[name]:
                raise UsageError(f"{name} is an empty list")
        elif name in known:
            settings[known[name].name] = value
        else:
            keys = [*fields, *(option.key for option in known.values())]
            raise UsageError(f"there is no option {name!r}; {suggest(name, dict.fromkeys(keys))}")
    return axes, settings


def as_flag(value: Any) -> Any:
    """Converts a NumPy or PyTorch type, or a dict for `where` or `load`, to a flag's value."""
    if isinstance(value, type) or type(value).__name__ == "dtype":
        return getattr(value, "__name__", str(value).removeprefix("torch."))
    if not isinstance(value, Mapping):
        return value
    lists = {k: v if isinstance(v, list | tuple) else [v] for k, v in value.items()}
    return [f"{name}={','.join(map(str, values))}" for name, values in lists.items()]


def _stored(
    tuner: Tuner, axes: Mapping[str, Sequence[Any]], records: Sequence[Record]
) -> list[Winner]:
    """Returns the stored winners. A problem that has none is an error if it was asked for."""
    op = tuner.op
    found = records_for(op, axes, records)
    if not found:
        asked = " ".join(f"{name}={','.join(map(str, axis))}" for name, axis in axes.items())
        raise UsageError(f"the results hold no record of {op.name} {asked or 'with its defaults'}")
    require_sizes(op, axes, found)
    return tuner.each_stored(found.values(), may_lack=len(found) != len(requested(op, axes)))
