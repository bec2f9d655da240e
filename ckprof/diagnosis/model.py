"""Weighs the work of a kernel's units against each other, in cycles of one SM.

It is rough. It ranks findings and names a bound, and never gives a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

from ckprof.backends.emulator.tracing import Use
from ckprof.core.occupancy import importance
from ckprof.core.problem import Problem
from ckprof.core.target import Target
from ckprof.diagnosis.evidence import KernelEvidence

MEMORY, TENSOR_CORES, ARITHMETIC = "memory", "tensor cores", "other arithmetic"
LATENCY, LAUNCH = "latency", "launch cost"

SCHEDULERS = 4  # of an SM, which each issue one instruction a cycle
_OF_LATENCY = ("low-occupancy", "small-grid", "atomics")
_BUSY = 0.5  # the share of the time for which a unit must work to be the bound
_COUNTERS = {
    MEMORY: ("dram_percent", "l2_percent", "l1_percent"),
    TENSOR_CORES: ("tensor_percent",),
    ARITHMETIC: ("issue_percent", "fp64_percent"),
}


@dataclass(frozen=True)
class Model:
    kernels: Sequence[KernelEvidence]
    problem: Problem
    target: Target

    @cached_property
    def main(self) -> KernelEvidence | None:
        """Returns the launch that does most of the work."""
        launched = [(importance(each.launch), each) for each in self.kernels if each.launch]
        ranked = [((x.counters.get("counted_ns", 0), rank), x) for rank, x in launched]
        return max(ranked, key=lambda pair: pair[0])[1] if ranked else None

    def part_of(self, kernel: KernelEvidence) -> float:
        """Returns the share of the work that one of several kernels does."""

        def work(each: KernelEvidence) -> float:
            threads = prod(each.launch.grid) * prod(each.launch.block) if each.launch else 0
            return (
                each.counters.get("counted_ns") or sum(x.requests for x in each.traffic) or threads
            )

        whole = sum(map(work, self.kernels))
        return work(kernel) / whole if whole else 1

    @cached_property
    def has_tensor_cores(self) -> bool:
        """A kernel whose code is unknown, as a vendor's is, is taken to use them."""
        return any(each.has(r"\w*MMA\w*") or not each.code for each in self.kernels)

    @property
    def cycles_a_us(self) -> float:
        return 1e3 * self.target.ghz * self.target.multiprocessors

    @cached_property
    def least_us(self) -> dict[str, float]:
        """Returns the time that the problem needs of each unit, however good the kernel."""
        problem, target = self.problem, self.target
        unit, tflops = TENSOR_CORES, problem.peak_tflops(target)
        if not self.has_tensor_cores or tflops == target.peak_fp32_tflops:
            is_packed = any(each.has("HFMA2|IDP") for each in self.kernels)
            unit, tflops = ARITHMETIC, target.peak_fp32_tflops * (2 if is_packed else 1)
        return {MEMORY: problem.bytes / target.peak_gbps / 1e3, unit: problem.flops / tflops / 1e6}

    @cached_property
    def cycles(self) -> dict[str, float]:
        """Returns each unit's cycles. A sector or a wavefront takes one."""
        cycles = {k: us * self.cycles_a_us for k, us in self.least_us.items()}
        traffic = [line for kernel in self.kernels for line in kernel.traffic]
        issuing = sum(line.requests for line in traffic if line.use is Use.CODE) / SCHEDULERS
        cycles[MEMORY] = max(cycles[MEMORY], sum(line.cost for line in traffic))
        cycles[ARITHMETIC] = max(cycles.get(ARITHMETIC, 0), issuing)
        return cycles

    def share(self, cycles: float) -> float:
        """Returns the share of the kernel's time that so many cycles of its busiest unit take."""
        return min(1, cycles / max(*self.cycles.values(), 1))

    @property
    def busy_us(self) -> float:
        """Returns the time of the busiest unit, if all SMs shared the work."""
        return max(self.cycles.values()) / self.cycles_a_us

    def bound(self, time_us: float | None, counters: dict[str, float], worst: str | None) -> str:
        """Without a time, the kind of the `worst` finding says what the units' work cannot."""
        launch_us = self.target.copy_us(0)
        if not time_us and worst in _OF_LATENCY:
            return LATENCY
        if self.busy_us < launch_us and (time_us < 2 * launch_us if time_us else not worst):
            return LAUNCH
        if counters:
            busy = {k: max(counters.get(x, 0) for x in xs) / 100 for k, xs in _COUNTERS.items()}
        else:
            whole = (time_us or self.busy_us) * self.cycles_a_us
            busy = {unit: cycles / whole for unit, cycles in self.cycles.items()}
        unit = max(busy, key=busy.__getitem__)
        return unit if busy[unit] >= _BUSY else LATENCY
