"""This is the one way to talk to a child process, whose crash or hang costs only its own work.

A child holds one object, and the parent calls that object's methods. An error in a call is raised
again in the parent. The child is not started by multiprocessing, which would import the user's
script. It has a temporary folder of its own, which goes when either process ends.
"""

import inspect
import os
import pickle
import pkgutil
import queue
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn

import psutil

from ckprof.core.errors import (
    CkprofError,
    InstanceError,
    Status,
    UsageError,
    missing,
    no_temporary_space,
    out_of_memory,
)
from ckprof.core.pickling import dumps

_NO_SPACE = re.compile("No space left on device|No usable temporary directory|quota exceeded")
_NO_MEMORY = re.compile("(?i)out.of.memory|allocate memory|start new thread|failed to map")


class ChildLost(InstanceError):
    """The child died, or it took too long and was ended."""


class Child:
    def __init__(
        self, served: str, name: str, environment: Mapping[str, str], *, own_group: bool = False
    ) -> None:
        """Starts a process that holds an object of the class `served`, given as "module:Class".

        Messages call it `name`. With `own_group`, it gets no signal from the terminal.
        """
        self._connection, theirs = Pipe()
        self._name, self._own_group = name, own_group
        program = f"import {__name__} as child; child.serve({served!r})"
        try:
            self._folder = tempfile.mkdtemp(prefix="ckprof-")
        except OSError as error:
            raise no_temporary_space(error) from None
        # Inductor's cache would go into the temporary folder, and has to outlast it.
        inductor = Path(self._folder).with_name(f"ckprof-inductor-{os.getuid()}")
        environment = {"TORCHINDUCTOR_CACHE_DIR": str(inductor), **environment}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", program, str(theirs.fileno()), self._folder],
                env={
                    **environment,
                    "PYTHONPATH": os.pathsep.join(sys.path),
                    "TMPDIR": self._folder,
                },
                stdin=subprocess.DEVNULL,
                stdout=2,  # a kernel's printf must not land among the records
                pass_fds=[theirs.fileno()],
                process_group=0 if own_group else None,  # Ctrl-C is the parent's to handle
            )

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        self.send(method, *arguments)
        return self.receive(timeout)

    def send(self, method: str, *arguments: Any) -> None:
        """Starts a call without waiting for it. cloudpickle can carry a user's own functions."""
        try:
            message = dumps((method, arguments))
        except (pickle.PicklingError, TypeError) as error:
            raise UsageError(f"the op uses something that cannot go to a worker: {error}") from None
        with suppress(ConnectionError):  # `receive` will report the death
            self._connection.send_bytes(message)

    def receive(self, timeout: float | None = None) -> Any:
        """Returns the next message, which is a call's result or an event that comes before it."""
        try:
            if timeout is not None and not self._connection.poll(timeout):
                self.close()
                raise ChildLost(Status.TIMEOUT, f"still running after {timeout:g} s; see --timeout")
            message = self._connection.recv()
        except (EOFError, ConnectionError):
            status = self._process.wait()
            self.close()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise ChildLost(Status.CRASH, f"{self._name} died ({cause})") from None
        if isinstance(message, Exception):
            raise message
        return message

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    @property
    def is_open(self) -> bool:
        return not self._connection.closed

    def close(self) -> None:
        """Ends the child with all that it has started, and removes their temporary files."""
        if self.is_open:
            if self._process.returncode is None:
                kill_tree(self._process)
            if self._own_group:  # which also reaches the orphans of a child that has died
                with suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            shutil.rmtree(self._folder, ignore_errors=True)
            self._connection.close()


def kill_tree(process: subprocess.Popen[bytes]) -> None:
    process.send_signal(signal.SIGSTOP)  # so that it starts nothing more
    _kill_descendants(process.pid)
    process.kill()


def _kill_descendants(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()


@cache
def _parent() -> Connection:
    return Connection(int(sys.argv[1]))


def send_to_parent(message: object) -> None:
    try:
        _parent().send(message)
    except ConnectionError:
        _end_without_parent()


def _end_without_parent() -> NoReturn:
    try:
        _kill_descendants(os.getpid())
        shutil.rmtree(sys.argv[2], ignore_errors=True)
    finally:
        os._exit(1)


def serve(served: str) -> None:
    """Runs in the child, and answers calls until the parent is gone."""
    calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        """Reads on a thread of its own, so that the child ends with its parent even in a hang."""
        try:
            with suppress(EOFError, ConnectionError):
                while True:
                    calls.put(_parent().recv_bytes())
        finally:
            _end_without_parent()

    threading.Thread(target=listen, daemon=True).start()
    # These are taken before any user's code runs, since that could replace them.
    methods, send = dict[str, Callable[..., Any]](), send_to_parent
    while True:
        call = calls.get()
        try:
            methods = methods or dict(inspect.getmembers(pkgutil.resolve_name(served)(), callable))
            method, arguments = pickle.loads(call)
            send(methods[method](*arguments))
        except Exception as error:
            send(_for_the_parent(error))


def _for_the_parent(error: Exception) -> Exception:
    if _NO_SPACE.search(str(error)) and not isinstance(error, CkprofError):
        return no_temporary_space("it is full")
    if isinstance(error, CkprofError | InstanceError):
        return error
    if isinstance(error, ModuleNotFoundError):
        return missing(error)
    # Code, graphs and libraries take memory too, and each fails in its own way.
    if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
        return out_of_memory(error)
    return CkprofError(f"a child process failed, which is a bug:\n{traceback.format_exc()}")
