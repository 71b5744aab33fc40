"""`broker run`, `broker status` and `broker stop`. None of them starts the broker in the background."""

import sys

import click
import msgspec

from lidloop.cli.output import json_option, print_json, print_lines
from lidloop.host import paths, supervisor
from lidloop.protocol.client import BrokerUnavailableError, Client
from lidloop.protocol.control import GetStatus


@click.group("broker")
def broker_group() -> None:
    """Run, inspect or stop the process that runs the goals."""


@broker_group.command("run")
def run_broker() -> None:
    """Run the broker in the foreground, and restart it if it crashes."""
    sys.exit(supervisor.run_supervisor())


@broker_group.command("status")
@json_option
def show_broker_status(as_json: bool) -> None:
    """Print whether the broker is running. Exits 1 if it is not."""
    try:
        with Client(start=False) as client:
            status = client.call(GetStatus())
    except BrokerUnavailableError as error:
        if as_json:
            print_json({"pid": None, "detail": str(error)})
        else:
            print_lines(str(error))
        sys.exit(1)
    if as_json:
        print_json({**msgspec.to_builtins(status), "log": str(paths.get_log_path())})
    else:
        print_lines(
            f"The broker {status.version} runs as process {status.pid}. Active goals: {status.active_goals}.",
            f"Its log is {paths.get_log_path()}",
        )


@broker_group.command("stop")
def stop_broker() -> None:
    """Stop the broker. Its goals resume when it next starts."""
    print_lines("The broker has stopped." if supervisor.stop_broker() else "The broker was not running.")
