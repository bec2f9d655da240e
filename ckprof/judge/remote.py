"""Candidates as processes of their own, so that none can touch the verdict or another."""

import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ckprof.child import Child, ChildDied
from ckprof.core.errors import InstanceError, Status, Untested
from ckprof.core.settings import Settings
from ckprof.judge.problem import COMPILED, Entrant, Precisions

_RUNNER = "ckprof.judge.runner"
_BUILD_PATIENCE = 10  # times --timeout
_START_SECONDS = 600  # for Python and PyTorch themselves


class Remote:
    """It is stopped between its turns, or a thread that it leaves could spoil another's."""

    def __init__(self, entrant: Entrant, setup: tuple[Any, ...], timeout: float) -> None:
        self._child = Child(_RUNNER, os.environ)
        self._timeout = timeout * (_BUILD_PATIENCE if entrant.baseline == COMPILED else 1)
        self._owed: list[float] = []  # the patience for each answer that is still to come
        self.is_alive = True
        self._tell(("start", entrant, *setup), _START_SECONDS)
        self.prepare("load")

    def prepare(self, *command: Any) -> None:
        """Does not wait, so that processes build side by side."""
        self._tell(command, _BUILD_PATIENCE * self._timeout)

    def ready(self) -> None:
        while self._owed:
            self._answer()

    def ask(self, *command: Any) -> Any:
        self.ready()
        self._child.signal(signal.SIGCONT)
        self._tell(command, self._timeout)
        answer = self._answer()
        self._child.signal(signal.SIGSTOP)
        return answer

    def close(self) -> None:
        self.is_alive = False
        self._child.close()

    def _tell(self, command: tuple[Any, ...], patience: float) -> None:
        self._owed.append(patience)
        with suppress(ChildDied):  # which the answer will show
            self._child.send(command)

    def _answer(self) -> Any:
        patience = self._owed.pop(0)
        try:
            failure, answer = self._child.receive(patience)
        except TimeoutError:
            failure, answer = Status.TIMEOUT, f"still running after {patience:g} s; see --timeout"
        except ChildDied as death:
            failure, answer = Status.CRASH, f"its process died ({death})"
        if not failure:
            return answer
        self.close()
        raise Untested(answer) if failure == Status.UNSUPPORTED else InstanceError(failure, answer)


class Remotes:
    """Those that are running. One that has failed starts again when it is next needed."""

    def __init__(self, precisions: Precisions, settings: Settings, *, emulated: bool) -> None:
        self._setup, self._timeout = (precisions, settings, emulated), settings.timeout
        self._running: dict[Entrant, Remote] = {}
        self._preparations: list[tuple[Any, ...]] = []

    def __getitem__(self, entrant: Entrant) -> Remote:
        if entrant not in self._running or not self._running[entrant].is_alive:
            remote = self._running[entrant] = Remote(entrant, self._setup, self._timeout)
            for command in self._preparations:
                remote.prepare(*command)
        return self._running[entrant]

    def keep(self, entrants: Sequence[Entrant]) -> None:
        for entrant in self._running.keys() - set(entrants):
            self._running.pop(entrant).close()
        for entrant in entrants:
            self[entrant]

    def prepare(self, *command: Any) -> None:
        """All of them, and any that start later."""
        self._preparations.append(command)
        for remote in self._running.values():
            remote.prepare(*command)
