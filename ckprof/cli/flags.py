"""click options made from the fields of a problem or of the settings."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import click

from ckprof.core.op import Op, Problem
from ckprof.core.options import Option, Options
from ckprof.core.problems import expand
from ckprof.core.settings import Settings
from ckprof.core.values import Choice, Switch

FILE = click.Path(readable=False, path_type=Path)  # which the shell completes


def flags_for(options: Iterable[Option]) -> list[click.Parameter]:
    """Values stay text, and absent ones None: the options' own kinds convert them."""
    return [_flag(option) for option in options]


def flags_of(op: Op[Any], settings: Iterable[str]) -> list[click.Parameter]:
    """Its problem's, and those of the named settings."""
    return flags_for([*op.problem.options().values(), *(Settings.options()[s] for s in settings)])


def _flag(option: Option) -> click.Option:
    if isinstance(option.kind, Switch):
        default = "  [default: on]" if option.default else ""
        names = [f"{option.flag}/--no-{option.flag[2:]}"]
        return click.Option(names, default=None, help=option.help + default)
    words = option.kind.words if isinstance(option.kind, Choice) else []
    unset = option.default in (None, ())
    return click.Option(
        [option.name, option.flag, *(f"--{a.replace('_', '-')}" for a in [option.alias] if a)],
        metavar=option.kind.metavar,
        multiple=option.kind.repeats,
        shell_complete=lambda _, __, start: [word for word in words if word.startswith(start)],
        help=option.help + ("" if unset else f"  [default: {option.kind.show(option.default)}]"),
    )


def given(owner: type[Options], values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in owner.options() if values.get(name) not in (None, ())}


def problems_from(op: Op[Any], values: Mapping[str, Any]) -> list[Problem]:
    options = op.problem.options()
    axes = {name: options[name].axis(text) for name, text in given(op.problem, values).items()}
    return list(expand(op, axes))
