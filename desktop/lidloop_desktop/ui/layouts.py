"""Layouts and containers that take their children as constructor arguments."""

from collections.abc import Callable, Sequence

from PySide6.QtCore import Qt
from PySide6.QtWidgets import (
    QBoxLayout,
    QFrame,
    QHBoxLayout,
    QLayout,
    QScrollArea,
    QSplitter,
    QVBoxLayout,
    QWidget,
)

from lidloop_desktop.ui.text import PlainLabel

ALIGN_TOP = Qt.AlignmentFlag.AlignTop

type LayoutItem = QWidget | QLayout | tuple[QWidget | QLayout, int] | None
"""A child of a `Row` or `Column`. A tuple adds a stretch factor, and None is a stretchable spacer."""


class Row(QHBoxLayout):
    """A horizontal layout."""

    def __init__(self, *items: LayoutItem, spacing: int = 8, margin: int = 0) -> None:
        super().__init__()
        _populate_layout(self, items, spacing, margin)


class Column(QVBoxLayout):
    """A vertical layout."""

    def __init__(self, *items: LayoutItem, spacing: int = 8, margin: int = 0) -> None:
        super().__init__()
        _populate_layout(self, items, spacing, margin)


class EqualWidthRow(Row):
    """A horizontal layout whose widgets have equal widths and are aligned at the top."""

    def __init__(self, *widgets: QWidget) -> None:
        super().__init__(spacing=12)
        for widget in widgets:
            self.addWidget(widget, 1, ALIGN_TOP)


class Panel(QFrame):
    """A frame around a layout. `role` selects its style in theme.qss."""

    def __init__(self, layout: QLayout, role: str = "") -> None:
        super().__init__()
        self.setProperty("role", role)
        self.setLayout(layout)


class Card(Panel):
    """A bordered column with an optional heading."""

    def __init__(self, *items: LayoutItem, title: str = "") -> None:
        super().__init__(Column(PlainLabel(title, "heading"), *items, margin=14), "card")


class Separator(Panel):
    """A horizontal line."""

    def __init__(self) -> None:
        super().__init__(Row(), "separator")


class ScrollArea(QScrollArea):
    """A column that scrolls vertically."""

    def __init__(self, *items: LayoutItem, spacing: int = 12, margin: int = 20) -> None:
        super().__init__()
        self.setWidgetResizable(True)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setWidget(Panel(Column(*items, None, spacing=spacing, margin=margin)))


class Splitter(QSplitter):
    """Two widgets with a draggable divider. `sizes` gives their initial proportions."""

    def __init__(
        self, first: QWidget, second: QWidget, sizes: tuple[int, int], *, vertical: bool = False
    ) -> None:
        super().__init__(Qt.Orientation.Vertical if vertical else Qt.Orientation.Horizontal)
        self.setHandleWidth(12)
        self.setChildrenCollapsible(False)
        self.addWidget(first)
        self.addWidget(second)
        self.setSizes(list(sizes))


class WidgetList[T, W: QWidget](QWidget):
    """A column with one widget for each item. An unchanged item keeps its widget, focus and typed text."""

    def __init__(self, create_widget: Callable[[T], W], placeholder: str = "", spacing: int = 8) -> None:
        super().__init__()
        self._create_widget = create_widget
        self._entries: list[tuple[T, W]] = []
        self._placeholder = PlainLabel(placeholder, "muted")
        self._column = Column(self._placeholder, spacing=spacing)
        self.setLayout(self._column)

    def get_widgets(self) -> list[W]:
        return [widget for _, widget in self._entries]

    def set_items(self, items: Sequence[T]) -> None:
        old_entries, self._entries = self._entries, []
        for index, item in enumerate(items):
            old_index = next((i for i, (old_item, _) in enumerate(old_entries) if old_item == item), None)
            widget = self._create_widget(item) if old_index is None else old_entries.pop(old_index)[1]
            if self._column.indexOf(widget) != index:
                self._column.removeWidget(widget)
                self._column.insertWidget(index, widget)
            self._entries.append((item, widget))
        for _, widget in old_entries:
            self._column.removeWidget(widget)
            widget.hide()
            widget.deleteLater()
        self._placeholder.setVisible(not items and bool(self._placeholder.text()))
        if self.parentWidget():
            self.setVisible(bool(items or self._placeholder.text()))


def _populate_layout(layout: QBoxLayout, items: Sequence[LayoutItem], spacing: int, margin: int) -> None:
    layout.setSpacing(spacing)
    layout.setContentsMargins(margin, margin, margin, margin)
    for item in items:
        child, stretch = item if isinstance(item, tuple) else (item, 0)
        if child is None:
            layout.addStretch(1)
        elif isinstance(child, QWidget):
            layout.addWidget(child, stretch)
        else:
            layout.addLayout(child, stretch)
