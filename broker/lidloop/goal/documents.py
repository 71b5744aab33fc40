"""Writes the Markdown files in a goal's directory. They are for reading; the store is authoritative."""

from lidloop.goal.criteria import get_judged_items
from lidloop.goal.report import escape_markdown, format_bullets, render_report
from lidloop.goal.store import GoalStore
from lidloop.protocol.records import Note
from lidloop.workspace.project import Result


def create_directory(store: GoalStore) -> None:
    store.directory.mkdir(parents=True, exist_ok=True)
    write_contract(store)


def write_contract(store: GoalStore) -> None:
    terms = [f"{item_id}: {text}" for item_id, text in get_judged_items(store).items()]
    terms += [f"check: {check}" for check in store.contract.done.checks]
    _write_document(store, "contract.md", f"# Contract\n\n{format_bullets(terms)}\n")


def write_plan(store: GoalStore) -> None:
    _write_document(store, "plan.md", f"{store.plan}\n")


def append_note(store: GoalStore, note: Note) -> None:
    with (store.directory / "notes.md").open("a") as file:
        file.write(f"- {note.kind}, {note.author}: {escape_markdown(note.text)}\n")


def write_report(store: GoalStore, result: Result) -> None:
    _write_document(store, "report.md", render_report(store, result))


def _write_document(store: GoalStore, filename: str, text: str) -> None:
    (store.directory / filename).write_text(text)
