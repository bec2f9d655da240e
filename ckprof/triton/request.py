"""Describes the first call of a tuned kernel with some key."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from ckprof.compilers.triton.internals import compiler
from ckprof.compilers.triton.internals.function import Function, with_tensors
from ckprof.core.errors import Status
from ckprof.core.record import Record, Result
from ckprof.core.settings import Settings
from ckprof.core.space import name_of
from ckprof.core.target import DEFAULT_ARCH, Target
from ckprof.disk import origin_of
from ckprof.triton.call import CapturedCall, plain
from ckprof.triton.copies import tensors_in, unwrapped
from ckprof.version import __version__


class Request:
    def __init__(
        self,
        kernel: Any,
        configs: Sequence[Any],
        ordered: Sequence[Any],
        named: Mapping[str, Any],
        key: Mapping[str, Any],
        *,
        on_host: bool,
    ) -> None:
        import torch

        self._kernel, self.ordered, self.named, self.on_host = kernel, ordered, named, on_host
        self.arguments = with_tensors(kernel.nargs | named, unwrapped)
        self.grid, self.is_warmup = self.arguments.pop("grid"), self.arguments.pop("warmup", False)
        if conflicts := {name for x in configs for name in x.kwargs} & self.arguments.keys():
            raise ValueError(f"{', '.join(sorted(conflicts))}: both given, and in a configuration")
        self.configs = _by_name(configs)
        typed = (name for name in kernel.arg_names if hasattr(self.arguments.get(name), "dtype"))
        self.key = plain({**key, **{f"{name}_dtype": self.arguments[name].dtype for name in typed}})
        self.name = kernel.base_fn.__name__
        self.origin = origin_of(Path(kernel.base_fn.__code__.co_filename))
        self.title = f"{self.name} {name_of(self.key)}"
        self.is_capturing = not on_host and torch.cuda.is_current_stream_capturing()
        self.gpu, self.device, self.arch = 0, "emulator", DEFAULT_ARCH
        if not on_host:
            self.gpu, self.device = torch.cuda.current_device(), torch.cuda.get_device_name()
            self.arch = "sm_{}{}".format(*torch.cuda.get_device_capability())

    def placed(self, settings: Settings) -> Settings:
        return replace(settings, backend="emulator" if self.on_host else "cuda", device=self.gpu)

    def captured(self, function: Function) -> CapturedCall:
        kernel, call = self._kernel, CapturedCall(function, self.arguments)
        after = partial(kernel.post_hook, exception=None) if kernel.user_defined_post_hook else None
        for name, config in self.configs.items():
            hooks = config.pre_hook, kernel.user_defined_pre_hook and kernel.pre_hook
            call.add(
                name, config.all_kwargs(), ([*filter(None, hooks)], after), self.grid, self.arch
            )
        return call

    def first_that_fits(self, preferred: Sequence[str] = ()) -> str:
        """After the `preferred` come those that have won elsewhere, and so passed a check."""
        kernel, configs = self._kernel, self.configs
        others = sorted(configs, key=lambda name: configs[name] not in kernel.cache.values())
        ranked = [*(name for name in preferred if name in configs), *others]
        for name in ranked:
            with suppress(*compiler.OUT_OF_RESOURCES, RuntimeError):
                if compiler.loads(
                    kernel.fn, {**kernel.nargs, **self.named, **configs[name].all_kwargs()}
                ):
                    return name
        return ranked[0]

    def digest_of_data(self, read: Sequence[str]) -> str:
        """Hashes its scalars, and the tensors of those arguments."""
        import torch

        scalars = [x for x in self.arguments.values() if isinstance(x, int | float)]
        total = hashlib.sha256(repr(scalars).encode())
        for tensor in tensors_in({name: self.arguments.get(name) for name in read}):
            total.update(tensor.detach().contiguous().view(-1).view(torch.uint8).cpu().numpy())
        return total.hexdigest()

    def unverified(self, name: str, time_ms: float | None, source: str | None, why: str) -> Record:
        """Returns the record of a choice that no check stands behind."""
        from ckprof.backends.cuda.driver import describe

        # Only a result that has been checked has a time of its own.
        metrics = {"time_us": round(1e3 * time_ms, 4)} if time_ms and time_ms < math.inf else {}
        params = plain(self.configs[name].all_kwargs())
        result = Result(name=name, params=params, source=source, status=Status.OK, metrics=metrics)
        return Record(
            op=self.name,
            origin=self.origin,
            problem=self.key,
            backend="emulator" if self.on_host else "cuda",
            device=asdict(Target.emulating(self.arch) if self.on_host else describe(self.gpu)),
            settings=Settings(verify=False, time=False, baselines=False).recorded(),
            versions={"ckprof": __version__, "triton": compiler.version()},
            verified="none",
            instances=(result,),
            notices=(why,),
        )


def _by_name(configs: Sequence[Any]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for config in dict.fromkeys(configs):
        name = name_of(config.all_kwargs())
        named[f"{name} #{len(named)}" if name in named else name] = config
    return named
