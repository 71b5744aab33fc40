"""The page of external peers: their states and threads, and controls to message or mute one."""

from PySide6.QtWidgets import QWidget

from lidloop.protocol.control import MutePeer, SendUserMessage
from lidloop.protocol.enums import PeerState
from lidloop.protocol.peers import Peers
from lidloop.protocol.records import PeerInfo
from lidloop.utils.text import format_single_line
from lidloop_desktop import formatting
from lidloop_desktop.actions import EXTERNAL_PEERS_PAGE, AppActions
from lidloop_desktop.broker_client import LiveQuery
from lidloop_desktop.ui.layouts import Column, Panel, Splitter
from lidloop_desktop.ui.lists import ListRow, SelectionList
from lidloop_desktop.ui.text import PlainLabel, TextViewer
from lidloop_desktop.ui.theme import Tone
from lidloop_desktop.ui.widgets import Button
from lidloop_desktop.window.widgets.composer import Composer
from lidloop_desktop.window.widgets.threads import ThreadBrowser

_UNAVAILABLE_STATE_TONES: dict[PeerState, Tone] = {PeerState.OFFLINE: "muted", PeerState.MUTED: "error"}
_DESCRIPTION = "Claude Code, Codex and scripts that exchange messages with your goals and with each other."
_CONNECT_COMMANDS = "lidloop connect claude-code\nlidloop connect codex\nlidloop inbox --as NAME"


class ExternalPeersPage(QWidget):
    """Lists the registered peers that belong to no goal."""

    def __init__(self, actions: AppActions) -> None:
        super().__init__()
        self._actions = actions
        self._peers_by_name: dict[str, PeerInfo] = {}
        self._peers_query = LiveQuery(actions.broker, self, Peers, self._show_peers)
        self.peer_list = SelectionList("External peers", self._select_peer)
        self.thread_browser = ThreadBrowser(actions.broker, "")
        self._composer = Composer(actions, EXTERNAL_PEERS_PAGE, "Send", self._build_message_request)
        self._mute_button = Button("Mute", self._toggle_mute)
        self._peers_view = Splitter(
            Panel(Column(self.peer_list, self._mute_button)),
            Panel(Column((self.thread_browser, 1), self._composer)),
            (190, 730),
        )
        hint_label = PlainLabel("No peer has registered yet. Each of these commands registers one:")
        self._empty_view = Panel(
            Column(hint_label, TextViewer(_CONNECT_COMMANDS, (3, 3), monospace=True), None)
        )
        header = Column(PlainLabel("External peers", "title"), PlainLabel(_DESCRIPTION, "muted"), spacing=4)
        self.setLayout(Column(header, (self._peers_view, 1), (self._empty_view, 1), spacing=14, margin=24))
        self._peers_view.hide()

    def refresh(self) -> None:
        self._peers_query.refresh()

    def _show_peers(self, peers: list[PeerInfo]) -> None:
        peers = [
            peer for peer in peers if "/" not in peer.name
        ]  # A goal's sessions are named "GOAL/SESSION".
        self._peers_by_name = {peer.name: peer for peer in peers}
        self._peers_view.setVisible(bool(peers))
        self._empty_view.setVisible(not peers)
        self.peer_list.set_rows([_build_peer_row(peer) for peer in peers])
        available_names = [peer.name for peer in peers if peer.state not in _UNAVAILABLE_STATE_TONES]
        self.thread_browser.refresh(available_names, set(available_names))
        self._refresh_controls()

    def _select_peer(self, name: str) -> None:
        self.thread_browser.select_latest_thread(name)
        self._refresh_controls()

    def _build_message_request(self, text: str) -> SendUserMessage:
        self.thread_browser.select_when_available("user", self.peer_list.current_key)
        return SendUserMessage(self.peer_list.current_key, text)

    def _refresh_controls(self) -> None:
        if peer := self._peers_by_name.get(self.peer_list.current_key):
            self._mute_button.setText("Unmute" if peer.state == PeerState.MUTED else "Mute")
            self._composer.set_placeholder(f"Write to {format_single_line(peer.name, 80)}")

    def _toggle_mute(self) -> None:
        peer = self._peers_by_name[self.peer_list.current_key]
        request = MutePeer(peer.name, peer.state != PeerState.MUTED)
        self._actions.send_request(request, lambda _: self._actions.broker.changed.emit())


def _build_peer_row(peer: PeerInfo) -> ListRow:
    subtitle = formatting.join_with_dots(
        peer.state, f"{peer.unread} unread" if peer.unread else "", peer.about
    )
    return ListRow(peer.name, peer.name, subtitle, _UNAVAILABLE_STATE_TONES.get(peer.state, "success"))
