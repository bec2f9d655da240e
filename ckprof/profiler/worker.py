"""The process in which kernels run, so that a crash or a hang costs one instance alone.

It is started with `python -m`, not by multiprocessing, which would import the caller's script.
"""

import os
import pickle
import queue
import re
import resource
import signal
import subprocess
import sys
import threading
import traceback
from collections import deque
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle

from ckprof.core.errors import CkprofError, UsageError, missing, out_of_memory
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


class WorkerDied(Exception):
    pass


class Worker:
    def __init__(self, settings: Settings) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env={**_memory_settings(), **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=2,  # a kernel's printf must not land among the records
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is the parent's to handle
            )
        self.send(settings)

    def send(self, message: object) -> None:
        """cloudpickle carries the functions of a user's op, which no module may hold."""
        try:
            self._connection.send_bytes(cloudpickle.dumps(message))
        except ConnectionError:
            raise self._death() from None
        except (pickle.PicklingError, TypeError) as error:
            raise UsageError(f"the op uses something that cannot go to a worker: {error}") from None

    def receive(self, timeout: float | None = None) -> Any:
        if timeout is not None and not self._connection.poll(timeout):
            raise TimeoutError
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            raise self._death() from None

    def close(self) -> None:
        self._connection.close()
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)  # with any compiler that it has started
            self._process.wait()

    def _death(self) -> WorkerDied:
        status = self._process.wait()
        return WorkerDied(signal.strsignal(-status) if status < 0 else f"exit status {status}")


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


def _serve(connection: Connection) -> None:
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        """On its own thread, to end the process with its parent even while a kernel hangs."""
        try:
            while True:
                messages.put(connection.recv())
        except (EOFError, ConnectionError):
            pass
        except Exception:
            traceback.print_exc()
        os._exit(1)

    def send(message: object) -> None:
        try:
            connection.send(message)
        except ConnectionError:
            os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    try:
        from ckprof.profiler.loop import Loop

        loop = Loop(messages.get())
        send(loop.machine)
        while True:
            loop.serve(messages.get(), send)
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
    _serve(Connection(int(sys.argv[1])))
