"""Dataclass fields that are also flags."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, Self

from ckprof.core.errors import UsageError, suggest
from ckprof.core.values import Kind, Switch, quoted


@dataclass(frozen=True)
class Option:
    name: str
    default: Any
    kind: Kind
    help: str
    size: bool  # giving any size replaces the op's built-in problem list
    alias: str | None  # another name for it

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    def parse(self, value: Any) -> Any:
        """Converts text, or a Python value by way of its text."""
        try:
            if self.kind.repeats:
                items = [value] if isinstance(value, str) else value
                return tuple(self.kind.parse(self._text(item)) for item in items)
            return self.kind.parse(self._text(value))
        except UsageError as error:
            raise UsageError(f"{self.flag}: {error}") from None

    def axis(self, value: Any) -> Sequence[Any]:
        try:
            return self.kind.axis(self._text(value))
        except UsageError as error:
            raise UsageError(f"{self.flag}: {error}") from None

    def words(self, value: Any) -> list[str]:
        """The command-line words that give `value`."""
        if isinstance(self.kind, Switch):
            return [self.flag if value else "--no-" + self.flag[2:]]
        items = value if self.kind.repeats else [value]
        return [word for item in items for word in (self.flag, self.kind.show(item))]

    def _text(self, value: Any) -> str:
        return value if isinstance(value, str) else self.kind.show(value)


def option(
    default: Any, kind: Kind, help: str, *, size: bool = False, alias: str | None = None
) -> Any:
    return field(
        default=default, metadata={"kind": kind, "help": help, "size": size, "alias": alias}
    )


@dataclass(frozen=True)
class Options:
    """A frozen dataclass whose every field was declared with `option`."""

    @classmethod
    @cache
    def options(cls) -> Mapping[str, Option]:
        return {f.name: Option(f.name, f.default, **f.metadata) for f in fields(cls)}

    @classmethod
    def of(cls, **values: Any) -> Self:
        """Checks and converts `values` as if they were flags. None stands for the default."""
        known = cls.options()
        for name in values.keys() - known.keys():
            raise UsageError(f"there is no option {quoted(name)}; {suggest(name, known)}")
        return cls(**{name: known[name].parse(v) for name, v in values.items() if v is not None})

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.options()}

    def changed(self) -> dict[str, Any]:
        """The values that a command line has to spell out."""
        return {
            name: value
            for name, option in self.options().items()
            if (value := getattr(self, name)) is not None
            and (option.size or value != option.default)
        }

    def flags(self) -> list[str]:
        options = self.options()
        return [word for name, v in self.changed().items() for word in options[name].words(v)]
