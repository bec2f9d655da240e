"""The edge draws. Each is a job of its own, after timing, so a crash there costs no result."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from ckprof.core.errors import Status
from ckprof.core.fills import Edge, has_edges
from ckprof.core.record import Result
from ckprof.core.target import Target
from ckprof.profiler.events import Job, Key
from ckprof.profiler.selection import Entry

_ONE_PLAIN_CHECK: dict[str, object] = {"verify_repeat": 1, "save": None, "dump": None}
_ONE_PLAIN_CHECK |= dict.fromkeys(["time", "norm_check", "fail_fast", "log"], False)


def with_edge_warnings(
    job: Job, results: Mapping[Key, Result], target: Target, run: Callable[[Job], dict[Key, Result]]
) -> dict[Key, Result]:
    """`run` may end a job at its first crash or hang, each of which costs a worker."""
    settings, problem, warned = job.settings, job.problem, dict(results)
    loaded = dict(settings.load)
    has_floats = any(has_edges(t) and t.name not in loaded for t in problem.tensors())
    entries = _chosen(job, results, target)
    asked = settings.edge_draws and settings.checks_further
    if not (asked and has_floats and entries) or problem.is_empty:
        return warned
    size = problem if loaded else problem.reduced_for_edges()
    plain = Job(size, entries, (), settings.replaced(**_ONE_PLAIN_CHECK))
    for edge in Edge:
        found = run(replace(plain, edge=edge))
        if plain.problem != problem and any(r.status.failed for r in found.values()):
            plain = replace(plain, problem=problem)  # the smaller size itself may be the cause
            found = run(replace(plain, edge=edge))
        for key, result in found.items():
            if result.status.failed:
                warning = f"{result.status} on the edge draw '{edge.value}': {result.reason}"
                if len(found) < len(entries) and result.status is not Status.WRONG:
                    warning += f"; {len(entries) - len(found)} more were not tried on it"
                warned[key] = replace(warned[key], warnings=(*warned[key].warnings, warning))
    return warned


def _chosen(job: Job, results: Mapping[Key, Result], target: Target) -> tuple[Entry, ...]:
    """Those that passed, fastest first. The emulator takes one for each family of ours."""
    times = {k: r.time_us or 0 for k, r in results.items() if r.status is Status.OK}
    passed = [entry for entry in job.entries if Key(entry.instance.name) in times]
    passed.sort(key=lambda entry: times[Key(entry.instance.name)])
    if not target.emulated or job.settings.all or job.settings.instance:
        return tuple(passed)
    firsts = {entry.instance.family: entry for entry in reversed(passed)}
    return tuple(e for e in passed if e.instance.family == "user" or e in firsts.values())
