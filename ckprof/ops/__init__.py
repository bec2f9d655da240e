"""The registry. Each folder here is a family of ops, and adding one edits nothing else.

A folder's `__init__` holds `SUMMARIES`, by op name, and imports nothing, so that `--help` stays
quick. Its `ops` module holds `OPS`.
"""

import importlib
import pkgutil
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ckprof.core.errors import UsageError, suggest

if TYPE_CHECKING:
    from ckprof.core.op import Op


@cache
def _families() -> dict[str, ModuleType]:
    folders = (found.name for found in pkgutil.iter_modules(__path__) if found.ispkg)
    modules = [importlib.import_module(f"{__name__}.{folder}") for folder in folders]
    return dict(sorted((name, module) for module in modules for name in module.SUMMARIES))


def summaries() -> dict[str, str]:
    return {name: family.SUMMARIES[name] for name, family in _families().items()}


@cache
def find(name: str) -> "Op[Any]":
    name = name.strip().lower().replace("_", "-")
    if name not in _families():
        raise UsageError(f"there is no op {name!r}; {suggest(name, _families())}")
    ops: tuple[Op[Any], ...] = importlib.import_module(f"{_families()[name].__name__}.ops").OPS
    return next(op for op in ops if op.name == name)
