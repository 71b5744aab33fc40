"""Menus that are updated in place, so that an open menu does not flicker."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from PySide6.QtGui import QAction, QIcon
from PySide6.QtWidgets import QMenu

from lidloop.utils.text import format_single_line
from lidloop_desktop.ui import icons, theme


class MenuItem(NamedTuple):
    """One entry of a `Menu`, identified by `key` across updates.

    An item without `text` is a separator. An item without `callback` or `children` is a disabled caption.
    """

    key: str
    text: str = ""
    callback: Callable[[], object] | None = None
    children: Sequence[MenuItem] = ()
    tone: theme.Tone | None = None


def escape_label(text: str, is_exported: bool) -> str:
    """Escape `&` and `_`, which mark access keys. A panel draws an `is_exported` menu, over D-Bus."""
    text = format_single_line(text, 110)
    if not is_exported:
        return text.replace("&", "&&")
    # Qt converts only the first `&` to the D-Bus access key marker, so apply it to a zero-width space.
    return ("&\u200b" if "&" in text else "") + text.replace("_", "__")


class Menu(QMenu):
    """A menu that reuses its actions when `set_items` passes the same keys again."""

    def __init__(self, is_exported: bool = False) -> None:
        super().__init__()
        self._is_exported = is_exported
        self._items: dict[str, MenuItem] = {}
        self._actions: dict[str, QAction] = {}
        self._submenus: dict[str, Menu] = {}

    def set_items(self, items: Sequence[MenuItem]) -> None:
        previous_items, self._items = self._items, {item.key: item for item in items}
        for key in previous_items.keys() - self._items.keys():
            action = self._actions.pop(key)
            self.removeAction(action)
            if submenu := self._submenus.pop(key, None):
                submenu.close()
            (submenu or action).deleteLater()
        for index, item in enumerate(items):
            action = self._actions.get(item.key) or self._create_action(item)
            action.setText(escape_label(item.text, self._is_exported))
            action.setEnabled(bool(item.callback or item.children))
            if item.tone != previous_items.get(item.key, MenuItem("")).tone:
                action.setIcon(icons.create_dot_icon(item.tone) if item.tone else QIcon())
            if item.children:
                self._submenus[item.key].set_items(item.children)
            current_actions = self.actions()
            if index == len(current_actions):
                self.addAction(action)
            elif current_actions[index] is not action:
                self.insertAction(current_actions[index], action)

    def _create_action(self, item: MenuItem) -> QAction:
        if item.children:
            self._submenus[item.key] = Menu(self._is_exported)
            action = self._submenus[item.key].menuAction()
        else:
            action = QAction(self)
            action.setSeparator(not item.text)
            action.triggered.connect(lambda: self._run_callback(item.key))
        action.setMenuRole(QAction.MenuRole.NoRole)  # Otherwise macOS moves items based on their text.
        self._actions[item.key] = action
        return action

    def _run_callback(self, key: str) -> None:
        if (item := self._items.get(key)) and item.callback:
            item.callback()
