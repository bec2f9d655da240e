"""A record holds what profiling one problem found. Tables, files and gates are made from it."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

from ckprof.core.errors import Status

FORMAT = 1
METHOD = "several-streams"  # of timing. Releases before 0.3 had "one-stream", and named none.
MAIN = "the main draw"
BUSY = "another process was using the GPU, so times may be too long; see nvidia-smi"

_ABSENT_IF_EMPTY = {"checked_problem", "not_shortlisted", "case", "answer", "busy", "untested"}
_ABSENT_IF_EMPTY |= {"warnings", "notices", "gpu_reference", "uncaptured", "metrics"}
_ABSENT_IF_EMPTY |= {"origin", "files", "explained"}


class Finding(TypedDict):
    """Says what costs a kernel time, with the evidence and what to try."""

    kind: str
    text: str
    file: str | None
    line: int | None


@dataclass(frozen=True, kw_only=True)
class Result:
    """Holds the result of one instance or baseline. Only an `ok` one has a time."""

    index: int | None = None
    name: str
    params: Mapping[str, Any] = field(default_factory=dict)
    source: str | None = None  # its fingerprint: a hash of all that decided this result
    status: Status
    reason: str | None = None
    uncaptured: bool = False  # timed between events, as no graph can hold its launcher
    untested: bool = False  # it is `unsupported` only because it could not be tested
    warnings: tuple[str, ...] = ()
    error: float | None = None  # the worst element's error over its bound
    frobenius: float | None = None  # the relative error of the whole, under --norm-check
    time_us: float | None = None
    noise: float | None = None  # half the interquartile range over the median
    rounds: int | None = None
    gbps: float | None = None
    tflops: float | None = None
    peak_share: float | None = None  # of the memory's peak or the arithmetic's, whichever is more
    registers: int | None = None
    spill_bytes: int | None = None
    # Of its main launch, as `Occupancy` has them:
    shared_bytes: int | None = None
    occupancy: float | None = None
    waves: float | None = None
    # Any further figures, by name. Tables and files show whatever is here.
    metrics: Mapping[str, float | str] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()  # from `explain`, the costliest first

    @property
    def is_ok(self) -> bool:
        return self.status is Status.OK

    def failing(self, status: Status, reason: str | None) -> "Result":
        index = None if status is Status.UNSUPPORTED else self.index
        figures = "time_us", "noise", "rounds", "gbps", "tflops", "peak_share"
        untimed: dict[str, Any] = dict.fromkeys(figures)
        return replace(self, index=index, status=status, reason=reason, **untimed)

    def ties_with(self, other: "Result") -> bool:
        if self.time_us is None or other.time_us is None:
            return False
        noise = (self.noise or 0) + (other.noise or 0)
        return abs(self.time_us - other.time_us) <= noise * other.time_us


class Answer(TypedDict):
    holds: bool
    text: str


def problem_key(op: str, built_in: bool, problem: Mapping[str, Any]) -> str:
    """Returns text that is equal for two records or tasks exactly when their problems are."""
    return json.dumps([op, built_in, problem], sort_keys=True)


def fastest(results: Iterable[Result]) -> Result | None:
    timed = (result for result in results if result.time_us is not None)
    return min(timed, key=lambda result: result.time_us or 0, default=None)


@dataclass(frozen=True, kw_only=True)
class Record:
    op: str
    built_in: bool = False  # false for a user's op, which may have a built-in op's name
    origin: str | None = None  # the file that a user's op comes from, which tells namesakes apart
    problem: Mapping[str, Any]
    checked_problem: Mapping[str, Any] | None = None  # the smaller shape that was run instead
    backend: str
    device: Mapping[str, Any]
    settings: Mapping[str, Any]
    versions: Mapping[str, str]
    verified: str  # full, reduced or none
    method: str = "one-stream"
    instances: tuple[Result, ...]
    baselines: tuple[Result, ...] = ()
    not_shortlisted: int = 0  # instances that support the problem and pass the filters
    case: Mapping[str, Any] | None = None  # where in a sweep it came from
    answer: Answer | None = None  # where the problem is a question
    busy: bool = False  # another process was using the GPU, so the times may be too long
    warnings: tuple[str, ...] = ()  # of the problem as a whole
    notices: tuple[str, ...] = ()
    gpu_reference: tuple[str, ...] = ()  # the draws whose reference was computed on the GPU
    files: Mapping[str, str] = field(default_factory=dict)  # digests of what a reference read
    explained: tuple[str, ...] = ()  # the result that `explain` is about, and any other beside it

    @property
    def key(self) -> str:
        return problem_key(self.op, self.built_in, self.problem)

    @property
    def variant(self) -> str | None:
        """Returns what tells it from other records of its problem in the same sweep."""
        return self.case.get("variant") if self.case else None

    def result(self, name: str) -> Result | None:
        return next(
            (each for each in (*self.instances, *self.baselines) if each.name == name), None
        )

    def with_result(self, result: Result, **changes: Any) -> "Record":
        """Returns the record with some fields of one of its results changed."""
        instances, baselines = (
            tuple(replace(each, **changes) if each is result else each for each in results)
            for results in (self.instances, self.baselines)
        )
        return replace(self, instances=instances, baselines=baselines)

    def baseline(self, name: str) -> Result | None:
        return next((result for result in self.baselines if result.name == name), None)

    @property
    def best(self) -> Result | None:
        return fastest(self.instances)

    @property
    def rival(self) -> Result | None:
        """Returns the baseline that the best instance is measured against."""
        return next((result for result in self.baselines if result.time_us is not None), None)

    @property
    def tested(self) -> list[Result]:
        return [result for result in self.instances if result.status is not Status.UNSUPPORTED]

    @property
    def faulty(self) -> list[Result]:
        return [result for result in self.instances if result.status.failed]

    @property
    def failures(self) -> list[Result]:
        """Returns the faulty instances, and those that were not tested unless that was allowed."""
        if self.settings.get("allow_untested"):
            return self.faulty
        if not self.tested:
            return list(self.instances)
        return [result for result in self.instances if result.status.failed or result.untested]

    @property
    def untested(self) -> list[Result]:
        return [result for result in self.instances if result.untested]

    def warnings_of(self, results: Iterable[Result] | None = None) -> list[str]:
        """Returns its own warnings and those of `results`, by default all.

        Similar ones are merged.
        """
        alike: dict[str, list[str]] = {}
        for result in (*self.instances, *self.baselines) if results is None else results:
            for warning in result.warnings:
                alike.setdefault(warning.partition(":")[0], []).append(f"{result.name}: {warning}")
        lines = [BUSY, *self.warnings] if self.busy else [*self.warnings]
        for first, *others in alike.values():
            lines.append(f"{first} (and {len(others):,} more like it)" if others else first)
        return lines

    def speedup(self, baseline: Result | None) -> float | None:
        """Returns how many times faster than `baseline` the best instance is."""
        best = self.best
        if best is None or baseline is None or not best.time_us or not baseline.time_us:
            return None
        return baseline.time_us / best.time_us

    def to_json(self) -> str:
        fields = {"format": FORMAT, **vars(self), "best": self.best and self.best.name}
        for key in ("instances", "baselines"):
            fields[key] = [_stored(vars(result)) for result in fields.pop(key)]
            for stored in fields[key]:
                if stored["name"] not in self.explained:
                    del stored["findings"]
        return json.dumps(_stored(fields), allow_nan=False, separators=(",", ":"))


def _stored(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value or key not in _ABSENT_IF_EMPTY}
