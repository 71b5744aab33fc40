import pytest

from lidloop_desktop.window.tabs import changes
from tests.desktop.ui_driver import find_button, get_visible_text
from tests.mock_api.script import call_tool
from tests.support.goals import FINISH, FIX, SOLVE, WAIT


@pytest.fixture
def open_changes(ui, controller, launch_goal):
    """A function that completes a goal which also runs `command`, and returns its Changes tab."""

    def open_changes(command):
        goal = launch_goal({"solo": [FIX, call_tool("Bash", command=command), FINISH, WAIT]})
        goal.wait_for_state("done")
        tab = ui.open_tab(controller, goal.id, "Changes")
        ui.wait_until(lambda: tab.file_list.rows)
        return tab

    return open_changes


def test_apply_reports_a_conflict_and_succeeds_once_it_is_resolved(ui, controller, launch_goal, project):
    goal = launch_goal(SOLVE)
    goal.wait_for_state("done")
    (project / "answer.txt").write_text("mine\n")
    tab = ui.open_tab(controller, goal.id, "Changes")
    ui.wait_for_text(tab, "+42")
    ui.click_button(tab, "Apply to my working tree")
    ui.wait_until(lambda: tab.status_label.property("role") == "error")
    assert (project / "answer.txt").read_text() == "mine\n"
    (project / "answer.txt").write_text("41\n")
    ui.click_button(tab, "Apply to my working tree")
    ui.wait_for_text(tab, "Changed 1 file")
    assert (project / "answer.txt").read_text() == "42\n"


def test_undo_is_offered_after_apply_and_never_overwrites_a_later_edit(ui, open_changes, project):
    tab = open_changes("echo new > new.txt")
    assert not find_button(tab, "Undo apply")
    ui.click_button(tab, "Apply to my working tree")
    ui.wait_for_text(tab, "Changed 2 files")
    (project / "answer.txt").write_text("43\n")
    ui.click_button(tab, "Undo apply")
    ui.wait_until(lambda: tab.status_label.property("role") == "error")
    assert "answer.txt" in tab.status_label.text()
    assert (project / "answer.txt").read_text() == "43\n"
    (project / "answer.txt").write_text("42\n")
    ui.click_button(tab, "Undo apply")
    ui.wait_for_text(tab, "Restored 2 files")
    assert (project / "answer.txt").read_text() == "41\n"
    assert not (project / "new.txt").exists()
    ui.wait_until(lambda: find_button(tab, "Apply to my working tree"))
    assert not find_button(tab, "Undo apply")


def test_a_long_file_is_split_without_loss_and_search_wraps_around(open_changes):
    tab = open_changes("seq -f 'Line %.0f.' 5000 > a-long.txt")
    assert "2 files changed." in get_visible_text(tab)
    subtitles = [row.subtitle for row in tab.file_list.rows[:2]]
    assert subtitles == ["+5,000 \N{MINUS SIGN}0 · part 1 of 3", "part 2 of 3"]
    full_diff = ""
    for row in tab.file_list.rows:
        tab.file_list.select_key(row.key)
        full_diff += tab.diff_viewer.toPlainText()
    assert "".join(f"+Line {number}.\n" for number in range(1, 5001)) in full_diff
    for text, expected_row in (("line 4999.", 2), ("LINE 7.", 0)):
        assert tab.find_text(text)
        assert tab.file_list.currentRow() == expected_row
        assert tab.diff_viewer.textCursor().selectedText().lower() == text.lower()
    assert not tab.find_text("Line 5001.")


def test_a_path_that_resembles_a_diff_header_does_not_hide_another_file(open_changes):
    tab = open_changes("mkdir 'z b' && echo decoy > 'z b/answer.txt'")
    assert [row.subtitle.partition(" · ")[2] for row in tab.file_list.rows] == ["", "z b"]
    assert "+42" in get_visible_text(tab)


def test_a_diff_over_the_size_limit_is_labeled_as_truncated(open_changes, monkeypatch):
    monkeypatch.setattr(changes, "MAX_DIFF_BYTES", 2000)
    assert "Only the start" in get_visible_text(open_changes("seq 1000 > a-long.txt"))


def test_apply_names_the_command_that_reinstalls_changed_dependencies(ui, open_changes):
    tab = open_changes("echo 'require example.test/alpha v1.0.0' > go.mod")
    ui.click_button(tab, "Apply to my working tree")
    ui.wait_for_text(tab, "To update your own installation, run: go mod download")
