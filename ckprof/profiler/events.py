"""What the profiler sends to its worker, and what comes back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from ckprof.core.fills import Edge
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
    edge: Edge | None = None  # the one draw to check on
    has_sequel: bool = False  # the next job has the same problem, and may use this one's data
    upcoming: tuple[Kernel, ...] = ()  # of later jobs, to compile meanwhile


class Progress(NamedTuple):
    stage: str
    done: int = 0
    total: int | None = None


class Running(NamedTuple):
    """This candidate's kernels run until the next message; a hang or a death is its own."""

    key: Key
    result: Result


class Settled(NamedTuple):
    """A candidate's result so far. A later one replaces it."""

    key: Key
    result: Result


class Note(NamedTuple):
    """A line for one of the record's lists."""

    key: Literal["warnings", "notices", "gpu_reference"]
    text: str


class Finished(NamedTuple):
    whole: bool  # else a fault has broken the worker, and another has to go on
    busy: bool  # another process had a share of the GPU when timing began


Question: TypeAlias = Callable[[Any], Any]  # takes the worker's backend

# Text is for --log, and None says that no candidate is running any more.
Event: TypeAlias = Progress | Running | Settled | Note | Finished | str | None
