"""Uses Triton as a compiler of plain cubins, which are then launched like any other."""

import json
import math
import os
import queue
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ckprof.child import Child, ChildLost
from ckprof.compilers.base import Binary
from ckprof.compilers.triton.internals import compiler
from ckprof.compilers.triton.internals.function import Function, TensorStub, pickled, with_tensors
from ckprof.compilers.triton.internals.interpreter import interpret, warm_up
from ckprof.core.errors import InstanceError, Status
from ckprof.core.plan import Call, Kernel, KernelLaunch, Plan, Pointer, scratch_bytes
from ckprof.core.target import Target
from ckprof.core.tensor import Tensor

version = compiler.version

_SCRATCH = "Triton's scratch"  # for the tensor descriptors that a kernel makes itself
_PATIENCE = 600  # seconds for one compilation
_COMPILING = {"TRITON_INTERPRET": "0", "PYTHONWARNINGS": "ignore", "OPENBLAS_NUM_THREADS": "1"}
_idle: queue.SimpleQueue[Child] = queue.SimpleQueue()


@dataclass(frozen=True, kw_only=True)
class TritonKernel(Kernel):
    """`defines` says how it is specialised, so calls that Triton compiles once share a kernel."""

    function: Function = field(compare=False, repr=False)
    example: bytes = field(compare=False, repr=False)  # one such call, bound and pickled


@dataclass(frozen=True, kw_only=True)
class TritonLaunch(KernelLaunch):
    """Its block, shared memory and arguments are known only once it is `fitted`."""

    kernel: TritonKernel = field(kw_only=False)
    keywords: Mapping[str, Any]  # arguments and options, with a TensorStub for each tensor
    passed: tuple[tuple[str, Any], ...]  # the type and value of each that is no constant
    programs: tuple[int, ...]

    @property
    def tensors(self) -> list[TensorStub]:
        """Returns its tensor arguments, in the order in which `Accesses` numbers them."""
        bases = (getattr(value, "base", value) for _, value in self.passed)
        return [base for base in bases if isinstance(base, TensorStub)]


def launch_of(
    function: Function, keywords: Mapping[str, Any], grid: tuple[int, ...], arch: str
) -> TritonLaunch:
    specialisation, passed, bound_call = compiler.specialised(function, keywords, arch)
    defines = ("function", function.digest), ("specialisation", specialisation)
    # The heuristics have been applied, and would make each compiler import the kernel's library.
    bare = replace(function, heuristics=())
    more: dict[str, Any] = {"function": bare, "example": pickled(bound_call)}
    kernel = TritonKernel(function.file, function.name, defines, compiler="triton", **more)
    more = {"keywords": keywords, "passed": passed, "programs": grid}
    return TritonLaunch(kernel, grid, (32,), (), pdl=bool(keywords.get("launch_pdl")), **more)


def inputs(kernel: Kernel) -> list[str]:
    return [version(), compiler.environment(), *(text for _, text in kernel.defines)]


def compile(kernel: Kernel, arch: str, *, line_info: bool) -> Binary:
    """Compiles in a child process, as Triton holds the GIL and aborts on some configurations."""
    assert isinstance(kernel, TritonKernel)
    try:
        child = _idle.get_nowait()
    except queue.Empty:
        child = Child(f"{__name__}.server:Server", "its process", {**os.environ, **_COMPILING})
    try:
        binary: Binary = child.call(
            "compile", kernel.function, kernel.example, arch, timeout=_PATIENCE
        )
    except ChildLost as loss:
        cause = f"it took over {_PATIENCE} s" if loss.status is Status.TIMEOUT else loss
        raise InstanceError(Status.COMPILE_ERROR, f"Triton's compiler failed: {cause}") from None
    finally:
        if child.is_open:
            _idle.put(child)
    return binary


def fitted(plan: Plan, binaries: Mapping[Kernel, Binary], target: Target) -> Plan:
    *before, launch = plan.steps
    assert isinstance(launch, TritonLaunch)
    facts = json.loads(binaries[launch.kernel].metadata)
    grid = (launch.programs[0] * facts["cluster"], *launch.programs[1:])
    scratch = [tensor for tensor in plan.scratch if tensor.name != _SCRATCH]
    if needed := math.prod(grid) * facts["scratch_bytes"]:
        scratch.append(scratch_bytes(_SCRATCH, needed))
    launch = replace(
        launch,
        grid=grid,
        block=(facts["threads"],),
        arguments=compiler.lowered(launch.passed, facts, Pointer(_SCRATCH if needed else None)),
        shared_bytes=facts["shared_bytes"],
        cluster=facts["cluster"],
        cooperative=facts["cooperative"],
    )
    launch.check_limits(target)
    return replace(plan, steps=(*before, launch), scratch=tuple(scratch))


def interpreted(launch: KernelLaunch, tensors: Mapping[str, Tensor]) -> Call:
    """Returns a call that interprets the launch. An access outside the tensors is a crash."""
    assert isinstance(launch, TritonLaunch)
    warm_up()

    def call(addresses: Mapping[str, int], stream: int) -> None:
        def placed(each: TensorStub) -> TensorStub:
            return replace(each, start=addresses[each.tensor]) if each.tensor else each

        keywords = with_tensors(dict(launch.keywords), placed)
        regions = [(addresses[name], tensor.span_bytes) for name, tensor in tensors.items()]
        interpret(launch.kernel.function, keywords, launch.programs, regions)

    return call
