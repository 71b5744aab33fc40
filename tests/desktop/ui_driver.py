"""Finds and operates the app's widgets in the test's own process."""

from PySide6.QtWidgets import QAbstractButton, QApplication, QLabel, QPlainTextEdit, QTextEdit
from pytestqt.qt_compat import qt_api
from pytestqt.qtbot import QtBot

from tests.support.polling import TIMEOUT_SECONDS

UNSAFE_TEXT = "a && b_c <b>bold</b> \x1b[31m \u202eexe.txt"
ESCAPED_TEXT = "a && b_c <b>bold</b> \\x1b[31m \\u202eexe.txt"
VIETNAMESE_TEXT = "Xuất dữ liệu từng dòng, đừng tải cả bảng"


class UiDriver:
    """User actions that run Qt's event loop, through `qtbot`, until their target exists."""

    def __init__(self, qtbot):
        self.qtbot = qtbot

    def wait_until(self, predicate):
        """Process events until `predicate` returns a true value, and return that value."""
        value = None

        def evaluate_predicate():
            nonlocal value
            return bool(value := predicate())

        self.qtbot.waitUntil(evaluate_predicate, timeout=TIMEOUT_SECONDS * 1000)
        return value

    def wait_for_text(self, widget, text):
        def assert_text_is_visible():
            visible_text = get_visible_text(widget)
            assert text in visible_text, f"{text!r} is not in:\n{visible_text[:4000]}"

        self.qtbot.waitUntil(assert_text_is_visible, timeout=TIMEOUT_SECONDS * 1000)

    def wait_for_window(self, title):
        return self.wait_until(lambda: find_window(title))

    def click_button(self, widget, label):
        self.wait_until(lambda: find_button(widget, label)).click()

    def trigger_menu_item(self, menu, *prefixes):
        self.wait_until(lambda: find_menu_item(menu, *prefixes)).trigger()

    def open_tab(self, controller, goal_id, tab_name):
        window = controller.show_window(goal_id)
        self.wait_until(lambda: window.sidebar.current_key == goal_id)
        window.page.show_tab(tab_name)
        return self.wait_until(lambda: window.page.current_tab)

    def open_checkpoint(self, controller, checkpoint):
        self.wait_until(lambda: controller.broker.get_checkpoint(checkpoint.id))
        controller.open_checkpoint(checkpoint.id)
        return find_window("Checkpoint")

    def close_windows(self):
        QApplication.closeAllWindows()
        self.qtbot.wait(10)  # Closed windows are deleted by the event loop.


def create_standalone_driver():
    """Return a driver for a script that does not run under pytest."""
    qt_api.set_qt_api("pyside6")
    return UiDriver(QtBot(request=None))


def find_window(title):
    windows = QApplication.topLevelWidgets()
    return next((window for window in windows if window.isVisible() and window.windowTitle() == title), None)


def find_button(widget, label):
    """Return the visible and enabled button with `label`, or None."""
    buttons = [button for button in widget.findChildren(QAbstractButton) if button.text().strip() == label]
    return next((button for button in buttons if button.isVisible() and button.isEnabled()), None)


def find_menu_item(menu, prefix, *submenu_prefixes):
    """Return the action whose text starts with the last prefix. The other prefixes select its submenus."""
    action = next((action for action in menu.actions() if action.text().startswith(prefix)), None)
    return find_menu_item(action.menu(), *submenu_prefixes) if action and submenu_prefixes else action


def get_visible_text(widget):
    labels = [label.text() for label in widget.findChildren(QLabel) if label.isVisible()]
    editors = [*widget.findChildren(QPlainTextEdit), *widget.findChildren(QTextEdit)]
    return "\n".join(labels + [editor.toPlainText() for editor in editors if editor.isVisible()])


def fill_form(title, **values):
    """Set the fields of the dialog `title`, and return the dialog. `budget__cost` is the key budget.cost."""
    dialog = find_window(title)
    for key, value in values.items():
        dialog.binding.fields_by_key[key.replace("__", ".")].set_editor_value(value)
    return dialog
