"""A graph of the addresses that have exchanged messages. The thread list is its keyboard alternative."""

import math
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from PySide6.QtCore import QLineF, QPointF, QRectF, Qt
from PySide6.QtGui import QFontMetrics, QMouseEvent, QPainter, QPaintEvent, QPen
from PySide6.QtWidgets import QFrame

from lidloop.utils.text import format_single_line
from lidloop_desktop import formatting
from lidloop_desktop.ui import theme

MAX_NODES = 14
RECENT_MESSAGE_SECONDS = 30


class ThreadEdge(NamedTuple):
    """The messages in both directions between two full `addresses`, which are sorted."""

    addresses: tuple[str, str]
    message_count: int
    last_message_at: float

    @property
    def key(self) -> str:
        return get_thread_key(*self.addresses)


def get_thread_key(first_address: str, second_address: str) -> str:
    """Return the ID of a thread, which does not depend on the order of the addresses."""
    return " ".join(sorted((first_address, second_address)))


class MessageGraph(QFrame):
    """Draws addresses as nodes and threads as edges. A click calls `on_select` with a thread's key."""

    def __init__(self, format_address: Callable[[str], str], on_select: Callable[[str], None]) -> None:
        super().__init__()
        self._format_address, self._on_select = format_address, on_select
        self._edges: list[ThreadEdge] = []
        self._addresses: list[str] = []
        self._active_addresses: set[str] = set()
        self._selected_key, self._omitted_count = "", 0
        self.setProperty("role", "card")
        self.setMinimumSize(240, 200)
        self.setMouseTracking(True)

    def set_data(
        self, addresses: list[str], active_addresses: set[str], edges: list[ThreadEdge], selected_key: str
    ) -> None:
        """Replace the graph. `edges` are newest first. Past `MAX_NODES`, older edges are omitted."""
        ranked_edges = sorted(edges, key=lambda edge: edge.key != selected_key)
        degrees = Counter(address for edge in ranked_edges for address in edge.addresses)
        all_addresses = list(dict.fromkeys([*degrees, *addresses]))
        nodes, self._omitted_count = all_addresses[:MAX_NODES], len(all_addresses[MAX_NODES:])
        hub = max(nodes, key=lambda address: (address.endswith("/coordinator"), degrees[address]), default="")
        self._addresses = sorted(
            nodes, key=lambda address: (address != hub, formatting.get_natural_sort_key(address))
        )
        self._edges = [edge for edge in edges if all(address in nodes for address in edge.addresses)]
        self._active_addresses, self._selected_key = active_addresses, selected_key
        self.update()

    def get_node_positions(self) -> dict[str, QPointF]:
        """Return the center of each node. The hub is in the middle, and the others are on an ellipse."""
        center = QRectF(self.rect()).center()
        if len(self._addresses) == 2:
            offset = QPointF(self.width() / 4, 0)
            return dict(zip(self._addresses, (center - offset, center + offset), strict=True))
        positions = dict.fromkeys(self._addresses[:1], center)
        outer_addresses = self._addresses[1:]
        slot_count = (
            len(outer_addresses) | 1
        )  # With an even count, an edge between opposite nodes crosses the hub.
        for index, address in enumerate(outer_addresses):
            angle = 2 * math.pi * (index + 0.25) / slot_count + math.pi
            x, y = math.cos(angle) * (self.width() / 2 - 56), math.sin(angle) * (self.height() / 2 - 28)
            positions[address] = center + QPointF(x, y)
        return positions

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        positions = self.get_node_positions()
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            for edge in self._edges:
                _draw_edge(painter, _get_edge_line(edge, positions), edge, edge.key == self._selected_key)
            for address, position in positions.items():
                _draw_node(
                    painter, position, self._format_address(address), address in self._active_addresses
                )
            if self._omitted_count:
                _draw_label(painter, QPointF(48, self.height() - 16), f"{self._omitted_count} more", "muted")

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        is_clickable = self._find_edge_at(event.position()) is not None
        self.setCursor(Qt.CursorShape.PointingHandCursor if is_clickable else Qt.CursorShape.ArrowCursor)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        if edge := self._find_edge_at(event.position()):
            self._on_select(edge.key)

    def _find_edge_at(self, point: QPointF) -> ThreadEdge | None:
        """Return the newest edge of the node at `point`, or else the edge that passes near `point`."""
        positions = self.get_node_positions()
        for address, position in positions.items():
            if abs(position.x() - point.x()) < 40 and abs(position.y() - point.y()) < 14:
                return next((edge for edge in self._edges if address in edge.addresses), None)
        distances = {
            edge: _get_distance_to_segment(point, _get_edge_line(edge, positions)) for edge in self._edges
        }
        nearest_edge = min(distances, key=distances.__getitem__, default=None)
        return nearest_edge if nearest_edge and distances[nearest_edge] < 12 else None


def _get_edge_line(edge: ThreadEdge, positions: dict[str, QPointF]) -> QLineF:
    return QLineF(positions[edge.addresses[0]], positions[edge.addresses[1]])


def _get_distance_to_segment(point: QPointF, segment: QLineF) -> float:
    direction = segment.p2() - segment.p1()
    projection = QPointF.dotProduct(point - segment.p1(), direction) / (segment.length() ** 2 or 1)
    return QLineF(point, segment.pointAt(min(max(projection, 0), 1))).length()


def _draw_edge(painter: QPainter, line: QLineF, edge: ThreadEdge, is_selected: bool) -> None:
    is_recent = time.time() - edge.last_message_at < RECENT_MESSAGE_SECONDS
    color_name = "accent" if is_selected else "placeholder" if is_recent else "border"
    painter.setPen(QPen(theme.get_color(color_name), min(1.2 + math.log2(edge.message_count) / 2, 4)))
    painter.drawLine(line)
    _draw_label(painter, line.center(), str(edge.message_count), "accent" if is_selected else "muted")


def _draw_label(painter: QPainter, center: QPointF, text: str, color_name: str) -> None:
    painter.setFont(theme.get_font(0.85))
    rect = _create_centered_rect(center, QFontMetrics(painter.font()).horizontalAdvance(text) + 10, 18)
    painter.setPen(Qt.PenStyle.NoPen)
    painter.setBrush(theme.get_color("surface"))
    painter.drawRoundedRect(rect, 9, 9)
    painter.setPen(theme.get_color(color_name))
    painter.drawText(rect, Qt.AlignmentFlag.AlignCenter, text)


def _draw_node(painter: QPainter, center: QPointF, name: str, is_active: bool) -> None:
    painter.setFont(theme.get_font(0.9))
    metrics = QFontMetrics(painter.font())
    text = metrics.elidedText(format_single_line(name, 80), Qt.TextElideMode.ElideMiddle, 88)
    rect = _create_centered_rect(center, metrics.horizontalAdvance(text) + 22, metrics.height() + 12)
    painter.setPen(theme.get_color("accent" if is_active else "border"))
    painter.setBrush(theme.get_color("selection" if is_active else "code"))
    painter.drawRoundedRect(rect, rect.height() / 2, rect.height() / 2)
    painter.setPen(theme.get_color("text"))
    painter.drawText(rect, Qt.AlignmentFlag.AlignCenter, text)


def _create_centered_rect(center: QPointF, width: float, height: float) -> QRectF:
    return QRectF(center.x() - width / 2, center.y() - height / 2, width, height)
