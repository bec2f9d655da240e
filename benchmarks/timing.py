"""How well the timer itself measures. On a GPU: python -m benchmarks.timing"""

from dataclasses import dataclass, replace
from pathlib import Path

from ckprof import ops
from ckprof.core.instance import Instance
from ckprof.core.plan import Kernel, KernelLaunch, Plan
from ckprof.core.settings import Settings
from ckprof.profiler.profiler import Profiler


@dataclass(frozen=True)
class Spin(Instance):
    family = "spin"
    nanoseconds: int
    name = property(lambda self: f"spin_{self.nanoseconds}")

    def plan(self, problem, target):
        kernel = Kernel(Path(__file__).with_name("spin.cu"), "spin")
        return Plan((KernelLaunch(kernel, (1,), (32,), (self.nanoseconds,)),))


@dataclass(frozen=True)
class Again(Instance):
    family = "again"
    original: Instance
    number: int
    name = property(lambda self: f"again_{self.number}")

    def plan(self, problem, target):
        return self.original.plan(problem, target)


def main():
    with Profiler(Settings(backend="cuda")) as profiler:

        def times(op, instances, problem, **settings):
            settings = Settings(baselines=False, **settings)
            record = profiler.profile(replace(op, instances=instances), problem, settings)
            return [result.time_us for result in record.tested]

        # These are the process's first bursts, which have to read as later ones do.
        op = ops.find("layernorm")
        first, later = (
            times(op, (Spin(2000),), op.problem(m=1, n=1), verify=False)[0] for _ in range(2)
        )
        print(f"a lone spin of 2 us: {first:.3f} us at first, and {later:.3f} us later")

        short, long = times(op, (Spin(2000), Spin(4000)), op.problem(m=1, n=1), verify=False)
        print(f"spins of 2 and 4 us: {short:.3f} and {long:.3f} us, {long - short:.3f} apart")

        record = profiler.profile(op, op.problem(m=4096, n=1024), Settings())
        peak = record.device["peak_gbps"]
        print(f"cold layernorm 4096x1024: {record.best.gbps:.0f} GB/s, under a peak of {peak:.0f}")

        op = ops.find("gemm-fastgelu")
        problem = op.problem(m=49152, n=3072)
        best = profiler.profile(op, problem, Settings(baselines=False)).best
        winner = op.instance(best.name)
        eight = times(op, tuple(Again(winner, number) for number in range(8)), problem)
        print(f"{best.name} eight times: {eight} us, spread {max(eight) / min(eight) - 1:.2%}")


if __name__ == "__main__":
    main()
