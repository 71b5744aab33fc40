"""Combines the message graph, the thread list and the messages of the selected thread."""

from PySide6.QtWidgets import QWidget

from lidloop.protocol.control import GetThread, ListThreads
from lidloop.protocol.records import Message, ThreadSummary
from lidloop_desktop import formatting
from lidloop_desktop.broker_client import BrokerClient, LiveQuery
from lidloop_desktop.ui import theme
from lidloop_desktop.ui.layouts import Column, Splitter
from lidloop_desktop.ui.lists import ListRow, SelectionList
from lidloop_desktop.window.widgets.conversation import ConversationEntry, ConversationView
from lidloop_desktop.window.widgets.message_graph import MessageGraph, ThreadEdge, get_thread_key


class ThreadBrowser(QWidget):
    """Shows the threads of the goal `goal_id` or, if it is empty, those of the external peers."""

    def __init__(self, broker: BrokerClient, goal_id: str) -> None:
        super().__init__()
        self._goal_id = goal_id
        self._edges_by_key: dict[str, ThreadEdge] = {}  # newest first
        self._addresses: list[str] = []
        self._active_addresses: set[str] = set()
        self._loaded_edge: ThreadEdge | None = None
        self._last_message_id = 0
        self._pending_key = ""
        self.thread_list = SelectionList("Threads", self._open_thread)
        self.graph = MessageGraph(self._format_address, self.thread_list.select_key)
        self._conversation = ConversationView("Messages", "No messages yet.")
        self._summaries_query = LiveQuery(broker, self, lambda: ListThreads(goal_id), self._show_threads)
        self._messages_query = LiveQuery(broker, self, self._build_thread_request, self._show_messages)
        navigation = Splitter(self.graph, self.thread_list, (340, 180), vertical=True)
        self.setLayout(Column(Splitter(navigation, self._conversation, (450, 450))))

    def refresh(self, addresses: list[str], active_addresses: set[str]) -> None:
        """Reload the threads. The graph shows `addresses` even if they have no messages."""
        self._addresses, self._active_addresses = addresses, active_addresses
        self._summaries_query.refresh()

    def select_latest_thread(self, address: str) -> None:
        if edge := next((edge for edge in self._edges_by_key.values() if address in edge.addresses), None):
            self.thread_list.select_key(edge.key)

    def select_when_available(self, first_address: str, second_address: str) -> None:
        """Select the thread between the two addresses as soon as it is listed."""
        self._pending_key = get_thread_key(first_address, second_address)

    def _format_address(self, address: str) -> str:
        return address.removeprefix(f"{self._goal_id}/")

    def _show_threads(self, summaries: list[ThreadSummary]) -> None:
        self._edges_by_key = _merge_directions(summaries)
        edges = sorted(
            self._edges_by_key.values(), key=lambda edge: formatting.get_natural_sort_key(edge.key)
        )
        self.thread_list.set_rows([self._build_thread_row(edge) for edge in edges])
        if self._pending_key in self._edges_by_key:
            self.thread_list.select_key(self._pending_key)
            self._pending_key = ""
        self._refresh_selection()

    def _build_thread_row(self, edge: ThreadEdge) -> ListRow:
        count_text = formatting.format_count(edge.message_count, "message")
        subtitle = formatting.join_with_dots(count_text, formatting.format_timestamp(edge.last_message_at))
        return ListRow(edge.key, " and ".join(map(self._format_address, edge.addresses)), subtitle)

    def _open_thread(self, key: str) -> None:
        self._last_message_id = 0
        self._conversation.clear()
        self._refresh_selection()

    def _refresh_selection(self) -> None:
        # The broker sends messages to every session, so its edges would obscure the others.
        edges = [edge for edge in self._edges_by_key.values() if "broker" not in edge.addresses]
        self.graph.set_data(self._addresses, self._active_addresses, edges, self.thread_list.current_key)
        if (edge := self._edges_by_key.get(self.thread_list.current_key)) and edge != self._loaded_edge:
            self._loaded_edge = edge
            self._messages_query.refresh()

    def _build_thread_request(self) -> GetThread:
        assert self._loaded_edge
        return GetThread(*self._loaded_edge.addresses)

    def _show_messages(self, messages: list[Message]) -> None:
        if new_messages := [message for message in messages if message.id > self._last_message_id]:
            self._last_message_id = new_messages[-1].id
            self._conversation.append_entries([self._build_entry(message) for message in new_messages])

    def _build_entry(self, message: Message) -> ConversationEntry:
        author = f"{self._format_address(message.sender)} → {self._format_address(message.to)}"
        time_text = formatting.format_timestamp(message.at, with_seconds=True)
        return ConversationEntry(
            author, time_text, message.text, theme.get_series_color(message.sender > message.to)
        )


def _merge_directions(summaries: list[ThreadSummary]) -> dict[str, ThreadEdge]:
    """Merge the two directions of each thread into one edge. Return the edges by key, newest first."""
    edges_by_key: dict[str, ThreadEdge] = {}
    for summary in sorted(summaries, key=lambda summary: -summary.last_at):
        edge = ThreadEdge(
            (min(summary.sender, summary.to), max(summary.sender, summary.to)), 0, summary.last_at
        )
        edge = edges_by_key.get(edge.key, edge)
        edges_by_key[edge.key] = edge._replace(message_count=edge.message_count + summary.message_count)
    return edges_by_key
