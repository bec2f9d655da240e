"""Finds the sizes that a user's kernel may serve, by checking it at the awkward ones."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from ckprof.core.errors import MachineError, UsageError
from ckprof.core.problem import Problem
from ckprof.deploy.tuner import Tuner

REACH = 4  # times the largest tuned size


@dataclass
class Coverage:
    passed: set[int] = field(default_factory=set)
    most: float = math.inf  # it also serves every size up to this one
    is_surveyed: bool = False

    def __contains__(self, size: int) -> bool:
        return size <= self.most or size in self.passed


def surveyed(
    tuner: Tuner, name: str, known: int, most: int, problem_at: Callable[[int], Problem | None]
) -> Coverage:
    """Checks an instance at awkward sizes up to `most`. If it fails, it serves those that passed.

    `problem_at` gives None for a size that the instance does not take with the same kernels.
    """
    sizes = Coverage({0, known}, most)
    for size in sorted(set(awkward_sizes(known, most, problem_at)) - sizes.passed):
        problem = problem_at(size)
        assert problem
        try:
            quick = {"baselines": False, "time": False, "edge_draws": False}
            (result,) = tuner.check(problem, [name], **quick).instances
        except MachineError:  # there is no memory for it now
            return replace(sizes, most=max(x for x in sizes.passed if x < size))
        except UsageError:  # the reference refuses it
            return replace(sizes, most=0)
        if result.status.failed:
            tuner.notify(
                f"{name} serves only the sizes at which it passes, because on "
                f"{problem.label} it is {result.status}: {result.reason}"
            )
            return replace(sizes, most=0)
        if result.is_ok:
            sizes.passed.add(size)
    return sizes


def awkward_sizes(known: int, most: int, is_allowed: Callable[[int], object]) -> Iterator[int]:
    """Yields the allowed sizes at and around each power of two, from 1 to `most`.

    A constraint usually asks for a multiple of some divisor of a size that is `known` to meet it.
    """
    small = [unit for unit in range(1, math.isqrt(known) + 1) if known % unit == 0]
    units = sorted({1, *small, *(known // unit for unit in small)})
    for power in (*(1 << shift for shift in range(most.bit_length())), most):
        below = ((power - 1) // unit * unit for unit in units)
        above = ((power // unit + 1) * unit for unit in units)
        for nearest_first in below, [power], above:
            allowed = (size for size in nearest_first if 1 <= size <= most and is_allowed(size))
            if size := next(allowed, None):
                yield size
