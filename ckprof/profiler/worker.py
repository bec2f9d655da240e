"""The process in which kernels run, so that a crash or a hang costs one instance alone."""

import os
import re
import resource
import traceback
from collections import deque
from typing import Any

from ckprof.child import Child, parent
from ckprof.core.errors import CkprofError, missing, out_of_memory
from ckprof.core.settings import Settings

# The reference's threads free and allocate large arrays in turn. Left to itself, malloc hands
# each back to the kernel, and the page faults take longer than the arithmetic.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TOP_PAD_": str(64 << 20)}
_NO_MEMORY = re.compile("(?i)out.of.memory|allocate memory|start new thread|failed to map")


def _memory_settings() -> dict[str, str]:
    """Under `ulimit -v`, an arena and a buffer for each thread would use up the address space."""
    if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
        return _KEEP_FREED_MEMORY
    return {"MALLOC_ARENA_MAX": "1", "OPENBLAS_NUM_THREADS": "1"}


class Worker(Child):
    def __init__(self, settings: Settings) -> None:
        super().__init__(__name__, {**_memory_settings(), **os.environ}, leads=True)
        self.send(settings)


class InProcess:
    """Stands in for a worker under --debug, where a sanitizer or ncu follows this process."""

    def __init__(self, settings: Settings) -> None:
        from ckprof.profiler.loop import Loop

        self._loop = Loop(settings)
        self._messages: deque[object] = deque([self._loop.machine])

    def send(self, message: Any) -> None:
        self._loop.serve(message, self._messages.append)

    def receive(self, timeout: float | None = None) -> Any:
        return self._messages.popleft()

    def close(self) -> None:
        pass


def _serve() -> None:
    receive, send = parent()
    try:
        from ckprof.profiler.loop import Loop

        loop = Loop(receive())
        send(loop.machine)
        while True:
            loop.serve(receive(), send)
    except CkprofError as error:
        send(error)
    except ModuleNotFoundError as error:
        send(missing(error))
    except Exception as error:
        # Code, graphs and libraries take memory too, and each fails in its own way.
        if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
            send(out_of_memory(error))
        else:
            send(CkprofError(f"the worker failed, which is a bug:\n{traceback.format_exc()}"))
    os._exit(1)


if __name__ == "__main__":
    _serve()
