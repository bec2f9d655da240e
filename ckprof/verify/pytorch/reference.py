"""Runs the user's reference, in its own types and in wider ones."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ckprof.core.errors import MachineError, UsageError
from ckprof.core.tracebacks import described
from ckprof.verify.draws import Draw
from ckprof.verify.pytorch import calls, models, modes
from ckprof.verify.pytorch.calls import Behaviour, Inputs
from ckprof.verify.pytorch.inputs import Shaper
from ckprof.verify.pytorch.state import GLOBAL, State
from ckprof.verify.pytorch.weights import drawn_weights

CHUNK = 1 << 25  # elements that are worked on at once
PATIENCE = 10  # times the limit of one call, for loading, building and float64


@dataclass(frozen=True)
class Jitter:
    """Moves each float input and weight by up to `share` of its size, or the other way."""

    share: float
    seed: int


class Reference:
    def __init__(
        self,
        name: str,
        load: Callable[[], Any],
        shaper: Shaper,
        seed: int,
        watch: Callable[[int], AbstractContextManager[None]] = lambda _: nullcontext(),
    ) -> None:
        """Runs the user's file. `watch` holds a block to so many times the limit of one call."""
        self.name, self.shaper, self.device = name, shaper, shaper.device
        self._seed, self._watch = seed, watch
        # These are found by studying it.
        self.behaviour, self.allocates = Behaviour(), False
        self.upstream: Sequence[tuple[Any, Any]] = ()  # the shape and type of each given gradient
        with self._blamed(PATIENCE):
            self._module = load()
            if not hasattr(self._module, "get_inputs"):
                raise UsageError("it defines no get_inputs")
            models.seed_all(seed)
            self.init_inputs = pickle.dumps(list(getattr(self._module, "get_init_inputs", list)()))

    def build(self) -> None:
        with self._blamed(PATIENCE):
            arguments, names = pickle.loads(self.init_inputs), ("Model", "reference")
            self.model = models.built(self._module, names, arguments, self._seed, self.shaper)
            self.state, self._drawn = State(self.model), drawn_weights(self.model, self._seed)
        self.weights = {k: x for k, x in self.state.tensors.items() if not k.startswith(GLOBAL)}
        self._drawn = {name: x for name, x in self._drawn.items() if name in self.weights}
        self.behaviour = Behaviour(
            constants={k: self.weights[k].flatten()[0].item() for k in self._drawn}
        )
        self.use_weights(drawn=True)

    def use_weights(self, *, drawn: bool) -> None:
        """Gives the weights that start all equal their drawn values, or their own again."""
        self.state.restore()
        for name, values in self._drawn.items():
            self.weights[name].data[...] = values if drawn else self.behaviour.constants[name]
        self.state.save()

    def given(self, seed: int) -> list[Any]:
        """Calls `get_inputs`, on the device if it can be: the host takes seconds for gigabytes."""
        given = None
        with self._blamed(PATIENCE), torch.enable_grad():
            with suppress(RuntimeError, TypeError), self.device:
                models.seed_all(seed)
                given = self._module.get_inputs()
            if given is None:
                models.seed_all(seed)
                given = self._module.get_inputs()
        return list(given) if isinstance(given, list | tuple) else [given]

    def draw(self, draw: Draw) -> Inputs:
        given = self.given(draw.seed)
        models.seed_all(draw.seed + (1 << 32))  # `get_inputs` may have set a seed of its own
        tensors = [self.shaper(x.detach(), draw) for x in tensors_in(given)]
        tensors += (
            torch.randn(shape, device=self.device).to(dtype) for shape, dtype in self.upstream
        )
        return Inputs(pytree.tree_map_only(torch.Tensor, lambda _: ..., given), tensors, draw.seed)

    def run(
        self, inputs: Inputs, precision: str | None = None, *more: Any, restores: bool = True
    ) -> list[Any]:
        """Runs it in its own types, or as PyTorch does in a lower precision, under `more` modes."""
        models.allow_tf32(precision is not None)
        if precision in models.TYPES:
            return self.run_in(models.TYPES[precision], inputs, None, None, *more)
        if restores:
            self.state.restore()
        with self._blamed():
            return self._results(self.model, self.weights, inputs, more)

    def run_in(
        self,
        dtype: Any,
        inputs: Inputs,
        jitter: Jitter | None = None,
        device: Any = None,
        *more: Any,
    ) -> list[Any]:
        device = device or self.device
        generator = torch.Generator(device).manual_seed(jitter.seed if jitter else 0)

        def moved(x: Any) -> Any:
            if jitter and x.is_floating_point():
                for part in x.view(-1).split(CHUNK) if x.is_contiguous() else [x]:
                    noise = torch.rand(part.shape, dtype=dtype, device=device, generator=generator)
                    part.addcmul_(part, noise.sub_(0.5), value=2 * jitter.share)
            return x

        def converted(x: Any) -> Any:
            kind = dtype if x.is_floating_point() else x.dtype
            return moved(x.to(device, dtype.to_complex() if x.is_complex() else kind, copy=True))

        self.state.restore()
        with self._blamed(PATIENCE):
            model, weights = self.model, {}
            if isinstance(model, torch.nn.Module):
                model = models.copied(model).to(device, dtype)
                weights = dict((*model.named_parameters(), *model.named_buffers()))
            for weight in weights.values():
                moved(weight)
            models.allow_tf32(False)
            widening = [modes.Float64()] if dtype is torch.float64 else []
            return self._results(model, weights, inputs.changed(converted), [*more, *widening])

    def differentiable_outputs(self, inputs: Inputs, places: Sequence[int]) -> dict[int, Any]:
        """Returns the shape and type of each result that has a gradient when those inputs do."""
        self.state.restore()
        with self._blamed(), torch.enable_grad():
            tensors = [
                x.detach().requires_grad_(i in places).clone() for i, x in enumerate(inputs.tensors)
            ]
            result, updated = calls.prepared(
                self.model, replace(inputs, tensors=tensors), self.behaviour, {}
            )()
        results = enumerate([*(x for _, x in calls.returned(result)), *updated])
        return {i: (x.shape, x.dtype) for i, x in results if getattr(x, "requires_grad", False)}

    def _results(self, model: Any, weights: Any, inputs: Inputs, more: Sequence[Any]) -> list[Any]:
        behaviour = self.behaviour
        if behaviour.updated:
            inputs = inputs.changed(torch.clone)
        models.seed_all(inputs.seed)
        with ExitStack() as stack:
            for mode in [modes.filling_empty(marked=False), *more] if self.allocates else more:
                stack.enter_context(mode)
            result, others = calls.prepared(model, inputs, behaviour, weights)()
        returned = calls.returned(result)
        self.behaviour = replace(behaviour, keys=tuple(key for key, _ in returned))
        results = [torch.as_tensor(x).detach() for x in (*(x for _, x in returned), *others)]
        # Restoring the state must not change a result that is part of it.
        kept = {x.untyped_storage().data_ptr() for x in self.state.tensors.values()}
        results = [x.clone() if x.untyped_storage().data_ptr() in kept else x for x in results]
        return [x.to(self.device) if not x.dim() else x for x in results]

    @contextmanager
    def _blamed(self, patience: int = 1) -> Iterator[None]:
        try:
            with self._watch(patience):
                yield
                if self.device.type == "cuda":
                    torch.cuda.synchronize()
        except (torch.OutOfMemoryError, MachineError):
            raise
        except (Exception, SystemExit) as error:
            raise UsageError(f"the reference {self.name} failed: {described(error)}") from None


def tensors_in(given: Any) -> list[Any]:
    return [x for x in pytree.tree_leaves(given) if torch.is_tensor(x)]
