"""The op `check`: its problem is the reference, and each candidate is an instance."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckprof.core.dtypes import DType
from ckprof.core.errors import CkprofError
from ckprof.core.instance import Instance
from ckprof.core.options import Options, option
from ckprof.core.plan import HostCall, Plan
from ckprof.core.problem import Chunk, Problem, Sample
from ckprof.core.settings import Settings
from ckprof.core.target import Target
from ckprof.core.tensor import Tensor
from ckprof.core.values import Choice, Text, types
from ckprof.judge.source import Source

SETTINGS = ["instance_index", "instance", "backend", "device", "seed", "verify_repeat"]
SETTINGS += ["edge_draws", "strict", "allow_untested", "norm_check", "timeout", "fail_fast"]
SETTINGS += ["time", "baselines", "cache"]
EAGER, COMPILED = "torch", "torch.compile"


@dataclass(frozen=True)
class Precisions(Options):
    dtype: DType | None = option(
        None, types(DType.FP32, DType.FP16, DType.BF16), "Cast float inputs and weights to it."
    )
    precision: str | None = option(
        None, Choice(["tf32", "fp16", "bf16"]), "Allow arithmetic in this lower precision."
    )


@dataclass(frozen=True)
class Entrant:
    """A candidate or a baseline, as the step of a plan."""

    source: Source
    baseline: str | None = None

    def __call__(self, addresses: Mapping[str, int], stream: int) -> None:
        raise CkprofError("PyTorch code runs under `ckprof check` alone, in a process of its own")

    @property
    def plan(self) -> Plan:
        return Plan((HostCall(self),))

    @staticmethod
    def of(plan: Plan) -> "Entrant":
        (step,) = plan.steps
        assert isinstance(step, HostCall) and isinstance(step.function, Entrant)
        return step.function


@dataclass(frozen=True)
class CheckProblem(Precisions, Problem):
    reference_name: str = option("", Text("NAME"), "The reference.")
    inputs: str = option("", Text("TEXT"), "Their types and shapes.")
    source: Source | None = None
    moved_bytes: int = 0
    judge_version: str = ""
    open_harness: Any = field(default=None, compare=False)  # takes the worker's backend

    def values(self) -> dict[str, Any]:
        precisions = {"dtype": self.dtype, "precision": self.precision}
        return {"reference": self.reference_name, "inputs": self.inputs, **precisions}

    def flags(self, spelt: object = None) -> list[str]:
        return Precisions(self.dtype, self.precision).flags()

    @property
    def label(self) -> str:
        allowance = f" in {self.precision}" if self.precision else ""
        return f"{self.reference_name}({self.inputs}){allowance}"

    def tensors(self) -> Sequence[Tensor]:
        return ()

    def reference(self, sample: Sample) -> Iterable[Chunk]:
        return ()

    @property
    def criteria(self) -> object:
        return self.source and self.source.digest, self.judge_version

    @property
    def bytes(self) -> int:
        return self.moved_bytes

    @property
    def is_empty(self) -> bool:
        return False

    def own_harness(self, backend: Any, settings: Settings) -> Any:
        return self.open_harness(backend)


@dataclass(frozen=True)
class Submission(Instance[CheckProblem]):
    family = "user"
    source: Source

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def params(self) -> dict[str, Any]:
        return {}

    def plan(self, problem: CheckProblem, target: Target) -> Plan:
        return Entrant(self.source).plan
