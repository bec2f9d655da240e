"""Plans an instance once, with the size that varies left open."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from ckprof.core.errors import InstanceError
from ckprof.core.instance import Instance
from ckprof.core.plan import KernelLaunch, Plan, Step
from ckprof.core.problem import Problem
from ckprof.core.symbols import Trace, found_in
from ckprof.core.target import Target
from ckprof.core.tensor import Tensor


@dataclass(frozen=True, eq=False)
class OpenPlan:
    """Its grids, arguments and shapes may have symbols. It is right at each size that it `fits`."""

    plan: Plan | None  # None where the instance does not support these sizes
    tensors: tuple[Tensor, ...]
    fits: Callable[[int], bool]
    trace: Trace | None = None  # None if it was planned for one size alone

    def has_setup(self, steps: tuple[Step, ...]) -> bool:
        """Says whether those steps are its setup at every size."""
        assert self.plan
        return not found_in(self.plan.setup) and self.plan.setup == steps


def open_plan(
    instance: Instance[Any], problem_at: Callable[[int], Problem], size: int, target: Target
) -> OpenPlan:
    """Plans at an example size. Code that needs the very number gets a plan for that alone."""
    trace = Trace(size)
    try:
        plan, tensors = _planned(instance, problem_at(cast(int, trace.size)), target)
    except TypeError:
        trace.is_fixed = True
    if trace.is_fixed:
        return closed_plan(instance, problem_at(size), size, target)
    return OpenPlan(plan, tensors, trace.close(), trace)


def closed_plan(instance: Instance[Any], problem: Problem, size: int, target: Target) -> OpenPlan:
    return OpenPlan(*_planned(instance, problem, target), size.__eq__)


def _planned(
    instance: Instance[Any], problem: Problem, target: Target
) -> tuple[Plan | None, tuple[Tensor, ...]]:
    try:
        plan = instance.planned(problem, target)
    except InstanceError:
        return None, ()
    tensors = tuple(problem.tensors())
    for tensor in *tensors, *plan.scratch:
        _ = tensor.span, tensor.view  # whose guards have to be in the trace
    setup, steps, collect = map(_with_fixed_blocks, (plan.setup, plan.steps, plan.collect))
    return Plan(steps, setup, plan.scratch, collect), tensors


def _with_fixed_blocks(steps: Sequence[Step]) -> tuple[Step, ...]:
    """Fixes what a kernel's own limits are checked against, which happens only once."""
    return tuple(
        replace(
            step,
            block=tuple(map(operator.index, step.block)),
            shared_bytes=operator.index(step.shared_bytes),
            cluster=operator.index(step.cluster),
            tiles=None,  # which only a record's figures use
        )
        if isinstance(step, KernelLaunch)
        else step
        for step in steps
    )
