"""The Sessions tab."""

import shiboken6

from lidloop.protocol.control import GetTranscript
from lidloop.protocol.enums import SessionState, TurnKind
from lidloop.protocol.records import ACTIVE_STATES, GoalDetail, Session, Turn
from lidloop_desktop import formatting
from lidloop_desktop.actions import AppActions
from lidloop_desktop.ui import theme
from lidloop_desktop.ui.layouts import Column, Panel, Splitter
from lidloop_desktop.ui.lists import ListRow, SelectionList
from lidloop_desktop.ui.text import ElidedLabel, find_next
from lidloop_desktop.ui.widgets import is_scrolled_to_end
from lidloop_desktop.window.tabs.base import Tab
from lidloop_desktop.window.widgets.conversation import ConversationEntry, ConversationView
from lidloop_desktop.window.widgets.paging import Pager

PAGE_SIZE = 60


class SessionsTab(Tab):
    """Lists the goal's sessions, and follows the transcript of the selected one."""

    def __init__(self, actions: AppActions, goal: GoalDetail) -> None:
        super().__init__(actions, goal)
        self._pager: Pager[Turn] | None = None
        self._session_list = SelectionList("Sessions", self._load_transcript)
        self._metadata_label = ElidedLabel("", "small")
        self.conversation = ConversationView("Transcript", "Nothing yet.", self._load_older_turns)
        transcript_panel = Panel(Column(self._metadata_label, self.conversation))
        self.setLayout(Column(Splitter(self._session_list, transcript_panel, (220, 700)), margin=20))

    def refresh(self) -> None:
        self._session_list.set_rows([self._build_session_row(session) for session in self.goal.sessions])
        if (
            self._pager
            and self._pager.is_over_limit
            and is_scrolled_to_end(self.conversation.verticalScrollBar())
        ):
            self._load_transcript(self._session_list.current_key)
        elif self._pager:
            self._pager.load_newer()

    def find_text(self, text: str) -> bool:
        return find_next(self.conversation, text)

    def _load_older_turns(self) -> None:
        if self._pager:
            self._pager.load_older()

    def _build_session_row(self, session: Session) -> ListRow:
        state_text: str = session.state
        if self.goal.state not in ACTIVE_STATES and session.state != SessionState.ENDED:
            state_text = self.goal.state
        elif session.state == SessionState.WAITING and session.waiting_for:
            state_text = f"waits for {session.waiting_for}"
        subtitle = formatting.join_with_dots(state_text, session.description)
        return ListRow(
            session.id, session.id, subtitle, "accent" if state_text == SessionState.WORKING else "muted"
        )

    def _load_transcript(self, session_id: str) -> None:
        if self._pager:
            shiboken6.delete(self._pager)
            self._pager = None
        self.conversation.clear()
        session = next(session for session in self.goal.sessions if session.id == session_id)
        self._metadata_label.set_text(
            formatting.join_with_dots(session.role, session.model, session.description)
        )
        self._pager = Pager(
            self._broker,
            self,
            GetTranscript(self.goal.id, session_id, limit=PAGE_SIZE),
            lambda turns: self.conversation.prepend_entries(
                [_build_entry(session_id, turn) for turn in turns]
            ),
            lambda turns: self.conversation.append_entries(
                [_build_entry(session_id, turn) for turn in turns]
            ),
        )


def _build_entry(session_id: str, turn: Turn) -> ConversationEntry:
    caption = f"step {turn.step} · {formatting.format_timestamp(turn.timestamp, with_seconds=True)}"
    if turn.kind == TurnKind.ASSISTANT:
        return ConversationEntry(session_id, caption, turn.text, theme.get_color("accent"))
    if turn.kind == TurnKind.SUMMARY:
        color = theme.get_color("warning")
        return ConversationEntry(
            "Compaction summary", caption, turn.text, color, monospace=True, highlighted=True
        )
    # The broker writes the API's "user" turns, so they must not be attributed to the user.
    author = "Tool result" if turn.kind == TurnKind.RESULT else "Input"
    return ConversationEntry(author, caption, turn.text, theme.get_color("muted"), monospace=True)
