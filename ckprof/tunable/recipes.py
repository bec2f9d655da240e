"""A user's functions, which ask by their parameters' names for the values that they need."""

import inspect
import sys
import sysconfig
import traceback
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ckprof.core.errors import UsageError, suggest

_PACKAGE = f"{Path(__file__).parents[1]}/"
_LIBRARIES = tuple(f"{sysconfig.get_path(kind)}/" for kind in ("stdlib", "purelib", "platlib"))


class Recipe:
    """A function, or a plain value."""

    def __init__(self, what: str, given: Any) -> None:
        if given is ...:
            raise UsageError(f"{what} is still to be filled in")
        self.what, self._given = what, given
        self._parameters = (
            list(inspect.signature(given).parameters.values()) if callable(given) else []
        )

    def needs(self, available: Collection[str]) -> list[str]:
        """Those of `available` that it takes."""
        for each in self._parameters:
            if each.kind is each.VAR_KEYWORD:
                return list(available)
            if each.name not in available and each.default is each.empty:
                raise UsageError(
                    f"{self.what} asks for {each.name!r}, which it cannot have; "
                    + suggest(each.name, available or ["nothing"])
                )
        return [each.name for each in self._parameters if each.name in available]

    def __call__(self, values: Mapping[str, Any]) -> Any:
        if not callable(self._given):
            return self._given
        arguments = {name: values[name] for name in self.needs(values)}
        try:
            return self._given(**arguments)
        except Exception as error:
            raise UsageError(f"{self.what} failed: {described(error)}") from None


def described(error: BaseException) -> str:
    """With the outermost line of the user's own code."""
    frames = traceback.extract_tb(error.__traceback__)
    callers = (
        sys.modules[name].__path__[0] + "/" for name in {"torch", "triton"} & sys.modules.keys()
    )
    foreign = _PACKAGE, *_LIBRARIES, *callers, "<frozen"
    own = (frame for frame in frames if not frame.filename.startswith(foreign))
    place = next((f"{frame.filename}:{frame.lineno}: " for frame in own), "")
    kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
    return f"{place}{kind}{error}"
