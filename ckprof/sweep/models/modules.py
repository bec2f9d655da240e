"""Matches a model's layers with the names of modules that a `quantization_config` lists."""

import itertools
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from ckprof.core.errors import UsageError
from ckprof.core.values import quoted

HEAD = "lm_head"

_UP, _DOWN = "gate_proj up_proj gate_up_proj w1 w3", "down_proj w2"
# By layer: the modules that may hold it in a block, and its names there.
_MODULES = {
    "qkv": ("self_attn", "q_proj k_proj v_proj qkv_proj"),
    "output": ("self_attn", "o_proj"),
    "kv_a": ("self_attn", "kv_a_proj_with_mqa"),
    **{name: ("self_attn", f"{name}_proj") for name in ("q", "q_a", "q_b", "kv_b")},
    **{
        prefix + name: (holders, names)
        for name, names in (("gate_up", _UP), ("up", _UP), ("down", _DOWN))
        for prefix, holders in (
            ("", "mlp"),
            ("experts_", "mlp.experts block_sparse_moe.experts"),
            ("shared_", "mlp.shared_expert mlp.shared_experts"),
        )
    },
}
_WRAPPERS = "", "model.", "language_model.", "language_model.model.", "model.language_model."


def paths_of(layer: str, block: int) -> list[str]:
    """Returns every path that the module of the layer with that name may have in that block."""
    holders, names = map(str.split, _MODULES[layer])
    return [f"layers.{block}.{holder}.{name}" for holder in holders for name in names]


class Modules:
    """Each is a part of a path, a glob, or a regular expression after `re:`."""

    def __init__(self, listed: Iterable[str]) -> None:
        listed = set(listed)
        self._expressions = [_compiled(each[3:]) for each in listed if each.startswith("re:")]
        self._names = {_bare(each) for each in listed if not each.startswith("re:")}
        self._globs = [f"*.{name}.*" for name in self._names if "*" in name]

    def has_any(self, paths: Sequence[str]) -> bool:
        return any(self._has(_bare(path)) for path in paths)

    def _has(self, path: str) -> bool:
        parts = path.split(".")
        runs = (".".join(parts[i:j]) for i, j in itertools.combinations(range(len(parts) + 1), 2))
        spellings = {path, path.replace(".experts.", ".experts.0.")}
        return (
            not self._names.isdisjoint(runs)
            or any(fnmatchcase(f".{path}.", each) for each in self._globs)
            or any(
                expression.match(wrapper + spelling)
                for expression in self._expressions
                for wrapper, spelling in itertools.product(_WRAPPERS, spellings)
            )
        )


def _compiled(expression: str) -> re.Pattern[str]:
    try:
        return re.compile(expression)
    except re.error as error:
        raise UsageError(f"{quoted(expression)} is no regular expression: {error}") from None


def _bare(name: str) -> str:
    """Drops the wrappers' names, an expert's number and the name of the tensor."""
    return re.sub(r"^((language_)?model\.)+|(?<=experts)\.(\d+|\*)|\.weight$", "", name)
