"""`ckprof export`."""

import re
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from ckprof.cli.flags import FILE, flags_of, given
from ckprof.cli.groups import OnDemand
from ckprof.core.device import HOPPER, Device, most_multiprocessors
from ckprof.core.errors import CkprofError, MachineError, UsageError
from ckprof.core.op import Op, Problem
from ckprof.core.problems import expand
from ckprof.core.record import Record
from ckprof.core.settings import Settings
from ckprof.core.task import Task
from ckprof.deploy import export
from ckprof.deploy.winners import Winner, device_of, newest_valid, plan_of, ranking, records_for
from ckprof.profiler.selection import check_filters, chosen_for
from ckprof.reports.progress import ProgressLine
from ckprof.reports.record_file import read_records
from ckprof.reports.tables import notices
from ckprof.reports.terminal import Terminal
from ckprof.sweep.station import Station
from ckprof.tunable.files import resolve

_SETTINGS = ("instance_index", "instance", "where", "budget", "device", "arch", "cache", "timeout")
_FLAGS = (
    click.Option(["--output", "-o"], metavar="FILE.cu", type=FILE, required=True, help="To write."),
    click.Option(["--from"], metavar="FILE.jsonl", type=FILE, help="Take the winner from records."),
    click.Option(["--name"], metavar="NAME", help="Of the C function.  [default: ckprof_OP]"),
)


def _command(word: str) -> click.Command:
    op = resolve(word)
    return click.Command(
        op.name,
        callback=lambda **values: _export(op, values),
        params=[*_FLAGS, *flags_of(op, _SETTINGS)],
        help=f"Export the winner of {op.name}.",
        epilog=f"\b\nExample: ckprof export {word} {op.example} -o winner.cu",
    )


@click.group(
    "export",
    cls=OnDemand,
    make=_command,
    subcommand_metavar="OP|FILE.py [FLAGS] -o FILE.cu",
    epilog="\b\nExample: ckprof export gemm-fastgelu --m 49152 --n 3072 -o ffn.cu",
)
def command() -> None:
    """Write the fastest instance as one file that nvcc builds, with a C function to launch it.

    That takes a GPU to tune on, unless --from gives records, or the filters leave one instance.
    """


def _export(op: Op[Any], values: Mapping[str, Any]) -> None:
    settings, err = Settings.of(**given(Settings, values), baselines=False), Terminal(stderr=True)
    check_filters(op, settings)
    path, function = values["output"].expanduser(), values["name"]
    function = function or re.sub(r"\W", "_", f"ckprof_{op.name}", flags=re.ASCII)
    if not re.fullmatch(r"[A-Za-z_]\w*", function, re.ASCII):
        raise UsageError(f"--name {function!r} is not a C name")
    _refuse_to_overwrite(path)
    options = op.problem.options()
    axes = {name: [options[name].parse(text)] for name, text in given(op.problem, values).items()}
    if values["from"]:
        winner, device = _from_records(op, axes, settings, values["from"], err)
    else:
        (problem,) = expand(replace(op, builtin=({},)), axes)
        winner, device = _named(op, problem, settings) or _tuned(op, problem, settings, err)
    text = export.exported(op.name, winner, device, function, path.name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    unverified = ", unverified" * (winner.time_us is None)
    Terminal().paragraph(
        f"{path}: {winner.instance.name} for {device.arch}{unverified}, as {function}"
    )


def _refuse_to_overwrite(path: Path) -> None:
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if not file.readline(100).startswith(export.MARK.encode()):
                raise UsageError(f"{path} exists, and is not an export; name a new file")


def _named(op: Op[Any], problem: Problem, settings: Settings) -> tuple[Winner, Device] | None:
    """Where the filters leave a single instance."""
    if not settings.filters_instances or settings.budget:
        return None
    arch = settings.arch or _local_arch(settings)
    entries = chosen_for(op, problem, arch, settings)
    chosen = [entry.instance for entry in entries if not entry.reason]
    if not chosen:
        why = entries[0].reason if entries else f"see `ckprof list {op.name}`"
        raise UsageError(f"no chosen instance supports {problem.label} on {arch}: {why}")
    device = Device(arch, arch, most_multiprocessors(arch), 0, 0)
    plan = plan_of(op, chosen[0], problem, device)
    return (Winner(problem, chosen[0], plan), device) if plan and len(chosen) == 1 else None


def _local_arch(settings: Settings) -> str:
    from ckprof.backends import open_backend
    from ckprof.backends.cuda.driver import why_no_gpu

    return HOPPER if why_no_gpu() else open_backend(settings).device.arch


def _tuned(
    op: Op[Any], problem: Problem, settings: Settings, err: Terminal
) -> tuple[Winner, Device]:
    from ckprof.backends.cuda.driver import why_no_gpu

    if absence := why_no_gpu():
        raise MachineError(
            f"finding the winner takes a GPU, but {absence}; "
            "give --from FILE.jsonl, or one instance by --instance or --instance-index"
        )
    progress = ProgressLine(err)
    with closing(Station(on_progress=progress.update)) as station, progress.showing():
        outcome = station.run(Task(0, op, problem, settings))
    if outcome.verdict != "passed":
        raise CkprofError(f"nothing was exported: {outcome.complaints[0]}")
    for notice in notices(outcome.record):
        err.paragraph(notice)
    return _winner_of(op, outcome.record)


def _from_records(
    op: Op[Any], axes: Mapping[str, Any], settings: Settings, path: Path, err: Terminal
) -> tuple[Winner, Device]:
    if settings.filters_instances:
        raise UsageError("give either --from or a choice of instances")
    records = [
        r for r in read_records(path, err.paragraph) if settings.arch in (None, r.device["arch"])
    ]
    found = records_for(op, axes, records)
    if len(found) != 1:
        held = found or dict.fromkeys(
            op.problem.of(**r.problem) for r in records if r.op == op.name
        )
        some = "; ".join(problem.label for problem in list(held)[:4]) or "nothing"
        raise UsageError(
            f"{len(found)} problems in {path} match; give the flags of one. "
            f"Of {op.name} it has {some}"
        )
    return _winner_of(op, newest_valid(op, found.popitem()[1], None))


def _winner_of(op: Op[Any], record: Record) -> tuple[Winner, Device]:
    device = device_of(record)
    return next(ranking(op, record, device)), device
