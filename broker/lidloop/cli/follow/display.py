"""The plain-text display of a followed goal, and the selection of events that displays show."""

import sys

from lidloop.cli import formatting
from lidloop.cli.output import print_lines
from lidloop.protocol.enums import (
    EventKind,
)
from lidloop.protocol.events import MessageEvent, ToolCallEvent, ToolResultEvent
from lidloop.protocol.records import Event, GoalDetail
from lidloop.utils.text import format_single_line

HIDDEN_EVENT_KINDS = (
    EventKind.SPEND,
    EventKind.ACTIVITY,
    EventKind.NOTIFICATION,
    EventKind.PREFLIGHT,
    EventKind.WARNING,
)
# The effect of each of these tools has its own event.
HIDDEN_TOOLS = ("Plan", "Assign", "Verify", "Resolve", "Report", "SendMessage", "Note", "Checkpoint", "Wait")


def is_displayed(event: Event) -> bool:
    """Return whether a display shows `event`. `lidloop log` shows all events."""
    match event.payload:
        case MessageEvent(sender=sender):  # each message from the broker duplicates another event
            return sender != "broker"
        case ToolCallEvent(tool=tool):
            return tool not in HIDDEN_TOOLS
        case ToolResultEvent(is_error=is_error):
            return is_error
    return event.kind not in HIDDEN_EVENT_KINDS


def summarize_event(event: Event) -> str:
    if event.kind == EventKind.TOOL_RESULT:  # a failed command prints its cause last
        return format_single_line(" ".join(event.text.splitlines()[-2:]), 300)
    return format_single_line(formatting.format_event_text(event), 300)


class PlainDisplay:
    """A display that prints one line per event and no status."""

    def __init__(self, to_stderr: bool) -> None:
        self.to_stderr = to_stderr
        self.stream = sys.stderr if to_stderr else sys.stdout

    def print_lines(self, *lines: str) -> None:
        print_lines(*lines, to_stderr=self.to_stderr)

    def print_events(self, events: list[Event]) -> None:
        displayed = filter(is_displayed, events)
        self.print_lines(
            *(formatting.format_event_prefix(event) + summarize_event(event) for event in displayed)
        )

    def show_status(self, goal: GoalDetail) -> None:
        """Show the goal's state below the events, if the display supports it."""

    def clear_status(self) -> None:
        """Hide the status until the next `show_status`."""
