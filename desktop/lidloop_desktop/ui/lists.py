"""A single-selection list whose rows have an indicator, a title and a subtitle."""

from collections.abc import Callable
from typing import NamedTuple

from PySide6.QtCore import QModelIndex, QPersistentModelIndex, QRect, QRectF, QSize, Qt
from PySide6.QtGui import QFontMetrics, QPainter
from PySide6.QtWidgets import QListWidget, QListWidgetItem, QStyle, QStyledItemDelegate, QStyleOptionViewItem

from lidloop.utils.text import format_single_line
from lidloop_desktop.ui import icons, theme

type ModelIndex = QModelIndex | QPersistentModelIndex


class ListRow(NamedTuple):
    """One row of a `SelectionList`. A row with an empty `key` is a heading and cannot be selected."""

    key: str
    title: str
    subtitle: str = ""
    tone: theme.Tone | None = None
    icon_name: str = ""
    badge_count: int = 0


class SelectionList(QListWidget):
    """A list that calls `on_select` with a row's key whenever the selection changes."""

    def __init__(self, name: str, on_select: Callable[[str], None], role: str = "") -> None:
        super().__init__()
        self.rows: list[ListRow] = []
        self.current_key = ""
        self._on_select = on_select
        self.setAccessibleName(name)
        self.setProperty("role", role)
        self.setMouseTracking(True)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setVerticalScrollMode(QListWidget.ScrollMode.ScrollPerPixel)
        self.setItemDelegate(_RowDelegate(self))
        self.currentRowChanged.connect(
            lambda index: self.select_key(self.rows[index].key if index >= 0 else "")
        )

    def set_rows(self, rows: list[ListRow]) -> None:
        """Replace the rows and keep the selection. If the selected key is gone, select the first row."""
        if rows == self.rows:
            return
        self.blockSignals(True)
        while self.count() > len(rows):
            self.takeItem(self.count() - 1)
        self.rows = rows  # Not earlier: Qt requests an item's size hint while it removes the item.
        selectable_flags = Qt.ItemFlag.ItemIsEnabled | Qt.ItemFlag.ItemIsSelectable
        for index, row in enumerate(rows):
            item = self.item(index) or QListWidgetItem(self)
            # The delegate paints the row. This text is for screen readers and keyboard search.
            item.setText(format_single_line(f"{row.title} {row.subtitle}", 300))
            item.setFlags(selectable_flags if row.key else Qt.ItemFlag.NoItemFlags)
        self.blockSignals(False)
        self.scheduleDelayedItemsLayout()
        self.select_key(self.current_key)

    def select_key(self, key: str) -> None:
        index_by_key = {row.key: index for index, row in enumerate(self.rows) if row.key}
        key = key if key in index_by_key else next(iter(index_by_key), "")
        previous_key, self.current_key = self.current_key, key
        if key:
            self.setCurrentRow(index_by_key[key])
        if key != previous_key:
            self._on_select(key)


class _RowDelegate(QStyledItemDelegate):
    def __init__(self, view: SelectionList) -> None:
        super().__init__(view)
        self._view = view

    def sizeHint(self, option: QStyleOptionViewItem, index: ModelIndex) -> QSize:
        line_count = 2 if self._view.rows[index.row()].subtitle else 1
        return QSize(60, line_count * self._view.fontMetrics().height() + 16)

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: ModelIndex) -> None:
        row = self._view.rows[index.row()]
        rect = option.rect.adjusted(1, 1, -1, -1)
        painter.save()
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        self._draw_background(painter, rect, option.state)
        line_rect = QRect(rect.x() + 8, rect.y() + 6, rect.width() - 16, self._view.fontMetrics().height())
        center_y = line_rect.y() + line_rect.height() / 2
        painter.setPen(Qt.PenStyle.NoPen)
        if row.icon_name:
            icon_rect = QRectF(line_rect.x(), center_y - 8, 16, 16)
            icons.draw_svg(painter, row.icon_name, theme.get_color("muted"), icon_rect)
        elif row.tone:
            painter.setBrush(theme.get_indicator_color(row.tone))
            painter.drawEllipse(QRectF(line_rect.x() + 4, center_y - 4, 8, 8))
        line_rect.adjust(24 if row.icon_name or row.tone else 0, 0, 0, 0)
        if row.badge_count:
            badge_rect = QRect(line_rect.right() - 24, line_rect.y(), 26, line_rect.height())
            painter.setBrush(theme.get_tint("warning"))
            painter.drawRoundedRect(badge_rect, 6, 6)
            painter.setFont(theme.get_font(0.9, bold=True))
            painter.setPen(theme.get_color("warning"))
            painter.drawText(badge_rect, Qt.AlignmentFlag.AlignCenter, str(row.badge_count))
            line_rect.setRight(badge_rect.left() - 4)
        if row.key:
            draw_elided_text(painter, line_rect, row.title, 1, "text")
            draw_elided_text(
                painter, line_rect.translated(0, line_rect.height() + 1), row.subtitle, 0.9, "muted"
            )
        else:
            draw_elided_text(painter, line_rect.translated(0, 6), row.title, 0.9, "muted")
        painter.restore()

    def _draw_background(self, painter: QPainter, rect: QRect, state: QStyle.StateFlag) -> None:
        keyboard_focus = QStyle.StateFlag.State_HasFocus | QStyle.StateFlag.State_KeyboardFocusChange
        has_focus_ring = (
            state & keyboard_focus == keyboard_focus and self._view.property("role") == "frameless"
        )
        painter.setPen(theme.get_color("accent") if has_focus_ring else Qt.GlobalColor.transparent)
        if state & QStyle.StateFlag.State_Selected:
            painter.setBrush(theme.get_color("selection"))
        elif state & QStyle.StateFlag.State_MouseOver and state & QStyle.StateFlag.State_Enabled:
            painter.setBrush(theme.get_tint("muted"))
        else:
            return
        painter.drawRoundedRect(QRectF(rect).adjusted(0.5, 0.5, -0.5, -0.5), 6, 6)


def draw_elided_text(painter: QPainter, rect: QRect, text: str, font_scale: float, color_name: str) -> None:
    painter.setFont(theme.get_font(font_scale))
    painter.setPen(theme.get_color(color_name))
    elided_text = QFontMetrics(painter.font()).elidedText(
        format_single_line(text, 300), Qt.TextElideMode.ElideRight, rect.width()
    )
    painter.drawText(rect, Qt.AlignmentFlag.AlignVCenter, elided_text)
