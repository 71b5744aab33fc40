"""A session's system prompt, and the context message that it gets at its start and after each compaction."""

from lidloop.contract.amounts import format_cost, format_duration, format_tokens
from lidloop.contract.roles import Role
from lidloop.contract.types import SessionKind
from lidloop.goal.checkpoints import format_answer
from lidloop.goal.criteria import get_contract_items
from lidloop.goal.report import format_task
from lidloop.goal.store import GoalStore
from lidloop.protocol.enums import CheckpointState, TaskState
from lidloop.protocol.records import Correction, Session
from lidloop.session import markup
from lidloop.utils.text import format_list, truncate_middle
from lidloop_resources import render_prompt

MAX_CLOSED_RECORDS = 20  # closed tasks, and answered checkpoints, in a context message
MAX_WITHHELD_FILES = 20
MAX_QUESTION_BYTES = 400
NOTE_MARKUP_BYTES = 70


def build_system_prompt(store: GoalStore, kind: SessionKind, role: Role, root: str, window_size: int) -> str:
    """Build the system prompt of a session whose workspace is at `root`."""
    contract, permissions = store.contract, store.contract.permissions
    sections = [
        render_prompt("system.common"),
        render_prompt(f"system.role_{kind}"),
        markup.escape_tags(role.prompt),
        render_prompt(
            "system.permissions",
            root=root,
            write=", ".join(permissions.write) or "nothing",
            network=", ".join(permissions.network) or "none",
        ),
    ]
    if contract.done.checks and contract.done.protect != [] and kind != SessionKind.VERIFIER:
        sections.append(render_prompt("system.check_inputs"))
    if (patterns := contract.done.protected_patterns) and kind != SessionKind.VERIFIER:
        sections.append(render_prompt("system.protected_files", patterns=", ".join(patterns)))
    if kind in (SessionKind.COORDINATOR, SessionKind.SOLO) and "plan" in contract.team.checkpoints:
        sections.append(render_prompt("system.plan_required"))
    contract_lines = [f"{item_id}: {text}" for item_id, text in get_contract_items(contract).items()]
    contract_lines += [f"check, must exit 0: {check}" for check in contract.done.checks]
    sections.append(markup.wrap_user_text("\n".join(contract_lines), "contract"))
    if instructions := truncate_middle(store.settings.instructions, window_size // 3):
        sections.append(markup.quote_text(instructions, "the project", "instructions"))
    return "\n\n".join(filter(None, sections))


def build_context_message(store: GoalStore, session: Session, assignment: str, window_size: int) -> str:
    """Describe the goal's current state, followed by the session's `assignment`.

    Corrections are always complete. Notes are limited in proportion to `window_size`.
    """
    goal = store.goal
    identity = render_prompt(
        "context.identity",
        name=session.id,
        time=format_duration(max(goal.budget.seconds - goal.spent.seconds, 0)),
        tokens=format_tokens(max(goal.budget.tokens - goal.spent.tokens, 0)),
        cost=format_cost(max(goal.budget.cost - goal.spent.cost, 0)),
    )
    sections = [markup.wrap_broker_text(identity), format_corrections(store).strip()]
    if session.kind != SessionKind.VERIFIER:  # A verifier judges the work, not the team's description of it.
        sections += [*_format_plan_and_tasks(store), *_format_notes(store, window_size // 6)]
    sections += [*_format_checkpoints(store), assignment]
    return "\n".join(filter(None, sections))


def format_withheld_files(names: list[str]) -> str:
    paths = format_list(names, MAX_WITHHELD_FILES)
    return markup.format_broker_message(render_prompt("workspace.withheld_files", paths=paths))


def format_correction(correction: Correction) -> str:
    if correction.withdrawn:
        return markup.wrap_broker_text(render_prompt("context.correction_withdrawn", id=correction.id))
    return markup.wrap_user_text(correction.text, f"correction-{correction.id}")


def format_corrections(store: GoalStore) -> str:
    return "".join(f"{format_correction(correction)}\n" for correction in store.get_active_corrections())


def _format_plan_and_tasks(store: GoalStore) -> list[str]:
    lead_name = store.settings.lead_name
    sections = [markup.quote_text(store.plan, lead_name, "plan")] if store.plan else []
    closed_tasks = store.tasks.find_by_state(TaskState.ACCEPTED, TaskState.CANCELLED)[-MAX_CLOSED_RECORDS:]
    open_tasks = store.tasks.find_by_state(TaskState.QUEUED, TaskState.WORKING, TaskState.HANDED_OVER)
    if tasks := closed_tasks + open_tasks:
        text = "\n".join([render_prompt("context.task_owners"), *map(format_task, tasks)])
        sections.append(markup.quote_text(text, lead_name, "tasks"))
    return sections


def _format_notes(store: GoalStore, max_bytes: int) -> list[str]:
    """Format the notes that fit in `max_bytes`, preferring decisions and questions, then newer notes."""
    notes, included_notes, remaining_bytes = store.notes.get_all(), [], max_bytes
    for note in sorted(notes, key=lambda note: (note.kind == "fact", -note.id)):
        remaining_bytes -= len(note.text.encode()) + NOTE_MARKUP_BYTES
        if remaining_bytes < 0:
            break
        included_notes.append(note)
    included_notes.sort(key=lambda note: note.id)
    sections = [markup.quote_text(note.text, note.author, note.kind) for note in included_notes]
    if omitted_count := len(notes) - len(included_notes):
        sections.append(markup.wrap_broker_text(render_prompt("context.notes_omitted", count=omitted_count)))
    return sections


def _format_checkpoints(store: GoalStore) -> list[str]:
    answered = store.checkpoints.table.find_by_state(CheckpointState.APPROVED, CheckpointState.DENIED)
    sections = []
    for checkpoint in answered[-MAX_CLOSED_RECORDS:] + store.checkpoints.list_open():
        is_open = checkpoint.state == CheckpointState.OPEN
        answer = render_prompt("context.checkpoint_open") if is_open else format_answer(checkpoint)
        question = truncate_middle(checkpoint.question, MAX_QUESTION_BYTES)
        sections.append(markup.quote_text(question, checkpoint.asker, f"checkpoint {checkpoint.id}"))
        sections.append(markup.wrap_broker_text(f"Checkpoint {checkpoint.id}: {answer}"))
        if checkpoint.note:
            sections.append(markup.wrap_user_text(checkpoint.note, f"note on checkpoint {checkpoint.id}"))
    return sections
