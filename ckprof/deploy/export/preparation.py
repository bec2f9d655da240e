"""Makes a plan's setup, such as repacking weights, a function that an export's user calls once."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ckprof.core.dtypes import DType
from ckprof.core.plan import Kernel, Plan, round_up
from ckprof.core.symbols import found_in
from ckprof.core.tensor import Tensor
from ckprof.deploy.export.statements import parameters, statements

_ALIGNMENT = 1024  # bytes, of the workspace that follows the prepared weights
_NOTE = """
// Each call first prepares {sources}. Constant weights need that only once:
// {function}_prepare fills {function}_prepared_bytes() of memory, which {function}_prepared takes
// in their place. Its workspace can be smaller by as many bytes."""
_FUNCTIONS = """
extern "C" size_t {function}_prepared_bytes(void) {{ return {nbytes}; }}

extern "C" cudaError_t {function}_prepare({sources}void* prepared_, cudaStream_t stream) {{
  using namespace {function}_host;
{body}
}}

extern "C" cudaError_t {function}({every}{size_parameter}void* workspace, cudaStream_t stream) {{
  CKPROF_TRY({function}_prepare({source_names}workspace, stream));
  return {function}_prepared({others}workspace, {size}(char*)workspace + {nbytes}, stream);
}}
"""


class Preparation(NamedTuple):
    """It is empty where the plans have no setup in common. Any setup then stays in its plan."""

    setup: Plan = Plan(())  # its scratch is what it fills
    sources: Sequence[Tensor] = ()  # which only the setup reads

    @classmethod
    def shared_by(cls, plans: Sequence[Plan], tensors: Sequence[Tensor]) -> "Preparation":
        plans = [plan for plan in plans if plan.steps]  # at a size of 0 there are none
        first = plans[0] if plans else Plan(())
        if any(found_in(plan.setup) or plan.setup != first.setup for plan in plans):
            return cls()
        used = first.tensors_of_setup
        return cls(first.setup_alone, [x for x in tensors if x.name in used])

    @property
    def nbytes(self) -> int:
        return round_up(self.setup.workspace[1], _ALIGNMENT)

    def workspace_bytes(self, plan: Plan) -> int:
        """Returns the room for what it prepares, and for the scratch of the rest of that plan."""
        return self.nbytes + self._rest_of(plan).workspace[1]

    def _rest_of(self, plan: Plan) -> Plan:
        if not self.sources:
            return plan
        scratch = (each for each in plan.scratch if each.name not in self.setup.workspace[0])
        return Plan(plan.steps, (), tuple(scratch), plan.collect)

    def taken(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Returns the tensors that the rest of a plan takes."""
        names = [each.name for each in self.sources]
        prepared = [Tensor("prepared", DType.UINT8, (self.nbytes,))] if names else []
        return [*(each for each in tensors if each.name not in names), *prepared]

    def body(self, plan: Plan, tensors: Sequence[Tensor], spaces: Mapping[Kernel, str]) -> str:
        """Returns the statements of the rest of that plan."""
        rest = statements(self._rest_of(plan), self.taken(tensors), spaces)
        return "\n".join([*self._places(), *rest])

    def _places(self) -> list[str]:
        offsets = self.setup.workspace[0].items()
        return [f"  void* const {name}_ = (char*)prepared_ + {offset};" for name, offset in offsets]

    def note(self, function: str) -> str:
        names = ", ".join(each.name for each in self.sources)
        return _NOTE.format(sources=names, function=function) if names else ""

    def functions(
        self, function: str, tensors: Sequence[Tensor], spaces: Mapping[Kernel, str], size: str
    ) -> str:
        """Returns the functions that follow the one for prepared weights. `size` may be empty."""
        if not self.sources:
            return ""
        checked = [*self.sources, *self.taken(())]
        lines = *self._places(), *statements(Plan(self.setup.steps), checked, spaces)
        return _FUNCTIONS.format(
            function=function,
            nbytes=self.nbytes,
            sources=parameters(self.sources),
            body="\n".join(lines),
            every=parameters(tensors),
            size_parameter=size,
            source_names="".join(f"{each.name}_, " for each in self.sources),
            others="".join(f"{each.name}_, " for each in self.taken(tensors)[:-1]),
            size=size.removeprefix("int64_t "),
        )
