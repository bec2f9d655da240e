"""Checks a sweep's cases and multiplies them out to tasks. Nothing runs until all are valid."""

import difflib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from ckprof import ops
from ckprof.core.errors import UsageError, about, suggest
from ckprof.core.op import Op
from ckprof.core.options import Option
from ckprof.core.problem_list import count_problems, expand, masked
from ckprof.core.settings import OWN_PREFIX, Settings
from ckprof.core.task import Omissions, Task
from ckprof.core.values import MAX_PROBLEMS, Switch, quoted
from ckprof.profiler import files
from ckprof.sweep import document, keys, tunableop
from ckprof.sweep.document import Node
from ckprof.sweep.hipsparselt import source
from ckprof.sweep.hipsparselt.tasks import tasks as imported_tasks
from ckprof.sweep.models import config
from ckprof.sweep.models.tasks import Serving
from ckprof.sweep.models.tasks import tasks as model_tasks

_SWEEP_KEYS = ("name", "description", "tags", "defaults", "cases", "include", "definitions")
_CASE_KEYS = ("op", "name", "tags", "sizes", "require")


def read_sweeps(
    paths: Sequence[Path],
    overrides: Mapping[str, Any],
    omissions: Omissions | None = None,
    serving: Serving | None = None,
) -> list[Task]:
    """Returns the files' tasks. `overrides` are the command line's settings, already converted."""
    cases: list[_Case | Task] = []
    total, omissions = 0, omissions or Omissions()
    models = {path: config.read(path) for path in paths}
    if serving and not any(models.values()):
        raise UsageError("--tokens, --tp, --dtype and --attention are for a model's config.json")
    for path in paths:
        tasks: list[Task] | None
        if model := models[path]:
            tasks = model_tasks(path, model, serving or Serving(), overrides, omissions)
        else:
            tasks = _imported(path, overrides, omissions)
        if tasks is not None:
            cases += tasks
            total += len(tasks)
            if total > MAX_PROBLEMS:
                raise UsageError(
                    f"{path}: the sweep is past the limit of {MAX_PROBLEMS:,} problems"
                )
            continue
        sweeps = document.read(path)
        if not sweeps:
            raise UsageError(f"{path}:1: the file is empty; a sweep lists its `cases`")
        for case in itertools.chain.from_iterable(_cases(sweep, overrides) for sweep in sweeps):
            cases.append(case)
            total += case.count
            if total > MAX_PROBLEMS:
                raise case.node.error(f"the sweep is past the limit of {MAX_PROBLEMS:,} problems")
    bits = itertools.count()
    groups = (
        c.tasks(bits) if isinstance(c, _Case) else [replace(c, bit=next(bits))] for c in cases
    )
    return _told_apart(list(itertools.chain.from_iterable(groups)))


def _imported(path: Path, overrides: Mapping[str, Any], omissions: Omissions) -> list[Task] | None:
    """Returns the tasks of another tool's file, or None for a file in ckprof's own format."""
    if path.suffix.lower() == ".csv":
        return list(tunableop.tasks(path, overrides, omissions))
    theirs = source.documents(path)
    return None if theirs is None else list(imported_tasks(path.stem, theirs, overrides, omissions))


def _cases(sweep: Node, overrides: Mapping[str, Any]) -> Iterator["_Case"]:
    top = sweep.mapping("a sweep")
    for key, node in top.items():
        misspelt = difflib.get_close_matches(key, _SWEEP_KEYS, cutoff=0.8)
        if key not in _SWEEP_KEYS and (misspelt or not node.has_anchor):
            raise keys.unknown(key, node, _SWEEP_KEYS)
    if "cases" not in top or not top["cases"].value:
        raise top.get("cases", sweep).error("a sweep needs `cases`, a list with an `op` in each")
    defaults = top["defaults"].mapping("defaults") if "defaults" in top else {}
    name = top["name"].text("name") if "name" in top else sweep.path.stem
    tags = [*keys.texts(top, "tags"), *keys.texts(defaults, "tags")]
    known: dict[str, None] = dict.fromkeys(_CASE_KEYS)
    for node in top["cases"].items():
        case = _Case(node, defaults, overrides, name, tags)
        if not known.keys() >= defaults.keys():
            known |= dict.fromkeys(case.options)
        yield case
    if key := min(defaults.keys() - known.keys(), default=""):
        raise keys.unknown(key, defaults[key], known)


@cache
def _options(op: Op[Any]) -> dict[str, Option]:
    """Returns the op's options by key. `no_x` is a key wherever --no-x is a flag."""
    options = {**Settings.keys_beside(op.problem), **op.problem.options()}
    options |= {o.alias: o for o in options.values() if o.alias}
    return {f"no_{key}": o for key, o in options.items() if isinstance(o.kind, Switch)} | options


@cache
def _setting_keys(op: Op[Any]) -> dict[str, str]:
    return {name: option.key for name, option in Settings.beside(op.problem).items()}


class _Case:
    def __init__(
        self,
        node: Node,
        defaults: Mapping[str, Node],
        overrides: Mapping[str, Any],
        sweep: str,
        tags: Sequence[str],
    ) -> None:
        self.node, own = node, node.mapping("a case")
        given = {**defaults, **own}
        self._op = _find_op(node, given)
        self.options = _options(self._op)
        self._about: dict[str, Any] = {
            "sweep": sweep,
            "name": given["name"].text("name") if "name" in given else None,
            "tags": tuple(dict.fromkeys([*tags, *keys.texts(own, "tags")])),
            "requirements": keys.requirements(given.get("require"), self._op),
        }
        # A default that this op lacks is meant for another case.
        axes = self._axes({key: node for key, node in defaults.items() if key in self.options})
        own_axes = self._axes({key: node for key, node in own.items() if key not in _CASE_KEYS})
        axes |= own_axes
        forced = {_setting_keys(self._op)[name]: [value] for name, value in overrides.items()}
        sizes = list(self._sizes(given.get("sizes"), own_axes))
        self._entries = [axes | entry | forced for entry in sizes]
        self._moving = {name for entry in sizes for name in entry}
        self._mask = axes.get(_setting_keys(self._op)["param_mask"], [None])[0]
        self.count = sum(
            count_problems(self._op, entry)
            * math.prod(map(len, self._settings_axes(entry).values()))
            for entry in self._entries
        )

    def _sizes(
        self, sizes: Node | None, own: Mapping[str, Sequence[Any]]
    ) -> Iterator[dict[str, Sequence[Any]]]:
        if sizes is None or sizes.value is None:
            yield {}
            return
        if not sizes.items():
            raise sizes.error("`sizes` is an empty list, which would leave the case no problem")
        total = 0
        for node in sizes.items():
            entry = self._axes(node.mapping("each entry of `sizes`"))
            if name := min(entry.keys() & {*own, "param_mask"}, default=""):
                raise node.error(f"{quoted(name)} belongs either to the case or to its `sizes`")
            total += math.prod(map(len, entry.values()))
            if total > MAX_PROBLEMS:
                raise node.error(f"`sizes` is past the limit of {MAX_PROBLEMS:,} problems")
            yield entry

    def _axes(self, given: Mapping[str, Node]) -> dict[str, Sequence[Any]]:
        axes: dict[str, Sequence[Any]] = {}
        for key, node in given.items():
            if key not in self.options:
                raise keys.unknown(key, node, [*self._usual_keys(), *_CASE_KEYS])
            option = self.options[key]
            if option.key in axes:
                raise node.error(f"`{option.key}` is given twice, once as `{key}`")
            values = keys.axis(option, node, option.key not in self._op.problem.options())
            is_negated = key.startswith("no_") and key != option.key
            axes[option.key] = [not v for v in values] if is_negated else values
        return axes

    def _usual_keys(self) -> list[str]:
        return [key for key, o in self.options.items() if o.prefix or OWN_PREFIX not in key]

    def tasks(self, bits: Iterator[int]) -> list[Task]:
        with about(self.node):
            pairs = [
                (problem, settings)
                for entry in self._in_field_order()
                for each in [self._settings(self._settings_axes(entry))]
                for problem in expand(self._op, entry)
                for settings in each
            ]
            tasks = [
                Task(next(bits), self._op, *pair, case_bit=bit, **self._about)
                for bit, pair in masked(pairs, self._mask)
            ]
            for task in tasks:
                if task.settings.load:
                    files.load_inputs(task.problem, dict(task.settings.load))
        return tasks

    def _in_field_order(self) -> Iterator[Mapping[str, Sequence[Any]]]:
        """Yields the entries in order.

        `sizes` counts as one axis, in the place of its first field.
        """
        first, fields = self._entries[0], self._op.problem.options() if self._moving else ()
        before = itertools.takewhile(lambda name: name not in self._moving, fields)
        slower = [[(name, [value]) for value in first[name]] for name in before if name in first]
        for pairs in itertools.product(*slower):
            yield from (entry | dict(pairs) for entry in self._entries)

    def _settings(self, axes: Mapping[str, Sequence[Any]]) -> list[Settings]:
        combinations = itertools.product(*axes.values())
        return [
            keys.checked_settings(self._op, *zip(axes, each, strict=True)) for each in combinations
        ]

    def _settings_axes(self, axes: Mapping[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
        fields = self._op.problem.options()
        named = {self.options[key].name: axis for key, axis in axes.items() if key not in fields}
        named.pop("param_mask", None)
        return named


def _find_op(case: Node, given: Mapping[str, Node]) -> Op[Any]:
    if "op" not in given:
        if close := difflib.get_close_matches("op", given, n=1):
            raise keys.unknown(close[0], given[close[0]], ["op"])
        raise case.error(f"the case has no `op`; {suggest('', ops.summaries())}")
    name = given["op"].text("op")
    try:
        return ops.find(name)
    except UsageError as error:
        raise given["op"].error(f"{error} (an op of your own needs --plugin FILE.py)") from None


def _told_apart(tasks: list[Task]) -> list[Task]:
    """Marks the tasks that run one problem under several settings with what differs."""
    places: dict[object, list[int]] = {}
    for place, task in enumerate(tasks):
        places.setdefault(task.problem, []).append(place)
    for group in (group for group in places.values() if len(group) > 1):
        each = {s: s.recorded() for s in {tasks[place].settings for place in group}}
        first = next(iter(each.values()))
        differing = [name for name in first if any(s[name] != first[name] for s in each.values())]
        if not differing:
            continue
        for place in group:
            settings = each[tasks[place].settings]
            words = (f"{name}={_shown(settings[name])}" for name in differing)
            tasks[place] = replace(tasks[place], variant=" ".join(words))
    return tasks


def _shown(value: object) -> str:
    return ("+".join(value) or "any") if isinstance(value, list) else str(value)
