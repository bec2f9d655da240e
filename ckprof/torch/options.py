"""Reads the `options` of torch.compile for this backend."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from ckprof.api import as_flag
from ckprof.core.errors import UsageError, suggest
from ckprof.core.record import Record
from ckprof.core.settings import Settings
from ckprof.core.values import Switch, token_counts
from ckprof.store import program

_OWN = ("tokens", "inductor", "results", "fast_math", "captured")


@dataclass(frozen=True)
class Options:
    settings: Settings
    tokens: tuple[int, ...]  # none where the graph decides
    results: tuple[Record, ...] | None
    is_shipped: bool  # the results are those of CKPROF_RESULTS
    fast_math: bool | None
    inductor: Mapping[str, Any]
    captured: bool  # the caller puts the compiled function into a CUDA graph

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        given = {name: value for name, value in options.items() if value is not None}
        known = [*_OWN, *Settings.options()]
        if unknown := [name for name in given if name not in known]:
            hint = "Inductor's go under 'inductor'"
            raise UsageError(
                f"there is no option {unknown[0]!r}; {suggest(unknown[0], known)}; {hint}"
            )
        tokens, inductor, results, fast_math, captured = (given.pop(name, None) for name in _OWN)
        if not isinstance(inductor or {}, Mapping):
            raise UsageError("`inductor` takes a dict of Inductor's options")
        flags = {name: as_flag(value) for name, value in given.items()}
        settings = Settings.of(**flags)
        if not settings.verify or not settings.time:
            raise UsageError("the backend has to verify and time; leave out verify, time and debug")
        if settings.backend != "emulator":
            settings = Settings.of(**{**flags, "baseline": "torch"})
        elif not settings.filters_instances:  # with no time to go by, any instance will do
            settings = Settings.of(**{"sample": 1, **flags})
        records = program.shipped() if results is None else program.as_records(results)
        return cls(
            replace(settings, strict=settings.strict or program.is_strict()),
            () if tokens is None else token_counts(tokens, "tokens"),
            None if records is None else tuple(records),
            results is None and records is not None,
            None if fast_math is None else Switch().parse(str(fast_math)),
            inductor or {},
            Switch().parse(str(captured or False)),
        )
