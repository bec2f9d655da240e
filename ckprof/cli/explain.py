"""Implements `ckprof explain`."""

from collections.abc import Sequence
from typing import Any

import click

from ckprof.cli.execution import OUTPUT_FLAGS, Run
from ckprof.cli.flags import flags_of, tasks_from
from ckprof.cli.groups import OnDemand
from ckprof.core.settings import OWN_PREFIX, Settings
from ckprof.core.task import Task
from ckprof.diagnosis.explain import explain
from ckprof.profiler.profiler import Profiler
from ckprof.sweep.local import Outcomes
from ckprof.tunable.files import resolve


def _command(word: str) -> click.Command:
    op = resolve(word)
    key = OWN_PREFIX + "against" if "against" in op.problem.options() else "against"
    flag = click.Option(
        ["--" + key.replace("_", "-")], metavar="NAME", help="An instance or a baseline to compare."
    )

    def run_and_explain(**values: Any) -> None:
        run = Run(tasks_from(op, values), values)

        def outcomes(tasks: Sequence[Task]) -> Outcomes:
            with Profiler(on_progress=run.progress.update) as profiler:
                yield from (explain(profiler, task, values[key]) for task in tasks)

        click.get_current_context().exit(run.follow(outcomes(run.tasks)))

    return click.Command(
        op.name,
        callback=run_and_explain,
        params=[flag, *flags_of(op, Settings.options()), *OUTPUT_FLAGS],
        help=f"Run {op.name}, and say what bounds its best instance and what slows it.",
        epilog=f"\b\nExample: ckprof explain {word} {op.example}",
    )


@click.group(
    "explain",
    cls=OnDemand,
    make=_command,
    subcommand_metavar="OP|FILE.py [FLAGS]",
    epilog="\b\nExample: ckprof explain gemm --m 575 --n 6144 --k 4096 --against cublaslt",
)
def command() -> None:
    """Say why a kernel is slow, and on which line.

    It explains the best instance that the filters leave, or without a GPU the first that passes.
    """
