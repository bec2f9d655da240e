"""Chooses a key's configuration: from stored records, from the cache, or by checking and timing."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import triton

from ckprof.compilers.cache import digest
from ckprof.compilers.triton.internals import compiler
from ckprof.compilers.triton.internals.function import Function
from ckprof.core.errors import CkprofError, MachineError
from ckprof.core.record import Record, Result
from ckprof.core.settings import Settings
from ckprof.disk import are_unchanged, require_temporary_space
from ckprof.store import program
from ckprof.store.code import code_digest
from ckprof.store.fingerprint import checker_digest
from ckprof.store.remembered import remember, remembered
from ckprof.triton import tuning
from ckprof.triton.call import Check
from ckprof.triton.copies import Uncopyable
from ckprof.triton.request import Request
from ckprof.verify.self_test import is_blind

_MOST_BLIND_CALLS = 8  # on different data. After these, zeros are taken to be its usual result.
_CALLERS_FRAME = 9


class Choice(NamedTuple):
    config: Any
    is_settled: bool = True  # it serves later calls too
    dropped: Sequence[Any] = ()


class _Refused(CkprofError):
    """The call must not go on, even with a kernel that Triton could have tuned."""


class Chooser:
    def __init__(
        self,
        kernel: Any,
        check: Check,
        settings: Settings,
        results: Sequence[Record] | None,
        tritons_timer: Callable[..., Any] | None = None,
    ) -> None:
        """A kernel that `install` took over has `tritons_timer`, to fall back on."""
        self._kernel, self._check, self._settings = kernel, check, settings
        self._results, self.tritons_timer = results, tritons_timer
        self.records: list[Record] = []
        # By key: the arguments that the kernel reads, and each digest of them that proved nothing.
        self._blind: dict[str, tuple[Sequence[str], dict[str, Any]]] = {}

    @cached_property
    def function(self) -> Function:
        """Waits for the first call, as the kernel may use functions that are defined later."""
        return Function.of(self._kernel.fn)

    def choose(self, request: Request) -> Choice:
        import torch

        stored, source = self._stored(request), None
        gives_up = (
            Exception if self.tritons_timer else (Uncopyable, torch.OutOfMemoryError, MachineError)
        )
        try:
            source = self._fingerprint(request)
            if found := _current(stored or (), source):
                return self._from_stored(request, *found)
            return self._judged(request, stored, source)
        except _Refused:
            raise
        except gives_up as error:
            why = str(error).removeprefix(f"{request.title}: ") or type(error).__name__
        require_temporary_space()
        return self._unjudged(request, stored, source, why)

    def _stored(self, request: Request) -> list[Record] | None:
        """Returns the kernel's stored records, or None if it is to be tuned."""
        if (records := program.shipped() if self._results is None else self._results) is None:
            return None
        namesakes = [each for each in records if each.op == request.name and not each.built_in]
        return [each for each in namesakes if each.origin == request.origin] or namesakes

    def _fingerprint(self, request: Request) -> str:
        kernel, function = self._kernel, self.function
        hooks = [config.pre_hook for config in request.configs.values()]
        hooks.append(kernel.user_defined_pre_hook and kernel.pre_hook)
        grid = getattr(request.grid, "__code__", None)
        code = function.heuristics, grid, hooks, kernel.reset_to_zero, vars(self._check)
        parts = [request.device, str(request.key), *request.configs, *map(code_digest, code)]
        parts += compiler.version(), compiler.environment(), function.digest
        return digest([*parts, checker_digest(tuning.HARNESS)])[:16]

    def _from_stored(self, request: Request, record: Record, result: Result) -> Choice:
        self.records.append(record)
        if record.verified == "none":
            why = "".join(record.notices[:1])
            self._complain(request, f"it runs unchecked, with its stored choice, as {why}")
            program.note(request.name, "left alone", why=why)
        else:
            program.note(request.name, "stored")
        return _choice(request, result.name, record)

    def _judged(self, request: Request, stored: Sequence[Record] | None, source: str) -> Choice:
        keys = [("triton winner", source), *([] if stored is None else [("triton check", source)])]
        record = next((x for x in map(remembered, keys) if x and are_unchanged(x.files)), None)
        nearest = [
            x for x in program.nearest_winners(request.key, stored or ()) if x in request.configs
        ]
        if request.is_warmup and not record:
            return Choice(request.configs[request.first_that_fits(nearest)], is_settled=False)
        if stored is not None and not nearest and self._is_strict:
            raise _Refused(f"{request.title}: the results hold no record of it")
        read, earlier = self._blind.get(request.title, ((), {}))
        if not record:
            if request.is_capturing:
                raise _Refused(
                    f"{request.title}: it cannot be checked inside a graph capture; "
                    "warm it up first, by one call with the same key before the capture"
                )
            if earlier and (config := earlier.get(request.digest_of_data(read))):
                return Choice(config, is_settled=False)
            if (call := request.captured(self.function)).is_empty:
                return Choice(request.configs[request.first_that_fits()], is_settled=False)
            is_timed = stored is None and len(request.configs) > 1
            settings = replace(request.placed(self._settings), time=is_timed)
            with ThreadPoolExecutor(1) as meanwhile:
                if not request.on_host:
                    meanwhile.submit(compiler.start_driver)
                record = tuning.tune(request.name, call, request.key, self._check, settings)
            record = replace(
                record, instances=tuple(replace(x, source=source) for x in record.instances)
            )
            read = call.read_arguments
            if any(result.is_ok for result in record.instances) and not record.busy:
                remember(keys[-1], record)
        self.records.append(record)
        self._warn_of_dropped(request, record)
        if any(result.is_ok for result in record.instances):
            return self._among_passed(request, record, None if stored is None else nearest)
        return self._among_blind(request, record, source, read)

    def _among_passed(
        self, request: Request, record: Record, nearest: Sequence[str] | None
    ) -> Choice:
        passed = [result.name for result in record.instances if result.is_ok]
        if nearest is None:
            name = record.best.name if record.best else passed[0]
            program.note(request.name, "tuned", record)
        else:
            name = next(each for each in (*nearest, *passed) if each in passed)
            why = "" if nearest else "the results hold no record of it, so it is not tuned"
            if why:
                self._complain(request, why)
            first = sorted(record.instances, key=lambda result: result.name != name)
            program.note(request.name, "checked", replace(record, instances=tuple(first)), why)
        if triton.knobs.autotuning.print:
            warnings.warn(f"{request.title}: chose {name}", stacklevel=_CALLERS_FRAME)
        return _choice(request, name, record)

    def _among_blind(
        self, request: Request, record: Record, source: str, read: Sequence[str]
    ) -> Choice:
        """They are right on this call's data, which proves nothing of later calls."""
        name = next(result.name for result in record.untested if is_blind(result))
        if not read or (len(request.configs) == 1 and not self._check.reference):
            why = "its result is such as zeros, and no other data could tell more"
            program.note(request.name, "left alone", record, why)
            return _choice(request, name, record)
        earlier = self._blind.setdefault(request.title, (read, {}))[1]
        earlier[request.digest_of_data(read)] = request.configs[name]
        if len(earlier) < _MOST_BLIND_CALLS:
            why = "a call gave only results such as zeros, so the next is checked again"
            program.note(request.name, "checked", why=why)
            return _choice(request, name, record)._replace(is_settled=False)
        why = f"{len(earlier)} different calls gave only results such as zeros"
        self._complain(request, why)
        program.note(request.name, "left alone", request.unverified(name, None, source, why), why)
        return _choice(request, name, record)

    def _unjudged(
        self, request: Request, stored: Sequence[Record] | None, source: str | None, why: str
    ) -> Choice:
        kernel, timer, time_ms = self._kernel, self.tritons_timer, None
        can_time = not (request.on_host or request.is_warmup) and len(request.configs) > 1
        if timer and stored is None and can_time:
            self._complain(request, f"it is tuned by Triton, and runs unchecked, as {why}")
            times = {
                name: timer(kernel, *request.ordered, config=config, **request.named)[0]
                for name, config in request.configs.items()
            }
            time_ms = times[name := min(times, key=times.__getitem__)]
            given = {**kernel.nargs, **request.named, **request.configs[name].all_kwargs()}
            kernel.pre_hook(given, reset_only=True)
        else:
            self._complain(request, f"it runs unchecked and untuned, as {why}")
            name = request.first_that_fits(program.nearest_winners(request.key, stored or ()))
        program.note(
            request.name, "left alone", request.unverified(name, time_ms, source, why), why
        )
        return Choice(request.configs[name], is_settled=not request.is_warmup)

    def _warn_of_dropped(self, request: Request, record: Record) -> None:
        if not any(result.is_ok or is_blind(result) for result in record.instances):
            first = (record.faulty or record.untested or record.instances)[0]
            cause = f"{first.name}: {first.status}: {first.reason}"
            raise CkprofError(f"{request.title}: no configuration passes; {cause}")
        if lines := [f"{r.name}: {r.status}: {r.reason}" for r in record.faulty]:
            warnings.warn(
                f"{request.title}: dropped " + "\n".join(lines), stacklevel=_CALLERS_FRAME
            )

    @property
    def _is_strict(self) -> bool:
        return self._settings.strict or program.is_strict()

    def _complain(self, request: Request, complaint: str) -> None:
        if self._is_strict:
            raise _Refused(f"{request.title}: {complaint}")
        warnings.warn(f"{request.title}: {complaint}", stacklevel=_CALLERS_FRAME)


def _current(stored: Sequence[Record], source: str) -> tuple[Record, Result] | None:
    """Returns the stored winner of this very kernel, key and GPU. The last timed record counts."""
    same = [each for each in stored if any(result.source == source for result in each.instances)]
    same.reverse()
    for record in sorted(same, key=lambda each: (each.verified == "none", not each.best)):
        failed = {result.name for each in same for result in each.faulty}
        usable = [x for x in record.instances if (x.is_ok or is_blind(x)) and x.name not in failed]
        if usable and are_unchanged(record.files):
            return record, min(usable, key=lambda result: result.time_us or 0)
    return None


def _choice(request: Request, name: str, record: Record) -> Choice:
    return Choice(request.configs[name], True, [request.configs[x.name] for x in record.faulty])
