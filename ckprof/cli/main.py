"""Defines the group of commands, and is the one place where an error becomes an exit status."""

import importlib
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import click

from ckprof import ops
from ckprof.cli.groups import OnDemand
from ckprof.core.errors import (
    CkprofError,
    MachineError,
    UsageError,
    missing,
    out_of_memory,
    suggest,
)
from ckprof.version import __version__

# Each is the `command` of a module here.
_TOOLS = {
    "list": ("listing", "Ops, or an op's instances and built-in problems."),
    "sweep": ("sweep", "Run sweeps: on one GPU, on several, or on a cluster."),
    "init": ("init", "A first description of the kernel in a CUDA file, for `tune`."),
    "tune": ("tune", "Tune a kernel of your own, which a short Python file describes."),
    "run": ("run", "Run a Python program, and tune or reuse all the kernels that it meets."),
    "check": ("check", "Is this kernel right, and how fast? Against a PyTorch reference."),
    "explain": ("explain", "Why is this kernel slow, and on which line?"),
    "export": ("export", "Winners as one CUDA file with a C launcher, or as a table."),
    "compare": ("compare", "Fail if anything got slower or wrong between two files of records."),
    "show": ("show", "Stored records as tables."),
    "report": ("report", "One HTML page of charts from files of records."),
    "cache": ("cache", "Show the cache of compiled kernels and winners, or clear it."),
    "doctor": ("doctor", "What this machine has, and how to fix what it lacks."),
}


def _command(word: str) -> click.Command:
    name = word.replace("_", "-")
    if name in _TOOLS:
        tool: click.Command = importlib.import_module(f"ckprof.cli.{_TOOLS[name][0]}").command
        return tool
    if name not in ops.summaries():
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

    def make_context(self, *args: Any, **more: Any) -> click.Context:
        with _exit_statuses():  # --help and --version print from here
            return super().make_context(*args, **more)

    def invoke(self, ctx: click.Context) -> Any:
        with _exit_statuses(), _ended_like_ctrl_c():
            return super().invoke(ctx)


class _Terminated(KeyboardInterrupt):
    pass


@contextmanager
def _ended_like_ctrl_c() -> Iterator[None]:
    """Treats SIGTERM as Ctrl-C, so that JUnit and CSV files keep the finished problems."""

    def terminate(*_: object) -> None:
        raise _Terminated

    is_main = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, terminate) if is_main else None
    try:
        yield
    finally:
        if before is not None:
            signal.signal(signal.SIGTERM, before)


@contextmanager
def _exit_statuses() -> Iterator[None]:
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt as stop:
        click.echo("interrupted", err=True)
        cause = signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT
        raise click.exceptions.Exit(128 + cause) from None
    except BrokenPipeError:  # the reader has seen enough
        _drop_output()
        raise click.exceptions.Exit(128 + signal.SIGPIPE) from None
    except CkprofError as error:
        _fail(error)
    except ModuleNotFoundError as error:
        _fail(missing(error))
    except MemoryError as error:
        _fail(out_of_memory(error))
    except OSError as error:
        _drop_output()
        _fail(MachineError(f"{error.filename or 'the output'}: {error.strerror or error}"))


def _drop_output() -> None:
    """Discards stdout, which Python would otherwise try to flush again as it exits."""
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _fail(error: CkprofError) -> None:
    from ckprof.reports.terminal import printable

    click.echo(f"error: {printable(str(error))}", err=True)
    raise click.exceptions.Exit(error.exit_status)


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
