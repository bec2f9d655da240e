"""Turns a model's layers into tasks, at each count of tokens."""

import itertools
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ckprof import ops
from ckprof.core.errors import UsageError, about
from ckprof.core.problem import Problem
from ckprof.core.task import Omissions, Task
from ckprof.core.values import MAX_PROBLEMS, Text
from ckprof.ops.matmul.problems.dense import PART_UNIT
from ckprof.sweep import keys
from ckprof.sweep.models import attention
from ckprof.sweep.models.config import Config
from ckprof.sweep.models.defaults import DEFAULTS
from ckprof.sweep.models.layers import Layer, Model, of_text
from ckprof.sweep.models.quantization import FP8, Flags, Quantization
from ckprof.sweep.models.traced import TracedModel

_TYPES = {"bfloat16": "bf16", "float16": "fp16"}


class Serving(NamedTuple):
    """Holds --tokens, --tp, --dtype and --attention."""

    tokens: tuple[int, ...] = (1, 16, 512, 4096)
    tp: int = 1
    dtype: str | None = None  # in place of the model's own, and of its quantization
    attention: bool = False


def tasks(
    path: Path, file: Config, serving: Serving, overrides: Mapping[str, Any], omissions: Omissions
) -> list[Task]:
    """Layers that make the same GEMM share a task, which has each one's name as a tag."""
    names: dict[tuple[str, Problem], dict[str, None]] = {}
    notices: list[str] = []
    with about(path):
        is_known = of_text(file)[1] in DEFAULTS
        model = Model(file, serving.tp) if is_known else TracedModel(file, serving.tp)
        notices += model.notices if isinstance(model, TracedModel) else []
        dtype, scheme = (serving.dtype, None) if serving.dtype else _types(model, notices)
        layers = list(model.layers())
        if len(layers) * len(serving.tokens) > MAX_PROBLEMS:
            raise UsageError(f"--tokens takes it past the limit of {MAX_PROBLEMS:,} problems")
        for layer in layers:
            for flags in scheme.forms_of(layer) if scheme else [{}]:
                with about(f"the layer {layer.name}"):
                    for gemm in _gemms(layer, serving, dtype, flags):
                        names.setdefault(gemm, {})[layer.name] = None
        # Filters that name a GEMM's instances would leave these none.
        if not any(overrides.get(name) for name in ("instance", "where")):
            names |= _for_the_backend(model, serving, dtype, names)
        if serving.attention and not model.attentions():
            notices.append("ckprof has no kernel for its attention, so that is left out")
        elif serving.attention:
            with about("its attention"):
                names |= {x: {x[0]: None} for x in attention.problems(model, serving.tokens, dtype)}
    omissions.notices.extend(f"{path}: {notice}" for notice in notices)
    found = []
    for (name, problem), tags in names.items():
        op = ops.built_in(name)
        # The backend needs a rival's time, and cuBLASLt's stands for PyTorch's in a whole GEMM.
        is_whole = name in ("gemm", "gemm-gated") and not problem.values().get("parts")
        rivals = () if is_whole or name == "attention-decode" else ("torch",)
        settings = keys.checked_settings(op, ("baseline", rivals), *overrides.items())
        found.append(Task(0, op, problem, settings, model.type, "+".join(tags), tuple(tags)))
    return found


def _for_the_backend(
    model: Model | TracedModel, serving: Serving, dtype: str, gemms: Container[tuple[str, Problem]]
) -> dict[tuple[str, Problem], dict[str, None]]:
    """Returns what else the backend looks for: layers whose weights lie apart, and norms."""
    found = {}
    for layer in model.layers():
        if layer.parts and not any(width % PART_UNIT for width in layer.parts):
            for name, whole in filter(gemms.__contains__, _gemms(layer, serving, dtype, {})):
                found[name, whole.replaced(parts=layer.parts)] = {f"{layer.name}_apart": None}
    for norm, tokens in itertools.product(model.norms(), serving.tokens):
        problem = ops.built_in("layernorm").problem.of(m=tokens, dtype=dtype, **norm._asdict())
        found["layernorm", problem] = {norm.name: None}
    return found


def _types(model: Model | TracedModel, notices: list[str]) -> tuple[str, Quantization | None]:
    """Returns the type of the activations, and the quantization of the weights."""
    config = model.config
    given = config.section("quantization_config") or config.section("compression_config")
    scheme = Quantization(model, Config(given)) if given else None
    if scheme and scheme.is_fp8:
        return "bf16", scheme
    if (stated := config.get(Text("a type"), "dtype", "torch_dtype")) not in _TYPES:
        notices.append("it states no 16-bit `dtype`, so the GEMMs are bf16")
    return _TYPES.get(stated, "bf16"), scheme


def _gemms(
    layer: Layer, serving: Serving, dtype: str, flags: Flags
) -> Iterator[tuple[str, Problem]]:
    if flags == FP8 or layer.bias:
        layer = layer.without_gate()
    fields: dict[str, Any] = {"n": layer.n, "k": layer.k, "activation": layer.activation}
    fields |= {"dtype": dtype, **flags}
    own: dict[str, Any]
    if layer.experts:
        op, own = "grouped-gemm", {"groups": layer.experts, "gated": layer.gated}
    elif layer.gated:
        op, own = "gemm-gated", {}
    else:
        layout = "NT" if "weights" in flags else layer.layout
        op, own = "gemm", {"layout": layout, "bias": layer.bias, "out_dtype": dtype}
    for tokens in serving.tokens:
        yield op, ops.built_in(op).problem.of(m=tokens * layer.rows_per_token, **fields, **own)
