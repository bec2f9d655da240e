"""Gathers what the compiler, the emulator and the hardware say of a subject's kernels.

A `Probe` runs in a child process, since a kernel may crash it.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace

from ckprof.backends import open_backend
from ckprof.backends.base import Backend
from ckprof.backends.emulator.tracing import Tracer
from ckprof.compilers import build, host
from ckprof.compilers.base import Binary
from ckprof.compilers.sources import kernel_text
from ckprof.core.dtypes import DType
from ckprof.core.errors import Unsupported
from ckprof.core.instance import Instance
from ckprof.core.plan import HostCall, Kernel, KernelLaunch, LauncherCall
from ckprof.core.problem import Problem
from ckprof.diagnosis import sass, traffic
from ckprof.diagnosis.sass import Instruction
from ckprof.diagnosis.traffic import Traffic
from ckprof.profiler.counters import Counted
from ckprof.profiler.subject import Subject


@dataclass
class KernelEvidence:
    """Holds what is known of one launch. A source that could not be had leaves its part empty."""

    binary: Binary
    launch: KernelLaunch | None  # at the requested size
    has_double_scratch: bool = False
    code: Sequence[Instruction] = ()
    emulated: Sequence[Traffic] = ()
    counted: Sequence[Traffic] = ()
    counters: dict[str, float] = field(default_factory=dict)

    @property
    def traffic(self) -> Sequence[Traffic]:
        return self.counted or self.emulated

    def has(self, pattern: str) -> bool:
        """Says whether any instruction's opcode matches."""
        return any(re.fullmatch(pattern, opcode) for opcode in {x.opcode for x in self.code})

    def take(self, counted: Counted) -> None:
        """Takes the counters, and with them how often each instruction ran."""
        self.counters, rows = dict(counted.values), counted.instructions
        if not rows:
            return
        listed = [Instruction.parse(row["Source"]) for row in rows]
        # The line numbers hold only if this is the very code that was disassembled.
        if [x.opcode for x in listed] == [x.opcode for x in self.code[: len(listed)]]:
            listed = [*self.code[: len(listed)]]
        elif self.emulated:  # which has lines
            return
        pairs = zip(listed, rows, strict=True)
        self.code = [each._replace(weight=traffic.executions(row)) for each, row in pairs]
        self.counted = traffic.counted(rows, self.code)


class Probe:
    def compiled(self, subject: Subject) -> tuple[Problem | None, list[KernelEvidence], str | None]:
        """Returns any problem that it has of its own, its kernels, and why they lack SASS."""
        backend = _on_whole_gpu(open_backend(subject.settings))
        problem, plan = subject.planned(backend)
        binaries = {x: build(x, backend.target.arch, line_info=True) for x in plan.kernels}
        launches = [step for step in plan.steps if isinstance(step, KernelLaunch)]
        doubles = any(tensor.dtype is DType.FP64 for tensor in plan.scratch)
        kernels = [KernelEvidence(binaries[x.kernel], _bare(x), doubles) for x in launches]
        has_host_code = any(isinstance(step, HostCall | LauncherCall) for step in plan.steps)
        if has_host_code and not subject.result.uncaptured and (timer := backend.timer):
            run = subject.readied(backend, problem, plan)
            run()  # what it sets up once need not be captured
            known, found = {each.binary.symbol for each in kernels}, timer.launches([run])
            kernels += [KernelEvidence(b, launch) for launch, b in found if b.symbol not in known]
        own = None if problem == subject.problem else problem
        try:
            self._disassemble(kernels, binaries)
        except Unsupported as error:
            return own, kernels, str(error)
        return own, kernels, None

    def _disassemble(self, kernels: list[KernelEvidence], binaries: dict[Kernel, Binary]) -> None:
        for kernel, binary in binaries.items():
            listings = sass.listings(binary.cubin, _files_of(kernel))
            if kernel.is_launcher and not kernels:  # any kernel of its file may be launched
                kernels += (KernelEvidence(replace(binary, symbol=x), None) for x in listings)
            for each in kernels:
                if (kernel.is_launcher or each.binary is binary) and each.binary.symbol in listings:
                    each.code = listings[each.binary.symbol]
                    each.binary = replace(each.binary, cubin=binary.cubin)

    def emulated(
        self, subject: Subject, problem: Problem, arch: str
    ) -> dict[str, Sequence[Traffic]]:
        """Returns each kernel's traffic on that problem, by its symbol."""
        if not isinstance(subject.maker, Instance):
            raise Unsupported("it runs no baseline")
        tracer, subject = Tracer(arch), replace(subject, problem=problem)
        plan = subject.planned(tracer)[1]
        if any(kernel.compiler == "triton" for kernel in plan.kernels):
            raise Unsupported("a Triton kernel is interpreted, which has no warps")
        launches = [step for step in plan.steps if isinstance(step, KernelLaunch)]
        tracer.last = launches[-1] if launches else None
        run = subject.readied(tracer, problem, plan)
        tracer.sites.clear()
        run()
        found: dict[str, list[Traffic]] = {}
        for launch, sites in zip(launches, tracer.sites, strict=True):
            binary, files = tracer.build(launch.kernel), _files_of(launch.kernel)
            code = sass.listings(binary.cubin, files)[binary.symbol]
            counts = traffic.emulated(sites, binary.library, code, files)
            found.setdefault(binary.symbol, []).extend(counts)
        return dict(found)


def _bare(launch: KernelLaunch) -> KernelLaunch:
    """Returns its shape without its arguments, which may be a user's own objects."""
    shape = {each.name: getattr(launch, each.name) for each in fields(KernelLaunch)}
    kernel = Kernel(launch.kernel.source, launch.kernel.entry)
    return replace(KernelLaunch(**shape), kernel=kernel, arguments=())


def _on_whole_gpu(backend: Backend) -> Backend:
    backend.attach_thread()
    backend.target = backend.target.whole_gpu
    return backend


def _files_of(kernel: Kernel) -> frozenset[str]:
    """Returns the names of its source and headers, without those that wrap single instructions."""
    if kernel.compiler == "triton":
        return frozenset([kernel.source.name])
    names = set(re.findall(r'(?m)^#line \d+ "(.*)"$', kernel_text(kernel)))
    return frozenset([kernel.source.name, *names - host.WRAPPERS])
