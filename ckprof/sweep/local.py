"""Tasks on this machine's GPUs. Each takes the next task when it is free."""

import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import TypeAlias

from ckprof.core.outcome import Outcome
from ckprof.core.record import Record
from ckprof.core.task import Task
from ckprof.profiler.events import Progress
from ckprof.sweep.station import Station

_LOOKAHEAD = 16

Work: TypeAlias = Iterable[tuple[Task, Sequence[Record]]]  # each task with its stored records
Outcomes: TypeAlias = Generator[Outcome, None, None]


def on_one_device(work: Work, on_progress: Callable[[Progress], None]) -> Outcomes:
    """A sampled problem compiles too few kernels to fill the cores, so later ones' join them."""
    work = list(work)
    novel, announced = _novel_samples(work), deque[int]()
    with closing(Station(on_progress=on_progress)) as station:
        for place, (task, stored) in enumerate(work):
            while announced and announced[0] <= place:
                announced.popleft()
            for later, sample in itertools.islice(novel, _LOOKAHEAD - len(announced)):
                announced.append(later)
                station.profiler_for(task.settings).expect(
                    sample.op, sample.problem, sample.settings
                )
            yield station.run(task, stored)


def _novel_samples(work: Work) -> Iterator[tuple[int, Task]]:
    seen = set()
    for place, (task, stored) in enumerate(work):
        if task.settings.sample and not stored and not task.settings.debug:
            if (key := (task.op, task.problem.sample_key)) not in seen:
                yield place, task
            seen.add(key)


def on_devices(work: Work, devices: Sequence[int]) -> Outcomes:
    waiting, lock = iter(work), threading.Lock()
    done: queue.SimpleQueue[Outcome | Exception | None] = queue.SimpleQueue()

    def take() -> tuple[Task, Sequence[Record]] | None:
        with lock:
            return next(waiting, None)

    def serve(station: Station) -> None:
        try:
            while entry := take():
                done.put(station.run(*entry))
        except Exception as error:
            done.put(error)
        finally:
            station.close()
            done.put(None)

    for device in devices:
        threading.Thread(target=serve, args=[Station(device)], daemon=True).start()
    try:
        for _ in devices:
            while message := done.get():
                if isinstance(message, Exception):
                    raise message
                yield message
    finally:
        waiting = iter(())  # a worker ends with its task, or sooner with this process
