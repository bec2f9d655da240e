"""The backend puts tuned kernels into Dynamo's graph, and passes that to Inductor."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch._inductor

from ckprof.graphs.find import find
from ckprof.graphs.nodes import value_of
from ckprof.torch import findings, tuning
from ckprof.torch.options import Options
from ckprof.torch.replacement import Replacement
from ckprof.torch.rewriting import Rewriter
from ckprof.torch.selection import Decision, selected

_replacements: dict[tuple[Any, ...], Replacement] = {}


def compiled(module: Any, inputs: Sequence[Any], given: Mapping[str, Any], mode: str | None) -> Any:
    options, account = Options.of(given), findings.OfGraph()
    settings = {**torch._inductor.list_mode_options(mode or "default"), **options.inductor}
    if any(getattr(value_of(node), "grad_fn", None) for node in module.graph.nodes):
        account.notes.append("a graph that needs gradients is left whole; try torch.no_grad()")
    else:
        is_captured = settings.get("triton.cudagraphs", torch._inductor.config.triton.cudagraphs)
        found = find(module.graph)
        decisions = selected(found, options, is_captured=is_captured or options.captured)
        account.add(found, decisions)
        Rewriter(module.graph).apply(
            [(x.match, _replacement(x)) for x in decisions if not x.why_left]
        )
        module.recompile()
    function = torch._inductor.compile(module, inputs, settings)
    findings.graphs.append(account)  # not before: Inductor may have Dynamo start again
    return function


def reset() -> None:
    findings.graphs.clear()
    tuning.choices.clear()
    _replacements.clear()


def _replacement(decision: Decision) -> Replacement:
    match, layer, choice = decision.match, decision.layer, decision.choice
    assert layer and choice
    if (key := (choice, layer, match.leader.device, *match.inputs)) not in _replacements:
        _replacements[key] = Replacement(choice, layer, match)
    return _replacements[key]
