"""Files of records, one JSON object a line. A record is in the file whole, or not at all."""

import fcntl
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, cast

from ckprof import ops
from ckprof.core.errors import MachineError, Status, UsageError
from ckprof.core.outcome import Outcome
from ckprof.core.problem import Problem
from ckprof.core.record import FORMAT, Record, Result
from ckprof.core.settings import Settings

MAX_LINE = 64 << 20

# The JSON type of each field. Others are ignored, so that later releases may add some.
_NUMBER = (int, float)
_TEXTS = ("warnings", "notices", "gpu_reference")  # lists of them
_RECORD: dict[str, Any] = {"op": str, "backend": str, "verified": str, "busy": bool}
_RECORD |= {"not_shortlisted": int}
_RECORD |= dict.fromkeys(["instances", "baselines", *_TEXTS], list)
_RECORD |= dict.fromkeys(
    ["problem", "checked_problem", "device", "settings", "versions", "case", "answer"], dict
)
_RESULT: dict[str, type] = {
    "name": str,
    "params": dict,
    "source": str,
    "status": str,
    "reason": str,
}
_RESULT |= {"untested": bool, "uncaptured": bool, "warnings": list}
_COUNTS = dict.fromkeys(["index", "rounds", "registers", "spill_bytes", "shared_bytes"], int)
_FIGURES = dict.fromkeys(["error", "frobenius", "time_us", "noise", "gbps", "tflops"], _NUMBER)
_FIGURES |= dict.fromkeys(["peak_share", "occupancy", "waves"], _NUMBER)


def read_records(path: Path, notify: Callable[[str], None]) -> Iterator[Record]:
    """A record that a kill has torn is skipped, with a notice; any other damage is an error."""
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
                try:
                    if len(line) == MAX_LINE:
                        raise ValueError(f"the line is past the limit of {MAX_LINE >> 20} MiB")
                    if line.strip():
                        yield parse_record(line)
                except json.JSONDecodeError as error:
                    start = line.strip()[:9]
                    if not '{"format"'.startswith(start) or error.msg == "Extra data":
                        raise UsageError(
                            f"{path}:{number}: expected one record a line, as --out writes them"
                        ) from None
                    notify(f"{path}:{number}: skipped a record that was cut short")
                except (ValueError, TypeError, RecursionError, OverflowError) as error:
                    raise UsageError(f"{path}:{number}: not a valid record: {error}") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text, as files of records are") from None


def parse_record(line: str) -> Record:
    stored = json.loads(line)
    fields = _fields(stored, _RECORD)
    if stored.get("format") != FORMAT:
        raise ValueError(f"its format is {stored.get('format')}, and this release reads {FORMAT}")
    for key in ("instances", "baselines"):
        fields[key] = tuple(map(_result, fields.get(key, ())))
    record = Record(**{"versions": {}, **fields})
    if len(_fields(record.device, {"name": str, "arch": str})) < 2:
        raise ValueError("its device lacks a name or an arch")
    _fields(record.case or {}, {"name": str, "variant": str})
    if record.answer and len(_fields(record.answer, {"holds": bool, "text": str})) < 2:
        raise ValueError("its answer lacks `holds` or a text")
    # Fields that were added since the record was written take their defaults.
    known = known_problem(record)
    problem = known.values() if known else record.problem
    # A `pdl` of None marks release 0.1, which had no such setting.
    settings = {**Settings().recorded(), "pdl": None, **record.settings}
    return replace(record, problem=problem, settings=settings)


def known_problem(record: Record) -> Problem | None:
    """None for an op or a field that this release lacks, or a user's op that is not loaded."""
    with suppress(UsageError):
        op = ops.find(record.op)
        is_built_in = all("family" in result.params for result in record.instances)
        if is_built_in or op.space or op.name in ops.RESERVED:
            return cast(Problem, op.problem.of(**record.problem))
    return None


def _result(stored: Any) -> Result:
    fields = _fields(stored, {**_RESULT, **_COUNTS, **_FIGURES})
    if not all(0 <= float(fields.get(name, 0)) < math.inf for name in _FIGURES):
        raise ValueError("a figure is negative or not finite")
    fields["status"] = Status(fields.get("status", ""))
    result = Result(**fields)
    if result.time_us == 0:
        raise ValueError("a time is zero")
    return result if result.status is Status.OK else result.failing(result.status, result.reason)


def _fields(stored: Any, types: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(stored, dict):
        raise ValueError("expected a JSON object")
    fields = {name: stored[name] for name in types if stored.get(name) is not None}
    for name, value in fields.items():
        if not isinstance(value, types[name]):
            raise ValueError(f"its {name} has the wrong type")
        if name in _TEXTS:
            fields[name] = tuple(map(str, value))
    return fields


class RecordWriter:
    def __init__(self, path: Path) -> None:
        """Fails before any work is done, where it can."""
        self._path = path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b", buffering=0)
        except OSError as error:
            raise UsageError(f"--out: cannot write {path}: {error.strerror}") from None
        if (
            path.is_file()
            and self._read(0, 64).decode("utf-8-sig", "replace").strip()[:1] not in "{"
        ):
            self._file.close()
            raise UsageError(f"--out: {path} holds something other than records; name a new file")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, outcome: Outcome) -> None:
        record = outcome.record
        if outcome.resumed or not record.instances:
            return
        fcntl.flock(self._file, fcntl.LOCK_EX)  # other runs may share the file
        size = os.fstat(self._file.fileno()).st_size
        try:
            torn = size and self._read(size - 1, 1) != b"\n"
            pending = (("\n" if torn else "") + record.to_json() + "\n").encode()
            while pending:
                pending = pending[self._file.write(pending) :]
        except OSError as error:
            with suppress(OSError):
                self._file.truncate(size)
            raise MachineError(
                f"cannot add to {self._path}: {error.strerror}; its earlier records are kept"
            ) from None
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def _read(self, offset: int, count: int) -> bytes:
        return os.pread(self._file.fileno(), count, offset)
