"""What the profiler sends to its worker, and what comes back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from ckprof.core.op import Baseline
from ckprof.core.plan import Kernel
from ckprof.core.problem import Problem
from ckprof.core.record import Result
from ckprof.core.settings import Settings
from ckprof.profiler.selection import Entry


class Key(NamedTuple):
    name: str
    variant: int | None = None  # of a baseline; None for an instance


@dataclass(frozen=True)
class Job:
    problem: Problem
    entries: tuple[Entry, ...]
    baselines: tuple[Baseline[Any], ...]
    settings: Settings
    settled: Mapping[Key, Result] = field(default_factory=dict)  # by a worker before this one
    has_sequel: bool = False  # the next job has the same problem, and may use this one's data
    upcoming: tuple[Kernel, ...] = ()  # of later jobs, to compile meanwhile


@dataclass(frozen=True)
class Compile:
    """Is answered by a list with each kernel's Binary."""

    kernels: tuple[Kernel, ...]


@dataclass(frozen=True)
class Progress:
    stage: str
    done: int = 0
    total: int | None = None


@dataclass(frozen=True)
class Printout:
    """The tensors, for --log."""

    text: str


@dataclass(frozen=True)
class Running:
    """This candidate's kernels run until the next message; a hang or a death is its own."""

    key: Key
    result: Result


@dataclass(frozen=True)
class Idle:
    pass


@dataclass(frozen=True)
class Busy:
    """Another process had a share of the GPU when timing began."""


@dataclass(frozen=True)
class Settled:
    """A candidate's result so far. A later one replaces it."""

    key: Key
    result: Result


@dataclass(frozen=True)
class Finished:
    whole: bool  # else a fault has broken the worker, and another has to go on


Event: TypeAlias = Progress | Printout | Running | Idle | Busy | Settled | Finished
