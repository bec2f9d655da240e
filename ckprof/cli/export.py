"""Implements `ckprof export`."""

import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from ckprof import ops
from ckprof.cli.flags import FILE, flags_of, given, settings_from
from ckprof.cli.groups import OnDemand
from ckprof.compilers import nvrtc
from ckprof.core.errors import CkprofError, MachineError, UsageError, suggest
from ckprof.core.op import Op
from ckprof.core.outcome import not_tested
from ckprof.core.problem import Problem
from ckprof.core.problem_list import requested
from ckprof.core.settings import Settings
from ckprof.core.target import DEFAULT_ARCH, Machine, Target
from ckprof.core.task import Task
from ckprof.deploy.dispatch import Dispatch, varying_size
from ckprof.deploy.export import cuda, sized, tables
from ckprof.deploy.tuner import Tuner, Winner
from ckprof.disk import refuse_to_replace, writing
from ckprof.profiler.profiler import Profiler
from ckprof.profiler.selection import chosen_for
from ckprof.reports.progress import ProgressLine
from ckprof.reports.tables import notices
from ckprof.reports.terminal import Terminal
from ckprof.store.record_file import read_records
from ckprof.store.winners import ranking, records_for, require_sizes
from ckprof.tunable.files import resolve

_SETTINGS = ["instance_index", "instance", "where", "budget", "device", "arch", "cache", "timeout"]
_SETTINGS += ["pdl", "strict", "allow_untested"]
_EVERY_KERNEL = "*"
_FLAGS = (
    click.Option(["--output", "-o"], metavar="FILE.cu|.h|.json", type=FILE, required=True),
    click.Option(["--from"], metavar="FILE.jsonl", type=FILE, help="Take winners from records."),
    click.Option(["--name"], metavar="NAME", help="Of the C function.  [default: ckprof_OP]"),
)


def _command(word: str) -> click.Command:
    if not word.lower().endswith(".py") and ops.normalized(word) not in ops.summaries():
        return click.Command(word, callback=partial(_export_stored, word), params=[*_FLAGS[:2]])
    op = resolve(word)
    return click.Command(
        op.name,
        callback=lambda **values: _export(op, values),
        params=[*_FLAGS, *flags_of(op, _SETTINGS)],
        help=f"Export the winners of {op.name}. One size may be a list.",
        epilog=f"\b\nExample: ckprof export {word} {op.example} -o winner.cu",
    )


class _Group(OnDemand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        names_no_op = args and args[0].startswith(("--from", "-o", "--output"))
        return super().parse_args(ctx, [_EVERY_KERNEL, *args] if names_no_op else args)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        """Only `--from` can have a kernel that is no op."""
        if not any(word.startswith("--from") for word in args) and args[0] != _EVERY_KERNEL:
            resolve(args[0])
        return super().resolve_command(ctx, args)


@click.group(
    "export",
    cls=_Group,
    make=_command,
    subcommand_metavar="[OP|FILE.py|KERNEL] [FLAGS] -o FILE",
    epilog="\b\nExample: ckprof export gemm --m 1,16,1024 --n 4096 --k 4096 -o layer.cu",
)
def command() -> None:
    """Write winners as a .cu file with a C function to launch them, or as a .h or .json table.

    That takes a GPU to tune on, unless --from gives records, or the filters leave one instance.
    """


def _export(op: Op[Any], values: Mapping[str, Any]) -> None:
    settings, err = replace(settings_from(op, values), baselines=False), Terminal(stderr=True)
    path, function = values["output"].expanduser(), values["name"]
    function = function or re.sub(r"\W", "_", f"ckprof_{op.name}", flags=re.ASCII)
    if not cuda.is_free_name(function):
        raise UsageError(f"--name {function!r} is not a C name, or one that C++ or CUDA has taken")
    refuse_to_replace(path, "--output", "export")
    options, form = op.problem.options(), path.suffix.lower()
    axes = {name: options[name].axis(text) for name, text in given(options, values).items()}
    is_code = form not in (".h", ".json")
    if form == ".h" and (op.built_in or "triton" in op.versions):
        raise UsageError("a .h table is for your own CUDA kernel; write a .json or a .cu file")
    if values["from"]:
        found = _from_records(op, axes, settings, values["from"], err, is_code=is_code)
    else:
        problems = requested(op, axes)
        if is_code:
            _require_one_size(op, problems)
        found = [
            _named(op, problem, settings, err, is_code=is_code)
            or _tuned(op, problem, settings, err)
            for problem in problems
        ]
    target = found[0][1]
    winners = [replace(winner, pdl=winner.pdl or settings.pdl) for winner, _ in found]
    for winner in winners:
        winner.heed_warnings(op, settings, err.paragraph)
    if not is_code:
        rows = [(x.record, x.record.instances[0]) for x in winners if x.record]
        if len(rows) < len(winners):
            raise CkprofError("nothing was exported: a table holds only winners that have passed")
        _write_table(path, rows, function)
        return
    if len(winners) == 1:
        text = cuda.of_one(op.name, winners[0], target, function, path.name)
    else:
        with closing(Tuner(op, _checking_for(target, settings), err.paragraph)) as tuner:
            dispatch = Dispatch(tuner, winners, target=target)
            text = sized.of_several(dispatch, target, function, path.name)
    with writing(path, "--output"):
        path.write_text(text, "utf-8")
    names = ", ".join(dict.fromkeys(winner.instance.name for winner in winners))
    unverified = "" if all(winner.record for winner in winners) else ", unverified"
    Terminal().paragraph(f"{path}: {names} for {target.arch}{unverified}, as {function}")


def _export_stored(word: str, **values: Any) -> None:
    """Exports what a file of records holds of one kernel that is no op, or of all."""
    path = values["output"].expanduser()
    if not values["from"] or path.suffix.lower() != ".json":
        raise UsageError("without an op or its file, give --from FILE.jsonl and -o FILE.json")
    refuse_to_replace(path, "--output", "export")
    records = list(read_records(values["from"], Terminal(stderr=True).paragraph))
    if not (rows := tables.rows_of([x for x in records if word in (_EVERY_KERNEL, x.op)])):
        hint = suggest(word, dict.fromkeys(record.op for record in records))
        raise UsageError(f"{values['from']} has no winner of {word}; {hint}")
    _write_table(path, rows, "")


def _write_table(path: Path, rows: Sequence[tables.Row], name: str) -> None:
    text = tables.as_header(rows, name) if path.suffix.lower() == ".h" else tables.as_json(rows)
    with writing(path, "--output"):
        path.write_text(text, "utf-8")
    Terminal().paragraph(f"{path}: a table of {len(rows):,} winner{'' if len(rows) == 1 else 's'}")


def _require_one_size(op: Op[Any], problems: Sequence[Problem]) -> None:
    if len(problems) > 1 and not op.built_in:
        raise UsageError(
            f"a .cu file of your own kernel serves one problem, not {len(problems)}; "
            "give the flags of one, or write a .h or .json table"
        )
    varying_size(problems)


def _checking_for(target: Target, settings: Settings) -> Settings:
    """Returns settings that check on such a GPU if it is here, and else on the emulator."""
    local = _local_gpu(settings)
    if local and local.name == target.name:
        return settings
    return replace(settings, backend="emulator", arch=target.arch)


def _named(
    op: Op[Any], problem: Problem, settings: Settings, err: Terminal, *, is_code: bool
) -> tuple[Winner, Target] | None:
    """If the filters leave exactly one instance, checks it, and returns it with its target."""
    if not settings.filters_instances or settings.budget:
        return None
    target = _local_gpu(settings)
    if not target or settings.arch not in (None, target.arch):
        target = Target.of(settings.arch or DEFAULT_ARCH)
        settings = replace(settings, backend="emulator")
    entries = chosen_for(op, problem, target, settings)
    chosen = [entry.instance for entry in entries if not entry.reason]
    if not chosen:
        why = entries[0].reason if entries else f"see `ckprof list {op.name}`"
        raise UsageError(f"no chosen instance supports {problem.label} on {target.arch}: {why}")
    if len(chosen) > 1:
        return None
    if is_code:
        cuda.exportable_plan(Winner(problem, chosen[0]), target)
    with closing(Tuner(op, settings, err.paragraph)) as tuner:
        record = tuner.check(problem, [chosen[0].name], time=False)
    (result,) = record.instances
    if result.is_ok:
        return Winner.of(op, record, result), target
    if result.status.failed:
        raise CkprofError(f"nothing was exported: {result.name}: {result.status}: {result.reason}")
    if not settings.allow_untested:
        raise CkprofError(f"{not_tested([result])}; --allow-untested exports it unverified")
    return Winner(problem, chosen[0]), target


def _local_gpu(settings: Settings) -> Target | None:
    from ckprof.backends.cuda import driver

    return None if driver.why_no_gpu() else driver.describe(settings.device)


def _tuned(
    op: Op[Any], problem: Problem, settings: Settings, err: Terminal
) -> tuple[Winner, Target]:
    if not (target := _local_gpu(settings)):
        raise MachineError(
            "finding the winner takes a GPU, but there is none; "
            "give --from FILE.jsonl, or one instance by --instance or --instance-index"
        )
    progress = ProgressLine(err)
    with Profiler(on_progress=progress.update) as profiler, progress.showing():
        outcome = profiler.run(Task(0, op, problem, replace(settings, strict=False)))
    if outcome.verdict != "passed":
        raise CkprofError(f"nothing was exported: {outcome.complaints[0]}")
    for notice in notices(outcome.record):
        err.paragraph(notice)
    return Winner.of(op, *ranking(op, [outcome.record], target)[0]), target


def _from_records(
    op: Op[Any],
    axes: Mapping[str, Any],
    settings: Settings,
    path: Path,
    err: Terminal,
    *,
    is_code: bool,
) -> list[tuple[Winner, Target]]:
    if settings.filters_instances:
        raise UsageError("give either --from or a choice of instances")
    records = [
        r for r in read_records(path, err.paragraph) if settings.arch in (None, r.device["arch"])
    ]
    records = [record for record in records if not record.device.get("runs_on")]
    found = records_for(op, axes, records)
    if not found:
        held = dict.fromkeys(op.problem.of(**r.problem) for r in records if r.op == op.name)
        some = "; ".join(problem.label for problem in list(held)[:4]) or "nothing"
        raise UsageError(f"no problem in {path} matches the flags. Of {op.name} it has {some}")
    require_sizes(op, axes, found)
    if is_code:
        _require_one_size(op, [*found])
    timed = [x for same in found.values() for x in same if x.backend == "cuda"]
    if not timed:
        raise CkprofError(f"{path} has no instance that passed and was timed on a GPU")
    target = Target.recorded(max(timed, key=records.index).device)
    machine = Machine("cuda", target, {"nvrtc": nvrtc.version()})
    with closing(Tuner(op, _checking_for(target, settings), err.paragraph)) as tuner:
        return [(tuner.stored(same, machine), target) for same in found.values()]
