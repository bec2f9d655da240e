"""Which instances support a problem, and which of those the settings ask for."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from ckprof import ops
from ckprof.core.device import Device
from ckprof.core.errors import UsageError, suggest
from ckprof.core.op import Instance, Op, Problem
from ckprof.core.settings import Settings
from ckprof.core.space import MAX_LISTED, Space
from ckprof.core.values import quoted


class Entry(NamedTuple):
    instance: Instance[Any]
    position: int | None  # the instance index: its place among those that support the problem
    reason: str | None  # why it does not


def survey(op: Op[Any], problem: Problem, arch: str) -> list[Entry]:
    """Depends on problem and architecture alone, so that every backend numbers alike."""
    model, positions = Device.modelled(arch), itertools.count()

    def entry(instance: Instance[Any]) -> Entry:
        reason = instance.unsupported(problem, arch)
        if not reason and not problem.is_empty:
            limits = (
                launch.exceeded_limit(arch) for launch in instance.plan(problem, model).launches
            )
            reason = next(filter(None, limits), None)
        return Entry(instance, None if reason else next(positions), reason)

    return [entry(instance) for instance in op.instances]


def check_filters(op: Op[Any], settings: Settings) -> None:
    """Refuses a filter that no problem could meet."""
    unlisted = op.space if not op.instances else None
    names = [i.name for i in (unlisted.named(settings.instance) if unlisted else op.instances)]
    for glob in settings.instance:
        if not any(fnmatchcase(name, glob) for name in names):
            raise UsageError(
                f"--instance {quoted(glob)} matches no instance; see `ckprof list {op.name}`"
            )
    for name in settings.baseline:
        # A sweep of several ops may ask for a baseline that only some of them have.
        every = (b for each in (op, *map(ops.find, ops.built_in())) for b in each.baselines)
        if name not in (offered := dict.fromkeys(b.asked_by or b.name for b in every)):
            raise UsageError(f"--baseline: there is no {quoted(name)}; {suggest(name, offered)}")
    known = dict(op.space.axes) if op.space else {}
    for instance in op.instances if settings.where and not op.space else ():
        for name, value in instance.params.items():
            known[name] = [*known.get(name, ()), value]
    for name, values in settings.where:
        if name not in known:
            raise UsageError(
                f"--where: there is no parameter {quoted(name)}; {suggest(name, known)}"
            )
        taken = dict.fromkeys(map(_text, known[name]))
        for value in _wanted(values) - taken.keys():
            raise UsageError(
                f"--where: no instance has {name}={quoted(value)}; {suggest(value, taken)}"
            )


def narrowed(space: Space, settings: Settings) -> Space:
    axes = dict(space.axes)
    for name, texts in settings.where:
        axes[name] = [value for value in axes[name] if _text(value) in _wanted(texts)]
    return replace(space, axes=axes)


def listed(op: Op[Any], settings: Settings) -> Op[Any] | None:
    """Of a space too large to list, what the filters leave; None if that is still too much."""
    if op.instances or not op.space:
        return op
    if settings.instance:
        return replace(op, instances=op.space.named(settings.instance))
    space = narrowed(op.space, settings)
    return replace(op, instances=space.instances()) if space.size <= MAX_LISTED else None


def chosen_for(op: Op[Any], problem: Problem, arch: str, settings: Settings) -> list[Entry]:
    if (whole := listed(op, settings)) is None:
        raise UsageError(
            f"{op.name} has {op.space and op.space.size:,} combinations, and at most "
            f"{MAX_LISTED:,} are listed; search them with --budget 60s, or narrow them with --where"
        )
    return select(survey(whole, problem, arch), problem, settings)


def select(entries: Sequence[Entry], problem: Problem, settings: Settings) -> list[Entry]:
    """Unsupported entries that pass the filters stay, so that their reasons can be shown."""
    kept = [entry for entry in entries if _passes(entry, settings)]
    if settings.sample is None:
        return kept
    # Seeded by the problem too, so that a sweep spreads over all the instances.
    supported = [entry for entry in kept if entry.position is not None]
    random.Random(f"{settings.seed} {problem.sample_key}").shuffle(supported)
    families: dict[str, list[Entry]] = {}
    for entry in supported:
        families.setdefault(entry.instance.family, []).append(entry)
    in_turn = filter(None, itertools.chain(*itertools.zip_longest(*families.values())))
    sampled = {entry.position for entry in itertools.islice(in_turn, settings.sample)}
    return [entry for entry in kept if entry.position in sampled or not supported]


def _passes(entry: Entry, settings: Settings) -> bool:
    instance = entry.instance
    return (
        settings.instance_index in (-1, entry.position)
        and any(fnmatchcase(instance.name, glob) for glob in settings.instance or ["*"])
        and all(
            _text(instance.params.get(name)) in _wanted(texts) for name, texts in settings.where
        )
    )


def _wanted(values: str) -> set[str]:
    return {_text(value.strip()) for value in values.split(",")}


def _text(value: object) -> str:
    return str(value).lower()
