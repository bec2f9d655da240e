"""`Tuned`: winners as a function of the caller's arrays."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from ckprof.backends import open_backend
from ckprof.backends.base import Backend
from ckprof.core.errors import CkprofError, InstanceError, UsageError
from ckprof.core.op import Op
from ckprof.core.plan import Call, scratch_bytes
from ckprof.core.problem import Problem
from ckprof.core.settings import Settings
from ckprof.core.tensor import Tensor
from ckprof.deploy.dispatch import Dispatch
from ckprof.deploy.frameworks import HOST, Layout, framework_of

_ALIGNMENT = 16  # bytes; no kernel's access is wider
_KEPT_CALLS, _KEPT_PLACES = 4096, 256
_WORKSPACE = "the workspace"  # which holds all the scratch tensors


class _Call(NamedTuple):
    """What is settled by the arrays' layouts. Allocated arrays follow the given ones."""

    allocators: Sequence[Callable[[], Any]]  # of missing outputs and the workspace
    places: Callable[..., Mapping[str, int]]  # checks their addresses, and names them
    run: Call
    outputs: Callable[[Sequence[Any]], Any]


class Tuned:
    """Call it with the inputs, in order or by name. Outputs may follow, or else are allocated.

    It runs on the caller's current stream, and gives the output, or a tuple of several.
    """

    def __init__(self, op: Op[Any], dispatch: Dispatch, settings: Settings) -> None:
        self._op, self._dispatch, self._settings = op, dispatch, settings
        self._device = HOST if settings.backend == "emulator" else settings.device
        tensors = sorted(dispatch.winners[0].problem.tensors(), key=lambda t: not t.is_read)
        self._names = tuple(tensor.name for tensor in tensors)
        self._inputs = {tensor.name for tensor in tensors if tensor.is_read}
        self._calls: dict[Hashable, _Call] = {}

    @cached_property
    def _backend(self) -> Backend:
        """Not before the first call: a process that has started the driver cannot fork."""
        return open_backend(self._settings)

    @property
    def winners(self) -> dict[str, str]:
        """By the label of each measured problem, its instance's name."""
        return {winner.problem.label: winner.instance.name for winner in self._dispatch.winners}

    def __deepcopy__(self, _: object) -> "Tuned":
        """For a module that holds one: it has no state to copy."""
        return self

    def __repr__(self) -> str:
        return f"<{self._op.name}({', '.join(self._names)}): {self.winners}>"

    def __call__(self, *ordered: Any, **named: Any) -> Any:
        arrays = [*ordered, *named.values()]
        try:
            framework = framework_of(arrays[0])
            key = framework, *named, *map(framework.key, arrays)
        except (AttributeError, IndexError, TypeError, RuntimeError):
            key = ()  # `_admit` says what is wrong
        allocators, places, run, outputs = self._calls.get(key) or self._admit(key, ordered, named)
        for allocate in allocators:
            arrays.append(allocate())
        addresses, stream = places(*map(framework.address, arrays)), framework.stream(self._device)
        try:
            run(addresses, stream)
        except InstanceError as error:
            raise CkprofError(f"{self._op.name}: {error}") from None
        return outputs(arrays)

    def _admit(self, key: Hashable, ordered: Sequence[Any], named: Mapping[str, Any]) -> _Call:
        arrays = dict(zip(self._names, ordered, strict=False), **named)
        takes = ", ".join(self._names)
        if len(arrays) != len(ordered) + len(named) or not arrays:
            raise UsageError(f"{self._op.name} takes each of {takes} once")
        if not self._inputs <= arrays.keys() <= set(self._names):
            raise UsageError(f"{self._op.name} takes {takes}, not {', '.join(arrays)}")
        framework, *others = set(map(framework_of, arrays.values()))
        if others:
            raise UsageError("the arrays must all be of one library")
        layouts = {name: framework.layout(array) for name, array in arrays.items()}
        problem = self._problem_for(layouts)
        tensors = problem.tensors()
        for tensor in tensors:
            if tensor.name in layouts:
                _check_layout(tensor, layouts[tensor.name], self._device)
        plan, binaries = self._dispatch.choose(problem)
        try:
            executable = self._backend.bind(plan, tensors, binaries.__getitem__)
        except InstanceError as error:
            raise CkprofError(f"{self._op.name} cannot be loaded: {error}") from None
        offsets, workspace_bytes = plan.workspace
        missing = [tensor for tensor in tensors if tensor.name not in arrays]
        if workspace_bytes:
            missing.append(scratch_bytes(_WORKSPACE, workspace_bytes))
        by_name = {tensor.name: tensor for tensor in tensors}
        in_order = [*map(by_name.__getitem__, arrays), *missing]
        call = _Call(
            [framework.allocator(tensor, self._device) for tensor in missing],
            lru_cache(_KEPT_PLACES)(_place_check(in_order, len(arrays), offsets)),
            executable.whole,
            itemgetter(*(in_order.index(tensor) for tensor in tensors if tensor.is_written)),
        )
        if len(self._calls) >= _KEPT_CALLS:
            self._calls.clear()
        self._calls[key] = call
        return call

    def _problem_for(self, layouts: Mapping[str, Layout]) -> Problem:
        size = self._dispatch.size
        if size and size.axis < len(shape := layouts[size.tensor].shape):
            return self._dispatch.at(shape[size.axis])
        return self._dispatch.winners[0].problem


def _check_layout(tensor: Tensor, layout: Layout, device: int) -> None:
    def place(number: int) -> str:
        return "the host" if number == HOST else f"GPU {number}"

    name, (dtype, shape, strides) = tensor.name, tensor.view
    if layout.device != device:
        raise UsageError(
            f"{name} is on the wrong device: {place(layout.device)}, not {place(device)}"
        )
    if layout.dtype != dtype.numpy_name:
        raise UsageError(f"{name} has the type {layout.dtype}, not {dtype.numpy_name}")
    if layout.shape != shape:
        raise UsageError(f"{name} has the shape {layout.shape}, not {shape}")
    axes = zip(layout.shape, layout.strides, strides, strict=True)
    if tensor.count and any(extent > 1 and given != wanted for extent, given, wanted in axes):
        shown = ", ".join(f"{stride:g}" for stride in layout.strides)
        raise UsageError(f"{name} has the strides ({shown}), not {strides}, in elements")


def _place_check(
    tensors: Sequence[Tensor], given: int, scratch: Mapping[str, int]
) -> Callable[..., Mapping[str, int]]:
    names = [tensor.name for tensor in tensors]
    skews = [(t.name, t.offset * t.dtype.size % _ALIGNMENT) for t in tensors if t.count]
    pairs = [
        (one.name, one.span_bytes, other.name, other.span_bytes)
        for one, other in itertools.permutations(tensors[:given], 2)
        if one.is_written and one.count and other.count
    ]

    def check(*addresses: int) -> Mapping[str, int]:
        at = dict(zip(names, addresses, strict=True))
        for name, skew in skews:
            if at[name] % _ALIGNMENT != skew:
                raise UsageError(
                    f"{name} has the wrong alignment: it starts {at[name] % _ALIGNMENT} bytes "
                    f"past a multiple of {_ALIGNMENT}, not {skew}"
                )
        for one, span, other, other_span in pairs:
            if -other_span < at[other] - at[one] < span:
                raise UsageError(f"{one} overlaps {other}")
        return at | {name: at[_WORKSPACE] + offset for name, offset in scratch.items()}

    return check
