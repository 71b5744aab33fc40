"""The stored changes that make an ended goal's lead work again, with its transcript."""

from msgspec.structs import replace

from lidloop.goal.report import format_task
from lidloop.goal.store import GoalStore
from lidloop.model.content import Content, ToolResult
from lidloop.protocol.enums import SessionState, TaskState, TurnKind
from lidloop.protocol.events import SessionEvent, TaskEvent
from lidloop_resources import render_prompt


def reopen_lead(store: GoalStore, quoted_text: str) -> None:
    """Reopen the lead's session, and add `quoted_text`, which has its markup, to its transcript."""
    if (session := store.sessions.get(store.settings.lead_name)) is None:
        return
    store.sessions.put(session.id, replace(session, state=SessionState.WORKING, waiting_for="", wake_at=None))
    store.add_event(f"{session.id} continues", SessionEvent(SessionState.WORKING), session.id)
    archive = store.open_archive(session.id)
    if not (rows := archive.get_last_step_rows()):
        return  # its first message will have the quoted inputs
    step = rows[-1].step
    answered_ids = {result.call_id for row in rows for result in row.content.get_tool_results()}
    # A new run would repeat an unanswered Finish, and so end the goal again.
    for call in (call for row in rows for call in row.content.get_tool_calls()):
        if call.id not in answered_ids:
            result = ToolResult(call.id, render_prompt("followup.call_ended", state=store.goal.state), False)
            archive.append_turn(TurnKind.RESULT, step, Content.from_blocks(result))
    if quoted_text:
        archive.append_turn(TurnKind.USER, step, Content.from_text(quoted_text))


def cancel_open_tasks(store: GoalStore) -> list[str]:
    """Cancel the tasks whose developers ended with the goal, and return their ids."""
    tasks = store.tasks.find_by_state(TaskState.QUEUED, TaskState.WORKING, TaskState.HANDED_OVER)
    for task in tasks:
        task.state = TaskState.CANCELLED
        store.tasks.put(task.id, task)
        store.add_event(format_task(task), TaskEvent(task.id, task.state), task.id)
    with store.edit_goal() as goal:
        goal.tasks_total -= len(tasks)
    return [task.id for task in tasks]
