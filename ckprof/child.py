"""A Python process that serves this one, so that its crash or hang costs only its own work.

It is started with `python -m`, not by multiprocessing, which would import the caller's script.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle

from ckprof.core.errors import UsageError


class ChildDied(Exception):
    pass


class Child:
    def __init__(self, module: str, environment: Mapping[str, str], *, leads: bool = False) -> None:
        """One that `leads` has a process group of its own, which ends with it."""
        self._connection, theirs = Pipe()
        self._end = os.killpg if leads else os.kill
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                env={**environment, "PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=2,  # a kernel's printf must not land among the records
                pass_fds=[theirs.fileno()],
                process_group=0 if leads else None,  # Ctrl-C is the parent's to handle
            )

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

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def close(self) -> None:
        self._connection.close()
        if self._process.returncode is None:
            self._end(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _death(self) -> ChildDied:
        status = self._process.wait()
        return ChildDied(signal.strsignal(-status) if status < 0 else f"exit status {status}")


def parent() -> tuple[Callable[[], Any], Callable[[object], None]]:
    """In the child: functions that receive from the parent, and send to it."""
    connection = Connection(int(sys.argv[1]))
    messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        """On its own thread, to end the process with its parent even while a kernel hangs."""
        try:
            while True:
                messages.put(connection.recv_bytes())
        except (EOFError, ConnectionError):
            pass
        except Exception:
            traceback.print_exc()
        os._exit(1)

    write = connection.send

    def send(message: object) -> None:
        try:
            write(message)
        except ConnectionError:
            os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    return lambda: pickle.loads(messages.get()), send
