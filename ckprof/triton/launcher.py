"""Launches a tuned kernel with the configuration that was chosen for each call's key."""

import inspect
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, cast

import triton

from ckprof.compilers.triton.internals import compiler
from ckprof.compilers.triton.internals.function import TensorWrapper, extents_of, with_tensors
from ckprof.compilers.triton.internals.interpreter import interpret
from ckprof.core.errors import CkprofError, InstanceError
from ckprof.core.record import Record
from ckprof.core.settings import Settings
from ckprof.triton.call import Check
from ckprof.triton.choice import Choice, Chooser
from ckprof.triton.copies import tensors_in, unwrapped
from ckprof.triton.request import Request

_Launch = tuple[Choice, dict[str, Any], Callable[..., Any]]  # with its options, and what to call


class Launcher:
    def __init__(self, kernel: Any, chooser: Chooser) -> None:
        """`kernel` has the attributes of Triton's Autotuner."""
        self._kernel, self._chooser, self._turn = kernel, chooser, threading.RLock()
        self._launches: dict[tuple[Any, ...], _Launch] = {}
        self._names, parameters = kernel.arg_names, inspect.signature(kernel.base_fn).parameters
        self._key_defaults = [(k, parameters[k].default) for k in kernel.keys if k in parameters]

    def run(self, ordered: Sequence[Any], named: dict[str, Any]) -> Any:
        """Breaks the graph under torch.compile, which must not trace the tuning."""
        if "torch._dynamo" in sys.modules:
            return _untraced()(self, ordered, named)
        return self._run(ordered, named)

    def _run(self, ordered: Sequence[Any], named: dict[str, Any]) -> Any:
        given = dict(zip(self._names, ordered, strict=False), **named)
        key = self._key(given)
        choice, options, launch = self._launches.get(key) or self._choose(key, ordered, named)
        self._kernel.best_config = config = choice.config
        if config.pre_hook:
            config.pre_hook(given | options)
        return launch(*ordered, **named, **options)

    def choice(self, ordered: Sequence[Any], named: dict[str, Any]) -> Choice:
        key = self._key(dict(zip(self._names, ordered, strict=False), **named))
        return self._choose(key, ordered, named)[0]

    def _key(self, given: Mapping[str, Any]) -> tuple[Any, ...]:
        values = [given.get(name, default) for name, default in self._key_defaults]
        typed: list[Any] = [x for x in map(given.get, self._names) if hasattr(x, "dtype")]
        return *values, *[x.dtype for x in typed], bool(typed) and _is_on_host(typed[0])

    def _choose(
        self, key: tuple[Any, ...], ordered: Sequence[Any], named: dict[str, Any]
    ) -> _Launch:
        with self._turn:
            if key in self._launches:
                return self._launches[key]
            kernel, is_interpreted = self._kernel, triton.knobs.runtime.interpret
            kernel.nargs = dict(zip(self._names, ordered, strict=False))
            given = kernel.nargs | named
            on_host = is_interpreted or all(map(_is_on_host, tensors_in(given) or [None]))
            launch = self._interpret if on_host and not is_interpreted else kernel.fn.run
            has_several = len(kernel.configs) > 1
            configs = kernel.prune_configs(named) if has_several else kernel.configs
            compiler.find_writable_cache()
            values = {name: given.get(name, default) for name, default in self._key_defaults}
            request = Request(kernel, configs, ordered, named, values, on_host=on_host)
            if has_several and not (request.is_capturing or request.is_warmup):
                self._reset(given)
            choice = self._chooser.choose(request)
            found = choice, choice.config.all_kwargs(), launch
            if choice.is_settled:
                if kernel.user_defined_pre_hook and has_several:  # as Triton ends a tuning
                    kernel.pre_hook(given | found[1], reset_only=True)
                kernel.cache[key], self._launches[key] = choice.config, found
            return found

    def _reset(self, given: Mapping[str, Any]) -> None:
        """Triton zeroes these in the call that tunes alone, and so loses what they hold."""
        kernel = self._kernel
        for name in () if kernel.user_defined_pre_hook else kernel.reset_to_zero:
            for tensor in tensors_in(given.get(name)):
                if self._chooser.tritons_timer:  # its author wrote it for Triton
                    tensor.zero_()
                elif tensor.ne(0).any():
                    raise CkprofError(
                        f"{kernel.base_fn.__name__}: {name} is in `reset_to_zero`, but holds other "
                        "values; pass zeros, or drop `reset_to_zero`, which ckprof does not need"
                    )

    def _interpret(self, *ordered: Any, grid: Any, warmup: bool, **named: Any) -> None:
        given, function = (
            dict(zip(self._names, ordered, strict=False), **named),
            self._chooser.function,
        )
        keywords = function.completed(with_tensors(given, unwrapped))
        try:
            if not warmup:
                interpret(function, keywords, extents_of(grid, keywords))
        except InstanceError as error:
            raise CkprofError(f"{function.name}: {error}") from None


def settings_for(*, strict: bool, timeout: float) -> Settings:
    return Settings.of(timeout=timeout, strict=strict, edge_draws=False, baselines=False)


def taken_over(
    kernel: Any,
    tritons_timer: Callable[..., Any],
    *,
    results: Sequence[Record] | None,
    strict: bool,
    timeout: float,
) -> Launcher:
    """Returns a launcher for one of Triton's own Autotuners."""
    check, settings = Check(None, (), None, (), {}), settings_for(strict=strict, timeout=timeout)
    return Launcher(kernel, Chooser(kernel, check, settings, results, tritons_timer))


@cache
def _untraced() -> Callable[..., Any]:
    import torch

    return cast(Callable[..., Any], torch.compiler.disable(Launcher._run))


def _is_on_host(value: Any) -> bool:
    return getattr(value.base if type(value) is TensorWrapper else value, "is_cpu", False)
