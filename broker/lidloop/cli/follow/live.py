"""The live display: events scroll above the goal's sessions and budget bars.

All text is passed to rich as `Text`, so model output is never parsed as markup.
"""

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.rule import Rule
from rich.table import Table
from rich.text import Text

from lidloop.cli import formatting
from lidloop.cli.follow.display import PlainDisplay, is_displayed, summarize_event
from lidloop.protocol.enums import (
    EventKind,
    SessionState,
)
from lidloop.protocol.meters import get_budget_meters
from lidloop.protocol.records import Event, GoalDetail
from lidloop.utils.text import format_single_line

MAX_SESSIONS_SHOWN = 6
STYLES = {
    EventKind.TOOL_CALL: "dim",
    EventKind.SESSION: "dim",
    EventKind.TOOL_RESULT: "red",
    EventKind.MESSAGE: "cyan",
    EventKind.TASK: "green",
    EventKind.GATE: "magenta",
    EventKind.EVIDENCE: "magenta",
    EventKind.CHECKPOINT: "yellow",
    EventKind.PERMISSION_REQUEST: "yellow",
    EventKind.STALL: "yellow",
    EventKind.ESCALATION: "yellow",
    EventKind.STATE: "bold",
}


class LiveDisplay(PlainDisplay):
    """A terminal display with a status panel below the events."""

    def __init__(self, to_stderr: bool) -> None:
        super().__init__(to_stderr)
        self._console = Console(file=self.stream)
        self._live: Live | None = None

    def print_events(self, events: list[Event]) -> None:
        lines = [
            Text.assemble(
                (formatting.format_event_prefix(event), "dim"),
                (summarize_event(event), STYLES.get(event.kind, "")),
            )
            for event in filter(is_displayed, events)
        ]
        if lines:
            self._console.print(Text("\n").join(lines), no_wrap=True, overflow="ellipsis")

    def show_status(self, goal: GoalDetail) -> None:
        if self._live is None:
            self._live = Live(_StatusPanel(goal), console=self._console, transient=True, refresh_per_second=1)
            self._live.start()
        self._live.update(_StatusPanel(goal), refresh=True)

    def clear_status(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None


class _StatusPanel:
    """The sessions and budget bars. Each refresh renders them again, so the time advances between events."""

    def __init__(self, goal: GoalDetail) -> None:
        self._goal = goal

    def __rich__(self) -> RenderableType:
        goal = self._goal
        tasks = f" · {goal.tasks_done} of {goal.tasks_total} tasks" if goal.tasks_total else ""
        title = Text(f"{goal.id} · {formatting.format_state(goal)}{tasks} · Ctrl-C detaches")
        lines = [format_single_line(goal.detail, 300)] if goal.detail else []
        sessions = [session for session in goal.sessions if session.state != SessionState.ENDED]
        lines += [
            f"{session.id:11} {session.state:8} {format_single_line(session.description)}"
            for session in sessions[:MAX_SESSIONS_SHOWN]
        ]
        if len(sessions) > MAX_SESSIONS_SHOWN:
            lines.append(f"and {len(sessions) - MAX_SESSIONS_SHOWN} more")
        bars = Table.grid(padding=(0, 1))
        for meter in get_budget_meters(goal):
            color = "green" if meter.fraction < 0.8 else "yellow"
            bar = ProgressBar(1, meter.fraction, width=30, complete_style=color, finished_style="red")
            bars.add_row(Text(f"{meter.name:11}"), bar, Text(meter.text))
        rows = (Text(line, no_wrap=True, overflow="ellipsis") for line in lines)
        return Group(Rule(title, align="left", style="dim"), *rows, bars)
