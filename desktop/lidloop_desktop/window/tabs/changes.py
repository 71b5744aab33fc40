"""The Changes tab: the diff from the starting snapshot to the result, and the Apply and Undo buttons."""

from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from lidloop.errors import LidloopError
from lidloop.protocol.control import Apply, GetGoal, GetPatch, UndoApply
from lidloop.protocol.enums import CheckpointState, GoalState
from lidloop.protocol.records import ACTIVE_STATES, DONE_GATE_CHECKPOINT_KINDS, ENDED_STATES, GoalDetail
from lidloop_desktop import formatting
from lidloop_desktop.actions import AppActions
from lidloop_desktop.broker_client import LiveQuery
from lidloop_desktop.ui.layouts import Column, Row, Splitter
from lidloop_desktop.ui.lists import ListRow, SelectionList
from lidloop_desktop.ui.text import PlainLabel, TextViewer, find_next, set_style_property
from lidloop_desktop.ui.widgets import Button
from lidloop_desktop.window.tabs.base import Tab
from lidloop_desktop.window.widgets.diff import DiffChunk, DiffHighlighter, split_diff

MAX_DIFF_BYTES = 40_000_000
MAX_DIFF_CHUNKS = 10_000


class _LoadedDiff(NamedTuple):
    chunks_by_key: dict[str, DiffChunk]
    rows: list[ListRow]
    is_truncated: bool


class ChangesTab(Tab):
    """Shows the diff one chunk at a time, and applies it to the working tree or undoes that."""

    def __init__(self, actions: AppActions, goal: GoalDetail) -> None:
        super().__init__(actions, goal)
        self._chunks_by_key: dict[str, DiffChunk] = {}
        self._is_request_pending = False
        self._result_version: object = None
        self._patch_query = LiveQuery(
            self._broker, self, lambda: GetPatch(goal.id, binary=False), self._load_patch
        )
        self.file_list = SelectionList("Changed files", self._show_chunk)
        self.diff_viewer = TextViewer(monospace=True)
        self.diff_viewer.setAccessibleName("Diff")
        self._highlighter = DiffHighlighter(self.diff_viewer.document())
        self._summary_label, self.status_label = PlainLabel("Reading the changes…", "muted"), PlainLabel()
        self._undo_button = Button(
            "Undo apply", lambda: self._change_working_tree(UndoApply(goal.id), "Restored")
        )
        self._apply_button = Button(
            "", lambda: self._change_working_tree(Apply(goal.id), "Changed"), "primary"
        )
        header = Row((self._summary_label, 1), self._undo_button, self._apply_button)
        splitter = Splitter(self.file_list, self.diff_viewer, (240, 680))
        self.setLayout(Column(header, self.status_label, (splitter, 1), margin=20))

    def refresh(self) -> None:
        goal = self.goal
        can_apply = bool(self._chunks_by_key) and goal.state not in ACTIVE_STATES
        self._apply_button.setText("Apply again" if goal.applied else "Apply to my working tree")
        self._apply_button.setEnabled(can_apply and not self._is_request_pending)
        set_style_property(self._apply_button, "role", "" if goal.applied else "primary")
        self._undo_button.setVisible(goal.applied)
        self._undo_button.setEnabled(not self._is_request_pending)
        # The result changes only together with these values, and each diff costs the broker a git process.
        if (result_version := (goal.state, goal.tasks_done, len(goal.evidence))) != self._result_version:
            self._result_version = result_version
            self._patch_query.refresh()

    def find_text(self, text: str) -> bool:
        if self.diff_viewer.find(text):
            return True
        keys, lowercase_text = list(self._chunks_by_key), text.lower()
        next_index = self.file_list.currentRow() + 1
        for key in keys[next_index:] + keys[:next_index]:
            if lowercase_text in self._chunks_by_key[key].text.lower():
                self.file_list.select_key(key)
                return find_next(self.diff_viewer, text)
        return False

    def _load_patch(self, path: str) -> None:
        self._broker.run_in_thread(
            self, partial(_read_diff, Path(path)), self._show_diff, self._actions.show_error
        )

    def _show_diff(self, diff: _LoadedDiff) -> None:
        key = self.file_list.current_key
        previous_chunk, self._chunks_by_key = self._chunks_by_key.get(key), diff.chunks_by_key
        self.file_list.set_rows(diff.rows)
        if self.file_list.current_key == key and diff.chunks_by_key.get(key) != previous_chunk:
            self._show_chunk(key)
        self._summary_label.set_text(self._format_summary(diff.is_truncated))
        self.refresh()

    def _format_summary(self, is_truncated: bool) -> str:
        goal = self.goal
        is_at_done_gate = any(
            checkpoint.state == CheckpointState.OPEN and checkpoint.kind in DONE_GATE_CHECKPOINT_KINDS
            for checkpoint in goal.checkpoints
        )
        if goal.state in ACTIVE_STATES and not goal.has_team and not is_at_done_gate:
            return "A solo goal's changes are shown when you pause it or when it reaches the done gate."
        if not self._chunks_by_key:
            return "No changes." if goal.state in ENDED_STATES else "No changes yet."
        files_text = formatting.format_count(
            len({chunk.path for chunk in self._chunks_by_key.values()}), "file"
        )
        summary = f"{files_text} changed."
        if is_truncated:
            summary = f"Only the start, {files_text}; `lidloop diff` prints the whole diff."
        if goal.state == GoalState.DONE or is_at_done_gate:
            return summary
        return f"{summary} The goal is not done, so nothing is proven."

    def _show_chunk(self, key: str) -> None:
        self.diff_viewer.set_text(self._chunks_by_key[key].text if key else "")

    def _change_working_tree(self, request: Apply | UndoApply, verb: str) -> None:
        """Send `request`, and report the number of changed files with the past-tense `verb`."""

        def handle_success(changed_paths: list[str]) -> None:
            files_text = formatting.format_count(len(changed_paths), "file")
            directory_text = formatting.format_path(self.goal.project_directory)
            text = f"{verb} {files_text} in {directory_text}."
            self._broker.send_request(
                self,
                GetGoal(request.goal),
                lambda goal: self._finish_request(f"{text} {goal.reinstall_notice}".strip(), "success"),
                lambda error: self._finish_request(text, "success"),
            )

        def handle_error(error: LidloopError) -> None:
            self._finish_request(str(error), "error")

        self._is_request_pending = True
        self.refresh()
        self._broker.send_request(self, request, handle_success, handle_error)

    def _finish_request(self, status_text: str, role: str) -> None:
        self.status_label.set_text(status_text, role)
        self._is_request_pending = False
        self.refresh()


def _read_diff(path: Path) -> _LoadedDiff:
    """Read and split the patch file at `path`, up to the limits. This runs on a worker thread."""
    with path.open("rb") as file:
        chunks = split_diff(file.read(MAX_DIFF_BYTES).decode(errors="replace"))
        has_more_bytes = bool(file.read(1))
    chunks_by_key: dict[str, DiffChunk] = {}
    for chunk in islice(chunks, MAX_DIFF_CHUNKS):
        key = f"{chunk.part_number} {chunk.path}"
        # A file that was replaced with a symlink appears twice, as a deletion and as a creation.
        chunks_by_key[f"new {key}" if key in chunks_by_key else key] = chunk
    rows = [_build_chunk_row(key, chunk) for key, chunk in chunks_by_key.items()]
    return _LoadedDiff(chunks_by_key, rows, is_truncated=has_more_bytes or next(chunks, None) is not None)


def _build_chunk_row(key: str, chunk: DiffChunk) -> ListRow:
    directory, _, file_name = chunk.path.rpartition("/")
    size_text = (
        f"+{chunk.added_count:,} \N{MINUS SIGN}{chunk.removed_count:,}" if chunk.part_number == 1 else ""
    )
    part_text = f"part {chunk.part_number} of {chunk.part_count}" if chunk.part_count > 1 else ""
    return ListRow(key, file_name, formatting.join_with_dots(size_text, part_text, directory))
