"""Defines a decorator like Triton's that compiles in parallel and checks every configuration."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ckprof.compilers.triton.internals import compiler
from ckprof.core.errors import UsageError, suggest
from ckprof.core.record import Record
from ckprof.core.settings import Settings
from ckprof.store.program import as_records
from ckprof.triton.call import Check
from ckprof.triton.choice import Chooser
from ckprof.triton.launcher import Launcher, settings_for
from ckprof.tunable.arguments import check_tolerance


def autotune(
    configs: Sequence[Any],
    key: Sequence[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., Any] | None = None,
    post_hook: Callable[..., Any] | None = None,
    warmup: object = None,
    rep: object = None,
    use_cuda_graph: object = False,
    do_bench: object = None,
    cache_results: object = False,
    *,
    reference: Callable[..., Any] | None = None,
    outputs: str | Iterable[str] = (),
    tolerance: float | None = None,
    keep: str | Iterable[str] = (),
    partial_sums: Mapping[str, int] | None = None,
    strict: bool = False,
    timeout: float = 60.0,
    results: Any = None,
) -> Callable[[Any], "Autotuner"]:
    """Works as `triton.autotune` does, but times in its own way and always caches its winners.

    `reference` asks for arguments by name, and gives the `outputs`. Without one, configurations
    are compared with each other, by their totals where an output holds `partial_sums` along an
    axis. Constant inputs are also tried with random data, except those to `keep`. `strict` raises
    where nothing could be checked. With `results`, a file of records or the records themselves,
    nothing is timed.
    """
    check_tolerance(tolerance)
    outputs, keep = ((x,) if isinstance(x, str) else tuple(x) for x in (outputs, keep))
    axes = partial_sums or {}
    if not isinstance(axes, Mapping) or not all(isinstance(axis, int) for axis in axes.values()):
        raise UsageError('`partial_sums` takes an axis for each output, as in {"dw": 0}')
    check = Check(reference, outputs, tolerance, keep, dict(axes))
    settings = settings_for(strict=strict, timeout=timeout)
    stored = None if results is None else as_records(results)
    as_tritons = configs, key, reset_to_zero, restore_value, pre_hook, post_hook, prune_configs_by
    return lambda function: Autotuner(function, check, settings, stored, as_tritons)


class Autotuner(compiler.KernelInterface):  # type: ignore[misc]
    """`records` has a record for each key that it has tuned, or found in the cache or in `results`.

    It has the attributes of Triton's Autotuner, but is no subclass of it: torch.compile would take
    the list of configurations from one, and choose among them unchecked.
    """

    prune_configs, warmup = compiler.Autotuner.prune_configs, compiler.Autotuner.warmup

    def __init__(
        self,
        fn: Any,
        check: Check,
        settings: Settings,
        results: Sequence[Record] | None,
        more: Sequence[Any],
    ) -> None:
        if not hasattr(fn, "arg_names"):
            raise UsageError("put @ckprof.triton.autotune above @triton.jit")
        compiler.Autotuner.__init__(self, fn, fn.arg_names, *more)
        for keyword in "outputs", "keep", "partial_sums":
            if name := next((x for x in getattr(check, keyword) if x not in self.arg_names), None):
                raise UsageError(f"`{keyword}` has {name!r}; {suggest(name, self.arg_names)}")
        chooser = Chooser(self, check, settings, results)
        self.records, self._launcher = chooser.records, Launcher(self, chooser)

    def run(self, *ordered: Any, **named: Any) -> Any:
        return self._launcher.run(ordered, named)
