"""The command table. Only the module of the invoked command is imported."""

import io
import sys
from importlib import import_module

import click

from lidloop._version import __version__
from lidloop.cli.output import CommandError
from lidloop.errors import LidloopError

# Help heading -> module in commands/ -> the commands that it defines.
COMMANDS = {
    "Start": {"run": "run", "queue": "queue", "demo": "demo"},
    "Inspect": {"goals": "list show why cost report", "events": "watch log"},
    "Control": {
        "control": "tell pause resume stop extend",
        "amend": "amend",
        "checkpoints": "checkpoints approve deny",
    },
    "Results": {"results": "diff apply rm", "review": "open continue pr dismiss"},
    "Messages": {"messages": "peers send inbox mute unmute", "agents": "mcp connect hook"},
    "Set up": {"settings": "login logout roles autostart completion", "doctor": "doctor", "broker": "broker"},
}
MODULES = {
    name: module for group in COMMANDS.values() for module, names in group.items() for name in names.split()
}


class LazyCommandGroup(click.Group):
    """A command group that imports the module of a command on first use."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in MODULES:
            return None
        attributes = vars(import_module(f"lidloop.cli.commands.{MODULES[cmd_name]}")).values()
        return next(
            command
            for command in attributes
            if isinstance(command, click.Command) and command.name == cmd_name
        )

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        try:
            return super().resolve_command(ctx, args)
        except click.NoSuchCommand:
            # Click suggests close matches only among loaded commands.
            raise click.NoSuchCommand(args[0], possibilities=MODULES, ctx=ctx) from None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, group in COMMANDS.items():
            commands = [self.get_command(ctx, name) for name in " ".join(group.values()).split()]
            with formatter.section(heading):
                formatter.write_dl(
                    (f"{command.name:11}", command.get_short_help_str(formatter.width - 15))
                    for command in commands
                    if command and not command.hidden
                )

    def invoke(self, ctx: click.Context) -> object:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # the locale may not encode model output
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits without a message
        except (LidloopError, OSError) as error:
            raise CommandError(str(error)) from error


@click.group(
    cls=LazyCommandGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="%(prog)s %(version)s")
def app() -> None:
    """Run Claude agents toward a goal for hours, within limits that code enforces.

    With no command, open the tray app. A unique prefix of an id names a goal or a checkpoint.
    """
