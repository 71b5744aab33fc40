"""The Evidence tab: check results and verifier verdicts, newest first."""

from PySide6.QtGui import QTextCursor
from PySide6.QtWidgets import QWidget

from lidloop.protocol.enums import EvidenceKind
from lidloop.protocol.records import RESULT_SUBJECT, CommandRecord, Evidence, GoalDetail, Verdict
from lidloop_desktop import formatting
from lidloop_desktop.actions import AppActions
from lidloop_desktop.ui.layouts import Card, Column, Row, ScrollArea, Splitter, WidgetList
from lidloop_desktop.ui.lists import ListRow, SelectionList
from lidloop_desktop.ui.text import ElidedLabel, PlainLabel, StatusBadge, TextViewer
from lidloop_desktop.ui.theme import Tone
from lidloop_desktop.window.tabs.base import Tab

_KIND_TITLES = {
    EvidenceKind.BASELINE: "Checks before the work",
    EvidenceKind.CHECKS: "Checks on the result",
    EvidenceKind.PROTECTED: "Checks with the original tests",
    EvidenceKind.ORIGINAL_CONFIGURATION: "Checks with the original configuration",
    EvidenceKind.ORIGINAL_CODE: "New tests on the original code",
    EvidenceKind.VERIFIER: "Verdict on the result",
}
_VERDICT_TONES: dict[str, Tone] = {"pass": "success", "fail": "error", "unverified": "warning"}


class EvidenceTab(Tab):
    """Lists the evidence records, and shows the verdicts and commands of the selected one."""

    def __init__(self, actions: AppActions, goal: GoalDetail) -> None:
        super().__init__(actions, goal)
        self._evidence_list = SelectionList("Evidence", self._show_evidence)
        self._metadata_label = PlainLabel("Nothing has been checked yet.", "muted")
        self._cards = WidgetList(self._create_card, spacing=10)
        details = ScrollArea(self._metadata_label, self._cards, margin=0)
        self.setLayout(Column(Splitter(self._evidence_list, details, (240, 700)), margin=20))

    def refresh(self) -> None:
        self._evidence_list.set_rows(
            [_build_evidence_row(evidence) for evidence in reversed(self.goal.evidence)]
        )

    def _show_evidence(self, key: str) -> None:
        evidence = next(evidence for evidence in self.goal.evidence if str(evidence.id) == key)
        time_text = formatting.format_timestamp(evidence.created_at)
        self._metadata_label.set_text(
            formatting.join_with_dots(f"By {evidence.by}", f"commit {evidence.commit[:10]}", time_text)
        )
        self._cards.set_items([*evidence.verdicts, *evidence.commands])

    def _create_card(self, item: Verdict | CommandRecord) -> QWidget:
        if isinstance(item, CommandRecord):
            return _create_command_card(item)
        badge = StatusBadge(item.verdict.capitalize(), _VERDICT_TONES[item.verdict])
        return Card(
            Row(badge, (ElidedLabel(self._format_item_title(item.id), "heading"), 1)),
            PlainLabel(item.evidence),
        )

    def _format_item_title(self, item_id: str) -> str:
        """Return `item_id`, such as "criterion-2", followed by the text of that contract item."""
        contract = self.goal.contract
        texts_by_id = {
            "outcome": contract.outcome,
            **{f"constraint-{number}": text for number, text in enumerate(contract.constraints, 1)},
            **{f"criterion-{number}": text for number, text in enumerate(contract.done.criteria, 1)},
            **{f"correction-{correction.id}": correction.text for correction in self.goal.corrections},
        }
        return f"{item_id}: {texts_by_id[item_id]}" if item_id in texts_by_id else item_id


def _create_command_card(record: CommandRecord) -> QWidget:
    label = "Stopped" if record.exit_code is None else f"Exit {record.exit_code}"
    badge = StatusBadge(label, "success" if record.exit_code == 0 else "error")
    header = Row(badge, (ElidedLabel(record.command, "heading"), 1))
    if not record.output and len(record.command) <= 40:
        return Card(header)
    output_viewer = TextViewer(f"$ {record.command}\n{record.output}".rstrip(), (1, 18), monospace=True)
    output_viewer.moveCursor(QTextCursor.MoveOperation.End)  # A test run prints its summary last.
    return Card(header, output_viewer)


def _build_evidence_row(evidence: Evidence) -> ListRow:
    title = (
        _KIND_TITLES[evidence.kind]
        if evidence.subject == RESULT_SUBJECT
        else f"Verdict on {evidence.subject}"
    )
    failure_tone: Tone = (
        "muted" if evidence.kind in (EvidenceKind.BASELINE, EvidenceKind.ORIGINAL_CODE) else "error"
    )
    time_text = formatting.format_timestamp(evidence.created_at)
    subtitle = formatting.join_with_dots("passed" if evidence.passed else "did not pass", time_text)
    return ListRow(str(evidence.id), title, subtitle, "success" if evidence.passed else failure_tone)
