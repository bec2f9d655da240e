"""Tasks on this machine's GPUs. Each takes the next task when it is free."""

import queue
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from typing import TypeAlias

from ckprof.core.outcome import Outcome
from ckprof.core.record import Record
from ckprof.core.task import Task
from ckprof.profiler.events import Progress
from ckprof.sweep.station import Station

Work: TypeAlias = Iterable[tuple[Task, Sequence[Record]]]  # each task with its stored records
Outcomes: TypeAlias = Generator[Outcome, None, None]


def on_one_device(work: Work, on_progress: Callable[[Progress], None]) -> Outcomes:
    with closing(Station(on_progress=on_progress)) as station:
        for task, stored in work:
            yield station.run(task, stored)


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
