"""`ckprof tune`."""

from pathlib import Path

import click

from ckprof.cli.profile import command_for
from ckprof.tunable.files import load


class _Files(click.Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return None if cmd_name.startswith("-") else command_for(load(Path(cmd_name)))


@click.group(
    "tune",
    cls=_Files,
    subcommand_metavar="FILE.py [FLAGS]",
    epilog="\b\nExample: ckprof tune examples/user_transpose.py --n 4096",
)
def command() -> None:
    """Tune the kernel that FILE.py describes as a ckprof.Tunable.

    It takes the flags of any op, which `ckprof tune FILE.py --help` lists. For a large space, add
    --budget 60s.
    """
