"""Commands that print a goal's events: watch and log."""

from collections.abc import Iterator

import click
import msgspec
from msgspec.structs import replace

from lidloop.cli import formatting
from lidloop.cli.arguments import call_broker, complete_id, goal_argument, reject_empty
from lidloop.cli.follow.display import PlainDisplay
from lidloop.cli.follow.follower import GoalFollower, create_display
from lidloop.cli.output import format_hanging_indent, json_option, print_lines, write_json
from lidloop.protocol.client import Client
from lidloop.protocol.control import GetEvents, GetGoal
from lidloop.protocol.enums import (
    EventKind,
)
from lidloop.protocol.records import Event

RECENT_EVENT_COUNT = 20  # past events that `watch` prints first


@click.command("watch")
@goal_argument
@json_option
def watch_goal(goal: str, as_json: bool) -> None:
    """Follow a goal live. Ctrl-C only detaches.

    It exits as `run` does. With --json it prints each event on a line.
    """
    detail = call_broker(GetGoal(goal))
    recent_events = call_broker(GetEvents(detail.id, last=True, limit=RECENT_EVENT_COUNT)).events
    display = JsonDisplay(to_stderr=True) if as_json else create_display(to_stderr=False)
    GoalFollower(detail, display, after_seq=recent_events[0].seq - 1 if recent_events else 0).follow()


class JsonDisplay(PlainDisplay):
    """A display that prints each event as a line of JSON."""

    def print_events(self, events: list[Event]) -> None:
        _print_json_lines(events)


@click.command("log")
@click.argument("goal", required=False, shell_complete=complete_id, callback=reject_empty)
@click.option("--session", metavar="NAME", help="Only this session's: coordinator, t1, verifier-1.")
@click.option("--kind", "kinds", multiple=True, metavar="KIND", help="Only these: mail, say, call,result.")
@click.option("--search", default="", metavar="TEXT", help="Only events that contain this.")
@click.option("--outside", is_flag=True, help="Print the log of external peers instead of a goal's.")
@json_option
def print_log(
    goal: str | None, session: str | None, kinds: tuple[str, ...], search: str, outside: bool, as_json: bool
) -> None:
    """Print a goal's events, oldest first.

    With --json each is a line with `seq`, `at`, `kind`, `session`, `text` and `data`.
    """
    if outside == (goal is not None):
        raise click.UsageError("Give either GOAL or --outside.")
    requested_kinds = [kind.lower() for value in kinds for kind in value.replace(",", " ").split()]
    if unknown := [kind for kind in requested_kinds if kind not in EventKind]:
        raise click.UsageError(
            f"--kind {unknown[0]!r} is not an event kind. Use one of {', '.join(EventKind)}."
        )
    request = GetEvents(
        call_broker(GetGoal(goal)).id if goal else "",
        session=session,
        kinds=list(map(EventKind, requested_kinds)),
        search=search,
    )
    is_empty = True
    for events in _iterate_pages(request):
        is_empty = False
        if as_json:
            _print_json_lines(events)
        else:
            print_lines(
                *(
                    format_hanging_indent(
                        formatting.format_event_prefix(event), formatting.format_event_text(event), "    "
                    )
                    for event in events
                )
            )
    if is_empty:
        print_lines("No events match.", to_stderr=True)


def _iterate_pages(request: GetEvents) -> Iterator[list[Event]]:
    with Client() as client:
        while (page := client.call(request)).events:
            yield page.events
            request = replace(request, after=page.seq)


def _print_json_lines(events: list[Event]) -> None:
    write_json(msgspec.json.Encoder().encode_lines(events))
