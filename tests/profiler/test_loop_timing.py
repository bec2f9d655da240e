"""What the loop does around timing, on the emulator under a timer of the test's own."""

import pytest

from ckprof import ops
from ckprof.backends.emulator.backend import Emulator
from ckprof.core.settings import Settings
from ckprof.profiler.events import Job, Settled
from ckprof.profiler.selection import chosen_for
from ckprof.profiler.worker import Worker
from ckprof.verify.draws import main_draw


class Timer:
    """It runs a graph's first launch alone, and each graph is slower than the one before."""

    def __init__(self, sharing):
        self.sharing, self.graphs, self.is_primed = iter(sharing), [], False

    def prime(self):
        self.is_primed = True

    def capture(self, work):
        self.graphs.append(work[0])
        return work[0]

    def seconds(self, work, flush=False, waits=False):
        assert self.is_primed, "a GPU's first bursts read too short"
        return 1 + self.graphs.index(work[0]) if work[0] in self.graphs else 1

    def power(self, burst):
        return {"energy_mj": burst()}

    def is_shared(self):
        return next(self.sharing)


def timed(monkeypatch, sharing, **flags):
    monkeypatch.setattr(Emulator, "timer", Timer(sharing))
    op, settings = ops.find("gelu"), Settings.of(backend="emulator", sample=2, repeat=1, **flags)
    problem, events = op.problem.of(n=512), []
    target = (worker := Worker(events.append)).open(settings).target
    entries = tuple(chosen_for(op, problem, target, settings))
    finished = worker.run(Job(op.harness, problem, settings, (main_draw(settings),), entries))
    return finished, [*{x.key: x.result for x in events if isinstance(x, Settled)}.values()]


@pytest.mark.parametrize("sharing", [(False, False), (True, False), (False, True)])
def test_another_process_is_looked_for_before_and_after(monkeypatch, sharing):
    finished, results = timed(monkeypatch, sharing)
    assert finished.busy == any(sharing)
    assert all(result.time_us and not result.metrics for result in results)


def test_a_sustained_run_measures_the_energy_of_its_leader(monkeypatch):
    _, (leader, other) = timed(monkeypatch, (False, False), sustained=True)
    assert leader.metrics == {"energy_mj": pytest.approx(leader.time_us / 1e6)}
    assert other.time_us > leader.time_us and not other.metrics
