"""Reads a model's `quantization_config`, to say how each layer's weights are stored."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

from ckprof.core.errors import UsageError
from ckprof.core.values import Integer, Text, quoted
from ckprof.ops.matmul.four_bit.checkpoint import AWQ, COMPRESSED_TENSORS, GPTQ, MXFP4, MXFP4_GROUP
from ckprof.ops.matmul.matrices import SCALE_BLOCK
from ckprof.ops.matmul.problems.quantized import GROUP_SIZES
from ckprof.sweep.models.config import Config
from ckprof.sweep.models.layers import UNGATED, Layer, Model
from ckprof.sweep.models.modules import HEAD, Modules
from ckprof.sweep.models.traced import TracedModel

Flags = Mapping[str, Any]  # of a layer's problem. One that stays in 16 bits has none.

FP8: Flags = {"dtype": "e4m3", "scale": "block"}

_KEPT = "modules_to_not_convert", "ignored_layers", "ignore"
_EVERY = "*"
_BLOCK = [SCALE_BLOCK] * 2


class _Rule(NamedTuple):
    modules: list[str]
    flags: Flags


class Quantization:
    def __init__(self, model: Model | TracedModel, scheme: Config) -> None:
        rules = [_Rule([name for key in _KEPT for name in scheme.names(key)], {})]
        rules += _rules(model, scheme)
        if model.type in UNGATED and {x for rule in rules for x in rule.modules} - {HEAD, _EVERY}:
            _refuse(f"of particular modules of {model.type}")
        self._model, self._rules = model, [(Modules(x.modules), x.flags) for x in rules]
        self.is_fp8 = any(rule.flags == FP8 for rule in rules)

    def forms_of(self, layer: Layer) -> list[Flags]:
        """Returns the layer's flags, which may differ from block to block."""
        forms: list[Flags] = []
        for paths in self._model.paths(layer):
            form = next((flags for each, flags in self._rules if each.has_any(paths)), {})
            forms += [] if form in forms else [form]
        if FP8 in forms and (odd := [width for width in layer.split if width % SCALE_BLOCK]):
            raise UsageError(
                f"--tp leaves the layer {layer.name} a width of {odd[0]}, "
                f"which is no multiple of its blocks of {SCALE_BLOCK}"
            )
        return sorted(forms, key=lambda flags: not flags)


def _rules(model: Model | TracedModel, scheme: Config) -> Iterator[_Rule]:
    """The first rule that names a layer counts."""
    method = (scheme.get(Text("a name"), "quant_method") or "fp8").lower()
    if method == COMPRESSED_TENSORS:
        yield from _config_groups(scheme)
        return
    if not scheme.has("lm_head"):
        yield _Rule([HEAD], {})
    block = scheme.values.get("weight_block_size", _BLOCK if model.type == "deepseek_v3" else None)
    if (method, block) == ("fp8", _BLOCK):
        for config in scheme, model.config:
            if (experts := config.get(Text("a type"), "expert_dtype")) not in (None, "fp8"):
                _refuse(f"fp8 with experts in {quoted(experts)}")
        yield _Rule([_EVERY], FP8)
    elif method == MXFP4:
        yield _Rule(["experts" if model.type == "gpt_oss" else _EVERY], {"weights": MXFP4})
    elif method in (AWQ, GPTQ):
        dynamic = Config(scheme.section("dynamic"))
        for key in dynamic.values:  # "-:" leaves modules out, and "+:" changes their settings
            changed = Config({**scheme.values, **dynamic.section(key)})
            flags = {} if key.startswith("-:") else _awq_or_gptq(method, changed)
            yield _Rule(["re:" + key.removeprefix("-:").removeprefix("+:")], flags)
        listed = scheme.names("modules_in_block_to_quantize")
        yield _Rule([*listed, HEAD] if listed else [_EVERY], _awq_or_gptq(method, scheme))
    else:
        _refuse(quoted(method))


def _awq_or_gptq(method: str, scheme: Config) -> Flags:
    if (bits := scheme.count("bits", "w_bit", otherwise=4)) != 4:
        _refuse(f"{method} in {bits} bits")
    size = scheme.get(Integer(-1), "group_size", "q_group_size")
    size = GROUP_SIZES[0] if size is None else max(size, 0)
    act_order = size and scheme.has("desc_act") and not scheme.has("static_groups")
    return _int4(size, packing=method, act_order=method == GPTQ and bool(act_order))


def _config_groups(scheme: Config) -> Iterator[_Rule]:
    """A group that names modules outranks one that takes every linear layer."""
    groups = Config(scheme.section("config_groups"))
    rules = []
    for group in (Config(groups.section(name)) for name in groups.values):
        targets = [_EVERY if each == "Linear" else each for each in group.names("targets")]
        rules.append(_Rule(targets or [_EVERY], _compressed_tensors(group)))
    if not rules:
        _refuse(f"{COMPRESSED_TENSORS} without `config_groups`")
    yield from sorted(rules, key=lambda rule: _EVERY in rule.modules)


def _compressed_tensors(group: Config) -> Flags:
    weights = Config(group.section("weights"))
    kind = f"{weights.get(Text('a type'), 'type') or 'int'}{weights.count('num_bits', otherwise=8)}"
    size = max(weights.get(Integer(-1), "group_size") or 0, 0)
    if (kind, weights.values.get("block_structure")) == ("float8", _BLOCK):
        return FP8
    if group.section("input_activations"):
        _refuse(f"{quoted(kind)} weights with quantised activations")
    if (kind, size) == ("float4", MXFP4_GROUP):
        return {"weights": MXFP4}
    if kind != "int4" or weights.values.get("strategy") not in (None, "group", "channel"):
        _refuse(f"{quoted(kind)} weights by {quoted(str(weights.values.get('strategy')))}")
    if size and weights.values.get("actorder") in (True, "group", "dynamic"):
        return _int4(size, packing=GPTQ, act_order=True)  # the one packing that takes a g_idx
    return _int4(size, zero_point="symmetric" in weights.values and not weights.has("symmetric"))


def _int4(group_size: int, **more: Any) -> Flags:
    if group_size not in GROUP_SIZES:
        _refuse(f"int4 in groups of {group_size}")
    return {"weights": "int4", "group_size": group_size, **more}


def _refuse(what: str) -> NoReturn:
    raise UsageError(
        f"ckprof has no kernels for its quantization, {what}, but only for int4, MXFP4, and fp8 "
        f"in blocks of {SCALE_BLOCK}; --dtype bf16 sweeps the model unquantised"
    )
