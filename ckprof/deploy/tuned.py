"""`Tuned`: winners as a function of the caller's arrays."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from ckprof.backends.base import Backend, Launcher
from ckprof.core.dtypes import DType
from ckprof.core.errors import CkprofError, InstanceError, UsageError
from ckprof.core.op import Op, Problem
from ckprof.core.plan import WORKSPACE, Plan
from ckprof.core.record import Record
from ckprof.core.tensor import Role, Tensor
from ckprof.deploy.frameworks import HOST, Layout, framework_of, strides_of
from ckprof.deploy.winners import Winner, plan_of, ranking

_ALIGNMENT = 16  # bytes; no kernel's access is wider
_KEPT_CALLS, _KEPT_PLACES = 4096, 256
_FAR = 1 << 20  # a size that only a general instance supports


class _Call(NamedTuple):
    """What is settled by the arrays' layouts. Allocated arrays follow the given ones."""

    allocators: Sequence[Callable[[], Any]]  # of missing outputs and the workspace
    places: Callable[..., Mapping[str, int]]  # checks their addresses, and names them
    launchers: Sequence[Launcher]
    outputs: Callable[[Sequence[Any]], Any]


class Tuned:
    """Call it with the inputs, in order or by name. Outputs may follow, or else are allocated.

    It runs on the caller's current stream, and gives the output, or a tuple of several.
    """

    def __init__(
        self, op: Op[Any], records: Sequence[Record], backend: Backend, index: int
    ) -> None:
        self._op, self._backend = op, backend
        self._device = HOST if backend.device.emulated else index
        self._winners = [next(ranking(op, record, backend.device)) for record in records]
        first = self._winners[0].problem
        tensors = sorted(first.tensors(), key=lambda tensor: not tensor.is_read)
        self._names = tuple(tensor.name for tensor in tensors)
        self._inputs = {tensor.name for tensor in tensors if tensor.is_read}
        self._size = _varying_size([winner.problem for winner in self._winners])
        self._reserve = list(self._general_runner_up(records))
        # Everything is loaded now, so that later edits to the sources change nothing.
        plans = [winner.plan for winner in (*self._winners, *self._reserve)]
        self._loaded = {x.kernel: backend.load(x.kernel) for plan in plans for x in plan.launches}
        self._calls: dict[Hashable, _Call] = {}

    @property
    def winners(self) -> dict[str, str]:
        """By the label of each measured problem, its instance's name."""
        return {winner.problem.label: winner.instance.name for winner in self._winners}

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
        allocators, places, launchers, outputs = self._calls.get(key) or self._admit(
            key, ordered, named
        )
        for allocate in allocators:
            arrays.append(allocate())
        addresses, stream = places(*map(framework.address, arrays)), framework.stream(self._device)
        try:
            for launcher in launchers:
                launcher(addresses, stream)
        except InstanceError as error:
            raise CkprofError(f"{self._op.name}: {error}") from None
        return outputs(arrays)

    def _admit(self, key: Hashable, ordered: Sequence[Any], named: Mapping[str, Any]) -> _Call:
        arrays, takes = (
            dict(zip(self._names, ordered, strict=False), **named),
            ", ".join(self._names),
        )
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
        plan = self._plan_for(problem)
        nbytes = {t.name: t.span_bytes for t in tensors} | {WORKSPACE: plan.workspace_bytes}
        launchers = [
            self._backend.launcher(launch, self._loaded[launch.kernel], nbytes)
            for launch in Plan((*plan.setup, *plan.steps)).launches
        ]
        if len(self._calls) >= _KEPT_CALLS:
            self._calls.clear()
        workspace = Tensor(WORKSPACE, DType.UINT8, (plan.workspace_bytes,), Role.SCRATCH)
        missing = [t for t in tensors if t.name not in arrays] + [workspace] * bool(workspace.count)
        by_name = {tensor.name: tensor for tensor in tensors}
        in_order = [*map(by_name.__getitem__, arrays), *missing]
        call = _Call(
            [framework.allocator(tensor, self._device) for tensor in missing],
            lru_cache(_KEPT_PLACES)(_place_check(in_order, len(arrays))),
            launchers,
            itemgetter(*(in_order.index(tensor) for tensor in tensors if tensor.is_written)),
        )
        self._calls[key] = call
        return call

    def _problem_for(self, layouts: Mapping[str, Layout]) -> Problem:
        first = self._winners[0].problem
        if self._size is None:
            return first
        name, tensor, axis = self._size
        shape = layouts[tensor].shape
        return replace(first, **{name: shape[axis]}) if axis < len(shape) else first

    def _plan_for(self, problem: Problem) -> Plan:
        """The nearest winner that supports it with the very kernels that were verified."""
        name = self._size[0] if self._size else None

        def distance(winner: Winner) -> float:
            sizes = [max(getattr(p, name), 0.5) if name else 1 for p in (problem, winner.problem)]
            return abs(math.log(sizes[0] / sizes[1]))

        for winner in *sorted(self._winners, key=distance), *self._reserve:
            if winner.problem == problem:
                return winner.plan
            plan = plan_of(self._op, winner.instance, problem, self._backend.device)
            if plan and all(launch.kernel in self._loaded for launch in plan.launches):
                return plan
        raise UsageError(f"no tuned instance supports {problem.label}; tune that size too")

    def _general_runner_up(self, records: Sequence[Record]) -> Iterator[Winner]:
        """Winners of small problems may all refuse a large one."""
        if self._size is None:
            return
        name, device = self._size[0], self._backend.device
        largest = max(records, key=lambda record: record.problem[name])
        for each in ranking(self._op, largest, device):
            try:
                far = replace(each.problem, **{name: getattr(each.problem, name) + _FAR})
            except UsageError:
                return
            if plan_of(self._op, each.instance, far, device):
                yield each
                return


def _varying_size(problems: Sequence[Problem]) -> tuple[str, str, int] | None:
    """The one field in which they differ, and the input and axis that show it."""
    fields = [
        k for k, v in problems[0].values().items() if any(getattr(p, k) != v for p in problems)
    ]
    if not fields:
        return None
    shapes = [{t.name: t.shape for t in problem.tensors() if t.is_read} for problem in problems]
    sizes = [getattr(problem, fields[0]) for problem in problems]
    for tensor, shape in shapes[0].items() if len(fields) == 1 else ():
        for axis in range(len(shape)):
            if [each[tensor][axis : axis + 1] for each in shapes] == [(size,) for size in sizes]:
                return fields[0], tensor, axis
    raise UsageError(
        f"the problems differ in {' and '.join(fields)}; one kernel serves several values of "
        "a single size, which must be an axis of an input"
    )


def _check_layout(tensor: Tensor, layout: Layout, device: int) -> None:
    def place(number: int) -> str:
        return "the host" if number == HOST else f"GPU {number}"

    name, strides = tensor.name, strides_of(tensor)
    if layout.device != device:
        raise UsageError(
            f"{name} is on the wrong device: {place(layout.device)}, not {place(device)}"
        )
    if layout.dtype != tensor.dtype.numpy_name:
        raise UsageError(f"{name} has the type {layout.dtype}, not {tensor.dtype.numpy_name}")
    if layout.shape != tensor.shape:
        raise UsageError(f"{name} has the shape {layout.shape}, not {tensor.shape}")
    axes = zip(layout.shape, layout.strides, strides, strict=True)
    if tensor.count and any(extent > 1 and given != wanted for extent, given, wanted in axes):
        shown = ", ".join(f"{stride:g}" for stride in layout.strides)
        raise UsageError(f"{name} has the strides ({shown}), not {strides}, in elements")


def _place_check(tensors: Sequence[Tensor], given: int) -> Callable[..., Mapping[str, int]]:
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
        return at

    return check
