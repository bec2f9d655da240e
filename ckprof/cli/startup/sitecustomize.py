"""Python runs this first in each process of `ckprof run`, which puts its folder on PYTHONPATH.

It imports nothing that the program might want to configure first. Once the program has imported
Triton, it calls `ckprof.triton.install`.
"""

import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

_FOLDER = Path(__file__).parent


class _AfterTriton:
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if name != "triton":
            return None
        others = (each for each in sys.meta_path if each is not self)
        spec: Any = next(filter(None, (each.find_spec(name, path) for each in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_install(module: ModuleType) -> None:
                execute(module)
                _install()

            spec.loader.exec_module = execute_and_install
        return spec


def _install() -> None:
    if not importlib.util.find_spec("ckprof"):  # it was run from a checkout
        sys.path.append(str(_FOLDER.parents[2]))
    from ckprof.triton.takeover import install

    install()


def _run_the_hidden_one() -> None:
    """Runs any `sitecustomize` that Python would have found without this one."""
    spec: ModuleSpec | None = PathFinder.find_spec(__name__, sys.path)
    if spec and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.path[:] = [each for each in sys.path if Path(each) != _FOLDER]
    if json.loads(os.environ.get("CKPROF_RUN", "{}")).get("prefix") == sys.prefix:
        sys.meta_path.insert(0, _AfterTriton())
    _run_the_hidden_one()
