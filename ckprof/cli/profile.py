"""Implements `ckprof OP`, with one command for each op in the registry."""

from typing import Any

import click

from ckprof import ops
from ckprof.cli.execution import OUTPUT_FLAGS, Run
from ckprof.cli.flags import flags_of, tasks_from
from ckprof.core.op import Op
from ckprof.core.settings import Settings
from ckprof.sweep.local import on_one_device

_SIZES_HELP = (
    "Sizes take lists and inclusive ranges (384,768 or 768..3072..768), which multiply out. "
    "With no size, the op's built-in problem list runs."
)


def command_for(op: Op[Any]) -> click.Command:
    def profile(**values: Any) -> None:
        run = Run(tasks_from(op, values), values)
        outcomes = on_one_device(((task, ()) for task in run.tasks), run.progress.update)
        click.get_current_context().exit(run.follow(outcomes))

    return click.Command(
        op.name,
        callback=profile,
        params=[*flags_of(op, Settings.options()), *OUTPUT_FLAGS],
        help=f"{ops.summaries().get(op.name, 'A kernel of your own.')}\n\n{_SIZES_HELP}",
        epilog=f"\b\nExample: ckprof {' '.join(op.command or [op.name])} {op.example}",
    )
