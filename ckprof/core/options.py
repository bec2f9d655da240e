"""Defines dataclass fields that are also flags."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import Any, ClassVar, Self

from ckprof.core.errors import UsageError, about, suggest
from ckprof.core.values import Kind, Switch, quoted


@dataclass(frozen=True)
class Option:
    name: str
    default: Any
    kind: Kind
    help: str
    size: bool  # giving any size replaces the op's built-in problem list
    alias: str | None  # another name for it
    prefix: str = ""  # of a setting whose name an op's field has taken

    @property
    def key(self) -> str:
        """Returns its name as a keyword, or as a key in a sweep."""
        return self.prefix + self.name

    @property
    def flag(self) -> str:
        return "--" + self.key.replace("_", "-")

    def parse(self, value: Any) -> Any:
        """Converts text, or a Python value by way of its text."""
        with about(self.flag):
            if self.kind.repeats:
                items = [value] if isinstance(value, str) else value
                return tuple(self.kind.parse(self._text(item)) for item in items)
            return self.kind.parse(self._text(value))

    def axis(self, value: Any) -> Sequence[Any]:
        with about(self.flag):
            return self.kind.axis(self._text(value))

    def words(self, value: Any) -> list[str]:
        """Returns the command-line words that give `value`."""
        if isinstance(self.kind, Switch):
            return [self.flag if value else "--no-" + self.flag[2:]]
        items = value if self.kind.repeats else [value]
        return [word for item in items for word in (self.flag, self.kind.show(item))]

    def _text(self, value: Any) -> str:
        return value if isinstance(value, str) else self.kind.show(value)


def option(
    default: Any, kind: Kind, help: str, *, size: bool = False, alias: str | None = None
) -> Any:
    traits = {"kind": kind, "help": help, "size": size, "alias": alias}
    return field(default=default, metadata=traits)


@dataclass(frozen=True)
class Options:
    """The fields of this frozen dataclass that are declared with `option` are flags."""

    # Comes before each option's name in its attribute's, where a user chooses the names.
    _attribute_prefix: ClassVar[str] = ""

    @classmethod
    @cache
    def options(cls) -> Mapping[str, Option]:
        flags = sorted((f for f in fields(cls) if f.metadata), key=lambda f: f.kw_only is True)
        named = {f.name.removeprefix(cls._attribute_prefix): f for f in flags}
        return {name: Option(name, f.default, **f.metadata) for name, f in named.items()}

    @classmethod
    def of(cls, /, **values: Any) -> Self:
        """Checks and converts `values` as if they were flags. None stands for the default."""
        known = cls.options()
        if unknown := min(values.keys() - known.keys(), default=None):
            raise UsageError(f"there is no option {quoted(unknown)}; {suggest(unknown, known)}")
        return cls.make(**{k: known[k].parse(v) for k, v in values.items() if v is not None})

    @classmethod
    def make(cls, /, **values: Any) -> Self:
        """Makes one from values that have already been converted."""
        return cls(**{cls._attribute_prefix + name: value for name, value in values.items()})

    def replaced(self, /, **values: Any) -> Self:
        return replace(self, **{self._attribute_prefix + name: v for name, v in values.items()})

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, self._attribute_prefix + name) for name in self.options()}

    def changed(self) -> dict[str, Any]:
        """Returns the values that a command line has to spell out."""
        options = self.options()
        return {
            name: value
            for name, value in self.values().items()
            if value is not None and (options[name].size or value != options[name].default)
        }

    def flags(self, options: Mapping[str, Option] | None = None) -> list[str]:
        options = options or self.options()
        return [word for name, v in self.changed().items() for word in options[name].words(v)]
