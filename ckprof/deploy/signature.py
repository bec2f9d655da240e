"""Reads the arrays that a tuned function is given, and finds the problem that they make."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ckprof.core.errors import UsageError
from ckprof.core.problem import Problem
from ckprof.core.tensor import View
from ckprof.deploy.dispatch import Size
from ckprof.deploy.frameworks import HOST, Form, Layout


class Reading(NamedTuple):
    """Holds what one call's arrays say. Under torch.compile, its numbers may be symbols."""

    layouts: Mapping[str, Layout]  # with their batch axes joined
    size: int  # the first tuned problem's, where no array shows it
    strides: Mapping[str, Any]  # by the problem's field
    batch_axes: tuple[int, ...]  # that outputs have in place of their first


class Signature:
    def __init__(self, name: str, problems: Sequence[Problem], size: Size | None) -> None:
        self._name, self.problem, self.size = name, problems[0], size
        tensors = self.problem.tensors()
        self.names = tuple(t.name for t in sorted(tensors, key=lambda t: not t.is_read))
        self.inputs = tuple(t.name for t in tensors if t.is_read)
        self.outputs = tuple(t.name for t in tensors if t.is_written)
        self.changed = tuple(t.name for t in tensors if t.is_written or t.is_updated)
        self.ranks = {t.name: len(t.view.shape) for t in tensors}
        self._tuned_size: int = self.problem.values()[size.name] if size else 0
        # Batch axes stand for the first axis of one input, and of every tensor that shares it.
        self._leader = size.tensor if size and size.axis == 0 else self.names[0]
        firsts = [{t.name: t.view.shape[:1] for t in each.tensors()} for each in problems]
        self._batched = {
            name
            for name in self.names
            if all(() != each.get(name) == each[self._leader] for each in firsts)
        }

    def by_name(
        self, ordered: Sequence[Any], named: Mapping[str, Any], bound: Mapping[str, Any]
    ) -> dict[str, Any]:
        free = [name for name in self.names if name not in bound]
        arrays = {**dict(zip(free, ordered, strict=False)), **named, **bound}
        if len(arrays) != len(ordered) + len(named) + len(bound) or not arrays:
            raise UsageError(f"{self._name} takes each of {', '.join(free)} once")
        if not set(self.inputs) <= set(arrays) <= set(self.names):
            given = ", ".join(name for name in arrays if name not in bound)
            raise UsageError(f"{self._name} takes {', '.join(free)}, not {given}")
        return arrays

    def read(self, given: Mapping[str, Layout]) -> Reading:
        layouts, batch_axes = dict(given), tuple[int, ...]()
        strides: dict[str, Any] = {}
        for name, layout in given.items():
            spare_axes = len(layout.shape) - self.ranks[name]
            if spare_axes > 0 and name in self._batched:
                layouts[name] = _joined(name, layout, spare_axes + 1)
                if name == self._leader:
                    batch_axes = layout.shape[: spare_axes + 1]
            if spare_axes >= 0:
                fields = self.problem.stride_fields(name, _outer_strides(layouts[name]))
                strides |= {field: strides.get(field) or value for field, value in fields.items()}
        size = self._tuned_size
        if self.size and self.size.tensor in layouts:
            shape = layouts[self.size.tensor].shape
            size = shape[self.size.axis] if self.size.axis < len(shape) else size
        return Reading(layouts, size, strides, batch_axes)

    def problem_at(self, size: int, strides: Mapping[str, Any]) -> Problem:
        sizes = {self.size.name: size} if self.size else {}
        return self.problem.replaced(**sizes, **strides)

    def view_of(self, name: str, view: View, batch_axes: tuple[int, ...]) -> View:
        """Returns the view of an output that is to be allocated, with the call's batch axes."""
        if not batch_axes or name not in self._batched:
            return view
        steps = (math.prod(batch_axes[i + 1 :]) for i in range(len(batch_axes)))
        strides = *(view.strides[0] * step for step in steps), *view.strides[1:]
        return View(view.dtype, (*batch_axes, *view.shape[1:]), strides)


def check_layout(form: Form, layout: Layout, device: int) -> None:
    name, (dtype, shape, strides), nbytes, _ = form
    if layout == (shape, strides, dtype.numpy_name, device):
        return
    if layout.device != device:
        raise UsageError(
            f"{name} is on the wrong device: {_place(layout.device)}, not {_place(device)}"
        )
    if layout.dtype != dtype.numpy_name:
        raise UsageError(f"{name} has the type {layout.dtype}, not {dtype.numpy_name}")
    if layout.shape != shape:
        raise UsageError(f"{name} has the shape {layout.shape}, not {shape}")
    axes = zip(layout.shape, layout.strides, strides, strict=True)
    if nbytes and any(extent > 1 and given != wanted for extent, given, wanted in axes):
        shown = ", ".join(f"{stride:g}" for stride in layout.strides)
        raise UsageError(f"{name} has the strides ({shown}), not {strides}, in elements")


def _place(device: int) -> str:
    return "the host" if device == HOST else f"GPU {device}"


def _joined(name: str, layout: Layout, count: int) -> Layout:
    """Returns the layout with its first `count` axes joined into one."""
    shape, strides = layout.shape, layout.strides
    axes = [
        (extent, stride)
        for extent, stride in zip(shape[:count], strides, strict=False)
        if extent != 1
    ]
    for (_, outer), (extent, inner) in itertools.pairwise(axes):
        if outer != extent * inner and math.prod(shape) != 0:
            raise UsageError(
                f"the batch axes of {name}, {shape[:count]}, do not step evenly through memory; "
                "make it contiguous"
            )
    stride = axes[-1][1] if axes else strides[count - 1]
    return layout._replace(
        shape=(math.prod(shape[:count]), *shape[count:]), strides=(stride, *strides[count:])
    )


def _outer_strides(layout: Layout) -> tuple[int, ...] | None:
    """Returns None for a contiguous array, and for one whose rows are not contiguous.

    An axis of one element has no stride to speak of.
    """
    shape, strides = layout.shape, layout.strides
    if len(shape) < 2 or (shape[-1] > 1 and strides[-1] != 1):
        return None
    tight = [math.prod(shape[axis + 1 :]) for axis in range(len(shape) - 1)]
    found = [strides[axis] if shape[axis] > 1 else step for axis, step in enumerate(tight)]
    return None if found == tight or 0 in shape else tuple(map(int, found))
