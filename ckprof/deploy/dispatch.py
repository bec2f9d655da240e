"""Chooses the instance for each value of a size, among those that have passed a check."""

import bisect
import copy
import itertools
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from ckprof import compilers
from ckprof.compilers.base import Binary
from ckprof.core.errors import InstanceError, UsageError
from ckprof.core.filters import passes_filters
from ckprof.core.instance import Instance
from ckprof.core.plan import Kernel
from ckprof.core.problem import Problem
from ckprof.core.target import Target
from ckprof.deploy.coverage import REACH, Coverage, surveyed
from ckprof.deploy.open_plan import OpenPlan, closed_plan, open_plan
from ckprof.deploy.tuner import Tuner, Winner

_ALIGNMENTS = (1, 2, 4, 8, 16, 64)  # added to a size, they meet each way to be ragged
_FAR = 64  # times the largest tuned size
NEAR = math.log(4)  # within this ratio, a measured winner is trusted over any estimate
_MOST_CANDIDATES, _OF_A_FAMILY, _MOST_CHECKS = 1000, 16, 32
_MOST_PLANS = 64  # that are kept of one instance
_CHECKING = threading.Lock()  # several functions may share a profiler


Strides: TypeAlias = tuple[tuple[str, Any], ...]  # by the problem's field


class Size(NamedTuple):
    """Names the one field in which the tuned problems differ, and the input axis that shows it."""

    name: str
    tensor: str
    axis: int


@dataclass(eq=False)
class Verified:
    instance: Instance[Any]
    binaries: Mapping[Kernel, Binary]
    sizes: Coverage
    won: int | None = None  # at this value of the size
    pdl: bool = False
    plans: dict[Strides, list[OpenPlan]] = field(default_factory=dict)
    is_traceable: bool = True


class Dispatch:
    def __init__(
        self,
        tuner: Tuner,
        winners: Sequence[Winner],
        size: Size | None = None,
        target: Target | None = None,
    ) -> None:
        """Compiles everything now, so that later edits to the sources change nothing.

        It serves every value of `size`, by default of the one in which the winners differ.
        """
        self._tuner, self._target = tuner, target or tuner.machine.target
        self.op, self.settings = tuner.op, tuner.settings
        self.winners, self.problems = winners, [each.problem for each in winners]
        self.size = size or varying_size(self.problems)
        self._verified: list[Verified] = []
        self._orders: dict[int, Sequence[Verified]] = {}  # by range
        self._is_complete = False
        for each in winners:
            verified = self._admitted(each.instance, each.problem)
            self._verified.append(replace(verified, won=self._value(each.problem), pdl=each.pdl))
        self.starts = _starts_of_ranges([self._value(each) for each in self.problems])
        if not tuner.is_shipped:
            self._complete()

    def with_sizes(self, **sizes: int) -> "Dispatch":
        """Returns the same instances of a built-in op, for problems with further sizes changed."""
        other = copy.copy(self)
        other.problems = [problem.replaced(**sizes) for problem in self.problems]
        other._verified, other._orders = [replace(x, plans={}) for x in self._verified], {}
        return other

    def at(self, value: int, strides: Strides = ()) -> Problem:
        sizes = {self.size.name: value} if self.size else {}
        return self.problems[0].replaced(**sizes, **dict(strides))

    def find(self, value: int, strides: Strides = ()) -> tuple[Verified, OpenPlan] | None:
        """Returns the best of the instances that have been checked, with its plan."""
        for verified in self.order(value):
            if value in verified.sizes and (found := self._plan(verified, value, strides)).plan:
                return verified, found
        return None

    def choose(self, value: int, strides: Strides = ()) -> tuple[Verified, OpenPlan]:
        """Works as `find` does, but checks another instance where none will do."""
        if found := self.find(value, strides):
            return found
        problem = self.at(value, strides)
        with _CHECKING, closing(self._tuner):
            self._complete()
            if not self.find(value, strides):  # as where a kernel is compiled for the very size
                self._verify(self._candidates(problem, []), problem)
        if found := self.find(value, strides):
            return found
        hint = "" if self.op.built_in else "; say which sizes it takes in `constraints`"
        size = f" ({self.size.name}={value})" if self.size else ""
        raise UsageError(f"no instance of {self.op.name} passes on {problem.label}{size}{hint}")

    def order(self, value: int) -> Sequence[Verified]:
        """Returns the winners near a size, the nearest first, and then the others by estimate.

        The order is the same from one of `starts` to the next.
        """
        place = bisect.bisect(self.starts, value)
        if place not in self._orders:
            start = self.starts[place - 1]
            ranked = sorted(self._verified, key=lambda each: distance(start, each.won))
            near = [each for each in ranked if distance(start, each.won) <= NEAR]
            far = ranked[len(near) :] if self._is_complete else []
            with suppress(UsageError):  # the op has no such size
                far.sort(key=lambda each: self._cost(each.instance, self.at(max(start, 1))))
            self._orders[place] = near + far
        return self._orders[place]

    def _plan(self, verified: Verified, value: int, strides: Strides) -> OpenPlan:
        known = verified.plans.get(strides, [])
        for found in known:
            if found.fits(value):
                return found
        instance, target = verified.instance, self._target
        if self.size and self.op.built_in and verified.is_traceable:
            found = open_plan(instance, lambda size: self.at(size, strides), value, target)
            verified.is_traceable = bool(found.trace)
        else:  # a user's functions may do anything with a size
            found = closed_plan(instance, self.at(value, strides), value, target)
        plan = found.plan
        if plan and all(kernel in verified.binaries for kernel in plan.kernels):
            plan = compilers.fitted(plan, verified.binaries, target)
            found = replace(found, plan=plan.overlapping(self.settings.pdl or verified.pdl))
        else:
            found = replace(found, plan=None)
        if len(verified.plans) >= _MOST_PLANS:
            verified.plans.clear()
        verified.plans[strides] = [found, *known][:_MOST_PLANS]
        return found

    def _complete(self) -> None:
        """Does the checks that only other sizes than the winners' own need."""
        was_complete, self._is_complete = self._is_complete, True
        if was_complete or not self.size:
            return
        for verified in () if self.op.built_in else self._verified:
            self._survey(verified, self.at(verified.won or 0))
        self._orders.clear()
        self._fill_reserve([self._value(each) for each in self.problems])

    def _fill_reserve(self, tuned: Sequence[int]) -> None:
        """Adds checked instances for the sizes that the winners serve badly or not at all.

        They are ranked near the largest size and far past it, and checked near the smallest.
        """
        least, most = min(tuned), max(tuned)
        probes = [*self._pairs([(most + step, least + step) for step in _ALIGNMENTS])]
        far = [*self._pairs([(most * _FAR, least)])]
        general = [problem for problem, _ in probes + far]
        for probe, small in probes + far:
            candidates = self._candidates(probe, general)
            serving = (x for x in self._verified if self._serves(x, self._value(probe)))
            costs = [self._cost(each.instance, probe) for each in serving]
            if candidates and min(costs, default=math.inf) > 2 * self._cost(candidates[0], probe):
                alike = [
                    i for i in candidates if self._kernels(i, small) == self._kernels(i, probe)
                ]
                self._verify(alike, small)

    def _pairs(self, values: Sequence[tuple[int, int]]) -> Iterator[tuple[Problem, Problem]]:
        for large, small in values:
            with suppress(UsageError):  # the op has no such size
                yield self.at(large), self.at(small)

    def _candidates(self, problem: Problem, others: Sequence[Problem]) -> list[Instance[Any]]:
        """Ranks the supporting instances by the filters, then by generality, then by speed."""
        op, settings = self.op, self.settings
        offered = sorted(
            op.offered(problem, self._target), key=lambda i: not passes_filters(i, settings)
        )
        if op.generator:  # the likeliest of each family will do, and planning them all is slow
            families = dict.fromkeys(instance.family for instance in offered)
            offered = [
                i for f in families for i in [i for i in offered if i.family == f][:_OF_A_FAMILY]
            ]
        known = [*(each.instance for each in self.winners), *offered]
        supporting = (i for i in dict.fromkeys(known) if self._kernels(i, problem) is not None)

        def rank(instance: Instance[Any]) -> tuple[bool, int, float]:
            is_filtered = not passes_filters(instance, settings)
            refused = sum(self._kernels(instance, other) is None for other in others)
            return is_filtered, refused, self._cost(instance, problem)

        return sorted(itertools.islice(supporting, _MOST_CANDIDATES), key=rank)

    def _verify(self, candidates: Sequence[Instance[Any]], problem: Problem) -> None:
        """Adds the first of the candidates that passes a check."""
        for batch in filter(None, (candidates[:1], candidates[1:_MOST_CHECKS])):
            names = [instance.name for instance in batch]
            record = self._tuner.check(problem, names, baselines=False, time=False)
            passed = {result.name for result in record.instances if result.is_ok}
            for r in record.failures[:1]:
                self._tuner.notify(f"{problem.label}: {r.name}: {r.status}: {r.reason}")
            if instance := next((each for each in batch if each.name in passed), None):
                self._verified.append(verified := self._admitted(instance, problem))
                self._survey(verified, problem)
                self._orders.clear()
                return

    def _admitted(self, instance: Instance[Any], problem: Problem) -> Verified:
        """Compiles an instance that has passed on the problem."""
        kernels, value = instance.planned(problem, self._target).kernels, self._value(problem)
        for known in self._verified:
            if known.instance == instance and known.binaries.keys() == set(kernels):
                known.sizes.passed.add(value)
                return Verified(instance, known.binaries, known.sizes)
        is_general = self.op.built_in or not self.size
        sizes = Coverage() if is_general else Coverage({0, value}, most=0)
        return Verified(instance, self._tuner.compile(kernels), sizes)

    def _survey(self, verified: Verified, problem: Problem) -> None:
        """Finds the sizes that a user's kernel serves, beside that of a problem that it passed."""
        if (sizes := verified.sizes).is_surveyed or self.op.built_in or not self.size:
            return

        def problem_at(size: int) -> Problem | None:
            with suppress(UsageError):  # the op has no such size
                if self._kernels(verified.instance, self.at(size)) == set(verified.binaries):
                    return self.at(size)
            return None

        most = REACH * max(map(self._value, self.problems))
        name, known = verified.instance.name, self._value(problem)
        found = surveyed(self._tuner, name, known, most, problem_at)
        sizes.passed, sizes.most, sizes.is_surveyed = sizes.passed | found.passed, found.most, True

    def _serves(self, verified: Verified, value: int) -> bool:
        return value in verified.sizes and bool(self._plan(verified, value, ()).plan)

    def _kernels(self, instance: Instance[Any], problem: Problem) -> set[Kernel] | None:
        with suppress(InstanceError):
            return set(instance.planned(problem, self._target).kernels)
        return None

    def _cost(self, instance: Instance[Any], problem: Problem) -> float:
        return instance.estimate(problem, self._target) or 1.0

    def _value(self, problem: Problem) -> int:
        return problem.values()[self.size.name] if self.size else 0


def distance(value: int, tuned: int | None) -> float:
    """Returns the logarithm of the ratio between two values of a size."""
    return math.inf if tuned is None else abs(math.log((value + 0.5) / (tuned + 0.5)))


def _starts_of_ranges(tuned: Sequence[int]) -> list[int]:
    """Returns the sizes at which the nearness of the winners may change, and the powers of two."""
    centres, reach = [value + 0.5 for value in tuned], math.exp(NEAR)
    edges = [math.sqrt(one * other) for one, other in itertools.combinations(centres, 2)]
    edges += (centre * factor for centre in centres for factor in (1 / reach, reach))
    return sorted({0, *(math.floor(x + 0.5) for x in edges), *(1 << i for i in range(31))})


def varying_size(problems: Sequence[Problem]) -> Size | None:
    values = [problem.values() for problem in problems]
    fields = [name for name in values[0] if any(v[name] != values[0][name] for v in values)]
    if not fields:
        return None
    if len(fields) == 1:
        shapes = [{t.name: t.view.shape for t in p.tensors() if t.is_read} for p in problems]
        sizes = [(each[fields[0]],) for each in values]
        for tensor, shape in shapes[0].items():
            for axis in range(len(shape)):
                if [each.get(tensor, ())[axis : axis + 1] for each in shapes] == sizes:
                    return Size(fields[0], tensor, axis)
    raise UsageError(
        f"the problems differ in {' and '.join(fields)}; one kernel serves several values of "
        "a single size, which must be an axis of an input"
    )
