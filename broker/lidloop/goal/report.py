"""Renders a goal's report as Markdown."""

import re

from lidloop.goal.check_corrections import describe_unapplied_corrections
from lidloop.goal.checkpoints import format_answer
from lidloop.goal.criteria import get_judged_items
from lidloop.goal.publication import get_publication_notes
from lidloop.goal.store import GoalStore
from lidloop.protocol.enums import EvidenceKind, TaskState
from lidloop.protocol.meters import measure_budget
from lidloop.protocol.records import RESULT_SUBJECT, Goal, Task
from lidloop.workspace.project import Result

MAX_LISTED_FILES = 200
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>&#|~]")


def render_report(store: GoalStore, result: Result) -> str:
    """Render the stored records. Only the team's summary and the verifier's evidence come from a model."""
    goal = store.goal
    commit = store.internal_state.delivered_commit or result.commit
    proven, unproven = classify_claims(store, commit)
    changes = result.changed_paths[:MAX_LISTED_FILES]
    if omitted_count := len(result.changed_paths) - len(changes):
        changes.append(f"and {omitted_count} more")
    checkpoints = [
        f"{format_answer(checkpoint)}: {checkpoint.question} {checkpoint.note}"
        for checkpoint in store.checkpoints.table.get_all()
    ]
    notes = [
        f"{note.kind}, {note.author}: {note.text}" for note in store.notes.get_all() if note.kind != "fact"
    ]
    sections = {
        "The team's own summary" if goal.has_summary else "Why": escape_markdown(goal.detail),
        "What changed": format_bullets(changes) or "Nothing.",
        "What was proven": format_bullets(proven) or "Nothing.",
        "What was not proven": format_bullets(unproven) or "Nothing is left unproven.",
        "Tasks": format_bullets([format_task(task) for task in store.tasks.get_all()]),
        "Checkpoints": format_bullets(checkpoints),
        "Decisions and open questions": format_bullets(notes),
    }
    body = "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items() if text)
    return f"# {escape_markdown(goal.outcome)}\n\n{format_bullets(_list_facts(goal))}\n{body}"


def list_unproven(store: GoalStore, commit: str) -> list[str]:
    """Return everything that the user should check before trusting `commit` as the result."""
    return classify_claims(store, commit)[1]


def format_task(task: Task) -> str:
    """Format `task` on one line, with its state, unmet dependencies and paths."""
    is_blocked = task.dependencies and task.state == TaskState.QUEUED
    dependencies = f", after {' '.join(task.dependencies)}" if is_blocked else ""
    paths = f" [{', '.join(task.paths)}]" if task.paths else ""
    return f"{task.id} ({task.state.replace('_', ' ')}{dependencies}): {task.title}{paths}"


def format_bullets(lines: list[str]) -> str:
    return "\n".join(f"- {escape_markdown(line)}" for line in lines)


def escape_markdown(text: str) -> str:
    """Collapse `text` to one line, and escape the characters that Markdown would interpret."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.split()))


def _list_facts(goal: Goal) -> list[str]:
    time_meter, token_meter, cost_meter = measure_budget(goal)
    return [
        f"State: {goal.state}" + (f" ({goal.reason})" if goal.reason else ""),
        f"Project: {goal.project_directory}",
        f"Time: {time_meter.text}",
        f"Tokens: {token_meter.text}",
        f"Cost: {cost_meter.text}" + (" (scripted; nothing was spent)" if goal.demo else ""),
        *([f"Branch: {goal.branch}"] if goal.branch else []),
        *([goal.result_location] if goal.off_branch_count else []),
    ]


def classify_claims(store: GoalStore, commit: str) -> tuple[list[str], list[str]]:
    """Return the proven and the unproven claims. Only evidence about `commit` counts."""
    latest = {evidence.kind: evidence for evidence in store.find_evidence(RESULT_SUBJECT, commit)}
    proven, unproven = [], []

    checks = latest.get(EvidenceKind.CHECKS)
    exit_codes = {record.command: record.exit_code for record in checks.commands} if checks else {}
    for check in store.contract.done.checks:
        if exit_codes.get(check) == 0:
            proven.append(f"{check} exits 0 in a clean workspace")
        else:
            unproven.append(f"{check} {'fails' if check in exit_codes else 'was not run'} on this result")

    if (rerun := latest.get(EvidenceKind.PROTECTED)) and rerun.passed:
        proven.append("The checks also pass with the original tests and configuration")
    elif rerun and EvidenceKind.VERIFIER not in latest:  # otherwise the verifier's record has the details
        unproven.append("The checks fail with the original tests and configuration")
    if (reversed_run := latest.get(EvidenceKind.ORIGINAL_CODE)) and not reversed_run.passed:
        proven.append("The new tests fail on the original code")

    verification = latest.get(EvidenceKind.VERIFIER)
    verdicts = {verdict.id: verdict for verdict in verification.verdicts} if verification else {}
    unproven += verification.unproven if verification else []
    unapplied_corrections = describe_unapplied_corrections(store)
    for item_id, text in get_judged_items(store).items():
        if item_id in unapplied_corrections:
            unproven.append(f"{item_id}: {text} ({unapplied_corrections[item_id]})")
            continue
        verdict = verdicts.get(item_id)
        judgement = f"{verdict.verdict}; the verifier says: {verdict.evidence}" if verdict else "not judged"
        claims = proven if verdict and verdict.verdict == "pass" else unproven
        claims.append(f"{item_id}: {text} ({judgement})")
    return proven, unproven + get_publication_notes(store)
