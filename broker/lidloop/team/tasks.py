"""The coordinator's tasks: assignment, scheduling, verification and resolution."""

from typing import Literal

from msgspec.structs import replace

from lidloop.contract.patterns import validate_pattern
from lidloop.contract.types import SessionKind
from lidloop.goal.report import format_task
from lidloop.protocol.enums import SessionState, TaskState
from lidloop.protocol.events import NoteEvent, TaskEvent
from lidloop.protocol.records import RESULT_SUBJECT, Task
from lidloop.session import markup
from lidloop.team.context import RunContext
from lidloop.team.developer import DeveloperAgent
from lidloop.team.runner import AgentRunner
from lidloop.team.session import AgentSession, register_session
from lidloop.team.verifier import create_verifier, register_verifier
from lidloop.tools.base import CallContext, Tool, ToolError, ToolParams, create_tool, validate_text
from lidloop.utils.text import format_list
from lidloop.workspace.workspace import Workspace
from lidloop_resources import render_prompt

STARTED_TASK_STATES = (TaskState.WORKING, TaskState.HANDED_OVER)
OPEN_TASK_STATES = (TaskState.QUEUED, *STARTED_TASK_STATES)
MAX_OPEN_TASKS = 100
MAX_TITLE_BYTES = 200
MAX_INSTRUCTIONS_BYTES = 16_000
MAX_PATHS_BYTES = 1000
MAX_REASON_BYTES = 8000

_ALLOWED_STATES_BY_VERDICT = {
    "accept": (TaskState.HANDED_OVER,),
    "rework": STARTED_TASK_STATES,
    "cancel": OPEN_TASK_STATES,
}


class AssignParams(ToolParams):
    """The parameters of Assign."""

    title: str
    instructions: str
    paths: list[str] | None = None
    after: list[str] | None = None
    role: str | None = None


class VerifyParams(ToolParams):
    """The parameters of Verify."""

    task: str


class ResolveParams(ToolParams):
    """The parameters of Resolve."""

    task: str
    verdict: Literal["accept", "rework", "cancel"]
    reason: str


class TaskManager:
    """Implements Assign, Verify and Resolve, and starts the developers and verifiers that tasks need."""

    def __init__(self, context: RunContext, lead_workspace: Workspace) -> None:
        self._context = context
        self._store = context.store
        self._tasks = context.store.tasks
        self._lead_name = context.store.settings.lead_name
        self._lead_workspace = lead_workspace
        self._developers: dict[str, AgentRunner[DeveloperAgent]] = {}
        self.tools: list[Tool] = [
            create_tool("Assign", AssignParams, self._assign_task, idempotent=True),
            create_tool("Verify", VerifyParams, self._verify_task, idempotent=True),
            create_tool("Resolve", ResolveParams, self._resolve_task, idempotent=True),
        ]

    def start_ready_tasks(self) -> None:
        """Start the queued tasks that are ready, and each developer and task verifier that is not running."""
        context, store = self._context, self._store
        free_slots = store.contract.team.max_developers - len(self._tasks.find_by_state(*STARTED_TASK_STATES))
        for task in self._tasks.find_by_state(TaskState.QUEUED):
            dependency_states = (self._tasks[task_id].state for task_id in task.dependencies)
            if free_slots > 0 and all(state == TaskState.ACCEPTED for state in dependency_states):
                free_slots -= 1
                with store.database.transaction():
                    register_session(store, task.id, SessionKind.DEVELOPER, task.role, task.title)
                    self._save_task(replace(task, state=TaskState.WORKING))
        for record in store.sessions.find_by_state(SessionState.WORKING):
            if context.is_agent_running(record.id):
                continue
            if record.kind == SessionKind.DEVELOPER:
                session = AgentSession(context, record, task_paths=self._tasks[record.id].paths)
                self._developers[record.id] = AgentRunner(session, self._create_developer)
                context.start_agent(self._developers[record.id])
            elif (
                record.kind == SessionKind.VERIFIER
                and store.verifier_assignments[record.id].subject != RESULT_SUBJECT
            ):
                context.start_agent(AgentRunner(AgentSession(context, record), create_verifier))

    async def _create_developer(self, session: AgentSession) -> DeveloperAgent:
        return DeveloperAgent(session, await session.open_workspace(), self._save_task)

    def _save_task(self, task: Task) -> None:
        """Store `task`, log its state and update the goal's task counts."""
        self._tasks.put(task.id, task)
        self._store.add_event(format_task(task), TaskEvent(task.id, task.state), task.id)
        with self._store.edit_goal() as goal:
            goal.tasks_done = len(self._tasks.find_by_state(TaskState.ACCEPTED))
            goal.tasks_total = self._tasks.count() - len(self._tasks.find_by_state(TaskState.CANCELLED))

    def _assign_task(self, params: AssignParams, call: CallContext) -> str:
        store, settings = self._store, self._store.settings
        validate_text("title", params.title, MAX_TITLE_BYTES)
        max_instructions_bytes = min(MAX_INSTRUCTIONS_BYTES, store.contract.compaction.window // 4)
        validate_text("instructions", params.instructions, max_instructions_bytes)
        paths = self._normalize_paths(params.paths) if params.paths else None
        if len(self._tasks.find_by_state(*OPEN_TASK_STATES)) >= MAX_OPEN_TASKS:
            raise ToolError(render_prompt("team.too_many_tasks", limit=MAX_OPEN_TASKS))
        dependencies = [
            self._get_task(task_id, *OPEN_TASK_STATES, TaskState.ACCEPTED).id
            for task_id in params.after or []
        ]
        role = settings.roles.get_role(params.role or "developer")
        settings.get_model_info(settings.resolve_model_name(role.name))  # Fail now if the model has no price.
        task = Task(
            id=f"t{self._tasks.count() + 1}",
            title=params.title,
            instructions=params.instructions,
            paths=paths,
            dependencies=dependencies,
            role=role.name,
        )
        self._save_task(task)
        self._context.stall_detector.record_task_assigned()
        store.database.after_commit(self.start_ready_tasks)
        return render_prompt("team.task_assigned", task=task.id)

    def _normalize_paths(self, paths: list[str]) -> list[str]:
        """Return `paths` as valid patterns that are relative to the project."""
        validate_text("paths", " ".join(paths), MAX_PATHS_BYTES)
        patterns = [path.removeprefix(f"{self._lead_workspace.root}/").removeprefix("./") for path in paths]
        for pattern in patterns:
            validate_pattern(pattern)
        return patterns

    async def _verify_task(self, params: VerifyParams, call: CallContext) -> str:
        context, task = self._context, self._get_task(params.task, TaskState.HANDED_OVER)
        assert task.commit
        verifier_names = self._find_active_verifiers(task)
        if not any(self._store.verifier_assignments[name].commit == task.commit for name in verifier_names):
            task_text = f"{task.title}\n{task.instructions}"
            await register_verifier(
                context,
                call_key=call.key,
                subject=task.id,
                base_commit=await context.project.find_merge_base(task.commit),
                commit=task.commit,
                item_labels={"task": render_prompt("gate.task_item")},
                introduction=markup.quote_text(task_text, self._lead_name, f"task {task.id}"),
            )
            context.stall_detector.record_review_round(task.id, task.commit)
            for name in verifier_names:
                context.end_agent(name)
            self.start_ready_tasks()
        return render_prompt("team.verifier_started", task=task.id)

    async def _resolve_task(self, params: ResolveParams, call: CallContext) -> str:
        store = self._store
        if stored_result := store.resolutions.get(call.key):
            return stored_result
        validate_text("reason", params.reason, MAX_REASON_BYTES)
        task = self._get_task(params.task, *_ALLOWED_STATES_BY_VERDICT[params.verdict])
        conflicting_paths = await self._merge_task(task) if params.verdict == "accept" else []
        with store.database.transaction():
            decision = f"{params.verdict} {task.id}: {params.reason}"
            store.add_event(decision, NoteEvent(kind="decision"), self._lead_name)
            if params.verdict == "rework":
                task.rework = params.reason
                store.messages.enqueue_message(
                    store.get_address(self._lead_name), store.get_address(task.id), params.reason
                )
            if conflicting_paths or params.verdict == "rework":
                result = self._reopen_task(task, conflicting_paths)
            else:
                result = self._close_task(task, is_accepted=params.verdict == "accept")
            store.resolutions.put(call.key, result)
        self.start_ready_tasks()
        return result

    async def _merge_task(self, task: Task) -> list[str]:
        """Merge the task into the result, or return the conflicting paths.

        After a conflict, the developer's workspace has those files with conflict markers.
        """
        assert task.commit
        reports = self._store.find_evidence(task.id, task.commit)
        if all(self._store.verifier_assignments[report.by].modified_paths for report in reports):
            raise ToolError(render_prompt("team.task_not_verified", task=task.id))
        developer = await self._developers[task.id].wait_for_agent()
        if await developer.has_changes_since(task.commit):
            raise ToolError(render_prompt("team.task_changed_since_handover", task=task.id))
        conflicting_paths = await self._context.project.merge_commit(task.commit, task.title)
        await (developer.workspace if conflicting_paths else self._lead_workspace).merge_latest_result()
        return conflicting_paths

    def _reopen_task(self, task: Task, conflicting_paths: list[str]) -> str:
        """Return the task to its developer, for a merge conflict or else for rework."""
        self._save_task(replace(task, state=TaskState.WORKING, reworks=task.reworks + 1))
        self._context.stall_detector.record_review_round(task.id, task.commit)
        for name in self._find_active_verifiers(task):
            self._context.end_agent(name)
        if conflicting_paths:
            paths = format_list(conflicting_paths)
            self._store.send_broker_message(task.id, render_prompt("team.resolve_conflict", paths=paths))
            return render_prompt("team.task_conflicts", task=task.id, paths=paths)
        self._store.send_broker_message(task.id, render_prompt("team.rework_requested"))
        return render_prompt("team.task_reopened", task=task.id)

    def _close_task(self, task: Task, *, is_accepted: bool) -> str:
        """Accept or cancel the task. Cancellation extends to the queued tasks that depend on it."""
        self._save_task(replace(task, state=TaskState.ACCEPTED if is_accepted else TaskState.CANCELLED))
        self._context.stall_detector.record_task_closed(accepted=is_accepted)
        for name in [task.id, *self._find_active_verifiers(task)]:
            self._context.end_agent(name)
        self._store.database.after_commit(lambda: self._developers.pop(task.id, None))
        if is_accepted:
            return render_prompt("team.task_accepted", task=task.id)
        sentences = [render_prompt("team.task_cancelled", task=task.id)]
        for queued_task in self._tasks.find_by_state(TaskState.QUEUED):
            # A recursive call may already have cancelled it.
            if task.id in queued_task.dependencies and self._tasks[queued_task.id].state == TaskState.QUEUED:
                sentences.append(self._close_task(queued_task, is_accepted=False))
        return " ".join(sentences)

    def _find_active_verifiers(self, task: Task) -> list[str]:
        return [
            session.id
            for session in self._store.sessions.find_by_state(SessionState.WORKING)
            if session.kind == SessionKind.VERIFIER
            and self._store.verifier_assignments[session.id].subject == task.id
        ]

    def _get_task(self, task_id: str, *allowed_states: TaskState) -> Task:
        """Return the task `task_id`. Raise `ToolError` if it is unknown or not in one of `allowed_states`."""
        if (task := self._tasks.get(task_id.strip())) is None:
            open_ids = ", ".join(task.id for task in self._tasks.find_by_state(*OPEN_TASK_STATES)) or "none"
            raise ToolError(render_prompt("team.task_not_found", task=task_id, open_tasks=open_ids))
        if task.state not in allowed_states:
            raise ToolError(render_prompt(f"team.wrong_state_{task.state}", task=task.id))
        return task
