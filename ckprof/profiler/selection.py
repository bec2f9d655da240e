"""Finds the instances that support a problem, and those of them that the settings ask for."""

import itertools
import random
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from ckprof import ops
from ckprof.core.errors import InstanceError, UsageError, suggest
from ckprof.core.filters import check_filters, listed, passes_filters
from ckprof.core.instance import Instance
from ckprof.core.op import Op
from ckprof.core.problem import Problem
from ckprof.core.settings import Settings
from ckprof.core.space import MAX_LISTED
from ckprof.core.target import Target
from ckprof.core.values import quoted

T = TypeVar("T")

# Instances at most, and each family's best beside them. The emulator has no winner to find.
_SHORTLIST, _EMULATED_SHORTLIST = (32, 2), (28, 1)
_SLOW_US = 1000  # of a problem so slow that it takes half as many
_SHORTLIST_SPREAD = 2.0  # of their estimates
_FOR_EACH_ALIKE = 1.005  # a handicap, for each likelier instance with the same approach


class Entry(NamedTuple):
    instance: Instance[Any]
    position: int | None  # the instance index: its place among those that support the problem
    reason: str | None  # why it does not


def survey(op: Op[Any], problem: Problem, target: Target, first: int = 0) -> list[Entry]:
    positions = itertools.count(first)

    def entry(instance: Instance[Any]) -> Entry:
        try:
            instance.planned(problem, target)
        except InstanceError as error:
            return Entry(instance, None, str(error))
        return Entry(instance, next(positions), None)

    return [entry(instance) for instance in op.offered(problem, target)]


def check_settings(op: Op[Any], settings: Settings) -> None:
    check_filters(op, settings)
    for name in settings.baseline:
        # A sweep of several ops may ask for a baseline that only some of them have.
        built_in = map(ops.built_in, ops.built_in_names())
        every = (b for each in (op, *built_in) for b in each.baselines)
        if name not in (offered := dict.fromkeys(b.asked_by or b.name for b in every)):
            raise UsageError(f"--baseline: there is no {quoted(name)}; {suggest(name, offered)}")


def chosen_for(op: Op[Any], problem: Problem, target: Target, settings: Settings) -> list[Entry]:
    """Returns the entries that pass the filters. Unsupported ones stay, to show their reasons."""
    if (whole := listed(op, settings)) is None:
        raise UsageError(
            f"{op.name} has {op.space and op.space.size:,} combinations, and at most "
            f"{MAX_LISTED:,} are listed; search them with --budget 60s, or narrow them with --where"
        )
    entries = survey(whole, problem, target)
    if op.generator and (settings.instance or settings.where):
        entries += _beyond_the_offer(op, problem, target, settings, entries)
    kept = [
        entry
        for entry in entries
        if settings.instance_index in (-1, entry.position)
        and passes_filters(entry.instance, settings)
    ]
    return kept if settings.sample is None else _sampled(kept, problem, settings)


def _beyond_the_offer(
    op: Op[Any], problem: Problem, target: Target, settings: Settings, offered: Sequence[Entry]
) -> list[Entry]:
    """Finds instances for each filter that no offered one meets. They are numbered after those."""
    supporting, found = [e.instance for e in offered if not e.reason], dict[Instance[Any], None]()
    for glob in settings.instance or ["*"]:
        only = replace(settings, instance=(glob,))
        if any(passes_filters(instance, only) for instance in supporting):
            continue
        named = op.instance(glob)
        matching = (named,) if named else tuple(i for i in op.instances if passes_filters(i, only))
        found |= dict.fromkeys(replace(op, instances=matching).offered(problem, target))
    known = {entry.instance for entry in offered}
    new = tuple(instance for instance in found if instance not in known)
    return survey(replace(op, instances=new, generator=None), problem, target, len(supporting))


def shortlist(
    entries: Sequence[Entry], problem: Problem, target: Target, settings: Settings
) -> list[Entry]:
    """Leaves out the supporting instances that their estimates give no chance."""
    if settings.all or settings.sample:
        return list(entries)
    estimates = {
        entry: estimate
        for entry in entries
        if not entry.reason and (estimate := entry.instance.estimate(problem, target))
    }
    alike: Counter[Hashable] = Counter()
    for entry in sorted(estimates, key=estimates.__getitem__):
        estimates[entry] *= _FOR_EACH_ALIKE ** alike[entry.instance.approach]
        alike[entry.instance.approach] += 1
    ranked = sorted(estimates, key=estimates.__getitem__)
    places: Counter[str] = Counter()
    is_a_survey = target.emulated and not settings.filters_instances
    most, of_each_family = _EMULATED_SHORTLIST if is_a_survey else _SHORTLIST
    left_out, share = set(), 0.5 if ranked and estimates[ranked[0]] > _SLOW_US else 1
    for place, entry in enumerate(ranked):
        instance = entry.instance
        places[instance.family] += 1
        leads = place < share * most
        leads &= estimates[entry] < _SHORTLIST_SPREAD * estimates[ranked[0]]
        leads_its_family = places[instance.family] <= max(1, share * of_each_family)
        if not (leads or leads_its_family or instance.name in settings.instance):
            left_out.add(entry)
    return [entry for entry in entries if entry not in left_out]


def for_edges(passed: Sequence[Entry], target: Target, settings: Settings) -> Sequence[Entry]:
    """Returns those that take the edge draws. The emulator takes one of each built-in family."""
    if not target.emulated or settings.all or settings.instance:
        return passed
    firsts = {entry.instance.family: entry for entry in reversed(passed)}
    return [e for e in passed if e.instance.family == "user" or e in firsts.values()]


def _sampled(kept: list[Entry], problem: Problem, settings: Settings) -> list[Entry]:
    # Seeded by the problem too, so that a sweep spreads over all the instances.
    supported = [entry for entry in kept if entry.position is not None]
    random.Random(f"{settings.seed} {problem.sample_key}").shuffle(supported)
    ordered = in_turn((entry.instance.family, entry) for entry in supported)
    sampled = {entry.position for entry in ordered[: settings.sample]}
    return [entry for entry in kept if entry.position in sampled or not supported]


def in_turn(members: Iterable[tuple[Hashable, T]]) -> list[T]:
    """Takes pairs of a family and a member, and lets the families take turns."""
    families: dict[Hashable, list[T]] = {}
    for family, member in members:
        families.setdefault(family, []).append(member)
    return [*filter(None, itertools.chain(*itertools.zip_longest(*families.values())))]
