"""Registration of sessions, and the state that a session has before its workspace is open."""

from functools import partial

from lidloop.contract.roles import Role
from lidloop.contract.types import PermissionCheck, SessionKind
from lidloop.goal.permissions import check_permission
from lidloop.goal.store import GoalStore
from lidloop.protocol.enums import SessionState
from lidloop.protocol.events import SessionEvent
from lidloop.protocol.records import RESULT_SUBJECT, Session
from lidloop.team.context import RunContext
from lidloop.team.inbox import Inbox
from lidloop.team.waiter import Waiter
from lidloop.tools.guard import Guard
from lidloop.workspace.workspace import Workspace


def select_session_model(
    store: GoalStore, role_name: str, inherited_model: str | None = None, *, is_gate_verifier: bool = False
) -> tuple[str, int]:
    """Return the model id and the context window that its role and the contract give a session."""
    settings = store.settings
    model_name = settings.resolve_model_name(role_name, inherited_model)
    model = settings.get_model_info(settings.resolve_gate_model_name() if is_gate_verifier else model_name)
    role_window = settings.roles.get_role(role_name).window
    return model.id, min(filter(None, (store.contract.compaction.window, role_window, model.context_tokens)))


def register_session(
    store: GoalStore,
    name: str,
    kind: SessionKind,
    role_name: str,
    description: str,
    inherited_model: str | None = None,
) -> Session:
    """Store a new session."""
    is_gate_verifier = (
        kind == SessionKind.VERIFIER and store.verifier_assignments[name].subject == RESULT_SUBJECT
    )
    model_id, context_window = select_session_model(
        store, role_name, inherited_model, is_gate_verifier=is_gate_verifier
    )
    session = Session(
        id=name,
        kind=kind,
        role=store.settings.roles.get_role(role_name).name,
        model=model_id,
        context_window=context_window,
        description=description,
    )
    with store.database.transaction():
        store.add_event(f"{name} started: {description}", SessionEvent(SessionState.WORKING), name)
        return store.sessions.put(name, session)


class AgentSession:
    """A stored session in a run, with its permissions, its inbox and its waiter.

    `task_paths` limits what the session may change. `parent` is the session that waits for this one inside a
    tool call. A subagent is also subject to the role of its parent.
    """

    def __init__(
        self,
        context: RunContext,
        record: Session,
        *,
        task_paths: list[str] | None = None,
        parent: AgentSession | None = None,
    ) -> None:
        store = context.store
        self.context = context
        self.record = record
        self.name = record.id
        self.address = store.get_address(record.id)
        self.parent_name: str | None = parent.name if parent else None
        self.role: Role = store.settings.roles.get_role(record.role)
        self.task_paths = task_paths
        self.window_size = record.context_window  # in tokens; it shrinks if the server's limit is lower
        self.check_permission: PermissionCheck = partial(check_permission, store, record.id)
        roles = [self.role, parent.role] if parent and record.kind == SessionKind.SUBAGENT else [self.role]
        self.guard = Guard(store.contract, roles, task_paths, self.check_permission)
        self.inbox = Inbox(store, record, context.stall_detector)
        self.waiter = Waiter(context.request_state_update)

    async def open_workspace(self, commit: str | None = None) -> Workspace:
        """Open the session's own workspace. A new one starts at `commit`, or else at the current result."""
        return await self.context.project.open_workspace(self.name, self.check_permission, commit)

    async def wait_for_input(self, deadline: float | None = None) -> None:
        await self.waiter.wait_until(self.inbox.has_pending_input, deadline)
