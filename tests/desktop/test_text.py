import pytest
from PySide6.QtGui import QTextDocument
from PySide6.QtWidgets import QLabel

from lidloop_desktop.ui.menus import Menu, MenuItem
from lidloop_desktop.ui.text import MAX_LINE_LENGTH, ElidedLabel, PlainLabel, TextViewer
from lidloop_desktop.window.tabs.report import MarkdownViewer
from tests.desktop.ui_driver import ESCAPED_TEXT, UNSAFE_TEXT, VIETNAMESE_TEXT

pytestmark = pytest.mark.usefixtures("ui")


def test_a_label_shows_markup_and_control_characters_as_text():
    label = PlainLabel(UNSAFE_TEXT, wrap=False)
    assert label.text() == ESCAPED_TEXT
    assert label.sizeHint().width() >= label.fontMetrics().horizontalAdvance(ESCAPED_TEXT)
    assert QLabel(f"<b></b>{ESCAPED_TEXT}").sizeHint().width() < label.sizeHint().width()


def test_a_tooltip_shows_markup_as_text():
    document = QTextDocument()
    document.setHtml(ElidedLabel(UNSAFE_TEXT * 2).toolTip())
    assert document.toPlainText() == ESCAPED_TEXT * 2


def test_a_megabyte_line_is_split_without_loss():
    text = "x" * 2**20 + "; rm -rf ~"
    lines = TextViewer(text).toPlainText().split("\n")
    assert "".join(lines) == text
    assert max(map(len, lines)) == MAX_LINE_LENGTH


def test_vietnamese_text_is_not_altered():
    assert PlainLabel(VIETNAMESE_TEXT).text() == VIETNAMESE_TEXT
    assert TextViewer(VIETNAMESE_TEXT).toPlainText() == VIETNAMESE_TEXT
    assert ElidedLabel(VIETNAMESE_TEXT).text() == VIETNAMESE_TEXT


def test_a_report_renders_no_html_and_loads_no_image(tmp_path):
    viewer = MarkdownViewer()
    viewer.set_markdown(f"# Title\n\n<b>bold</b> ![secret]({tmp_path}/a.png)")
    assert "<b>bold</b>" in viewer.toPlainText()
    assert "<img" not in viewer.toHtml()


def test_a_menu_label_has_no_access_key_or_second_line():
    menu = Menu()
    menu.set_items([MenuItem("key", f"{UNSAFE_TEXT}\n\tmore", print)])
    assert menu.actions()[0].iconText() == f"{ESCAPED_TEXT} more"


def test_a_menu_is_updated_in_place_and_runs_the_latest_callback():
    menu, calls = Menu(), []
    submenu_item = MenuItem("b", "B", children=[MenuItem("c", "C", print)])
    menu.set_items([MenuItem("a", "A", lambda: calls.append("old")), submenu_item])
    kept_action, removed_action = menu.actions()
    menu.set_items([MenuItem("new", "New"), MenuItem("a", "A again", lambda: calls.append("new"))])
    assert [action.text() for action in menu.actions()] == ["New", "A again"]
    assert menu.actions()[1] is kept_action
    assert removed_action not in menu.actions()
    kept_action.trigger()
    assert calls == ["new"]
