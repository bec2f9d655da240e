"""Sends the kernels of `triton.autotune` through ckprof, wherever they were defined."""

import math
import weakref
from typing import Any

import triton

# Triton's own way to time a configuration, and the options of the last `install`.
_installed: dict[str, Any] = {}
_launchers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def install(*, results: Any = None, strict: bool = False, timeout: float = 60.0) -> None:
    """Makes ckprof check and tune every kernel of `triton.autotune`, even one that exists already.

    One that ckprof cannot judge is tuned by Triton, unless `strict` makes that an error. With
    `results`, which is a file of records or the records themselves, nothing is timed.
    """
    if results is not None:
        from ckprof.store.program import as_records

        results = as_records(results)
    base = triton.runtime.Autotuner
    _installed.setdefault("bench", base._bench)
    _installed["options"] = {"results": results, "strict": strict, "timeout": timeout}
    _launchers.clear()
    base.run, base._bench = _run, _rank


def _launcher_of(kernel: Any) -> Any:
    if (launcher := _launchers.get(kernel)) is None:
        from ckprof.triton.launcher import taken_over

        made = taken_over(weakref.proxy(kernel), _installed["bench"], **_installed["options"])
        launcher = _launchers.setdefault(kernel, made)
    return launcher


def _run(kernel: Any, /, *ordered: Any, **named: Any) -> Any:
    return _launcher_of(kernel).run(ordered, named)


def _rank(kernel: Any, /, *ordered: Any, config: Any, **named: Any) -> list[float]:
    """Answers a subclass with a `run` of its own, which asks for each configuration's time."""
    choice = _launcher_of(kernel).choice(ordered, named)
    return [0.0 if config == choice.config else math.inf if config in choice.dropped else 1.0] * 3
