"""Sets a candidate its inputs, and judges what it leaves in the arena."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from ckprof.backends.base import Backend
from ckprof.core.errors import UsageError
from ckprof.core.fills import Edge
from ckprof.core.settings import Settings
from ckprof.judge import models
from ckprof.judge.arena import Arena
from ckprof.judge.reference import Inputs, Reference
from ckprof.judge.truth import Truth
from ckprof.judge.yardstick import Expected, flat
from ckprof.profiler.check.checker import Verdict
from ckprof.profiler.events import Note

_LOWER = ("tf32", "fp16", "bf16")
_AKIN = 10  # times more or less than a precision's own error, which it then explains


@dataclass(frozen=True)
class Draw:
    inputs: Inputs
    expected: Sequence[Expected]
    is_edge: bool = False


class Examiner:
    """It holds one draw at a time, as each may take tens of gigabytes."""

    def __init__(
        self, reference: Reference, precision: str | None, settings: Settings, backend: Backend
    ) -> None:
        self.reference, self._precision, self._settings = reference, precision, settings
        self._on_gpu = not backend.target.emulated
        self.notes: list[Note] = []
        self._held: tuple[object, Draw | None] = None, None
        reference.build()
        inputs = reference.draw(settings.seed)
        own = self._study(inputs)
        self._truth = Truth(reference, inputs, own, self.peak_bytes)
        own = [torch.empty_like(x, device="meta") for x in own]
        self.give_back()
        self.arena = Arena.made(inputs.tensors, own, backend)
        del inputs
        self._test_itself(self.draw(settings.seed))

    def _study(self, inputs: Inputs) -> list[Any]:
        """Runs the reference to see what it does, and gives its outputs."""
        reference, scratch = self.reference, inputs.changed(torch.clone)
        before, self.evaluates = self._generators(), False
        self.operators = models.operators(lambda: reference.run(scratch))
        reference.updated = [
            i for i, x in enumerate(inputs.tensors) if not _equal(x, scratch.tensors[i])
        ]
        scratch = inputs
        if before != self._generators() and isinstance(reference.model, torch.nn.Module):
            reference.model.eval()
            before, self.evaluates = self._generators(), True
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        own = reference.run(inputs)
        if not own:
            raise UsageError(f"the reference {reference.name} gives no tensor, and changes none")
        self.peak_bytes = sum(x.nbytes for x in (*inputs.tensors, *own))
        if self._on_gpu:
            self.peak_bytes += torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        reference.is_random = before != self._generators()
        if reference.is_random:
            self._warn("the reference is random, so only each output's distribution is checked")
        elif self.evaluates:
            self._notice("the reference is random in training, so all models run in eval mode")
        return own

    def _generators(self) -> list[bytes]:
        states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if self._on_gpu else [])]
        return [state.numpy().tobytes() for state in states]

    def _test_itself(self, draw: Draw) -> None:
        truth, tensors = self._truth, draw.inputs.tensors
        if truth.refusal:
            self._notice(f"the truth is not float64, but the widest that runs: {truth.refusal}")
        if truth.device != self.reference.device:
            self._notice("the truth is computed on the host, for want of GPU memory")
        for expected, slot in zip(draw.expected, self.arena.outputs, strict=True):
            if expected.is_exact and expected.unsettled:
                count = f"{expected.unsettled:,} of {expected.count:,} elements of {expected.name}"
                self._notice(f"{count} are not judged: they are ties, which a rounding decides")
            stand_ins = {f"input {i}": x for i, x in enumerate(tensors) if x.shape == slot.shape}
            for what, values in {"zeros": slot.zero_(), **stand_ins}.items():
                if slot.numel() and not expected.judge(self._ordered(values)).fault:
                    self._warn(f"the check proves nothing of {expected.name}: {what} would pass")
                    break
        if all(map(_equal, tensors, self.inputs(self._settings.seed + 1).tensors)):
            self._warn("get_inputs gives the same data each time, so a stored answer would pass")

    def inputs(self, seed: int, edge: Edge | None = None) -> Inputs:
        inputs = self.reference.draw(seed, edge)
        forms = ([(x.dtype, x.shape) for x in each] for each in (inputs.tensors, self.arena.inputs))
        if next(forms) != next(forms):
            raise UsageError("get_inputs must give the same types and shapes each time")
        return inputs

    def draw(self, seed: int) -> Draw:
        if self._held[0] != seed:
            self.forget()
            self._held = seed, self.solved(self.inputs(seed))
        assert self._held[1]
        return self._held[1]

    def latest_draw(self) -> Draw:
        seed = self._held[0]
        return self.draw(seed if isinstance(seed, int) else self._settings.seed)

    def solved(self, inputs: Inputs, *, at_edge: bool = False) -> Draw:
        expected = self._truth.of(inputs, self._precision, at_edge=at_edge)
        self.give_back()
        return Draw(inputs, expected, at_edge)

    def edge_draw(self, edge: Edge) -> Draw | None:
        """None where the reference itself refuses such data, or is not finite on it."""
        if self._held[0] != edge:
            self.forget()
            self._held = edge, None
            with suppress(UsageError):
                draw = self.solved(self.inputs(self._settings.seed, edge), at_edge=True)
                self._held = edge, draw if all(each.is_finite for each in draw.expected) else None
        return self._held[1]

    def forget(self) -> None:
        if self._held[0] is not None:
            self._held = None, None
            self.give_back()

    def give_back(self) -> None:
        """The memory that PyTorch keeps in reserve, which the candidates need."""
        if self._on_gpu:
            torch.cuda.empty_cache()

    def present(self, inputs: Inputs) -> None:
        for slot, values in zip(self.arena.inputs, inputs.tensors, strict=True):
            slot.copy_(values)
        for slot in self.arena.outputs:  # or the candidate before would have left its answer
            slot.zero_()
        if self._on_gpu:
            torch.cuda.synchronize()

    def changed(self, inputs: Inputs) -> list[str]:
        pairs = enumerate(zip(self.arena.inputs, inputs.tensors, strict=True))
        kept = ((i, pair) for i, pair in pairs if i not in self.reference.updated)
        return [f"it changed input {i}" for i, pair in kept if not _equal(*pair)]

    def passes(self, draw: Draw) -> bool:
        pairs = zip(draw.expected, self.arena.outputs, strict=True)
        return not any(each.judge(self._ordered(x)).fault for each, x in pairs)

    def verdict(self, draw: Draw, outputs: Sequence[Any], faults: Sequence[str] = ()) -> Verdict:
        outputs = [*map(self._ordered, outputs)]
        findings = [each.judge(x) for each, x in zip(draw.expected, outputs, strict=True)]
        wrong = [finding.fault for finding in findings if finding.fault]
        worst = max(finding.ratio for finding in findings)
        is_widespread = any(each.fault and not each.is_isolated for each in findings)
        if is_widespread and math.isfinite(worst) and not draw.is_edge:
            wrong += self._explanation(draw, outputs)
        errors = (
            x.rms / each.size for x, each in zip(findings, draw.expected, strict=True) if each.size
        )
        frobenius = float(f"{max(errors, default=0):.4g}")
        shown = frobenius if self._settings.norm_check and math.isfinite(frobenius) else None
        return Verdict(worst if math.isfinite(worst) else None, [*wrong, *faults], frobenius=shown)

    def _explanation(self, draw: Draw, outputs: Sequence[Any]) -> list[str]:
        """The precision whose own error is nearest to theirs, of those that would pass them."""
        gaps = {}
        for precision in _LOWER:
            with suppress(UsageError, torch.OutOfMemoryError):
                lower = self._truth.of(draw.inputs, precision, at_edge=True)
                pairs = [(each, each.judge(x)) for each, x in zip(lower, outputs, strict=True)]
                ratios = [
                    found.rms / each.measured_rms for each, found in pairs if each.measured_rms
                ]
                is_lower = lower[0].roundoff > draw.expected[0].roundoff
                if is_lower and any(ratios) and not any(found.fault for _, found in pairs):
                    gaps[precision] = abs(math.log(max(ratios)))
        nearest = min(gaps, key=gaps.__getitem__, default=None)
        if nearest is None or gaps[nearest] > math.log(_AKIN):
            return []
        return [f"it is as accurate as PyTorch in {nearest}, which --precision {nearest} allows"]

    def _ordered(self, output: Any) -> Any:
        return flat(output).sort().values if self.reference.is_random else output

    def _warn(self, text: str) -> None:
        self.notes.append(Note("warnings", text))

    def _notice(self, text: str) -> None:
        self.notes.append(Note("notices", text))


def _equal(one: Any, other: Any) -> bool:
    """Bit for bit, so that a NaN equals itself."""
    one, other = (torch.view_as_real(x) if x.is_complex() else x for x in (one, other))
    bits = getattr(torch, f"int{8 * one.element_size()}")
    return bool(torch.equal(one.view(bits), other.view(bits)))
