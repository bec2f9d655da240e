"""Writes each problem's best parameters as a table, for a user's own build or program."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ckprof.core.record import Record, Result
from ckprof.deploy.export.cuda import comment
from ckprof.store.winners import outranked
from ckprof.version import __version__

Row = tuple[Record, Result]

_KEYWORDS = "auto bool case char const default double float int long short signed switch unsigned"
_HEADER = """\
// Exported by ckprof {version}
// The best parameters of {op} on {device}, for each problem that was tuned.
#pragma once
#include <cstdint>
#include <string_view>
{saved}
namespace {name} {{

struct Problem {{{fields} }};
struct Params {{{params} }};
struct Entry {{
  Problem problem;
  Params params;
}};

inline constexpr Entry table[] = {{
{rows}
}};

// Returns the parameters of exactly that problem, or null: no other has been checked.
constexpr const Params* lookup({asked}) {{
  for (const Entry& entry_ : table)
    if ({matches}) return &entry_.params;
  return nullptr;
}}

}}  // namespace {name}
{restored}"""


def rows_of(records: Sequence[Record]) -> list[Row]:
    """Returns each problem's last winner, where only the records themselves are known."""
    alike: dict[tuple[object, ...], list[Record]] = {}
    for record in records:
        alike.setdefault((record.key, record.origin, record.device["name"]), []).append(record)
    rows: list[Row] = []
    for same in alike.values():
        passes = (
            (record, result)
            for record in reversed(same)
            for result in sorted(record.instances, key=lambda each: each.time_us or 0)
            if result.is_ok and result.name not in outranked(record, same)
        )
        rows += filter(None, [next(passes, None)])
    return rows


def as_json(rows: Iterable[Row]) -> str:
    winners = [
        {
            "op": record.op,
            "origin": record.origin,
            "device": record.device["name"],
            "problem": record.problem,
            "instance": result.name,
            "params": result.params,
            "time_us": result.time_us,
            "verified": record.verified,
        }
        for record, result in rows
    ]
    return json.dumps({"exported_by": f"ckprof {__version__}", "winners": winners}, indent=1) + "\n"


def as_header(rows: Sequence[Row], name: str) -> str:
    first = rows[0][0]
    fields = _types([record.problem for record, _ in rows])
    params = _types([result.params for _, result in rows])
    entries = (
        f"    {{{_values(record.problem, fields)}, {_values(result.params, params)}}},"
        for record, result in rows
    )
    tests = [f"entry_.problem.{_member(field)} == {_member(field)}" for field in fields]
    return _HEADER.format(
        version=__version__,
        op=comment(first.op),
        device=comment(first.device["name"]),
        name=name,
        # A parameter may be a macro in the user's build.
        saved="".join(f'#pragma push_macro("{each}")\n#undef {each}\n' for each in params),
        restored="".join(f'#pragma pop_macro("{each}")\n' for each in params),
        fields="".join(f" {kind} {_member(each)};" for each, kind in fields.items()),
        params="".join(f" {kind} {_member(each)};" for each, kind in params.items()),
        rows="\n".join(entries),
        asked=", ".join(f"{kind} {_member(each)}" for each, kind in fields.items()),
        matches=" && ".join(tests) or "true",
    )


def _member(name: str) -> str:
    return f"{name}_" if name in _KEYWORDS.split() or name == "table" else name


def _types(rows: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Returns the narrowest C++ type that holds each column."""
    kinds = (bool, "bool"), (int, "int64_t"), (int | float, "double"), (object, "std::string_view")
    return {
        name: next(text for kind, text in kinds if all(isinstance(x[name], kind) for x in rows))
        for name in rows[0]
    }


def _values(row: Mapping[str, Any], types: Mapping[str, str]) -> str:
    def literal(value: Any, kind: str) -> str:
        if kind == "std::string_view":
            return json.dumps(str(value), ensure_ascii=False)
        return json.dumps(float(value) if kind == "double" else value)

    return "{" + ", ".join(literal(row[name], kind) for name, kind in types.items()) + "}"
