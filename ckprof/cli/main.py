"""The group of commands, and the one place where an error becomes an exit status."""

import importlib
import io
import sys
from typing import Any

import click

from ckprof import ops
from ckprof.cli.groups import OnDemand
from ckprof.core.errors import CkprofError, UsageError, missing, suggest
from ckprof.version import __version__

# Each is the `command` of a module here.
_TOOLS = {
    "list": ("listing", "Ops, or an op's instances and built-in problems."),
    "sweep": ("sweep", "Run sweeps: on one GPU, on several, or on a cluster."),
    "tune": ("tune", "Tune a kernel of your own, which a short Python file describes."),
    "export": ("export", "The winner as one CUDA file with a C launcher."),
    "compare": ("compare", "Fail if anything got slower or wrong between two files of records."),
    "report": ("report", "One HTML page of charts from files of records."),
    "doctor": ("doctor", "What this machine has, and how to mend what it lacks."),
}
_INTERRUPTED = 130


def _command(word: str) -> click.Command:
    name = word.replace("_", "-")
    if name in _TOOLS:
        tool: click.Command = importlib.import_module(f"ckprof.cli.{_TOOLS[name][0]}").command
        return tool
    if name not in ops.built_in() and name not in ops.summaries():
        raise UsageError(
            f"there is no command {name!r}; {suggest(name, [*ops.summaries(), *_TOOLS])}"
        )
    from ckprof.cli.profile import command_for

    return command_for(ops.find(name))


class _Commands(OnDemand):
    def summaries(self) -> dict[str, str]:
        return super().summaries() | {name: summary for name, (_, summary) in _TOOLS.items()}

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        super().format_commands(ctx, formatter)
        with formatter.section("Tools"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _TOOLS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (CkprofError, ModuleNotFoundError) as raised:
            from ckprof.reports.terminal import printable

            error = raised if isinstance(raised, CkprofError) else missing(raised)
            click.echo(f"error: {printable(str(error))}", err=True)
            ctx.exit(error.exit_status)
        except KeyboardInterrupt:
            click.echo("interrupted", err=True)
            ctx.exit(_INTERRUPTED)


@click.group(
    "ckprof",
    cls=_Commands,
    make=_command,
    epilog="Example: ckprof gemm-fastgelu --m 49152 --n 3072",
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda token: token.replace("_", "-"),
        "max_content_width": 100,
    },
)
@click.version_option(__version__, prog_name="ckprof")
def main() -> None:
    """Compile, check and time every instance of a GPU kernel, and name the best."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # as stderr does, for a name that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
