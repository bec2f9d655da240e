"""From a reference and candidates to the task that checks them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from ckprof.backends.base import Backend
from ckprof.compilers.cache import digest
from ckprof.core.errors import UsageError
from ckprof.core.op import Baseline, Op, Variant
from ckprof.core.settings import Settings
from ckprof.core.target import Target
from ckprof.core.task import Task
from ckprof.judge.problem import COMPILED, EAGER, CheckProblem, Entrant, Precisions, Submission
from ckprof.judge.remote import Remotes
from ckprof.judge.source import Source
from ckprof.profiler.profiler import Profiler
from ckprof.profiler.selection import check_settings

_EARLY = 4  # candidates whose processes start while the reference loads


def task_for(
    reference: Source,
    candidates: Sequence[Source],
    precisions: Precisions,
    settings: Settings,
    profiler: Profiler,
) -> Task:
    """Only running the reference tells what the problem is. The worker keeps it for the task."""
    names = [each.name for each in candidates]
    if not names:
        raise UsageError("there is no candidate to check")
    if twice := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"two candidates are called {twice[0]!r}; rename one")
    gains = (EAGER, None), (COMPILED, COMPILED)
    baselines = tuple(Baseline(name, partial(_variants, name), gain=gain) for name, gain in gains)
    files = [str(each.path) for each in (reference, *candidates)]
    instances = tuple(map(Submission, candidates))
    op = Op("check", "", CheckProblem, instances, (), baselines, command=("check", *files))
    check_settings(op, settings)
    emulated = profiler.open(settings).target.emulated
    early = [] if settings.filters_instances else [Entrant(each) for each in candidates[:_EARLY]]
    if settings.baselines and not emulated:
        early += (Entrant(reference, name) for name, _ in gains)
    open_harness = partial(_harness, reference, tuple(early), precisions, settings)
    inputs, moved_bytes, version = profiler.ask(lambda backend: open_harness(backend).description)
    code = digest(path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("*.py")))
    problem = CheckProblem(
        precisions.dtype,
        precisions.precision,
        reference.name,
        inputs,
        reference,
        moved_bytes,
        code + version,
        open_harness,
    )
    return Task(0, replace(op, versions={"torch": version}), problem, settings)


def _variants(name: str, problem: CheckProblem, target: Target) -> Sequence[Variant]:
    assert problem.source
    return [] if target.emulated else [Variant(Entrant(problem.source, name).plan, {})]


@cache
def _harness(
    reference: Source,
    early: Sequence[Entrant],
    precisions: Precisions,
    settings: Settings,
    backend: Backend,
) -> Any:
    """In the worker, which serves one check."""
    remotes = Remotes(precisions, settings, emulated=backend.target.emulated)
    remotes.keep(early)
    from ckprof.judge.harness import TorchHarness

    return TorchHarness(reference, remotes, precisions, settings, backend)
