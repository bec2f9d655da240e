"""Defines the operator `ckprof::replacement`, which takes the place of one match in a graph."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import torch

from ckprof.compilers.cache import digest
from ckprof.deploy.caller import ALIGNMENT
from ckprof.deploy.tuned import Tuned
from ckprof.graphs import masks
from ckprof.graphs.match import Match, Unfit, extent_of
from ckprof.torch.choice import Choice, Layer

_KEPT_SIZES = 4096
_NEUTRAL = {"gamma": 1, "beta": 0}  # for a norm that lacks them

_replacements: dict[str, "Replacement"] = {}


class Replacement:
    def __init__(self, choice: Choice, layer: Layer, match: Match) -> None:
        self._choice, self._layer, tensors = choice, layer, choice.problem.tensors()
        self._names, self._dispatch = [*match.inputs], choice.dispatch(layer.value)
        self._tuned = lru_cache(_KEPT_SIZES)(self._tuned_for)
        self._masks: dict[Any, bool] = {}  # by the sizes, whether it is the problem's
        self._runs = lru_cache(_KEPT_SIZES)(partial(choice.runs, layer))
        types = {tensor.name: getattr(torch, tensor.dtype.numpy_name) for tensor in tensors}
        # By name, the type and the last axis. The other axes are those of the first input.
        self.outputs = {t.name: (types[t.name], t.shape[-1]) for t in tensors if t.is_written}
        # Not at the first call, which may be in the memory pool of a CUDA graph.
        self._constants = {
            t.name: torch.full(
                t.shape, _NEUTRAL[t.name], dtype=types[t.name], device=match.leader.device
            )
            for t in tensors
            if t.is_read and t.name not in self._names
        }
        # Inductor's cache knows the outputs' shapes by the handle alone.
        self.handle = f"{choice.op.name}-{digest([repr(self.outputs)])[:8]}-{len(_replacements)}"
        _replacements[self.handle] = self

    def run(self, tensors: Sequence[Any]) -> list[Any]:
        # No guard of a graph covers an address.
        tensors = [x.clone() if x.data_ptr() % ALIGNMENT else x for x in tensors]
        first, inputs = tensors[0], dict(zip(self._names, tensors, strict=True), **self._constants)
        layer, mask = self._layer, inputs.pop("mask", None)
        if mask is not None and not self._is_own(mask, first.shape, inputs["k"].shape[1]):
            inputs["mask"] = mask
        elif layer.value or self._runs(extent_of(layer.size, first.shape)):
            outputs = self._tuned(len(first) if layer.has_free_batch else None)(**inputs)
            return list(outputs) if len(self.outputs) > 1 else [outputs]
        rows = {k: x.flatten(0, -2) for k, x in inputs.items() if k in ("a", "x", "residual")}
        assert self._choice.op.formula
        found = self._choice.op.formula(self._choice.problem, torch, inputs | rows)
        return [
            found[name].to(dtype).contiguous().view(*first.shape[:-1], n)
            for name, (dtype, n) in self.outputs.items()
        ]

    def _tuned_for(self, batch: int | None) -> Tuned:
        return Tuned(self._dispatch.with_sizes(batch=batch) if batch else self._dispatch)

    def _is_own(self, mask: Any, shape: Any, keys: int) -> bool:
        """Says whether a mask, which depends on these sizes alone, is that of the tuned problem."""
        if (shape, keys) not in self._masks:
            own = self._choice.problem.values()
            window = own["window"] if own["window"] and own["window"] < keys else None
            self._masks[shape, keys] = False
            with suppress(Unfit):
                found = masks.flags(mask, shape[1], keys)
                self._masks[shape, keys] = found == {"causal": own["causal"], "window": window}
        return self._masks[shape, keys]

    def fake(self, tensors: Sequence[Any]) -> list[Any]:
        first = tensors[0]
        return [first.new_empty(*first.shape[:-1], n, dtype=x) for x, n in self.outputs.values()]


# With no autograd kernel, which `custom_op` would add: that is most of a call's cost.
_NAME = "ckprof::replacement"
torch.library.define(
    _NAME, "(str handle, Tensor[] tensors) -> Tensor[]", tags=[torch.Tag.needs_exact_strides]
)
torch.library.impl(_NAME, "default", lambda handle, tensors: _replacements[handle].run(tensors))
torch.library.register_fake(_NAME, lambda handle, tensors: _replacements[handle].fake(tensors))
