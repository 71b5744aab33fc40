"""The Overview tab: open checkpoints, the goal's status, its corrections and its contract."""

from functools import partial

from PySide6.QtWidgets import QGridLayout, QWidget

from lidloop.contract.goalfile import describe_grants
from lidloop.contract.types import Contract
from lidloop.protocol.control import AddCorrection, EventPage, GetEvents, WithdrawCorrection
from lidloop.protocol.enums import CheckpointState, EventKind
from lidloop.protocol.records import ENDED_STATES, Correction, GoalDetail
from lidloop_desktop import formatting
from lidloop_desktop.actions import AppActions
from lidloop_desktop.broker_client import LiveQuery
from lidloop_desktop.dialogs.checkpoint import CheckpointCard
from lidloop_desktop.ui.layouts import ALIGN_TOP, Card, Column, Panel, Row, ScrollArea, WidgetList
from lidloop_desktop.ui.text import PlainLabel, TextViewer
from lidloop_desktop.ui.widgets import Button
from lidloop_desktop.window.tabs.base import Tab
from lidloop_desktop.window.widgets.composer import Composer
lazy from lidloop_desktop.dialogs.amend import AmendDialog

MAX_LEAD_TEXT_LENGTH = 2000


class OverviewTab(Tab):
    """Shows what the goal is doing or waiting for, and lets the user answer and correct it."""

    def __init__(self, actions: AppActions, goal: GoalDetail) -> None:
        super().__init__(actions, goal)
        self._checkpoint_cards = WidgetList(partial(CheckpointCard, actions))
        self._warning_label = PlainLabel()
        self._warning_panel = Panel(Column(self._warning_label, margin=12), "warning")
        self._status_label = PlainLabel()
        self._lead_text_caption, self._lead_text_label = PlainLabel("", "small"), PlainLabel()
        self._last_event_seq = 0
        self._lead_text_query = LiveQuery(
            self._broker, self, self._build_lead_text_request, self._show_lead_text
        )
        self._correction_rows = WidgetList(self._create_correction_row)
        self._composer = Composer(actions, goal.id, "Add", partial(AddCorrection, goal.id))
        self._composer.set_placeholder(
            "Add a correction. Every session receives it. To change a check, use Amend."
        )
        self._corrections_card = Card(self._correction_rows, self._composer, title="Your corrections")
        self._contract_view = WidgetList[Contract, Panel](
            lambda contract: Panel(_create_contract_grid(contract))
        )
        self._amend_button = Button("Amend…", self._open_amend_dialog)
        content = ScrollArea(
            self._checkpoint_cards,
            self._warning_panel,
            Card(self._status_label, self._lead_text_caption, self._lead_text_label, title="Status"),
            self._corrections_card,
            Card(self._contract_view, Row(self._amend_button, None), title="Contract"),
        )
        self.setLayout(Column(content))

    def refresh(self) -> None:
        goal = self.goal
        is_ended = goal.state in ENDED_STATES
        self._checkpoint_cards.set_items(
            [checkpoint for checkpoint in goal.checkpoints if checkpoint.state == CheckpointState.OPEN]
        )
        self._status_label.set_text(_format_status(goal))
        self._warning_label.set_text("\n".join(goal.warnings))
        self._warning_panel.setVisible(bool(goal.warnings) and not is_ended)
        self._correction_rows.set_items([(correction, is_ended) for correction in goal.corrections])
        self._composer.setVisible(not is_ended)
        self._corrections_card.setVisible(bool(goal.corrections) or not is_ended)
        self._contract_view.set_items([goal.contract])
        self._amend_button.setVisible(not goal.is_over)
        self._lead_text_query.refresh()

    def _open_amend_dialog(self) -> None:
        self._actions.open_window(f"amend {self.goal.id}", lambda: AmendDialog(self._actions, self.goal))

    def _build_lead_text_request(self) -> GetEvents:
        lead_id = "coordinator" if self.goal.has_team else "solo"
        return GetEvents(
            self.goal.id,
            self._last_event_seq,
            last=True,
            session=lead_id,
            kinds=[EventKind.MODEL_TEXT],
            limit=1,
        )

    def _show_lead_text(self, page: EventPage) -> None:
        self._last_event_seq = page.seq
        for event in page.events:
            author = "coordinator" if self.goal.has_team else "session"
            self._lead_text_caption.set_text(
                f"The {author}'s latest text, at {formatting.format_timestamp(event.timestamp)}"
            )
            self._lead_text_label.set_text(event.text[:MAX_LEAD_TEXT_LENGTH])

    def _create_correction_row(self, item: tuple[Correction, bool]) -> QWidget:
        correction, is_goal_ended = item
        time_text = formatting.format_timestamp(correction.created_at)
        metadata = formatting.join_with_dots(time_text, "withdrawn" if correction.withdrawn else "")
        text_label = PlainLabel(correction.text, "muted" if correction.withdrawn else "")
        row = Row((text_label, 1), PlainLabel(metadata, "small", wrap=False))
        if not (is_goal_ended or correction.withdrawn):
            withdraw = partial(self._actions.send_request, WithdrawCorrection(self.goal.id, correction.id))
            row.addWidget(Button("Withdraw", withdraw, "link"))
        return Panel(row)


def _format_status(goal: GoalDetail) -> str:
    """Describe the goal's state. The remedy is omitted, since the page has buttons for its commands."""
    if goal.has_summary:
        description = f"The team's summary: {goal.detail}"
    else:
        description = goal.cause or f"{formatting.get_status(goal).label}."
    unproven_lines = [f"Not proven: {item}" for item in goal.unproven]
    return "\n".join(filter(None, [description, *unproven_lines, *goal.work_blockers, goal.result_location]))


def _create_contract_grid(contract: Contract) -> QGridLayout:
    developer_count, checks = contract.team.developers, contract.done.checks
    team_text = "One session"
    if developer_count == "auto":
        team_text = f"One session, which may delegate to up to {contract.team.max_developers} developers"
    elif developer_count:
        team_text = f"A coordinator and up to {formatting.format_count(developer_count, 'developer')}"
    widgets_by_title: dict[str, QWidget | None] = {
        "Outcome": PlainLabel(contract.outcome),
        "Constraints": _create_bullet_list(contract.constraints),
        "Checks": TextViewer("\n".join(checks), (1, 8), monospace=True) if checks else None,
        "Criteria": _create_bullet_list(contract.done.criteria),
        "Project": PlainLabel(formatting.format_path(contract.project_directory)),
        "Team": PlainLabel(formatting.join_with_dots(team_text, contract.team.model or "")),
        "Grants": _create_bullet_list(describe_grants(contract))
        or PlainLabel("Nothing outside its workspace", "muted"),
    }
    grid = QGridLayout()
    grid.setHorizontalSpacing(18)
    grid.setVerticalSpacing(8)
    grid.setColumnStretch(1, 1)
    rows = [(title, widget) for title, widget in widgets_by_title.items() if widget]
    for row_index, (title, widget) in enumerate(rows):
        grid.addWidget(PlainLabel(title, "muted", wrap=False), row_index, 0, ALIGN_TOP)
        grid.addWidget(widget, row_index, 1)
    return grid


def _create_bullet_list(lines: list[str]) -> QWidget | None:
    return (
        PlainLabel("\n".join(f"•  {line}" if len(lines) > 1 else line for line in lines)) if lines else None
    )
