"""Launches winners on the caller's arrays. What depends only on their layouts is done once."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

from ckprof.backends import open_backend
from ckprof.backends.base import Backend
from ckprof.compilers.base import Binary
from ckprof.compilers.cache import digest
from ckprof.core.dtypes import DType
from ckprof.core.errors import CkprofError, InstanceError, UsageError
from ckprof.core.plan import Call, Kernel, Plan, Step
from ckprof.core.symbols import filler
from ckprof.core.tensor import Tensor, View
from ckprof.deploy.dispatch import Dispatch, Verified
from ckprof.deploy.frameworks import HOST, Form, Framework, framework_of
from ckprof.deploy.open_plan import OpenPlan
from ckprof.deploy.signature import Reading, Signature, check_layout

ALIGNMENT = 16  # bytes; no kernel's access is wider
_KEPT_CALLS = 4096
_WORKSPACE = "the workspace"  # which holds all the scratch tensors

_callers: weakref.WeakValueDictionary[str, "Caller"] = weakref.WeakValueDictionary()
_serials: dict[str, Iterator[int]] = defaultdict(itertools.count)


class _Template(NamedTuple):
    """Holds what is the same in all calls of one open plan with the same arguments."""

    # At a size: the forms of the given, the allocated and the kept arrays, and scratch's offsets.
    forms_at: Callable[[int], tuple[Sequence[Form], Sequence[tuple[str, int]]]]
    run_at: Callable[[int], Call]
    kept: Sequence[Callable[[], Any]]  # they give what a setup has filled
    skews: Sequence[int]  # of each array's address, from a multiple of ALIGNMENT
    overwritten: Sequence[int]  # which of the given arrays
    outputs: Callable[[Sequence[Any]], Any]


@dataclass(slots=True)
class _Call:
    """Holds a call for one set of layouts. The allocated arrays follow the given ones."""

    template: _Template
    forms: Sequence[Form]
    scratch: Sequence[tuple[str, int]]
    allocators: Sequence[Callable[[], Any]]  # of missing outputs and the workspace
    run: Call
    last: tuple[Sequence[int], Mapping[str, int]] = ((), {})  # its addresses, and those by name

    def named(self, addresses: Sequence[int]) -> Mapping[str, int]:
        """Checks the arrays' addresses, and returns them by name."""
        at, forms = {}, self.forms
        for form, address, skew in zip(forms, addresses, self.template.skews, strict=True):
            if address % ALIGNMENT != skew:
                _check_alignment(form, address, skew)
            at[form.name] = address
        for written in map(forms.__getitem__, self.template.overwritten):
            for other in forms[: len(forms) - len(self.allocators)]:
                gap = at[other.name] - at[written.name]
                has_elements = other.nbytes and written.nbytes
                if other is not written and has_elements and -other.nbytes < gap < written.nbytes:
                    raise UsageError(f"{written.name} overlaps {other.name}")
        for name, offset in self.scratch:
            at[name] = at[_WORKSPACE] + offset
        self.last = addresses, at
        return at


@dataclass
class _Prepared:
    """Holds a plan's setup, the bound arrays that it reads, and the arrays that it fills."""

    steps: tuple[Step, ...]
    arrays: Mapping[Tensor, Any]
    sources: Sequence[Any]
    run: Callable[[], None]
    versions: Sequence[Hashable] | None = None  # of the sources, when it last ran

    def refresh(self, framework: Framework) -> None:
        """Runs the setup if a source has changed since it last ran."""
        if (versions := [*map(framework.version, self.sources)]) != self.versions:
            self.run()
            if self.versions is None or not framework.is_capturing():
                self.versions = versions


class Caller:
    def __init__(self, dispatch: Dispatch, bound: Mapping[str, Any]) -> None:
        """Every call passes the `bound` arrays again."""
        self.op, self._dispatch, settings = dispatch.op, dispatch, dispatch.settings
        self._device = HOST if settings.backend == "emulator" else settings.device
        self.signature = Signature(self.op.name, dispatch.problems, dispatch.size)
        self._calls: dict[Hashable, _Call] = {}
        self._templates: dict[Hashable, _Template] = {}
        self._prepared = self._prepare(bound) if bound else None
        # torch.compile's caches know a call by this alone, so it tells shapes and gradients apart.
        described = (repr((each.values(), each.tensors())) for each in dispatch.problems)
        kind = f"{self.op.name}-{digest(described)[:12]}"
        self.handle = f"{kind}-{next(_serials[kind])}"
        _callers[self.handle] = self

    @staticmethod
    def of(handle: str) -> "Caller":
        if caller := _callers.get(handle):
            return caller
        raise CkprofError(f"the tuned function {handle} is gone, or belongs to another process")

    @cached_property
    def _backend(self) -> Backend:
        """Opens the backend at the first call, as a process that has started the driver cannot
        fork.
        """
        return open_backend(self._dispatch.settings)

    def call(self, ordered: Sequence[Any], named: Mapping[str, Any]) -> Any:
        arrays = [*ordered, *named.values()]
        try:
            framework = framework_of(arrays[0])
            key = framework, *named, *map(framework.key, arrays)
        except (AttributeError, IndexError, TypeError, RuntimeError):
            key = ()  # `_admit` says what is wrong
        call = self._calls.get(key) or self._admit(key, self.signature.by_name(ordered, named, {}))
        for allocate in call.allocators:
            arrays.append(allocate())
        addresses, (last, at) = [*map(framework.address, arrays)], call.last
        if addresses != last:
            at = call.named(addresses)
        try:
            if self._prepared:
                self._prepared.refresh(framework)
            call.run(at, framework.stream(self._device))
        except InstanceError as error:
            raise CkprofError(f"{self.op.name}: {error}") from None
        for place in call.template.overwritten:
            framework.mark_changed(arrays[place])
        return call.template.outputs(arrays)

    def _admit(self, key: Hashable, arrays: Mapping[str, Any]) -> _Call:
        framework, reading, verified, chosen = self._choose(arrays)
        if not (template := self._templates.get(names := (chosen, *arrays))):
            if len(self._templates) >= _KEPT_CALLS:
                self._templates.clear()
            template = self._templates[names] = self._template(chosen, verified.binaries, arrays)
        call = self._call(template, framework, reading)
        if len(self._calls) >= _KEPT_CALLS:
            self._calls.clear()
        self._calls[key] = call
        return call

    def _choose(self, arrays: Mapping[str, Any]) -> tuple[Framework, Reading, Verified, OpenPlan]:
        framework, *others = set(map(framework_of, arrays.values()))
        if others:
            raise UsageError("the arrays must all be of one library")
        reading = self.signature.read({k: framework.layout(x) for k, x in arrays.items()})
        size, strides = reading.size, tuple(reading.strides.items())
        if not (found := self._dispatch.find(size, strides)):
            # A check takes seconds, so wrong arrays are refused before it.
            for tensor in self._dispatch.at(size, strides).tensors():
                if tensor.name in arrays:
                    check_layout(Form.of(tensor), reading.layouts[tensor.name], self._device)
            found = self._dispatch.choose(size, strides)
        return framework, reading, *found

    def _call(self, template: _Template, framework: Framework, reading: Reading) -> _Call:
        size = reading.size
        (forms, scratch), allocators = template.forms_at(size), []
        for form in forms[: len(forms) - len(template.kept)]:
            if layout := reading.layouts.get(form.name):
                check_layout(form, layout, self._device)
                continue
            if reading.batch_axes:
                view = self.signature.view_of(form.name, form.view, reading.batch_axes)
                form = form._replace(view=view)
            allocators.append(framework.allocator(form, self._device))
        try:
            return _Call(
                template, forms, scratch, [*allocators, *template.kept], template.run_at(size)
            )
        except InstanceError as error:
            raise CkprofError(f"{self.op.name} cannot be loaded: {error}") from None

    def _template(
        self, chosen: OpenPlan, binaries: Mapping[Kernel, Binary], given: Collection[str]
    ) -> _Template:
        plan, tensors = chosen.plan, {tensor.name: tensor for tensor in chosen.tensors}
        assert plan
        kept: Mapping[Tensor, Any] = {}
        if self._prepared and chosen.has_setup(self._prepared.steps):
            kept, names = self._prepared.arrays, [t.name for t in self._prepared.arrays]
            scratch = tuple(tensor for tensor in plan.scratch if tensor.name not in names)
            plan = Plan(plan.steps, (), scratch, plan.collect)
        arrays = [*map(tensors.__getitem__, given)]
        arrays += (tensor for name, tensor in tensors.items() if name not in given)
        forms, (offsets, nbytes) = [*map(Form.of, arrays)], plan.workspace
        if offsets:
            forms.append(Form(_WORKSPACE, View(DType.UINT8, (nbytes,), (1,)), nbytes, True))
        forms += map(Form.of, kept)
        skews = [tensor.dtype.nbytes(tensor.offset) % ALIGNMENT for tensor in arrays]
        try:
            run_at = self._backend.bind_open(plan, [*arrays, *kept], binaries)
        except InstanceError as error:
            raise CkprofError(f"{self.op.name} cannot be loaded: {error}") from None
        names = [form.name for form in forms]
        return _Template(
            filler((tuple(forms), tuple(offsets.items()))),
            run_at,
            [itertools.repeat(array).__next__ for array in kept.values()],
            skews + [0] * (len(forms) - len(skews)),
            [place for place, name in enumerate(given) if name in self.signature.changed],
            itemgetter(*map(names.index, self.signature.outputs)),
        )

    def _prepare(self, bound: Mapping[str, Any]) -> _Prepared | None:
        """Runs the setup, such as compressing a sparse weight, if `bound` is all that it reads."""
        framework, reading, verified, chosen = self._choose(bound)
        size = reading.size
        plan, tensors = filler((chosen.plan, chosen.tensors))(size)
        assert plan
        given = [tensor for tensor in tensors if tensor.name in bound]
        for tensor in given:
            check_layout(Form.of(tensor), reading.layouts[tensor.name], self._device)
        used, scratch = plan.tensors_of_setup, plan.setup_alone.scratch
        if not used or not used <= {tensor.name for tensor in (*given, *scratch)}:
            return None
        filled = {t: framework.allocator(Form.of(t), self._device)() for t in scratch}
        arrays = {**{t.name: bound[t.name] for t in given}, **{t.name: filled[t] for t in scratch}}
        run = self._backend.bind(Plan(plan.setup), [*given, *scratch], verified.binaries).whole

        def set_up() -> None:
            addresses = {name: framework.address(array) for name, array in arrays.items()}
            for tensor in given:
                skew = tensor.dtype.nbytes(tensor.offset) % ALIGNMENT
                _check_alignment(Form.of(tensor), addresses[tensor.name], skew)
            run(addresses, framework.stream(self._device))

        sources = [bound[name] for name in bound.keys() & used]
        (prepared := _Prepared(plan.setup, filled, sources, set_up)).refresh(framework)
        return prepared


def _check_alignment(form: Form, address: int, skew: int) -> None:
    if form.nbytes and address % ALIGNMENT != skew:
        raise UsageError(
            f"{form.name} has the wrong alignment: it starts {address % ALIGNMENT} bytes "
            f"past a multiple of {ALIGNMENT}, not {skew}"
        )
