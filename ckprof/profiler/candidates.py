"""Instances and the variants of baselines, in the one form that the loop runs."""

from collections.abc import Iterator
from dataclasses import dataclass

from ckprof.core.device import Device
from ckprof.core.errors import InstanceError, Status
from ckprof.core.op import STANDARD, Problem
from ckprof.core.plan import Kernel, Plan
from ckprof.core.record import Result
from ckprof.profiler.events import Job, Key


@dataclass(eq=False)
class Candidate:
    key: Key
    result: Result  # `ok` until something says otherwise
    problem: Problem
    plan: Plan
    bound: str = STANDARD

    @property
    def is_instance(self) -> bool:
        return self.key.variant is None

    @property
    def is_ok(self) -> bool:
        return self.result.status is Status.OK

    @property
    def kernels(self) -> list[Kernel]:
        return [launch.kernel for launch in self.plan.launches]


def instances(job: Job, device: Device) -> Iterator[Candidate]:
    for instance, index, _ in job.entries:
        result = Result(index=index, name=instance.name, params=instance.params, status=Status.OK)
        plan = Plan(()) if job.problem.is_empty else instance.plan(job.problem, device)
        yield Candidate(Key(instance.name), result, job.problem, plan)


def baselines(job: Job, device: Device) -> Iterator[Candidate]:
    for baseline in job.baselines:
        try:
            variants = baseline.variants(job.problem, device)
        except InstanceError as error:
            result = Result(name=baseline.name, status=error.status, reason=str(error))
            yield Candidate(Key(baseline.name, 0), result, job.problem, Plan(()))
            continue
        for number, variant in enumerate(variants):
            result = Result(name=baseline.name, params=variant.params, status=Status.OK)
            problem = variant.problem or job.problem
            yield Candidate(
                Key(baseline.name, number), result, problem, variant.plan, variant.bound
            )
