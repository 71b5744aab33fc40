"""Tickets as people save them, and arguments that look like paths."""

from pathlib import Path

import pytest

from lidloop.cli.goal_sources import read_goal_sources
from lidloop.contract.tickets import read_ticket
from lidloop.errors import ErrorCode
from tests.support.errors import raises_error
from tests.support.projects import write_files

BODY = "Xuất từng dòng.\n\n---\n\n    indented code\n- [ ] It streams"
OUTCOME = f"Stream the export\n\n{BODY}"


@pytest.mark.parametrize(
    ("text", "expected_suffix"),
    [
        (f"# {OUTCOME}\n", ""),
        (f"\ufeff\n\n## Stream the export ##\n{BODY}\n\n".replace("\n", "\r\n"), ""),
        (f"Stream the export\n=====\n\n{BODY}".replace("\n", "\r"), ""),
        (OUTCOME, ""),
        (f"\x1b[32m#\xa0Stream\xa0the export\x1b[0m\n\n{BODY}", ""),
        (f"<!-- From a template -->\n# {OUTCOME}", "\n\n<!-- From a template -->"),
        (f"---\nTitle: 'Stream the export'\n---\n{BODY}", "\n\nTitle: 'Stream the export'"),
        (f"---\nlabels: [bug\n---\n\n# {OUTCOME}", "\n\nlabels: [bug"),
    ],
)
def test_the_title_comes_first_and_no_text_is_lost(tmp_path, text, expected_suffix):
    (tmp_path / "ticket.md").write_bytes(text.encode())
    assert read_ticket(tmp_path / "ticket.md") == OUTCOME + expected_suffix


@pytest.mark.parametrize(
    ("content", "expected_text"),
    [
        (b" \n", "no text"),
        (b"<!-- Describe the bug -->\n", "no text"),
        (OUTCOME.encode("utf-16"), "UTF-8"),
    ],
)
def test_an_empty_or_undecodable_ticket_is_refused(tmp_path, content, expected_text):
    (tmp_path / "ticket.md").write_bytes(content)
    with raises_error(ErrorCode.INVALID_FILE, expected_text):
        read_ticket(tmp_path / "ticket.md")


@pytest.fixture
def _ticket_directory(tmp_path, monkeypatch):
    names = ["README.md", "fix login.md", "tickets/one.md", "tickets/TWO.MD", "main.py", ".env"]
    write_files(tmp_path, {name: f"# Ticket {Path(name).stem}" for name in names})
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("_ticket_directory")
@pytest.mark.parametrize(
    ("arguments", "expected_outcomes"),
    [
        (["tickets/one.md", "tickets/TWO.MD", "./tickets/one.md"], ["Ticket one", "Ticket TWO"]),
        (["fix login.md"], ["Ticket fix login"]),
        (["Fix README.md"], ["Fix README.md"]),
        (["Write docs/install.md"], ["Write docs/install.md"]),
        (["src/a.py is described in README.md"], ["src/a.py is described in README.md"]),
        (["Refactor"], ["Refactor"]),
    ],
)
def test_an_argument_is_a_file_or_an_outcome(arguments, expected_outcomes):
    assert [source.table["outcome"] for source in read_goal_sources(tuple(arguments))] == expected_outcomes


@pytest.mark.usefixtures("_ticket_directory")
@pytest.mark.parametrize(
    ("arguments", "code", "expected_text"),
    [
        (["ticket.md"], ErrorCode.NOT_FOUND, "ticket.md does not exist"),
        (["tickets/on.md"], ErrorCode.NOT_FOUND, "Did you mean tickets/one.md?"),
        (["tickets/*.txt"], ErrorCode.NOT_FOUND, "does not exist"),
        (["tickets/three"], ErrorCode.NOT_FOUND, "does not exist"),
        (["tickets/add search.md"], ErrorCode.NOT_FOUND, "does not exist"),
        (["fix logni.md"], ErrorCode.NOT_FOUND, "Did you mean fix login.md?"),
        (["goal.yaml"], ErrorCode.NOT_FOUND, "does not exist"),
        (["tickets"], ErrorCode.INVALID_VALUE, "each of its tickets"),
        (["main.py"], ErrorCode.INVALID_VALUE, "neither a ticket"),
        ([".env"], ErrorCode.INVALID_VALUE, "neither a ticket"),
        (["Fix", "README.md"], ErrorCode.INVALID_VALUE, "in quotes"),
    ],
)
def test_an_argument_that_is_no_ticket_is_refused(arguments, code, expected_text):
    with raises_error(code, expected_text):
        read_goal_sources(tuple(arguments))
