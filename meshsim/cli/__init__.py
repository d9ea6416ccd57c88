"""The `meshsim` command."""

import importlib
import sys
from collections.abc import Sequence

import click

import meshsim
from meshsim.cli.statuses import BAD_INPUT, INTERRUPTED
from meshsim.errors import MeshsimError, unknown

_COMMANDS = (
    "calibrate",
    "collective",
    "estimate",
    "hardware",
    "plan",
    "predict",
    "reshard",
    "run",
    "serve",
    "synthesize",
)


class _LazyGroup(click.Group):
    """Each command is the function of its name in the module of its name, loaded when needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            raise click.UsageError(unknown("command", cmd_name, _COMMANDS))
        command: click.Command = getattr(
            importlib.import_module(f"meshsim.cli.{cmd_name}"), cmd_name
        )
        return command


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"]},
    invoke_without_command=True,
)
@click.version_option(meshsim.__version__, prog_name="meshsim")
@click.pass_context
def _commands(context: click.Context) -> None:
    """Run collectives on virtual devices, and predict their time on real networks."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. Bad input ends it with one line on standard error."""
    try:
        sys.exit(_commands.main(arguments, "meshsim", standalone_mode=False))
    except click.Abort:
        sys.exit(INTERRUPTED)
    except click.ClickException as error:
        message = error.format_message()
    except (MeshsimError, OSError) as error:
        message = f"{type(error).__name__}: {error}"
    click.echo(f"meshsim: {' '.join(message.split())}", err=True)
    sys.exit(BAD_INPUT)
