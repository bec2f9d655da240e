"""Runs a task, and adds to its record what bounds the best instance and what slows it."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from ckprof.backends.emulator.tracing import Use
from ckprof.child import Child
from ckprof.compilers.base import Binary
from ckprof.core.errors import InstanceError, MachineError, Unsupported, UsageError
from ckprof.core.occupancy import occupancy
from ckprof.core.outcome import Outcome
from ckprof.core.problem import Problem
from ckprof.core.record import Finding, Record, Result, fastest
from ckprof.core.target import Target
from ckprof.core.task import Task
from ckprof.core.values import quoted
from ckprof.diagnosis import in_code, in_launch, in_traffic
from ckprof.diagnosis.costs import NOTICEABLE, Cost
from ckprof.diagnosis.evidence import KernelEvidence
from ckprof.diagnosis.model import Model
from ckprof.diagnosis.traffic import Traffic, grown
from ckprof.profiler import counters
from ckprof.profiler.profiler import Profiler
from ckprof.profiler.subject import Subject

_RULES = (
    *(in_traffic.uncoalesced, in_traffic.bank_conflicts, in_traffic.divergence, in_traffic.atomics),
    *(in_code.local_memory, in_code.fp64, in_code.no_tensor_cores, in_code.serialized_wgmma),
    *(in_launch.low_occupancy, in_launch.tail_wave, in_launch.small_grid),
)
_ATTAINABLE = 0.92  # of a peak
_COMPILE_PATIENCE = 10  # times --timeout
_EMULATED = {
    Use.GLOBAL_LOAD: "emulated_sectors_loaded",
    Use.GLOBAL_STORE: "emulated_sectors_stored",
    Use.SHARED_LOAD: "emulated_wavefronts_loaded",
    Use.SHARED_STORE: "emulated_wavefronts_stored",
}


def explain(profiler: Profiler, task: Task, against: str | None) -> Outcome:
    """`against` names an instance or a baseline, which is run and explained as well."""
    task = _with_baseline(task, against)
    outcome = profiler.run(replace(task, settings=replace(task.settings, counters=False)))
    record = outcome.record
    if not (chosen := _subject(record, against)):
        return outcome
    if against and not record.result(against) and task.op.instance(against):
        record = _with_rival(profiler, task, record, chosen.name, against)
    names = [chosen.name]
    if against and against != chosen.name:
        if (rival := record.result(against)) and _can_be_explained(rival):
            names.append(against)
        else:
            why = rival.reason if rival else "it did not run on this problem"
            record = replace(record, notices=(*record.notices, f"{against} is left out: {why}"))
    record, target = replace(record, explained=tuple(names)), profiler.machine.target.whole_gpu
    for name in names:
        result = record.result(name)
        assert result
        subject, notices = Subject.of(task.op, result, task.problem, task.settings), list[str]()
        try:
            changes = _diagnosis(subject, target, notices, has_gpu=record.backend != "emulator")
        except InstanceError as error:
            raise MachineError(f"{name} could not be explained: {error}") from None
        record = record.with_result(result, **changes)
        record = replace(record, notices=tuple(dict.fromkeys([*record.notices, *notices])))
    return replace(outcome, record=record)


def _with_baseline(task: Task, against: str | None) -> Task:
    """Refuses an unknown name before anything runs, and turns on a baseline that is named."""
    op, settings = task.op, task.settings
    if against is None or op.instance(against):
        return task
    baselines = {baseline.name: baseline for baseline in op.baselines}
    if against not in baselines:
        hint = f"a baseline ({', '.join(baselines)}), or " if baselines else ""
        raise UsageError(
            f"--against: there is no {quoted(against)}; name {hint}an instance of `ckprof list`"
        )
    asked = tuple(filter(None, [*settings.baseline, baselines[against].asked_by]))
    return replace(task, settings=replace(settings, baselines=True, baseline=asked))


def _can_be_explained(result: Result) -> bool:
    """One that only a GPU could test still has its code to show."""
    return result.is_ok or result.untested


def _subject(record: Record, against: str | None) -> Result | None:
    results = [result for result in record.instances if _can_be_explained(result)]
    results.sort(key=lambda result: not result.is_ok)
    results = [result for result in results if result.name != against] or results
    return fastest(results) or next(iter(results), None)


def _with_rival(profiler: Profiler, task: Task, record: Record, name: str, rival: str) -> Record:
    """Runs an instance that the filters left out, in the same rounds as the one it is held to."""
    unfiltered: dict[str, Any] = {"instance_index": -1, "where": (), "sample": None, "budget": None}
    quiet: dict[str, Any] = {"baselines": False, "counters": False, "save": None, "log": False}
    settings = replace(task.settings, instance=(name, rival), **unfiltered, **quiet)
    pair = profiler.profile(task.op, task.problem, settings)
    results = {result.name: result for result in (*record.instances, *pair.instances)}
    return replace(record, instances=tuple(results.values()), busy=record.busy or pair.busy)


def _diagnosis(
    subject: Subject, target: Target, notices: list[str], *, has_gpu: bool
) -> dict[str, Any]:
    """Returns the fields that its result gains, and adds a notice for each source that it lacks."""
    name, settings, result = subject.result.name, subject.settings, subject.result
    with closing(Child("ckprof.diagnosis.evidence:Probe", "the probe", os.environ)) as probe:
        patience = _COMPILE_PATIENCE * settings.timeout
        own, kernels, lack = probe.call("compiled", subject, timeout=patience)
        problem: Problem = own or subject.problem
        notices += [f"no SASS: {lack}"] if lack else []
        is_whole = settings.full_size or settings.load
        traced = problem if is_whole else problem.reduced()
        try:
            found = probe.call("emulated", subject, traced, target.arch, timeout=settings.timeout)
        except (InstanceError, MachineError) as error:
            found, traced = {}, problem
            notices.append(f"no counts from the emulator for {name}: {error}")
    emulated = _emulated([line for lines in found.values() for line in lines], traced, problem)
    for kernel in kernels:
        kernel.emulated = grown(found.pop(kernel.binary.symbol, ()), kernel.code, traced, problem)
    counted = _counted(subject, kernels, notices) if has_gpu else {}
    model = Model(kernels, problem, target)
    least_us = max(*model.least_us.values(), target.copy_us(0))
    costs = _costs(model)
    if result.time_us and 1 - least_us / _ATTAINABLE / result.time_us < NOTICEABLE:
        costs = [cost for cost in costs if cost.kind == "no-tensor-cores"]
    bound = model.bound(result.time_us, counted, costs[0].kind if costs else None)
    metrics = {"bound": bound, "least_us": float(f"{least_us:.4g}")}
    metrics |= {"evidence": _sources(kernels), **emulated, **counted}
    findings = tuple(_finding(cost) for cost in costs)
    main = dict(_of_main_launch(model))
    fields = {key: main.pop(key) for key in vars(result).keys() & main.keys()}
    return {**fields, "metrics": {**result.metrics, **metrics, **main}, "findings": findings}


def _counted(
    subject: Subject, kernels: list[KernelEvidence], notices: list[str]
) -> dict[str, float]:
    """Gives each kernel its counters, and returns those of all together."""
    try:
        launches = counters.count(subject, by_instruction=True)
    except Unsupported as error:
        notices.append(f"no hardware counters: {error}")
        return {}
    for each in launches:
        namesakes = [kernel for kernel in kernels if kernel.binary.symbol == each.symbol]
        if not (kernel := next((x for x in namesakes if not x.counters), None)):
            kernels.append(kernel := KernelEvidence(Binary(symbol=each.symbol), None))
        kernel.take(each)
    if launches:  # those of a launcher's file that it does not launch
        kernels[:] = [kernel for kernel in kernels if kernel.launch or kernel.counters]
    return counters.merged(launches)


def _costs(model: Model) -> list[Cost]:
    every = (cost for kernel in model.kernels for rule in _RULES for cost in rule(kernel, model))
    return sorted(dict.fromkeys(every), key=lambda cost: -cost.share)


def _finding(cost: Cost) -> Finding:
    file, line = cost.place or (None, None)
    return Finding(kind=cost.kind, text=cost.text, file=file, line=line)


def _sources(kernels: Sequence[KernelEvidence]) -> str:
    had = {
        "compiler": any(kernel.code and kernel.binary.cubin for kernel in kernels),
        "emulator": any(kernel.emulated for kernel in kernels),
        "counters": any(kernel.counters for kernel in kernels),
    }
    return ", ".join(source for source in had if had[source]) or "the problem alone"


def _emulated(lines: Sequence[Traffic], traced: Problem, problem: Problem) -> dict[str, Any]:
    totals = {name: sum(x.cost for x in lines if x.use is use) for use, name in _EMULATED.items()}
    shape = {"emulated_at": traced.label} if lines and traced != problem else {}
    return {name: round(total) for name, total in totals.items() if lines} | shape


def _of_main_launch(model: Model) -> Iterator[tuple[str, Any]]:
    if model.main and (launch := model.main.launch):
        binary = model.main.binary
        resources = binary.registers, binary.static_shared_bytes, model.target
        yield from {"kernel": binary.symbol, "registers": binary.registers}.items()
        yield from {"blocks": math.prod(launch.grid), "threads": math.prod(launch.block)}.items()
        yield from occupancy(launch, *resources)._asdict().items()
