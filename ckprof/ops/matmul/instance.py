"""Holds what the instances of all three families have in common."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from ckprof.core.instance import Instance
from ckprof.core.target import Target
from ckprof.ops.matmul.problems.base import MatmulProblem


@dataclass(frozen=True)
class MatmulInstance(Instance[MatmulProblem]):
    takes_four_bits: ClassVar[bool] = False

    def unsupported(self, problem: MatmulProblem, target: Target) -> str | None:
        if self.takes_four_bits != bool(problem.matmul.b.checkpoint):
            return (
                "it takes only 4-bit weights" if self.takes_four_bits else "it takes no --weights"
            )
        return self.misfit(problem, target)

    @abstractmethod
    def misfit(self, problem: MatmulProblem, target: Target) -> str | None:
        """Returns the reason that it cannot run a GEMM whose weights are of its own kind."""

    def is_useful(self, problem: MatmulProblem, target: Target) -> bool:
        """Says that it is worth offering for a problem that it supports."""
        return True
