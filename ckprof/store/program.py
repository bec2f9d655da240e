"""Keeps a whole program's winners: the file that it ships with, and the one that it is making.

The environment names both, so they reach its child processes.
"""

import json
import math
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ckprof.core.errors import UsageError, about
from ckprof.core.record import Record
from ckprof.store.record_file import RecordWriter, read_records

RESULTS, RUN = "CKPROF_RESULTS", "CKPROF_RUN"

Fate = Literal["tuned", "stored", "checked", "left alone"]


class Run(NamedTuple):
    """Holds what `ckprof run` tells the program's processes."""

    log: str  # a file of entries
    out: str | None
    strict: bool
    prefix: str  # of its own Python environment


class Entry(NamedTuple):
    """Says what became of one key of a kernel."""

    kernel: str
    fate: Fate
    checked: int = 0  # instances or configurations
    dropped: int = 0
    why: str = ""


def as_records(results: object) -> list[Record]:
    """Reads the value of a `results=` argument."""
    if isinstance(results, str | os.PathLike):
        path = Path(results).expanduser()
        version = (facts.st_mtime_ns, facts.st_size) if (facts := _stat(path)) else None
        return list(_read(path.absolute(), version))
    records: list[Any] = list(results) if isinstance(results, Iterable) else [results]
    if not all(isinstance(record, Record) for record in records):
        raise UsageError("`results` takes a file's path, or records as `profile` gives them")
    return records


def _stat(path: Path) -> os.stat_result | None:
    return path.stat() if os.path.isfile(path) else None  # noqa: PTH113  # it never raises


@lru_cache(4)  # every kernel of a program asks for the same file
def _read(path: Path, _version: object) -> tuple[Record, ...]:
    return tuple(read_records(path, warnings.warn))


def shipped() -> list[Record] | None:
    """Returns the records that the environment names, or None if the program is to tune."""
    with about(RESULTS):
        return as_records(path) if (path := os.environ.get(RESULTS)) else None


def current_run() -> Run | None:
    return Run(**json.loads(text)) if (text := os.environ.get(RUN)) else None


def is_strict() -> bool:
    return bool((run := current_run()) and run.strict)


def note(kernel: str, fate: Fate, record: Record | None = None, why: str = "") -> None:
    """Tells `ckprof run` what became of a key. A `record` is one that its file lacks."""
    if not (run := current_run()):
        return
    if record and run.out:
        with RecordWriter(Path(run.out)) as writer:
            writer.append(record)
    is_checked = record and record.verified != "none"
    counts = (len(record.tested), len(record.faulty)) if record and is_checked else (0, 0)
    if Path(run.log).exists():  # a process may outlive the run
        with Path(run.log).open("ab", buffering=0) as log:
            log.write(json.dumps(Entry(kernel, fate, *counts, why)).encode() + b"\n")


def entries(log: Path) -> Iterator[Entry]:
    return (Entry(*json.loads(line)) for line in log.read_bytes().splitlines())


def remoteness(problem: Mapping[str, Any], other: Mapping[str, Any]) -> float:
    """Returns how far apart their integers are in ratio, or infinity if anything else differs."""
    if problem.keys() != other.keys():
        return math.inf

    def gap(one: Any, two: Any) -> float:
        if type(one) is int and type(two) is int and min(one, two) >= 0:
            return abs(math.log((one + 0.5) / (two + 0.5)))
        return 0 if one == two else math.inf

    return sum(gap(value, other[name]) for name, value in problem.items())


def nearest_winners(problem: Mapping[str, Any], records: Iterable[Record]) -> list[str]:
    """Returns the names of the like problems' winners, the nearest first, and then of the rest."""
    alike = [each for each in records if remoteness(problem, each.problem) < math.inf]
    alike.reverse()  # Of two that are equally near, the later record counts.
    ranked = [
        sorted((x for x in each.instances if x.is_ok), key=lambda result: result.time_us or 0)
        for each in sorted(alike, key=lambda each: remoteness(problem, each.problem))
    ]
    results = [*(each[0] for each in ranked if each), *(x for each in ranked for x in each)]
    return list(dict.fromkeys(result.name for result in results))
