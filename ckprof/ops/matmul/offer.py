"""Picks, from the thousands of generated instances, those that are listed for a problem."""

from collections.abc import Sequence
from typing import Any, cast

from ckprof.core.instance import Instance
from ckprof.core.target import Target
from ckprof.ops.matmul.instance import MatmulInstance
from ckprof.ops.matmul.problems.base import MatmulProblem
from ckprof.ops.matmul.wgmma.four_bit import Wgmma4
from ckprof.ops.matmul.wgmma.instance import Wgmma

_BEST, _WITH_FEWER_STAGES = 300, 100  # of wgmma's, beside the best of each kind


def named(name: str) -> Wgmma | None:
    return Wgmma.named(name) or Wgmma4.named(name)


def fitting(
    instances: Sequence[Instance[MatmulProblem]], problem: MatmulProblem, target: Target
) -> list[Instance[MatmulProblem]]:
    """Returns the best by their estimates, and the best of each kind in case those misjudge it."""
    every, four_bits = cast(Sequence[MatmulInstance], instances), bool(problem.matmul.b.checkpoint)
    estimates: dict[Instance[MatmulProblem], float] = {}
    depths: dict[tuple[Any, ...], list[Wgmma]] = {}
    refused: dict[str, MatmulInstance] = {}  # one for each reason
    for instance in (each for each in every if each.takes_four_bits == four_bits):
        if isinstance(instance, Wgmma):
            depths.setdefault((instance.tile_n, *instance.kind), []).append(instance)
        elif instance.is_useful(problem, target):
            estimates[instance] = instance.estimate(problem, target) or 0
    kept = list(estimates)
    able = []
    for alike in depths.values():
        if reason := alike[0].unsupported(problem, target):
            refused.setdefault(reason, alike[0])
            alike = [each for each in alike[1:2] if not each.unsupported(problem, target)]
        if alike:
            able.append(alike)
    useful = [alike for alike in able if alike[0].is_useful(problem, target)] or able
    estimates |= {alike[0]: alike[0].estimate(problem, target) for alike in useful}
    kinds = set()
    for place, (deepest, *others) in enumerate(sorted(useful, key=lambda x: estimates[x[0]])):
        if place < _BEST or deepest.kind not in kinds:
            kept.append(deepest)
            kinds.add(deepest.kind)
        if place < _WITH_FEWER_STAGES and others:
            estimates[others[0]] = others[0].estimate(problem, target)
            kept.append(others[0])
    return [*sorted(kept, key=estimates.__getitem__), *refused.values()] or [*instances[:1]]
