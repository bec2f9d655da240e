"""Builds a model of `transformers` on the meta device, and lists what the backend finds in it.

It runs in a child process, and only the library's own code.
"""

import inspect
import json
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch._subclasses.fake_tensor import fake_tensor_tls
from transformers.models.auto import modeling_auto

from ckprof.core.errors import UsageError
from ckprof.disk import temporary_file
from ckprof.graphs.costs import costs
from ckprof.graphs.find import GEMM, disjoint, find
from ckprof.graphs.match import Match, extent_of, problem_of
from ckprof.graphs.nodes import source_of
from ckprof.sweep.models.layers import Layer, Norm, Trace

_TOKENS, _SAMPLES = 24, 16_000
_LONGEST_CAUSE = 300  # characters
# These keys name code to load, or weights to read in another form.
_DROPPED = "auto_map", "implementation", "_internal", "quantization_config", "torch_dtype"
_TASKS = "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM", "IMAGE_TEXT_TO_TEXT"


class Tracer:
    def trace(self, values: Mapping[str, Any]) -> Trace:
        warnings.simplefilter("ignore")
        # Under PyTorch 2.11, a `torch.tensor` on the meta device stays real inside a trace.
        fake_tensor_tls.allow_non_fake_inputs_override = True
        transformers.logging.set_verbosity(transformers.logging.CRITICAL)
        if values["model_type"] not in transformers.CONFIG_MAPPING:
            version = transformers.__version__
            raise UsageError(f"transformers {version} does not know it, and no remote code is run")
        causes = []
        # Where the whole of a multimodal model fails, its language model may not.
        for each in filter(None, (values, values.get("text_config"))):
            try:
                return _Finder(_built(_without_code(each))).trace()
            except Exception as error:
                kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
                causes.append(f"{kind}{str(error).strip()}".splitlines()[0][:_LONGEST_CAUSE])
        raise UsageError(causes[0])


def _without_code(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {
        k: _without_code(x)
        for k, x in value.items()
        if k != "dtype" and not str(k).endswith(_DROPPED)
    }


def _built(values: Mapping[str, Any]) -> Any:
    kind = values["model_type"]
    with temporary_file(json.dumps(values).encode()) as path:  # its reader knows its own escapes
        config = transformers.CONFIG_MAPPING[kind].from_json_file(path)
    tasks = (getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").get(kind) for task in _TASKS)
    names = *(config.architectures or ()), *tasks, modeling_auto.MODEL_MAPPING_NAMES.get(kind)
    for name in (each[0] if isinstance(each, tuple) else each for each in filter(None, names)):
        found: Any = getattr(transformers, str(name), None)
        if getattr(found, "config_class", None) is type(config):
            with torch.device("meta"):
                return found(config).to(torch.bfloat16).eval()
    raise UsageError("transformers has no model for it")


def _inputs(model: Any) -> Iterator[dict[str, Any]]:
    """Yields the arguments that it may take: those of its main kind, and then with an image."""
    config, taken = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", None) or config
    side = getattr(vision, "image_size", 224)
    sides = side if isinstance(side, list | tuple) else (side, side)
    frames = 2 * getattr(config, "max_source_positions", _TOKENS)
    shapes = {
        "pixel_values": (1, getattr(vision, "num_channels", 3), *sides),
        "input_features": (1, getattr(config, "num_mel_bins", 80), frames),
        "input_values": (1, _SAMPLES),
    }
    tokens = torch.zeros(1, _TOKENS, dtype=torch.long, device="meta")
    every = {k: torch.zeros(x, dtype=torch.bfloat16, device="meta") for k, x in shapes.items()}
    every |= {"input_ids": tokens, "decoder_input_ids": tokens, "use_cache": False}
    names = [model.main_input_name, *["decoder_input_ids"] * config.is_encoder_decoder]
    for more in [], ["input_ids", "pixel_values"]:
        wanted = (*names, *more, "use_cache")
        yield {name: every[name] for name in wanted if name in taken and name in every}


class _Finder:
    def __init__(self, model: Any) -> None:
        self._model, self._matches = model, list[tuple[Match, list[str]]]()
        self._left_out: Counter[str] = Counter()
        # A head that is tied to the embedding comes last, so its name is the one that stays.
        self._paths = {id(x): name for name, x in model.named_parameters(remove_duplicate=False)}

    def trace(self) -> Trace:
        errors = []
        for inputs in _inputs(self._model):
            self._matches.clear()
            self._left_out.clear()
            try:
                with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=10_000):
                    torch.compile(self._model, backend=self._take, dynamic=False)(**inputs)
                return self._summary()
            except Exception as error:
                errors.append(error)
        raise errors[0]

    def _take(self, module: Any, inputs: list[Any]) -> Any:
        holders = module.graph.find_nodes(op="placeholder")
        paths = {node: self._paths.get(id(x)) for node, x in zip(holders, inputs, strict=True)}
        found = find(module.graph)
        self._left_out.update(why for x, why in found.unfit.items() if found.kinds[x] == GEMM)
        for match in disjoint(x for x in found.matches if not x.alternative):
            weights = (x for k, x in match.inputs.items() if k.startswith("b") and k != "bias")
            named = (paths.get(source_of(each.nodes[0])) for each in weights)
            self._matches.append((match, [x.removesuffix(".weight") for x in named if x]))
        module.recompile()
        return module.forward

    def _summary(self) -> Trace:
        trace = Trace({}, [], [], self._left_out)
        rows = Counter(_rows(match) for match, _ in self._matches if match.op != "grouped-gemm")
        for match, paths in self._matches:
            try:
                fields = problem_of(match).values()
            except UsageError:  # such as a head of a size that no kernel takes
                continue
            if fields["dtype"].bits != 16 or fields.get("weight_dtype") or fields.get("out_dtype"):
                continue
            if match.op == "attention":
                names = "heads", "kv_heads", "head_dim", "scale", "softcap", "causal"
                fields["kv_heads"] = fields["kv_heads"] or fields["heads"]
                trace.attentions.append({name: fields[name] for name in names})
            elif match.op == "layernorm" and not any(costs(match)):
                trace.norms.append(Norm(*(fields[name] for name in Norm._fields)))
            elif match.op != "layernorm" and paths:
                each = (
                    max(1, _rows(match) // rows.most_common(1)[0][0]) if "groups" in fields else 1
                )
                trace.layers.setdefault(_layer(match, paths, each), []).append(paths)
        if not trace.layers:
            raise UsageError("it has no linear layer")
        return trace


def _rows(match: Match) -> int:
    return int(extent_of("m", match.leader.shape))


def _layer(match: Match, paths: list[str], rows_per_token: int) -> Layer:
    fields = match.fields
    names = dict.fromkeys(
        next(x for x in reversed(path.split(".")) if not x.isdecimal()) for path in paths
    )
    return Layer(
        "_".join(names),
        fields["n"],
        fields["k"],
        bias="bias" in fields,
        activation=fields.get("activation"),
        gated="b_gate" in match.inputs,
        experts=fields.get("groups", 0),
        rows_per_token=rows_per_token,
        layout=fields.get("layout", "NT"),
        parts=fields.get("parts", ()),
    )
