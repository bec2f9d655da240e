"""Checks candidates against a PyTorch reference. It runs in the worker, which they never touch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import psutil
import torch

from ckprof.backends.base import Backend, Timer
from ckprof.core.errors import InstanceError, MachineError
from ckprof.core.fills import Edge
from ckprof.core.plan import Plan
from ckprof.core.record import MAIN, SECOND
from ckprof.core.settings import Settings
from ckprof.judge import models
from ckprof.judge.examiner import Draw, Examiner
from ckprof.judge.problem import Entrant, Precisions
from ckprof.judge.reference import Reference
from ckprof.judge.remote import Remotes
from ckprof.judge.source import Source
from ckprof.judge.timing import Clock, TimedCalls
from ckprof.profiler.check.checker import Verdict
from ckprof.profiler.events import Note

_MOST_AT_ONCE = 16
_CONTEXT_BYTES = 1 << 30  # of a process on the GPU
_PROCESS_BYTES = 2 << 30  # and on the host


class TorchHarness:
    def __init__(
        self,
        source: Source,
        remotes: Remotes,
        precisions: Precisions,
        settings: Settings,
        backend: Backend,
    ) -> None:
        self._remotes, self._settings = remotes, settings
        torch.set_grad_enabled(False)
        device = torch.device("cpu")
        if not backend.target.emulated:
            if not torch.cuda.is_available():
                raise MachineError("this PyTorch was built without CUDA; use --backend emulator")
            torch.cuda.set_device(device := torch.device("cuda", settings.device))
        reference = Reference(source, device, precisions.dtype, settings.seed)
        remotes.prepare("build", reference.init_inputs)
        examiner = self._examiner = Examiner(reference, precisions.precision, settings, backend)
        layout = examiner.arena.layout
        remotes.prepare("attach", layout, reference.updated, examiner.evaluates)
        self._clock = Clock(examiner, backend.target)
        inputs = ", ".join(models.described(slot.dtype, slot.shape) for slot in layout.inputs)
        moved_bytes = sum(slot.nbytes for slot in (*layout.inputs, *layout.outputs))
        self.description = inputs, moved_bytes, str(torch.__version__)
        self.stages = [MAIN, SECOND, *(edge.value for edge in Edge if settings.edge_draws)]
        self._errors: dict[Entrant, float | None] = {}
        self._imitators: set[Entrant] = set()
        each = sum(x.nbytes for x in reference.weights) + _CONTEXT_BYTES
        each += examiner.peak_bytes + moved_bytes if settings.time else 0
        room = (backend.free_bytes() - 4 * examiner.peak_bytes) // each
        room = min(room, psutil.virtual_memory().available // _PROCESS_BYTES)
        self.at_once = max(1, min(_MOST_AT_ONCE, room - (2 if settings.baselines else 0)))

    def notes(self) -> Iterator[Note]:
        return iter(self._examiner.notes)

    def admit(self, plans: Sequence[Plan]) -> None:
        self._remotes.keep([*map(Entrant.of, plans)])

    def verdicts(self, plan: Plan, bound: str, stage: str) -> Iterator[Verdict]:
        entrant, examiner, seed = Entrant.of(plan), self._examiner, self._settings.seed
        if entrant.baseline and stage != MAIN:
            return
        if stage == MAIN:
            repeats = self._settings.verify_repeat
            for repeat in range(1, repeats + 1):
                verdict = self._trial(entrant, examiner.draw(seed), traces=repeat == 1)
                yield replace(verdict, when=f"in run {repeat} of {repeats}, " if repeat > 1 else "")
        elif stage == SECOND:
            verdict = self._trial(entrant, examiner.draw(seed + 1))
            self._errors[entrant] = verdict.error
            if entrant in self._imitators and not verdict.faults:
                text = f"{entrant.source.name} calls the same PyTorch operators as the reference"
                examiner.notes.append(Note("notices", text))
            yield replace(verdict, when=f"on {SECOND}, ")
        elif warning := self._at_edge(entrant, Edge(stage)):
            yield Verdict(self._errors[entrant], [], warnings=(warning,))

    def burst(self, timer: Timer, plan: Plan, best: float) -> TimedCalls:
        entrant = Entrant.of(plan)
        return TimedCalls(
            self._clock, lambda: self._remotes[entrant], is_checked=not entrant.baseline
        )

    def _trial(self, entrant: Entrant, draw: Draw, *, traces: bool = False) -> Verdict:
        examiner, remote = self._examiner, self._remotes[entrant]
        remote.ready()
        examiner.present(draw.inputs)
        _, operators = remote.ask("call", draw.inputs.form, traces and not entrant.baseline)
        remote.ask("release")
        if operators and operators == examiner.operators:
            self._imitators.add(entrant)
        return examiner.verdict(draw, examiner.arena.outputs, examiner.changed(draw.inputs))

    def _at_edge(self, entrant: Entrant, edge: Edge) -> str | None:
        if not (draw := self._examiner.edge_draw(edge)):
            return None
        try:
            faults = self._trial(entrant, draw).faults
        except InstanceError as error:
            return f"{error.status} on the edge draw '{edge.value}': {error}"
        return f"wrong on the edge draw '{edge.value}': {'; '.join(faults)}" if faults else None
