"""The lead, which owns the goal: a coordinator, or a solo session that also implements it."""

from abc import abstractmethod
from typing import Literal, NoReturn

from lidloop.contract.rules import READ_TOOLS
from lidloop.contract.session_kinds import get_session_kind
from lidloop.contract.types import SessionKind
from lidloop.goal import delegation, documents
from lidloop.goal.records import PermissionRequest
from lidloop.messaging.service import BROKER_ADDRESS
from lidloop.protocol.enums import CheckpointKind, CheckpointState, GoalState, StateReason
from lidloop.protocol.events import GateEvent, PlanEvent
from lidloop.protocol.records import DONE_GATE_CHECKPOINT_KINDS
from lidloop.session import markup
from lidloop.session.hooks import GoalHalted
from lidloop.team.agent import TeamAgent
from lidloop.team.check_output import format_baseline_output, format_omitted_outputs, share_output_files
from lidloop.team.context import RunContext
from lidloop.team.done_gate import GateRejectedError, cancel_gate_attempts, run_done_gate
from lidloop.team.quoted_inputs import format_quoted_inputs
from lidloop.team.runner import AgentRunner
from lidloop.team.session import AgentSession, register_session
from lidloop.team.subagent import create_implementation_tools
from lidloop.team.tasks import OPEN_TASK_STATES, TaskManager
from lidloop.tools.base import CallContext, Tool, ToolError, ToolParams, create_tool, validate_text
from lidloop.workspace.workspace import Workspace
from lidloop_resources import render_prompt

MAX_PLAN_BYTES = 8000
MAX_SUMMARY_BYTES = 8000
MAX_QUESTION_BYTES = 2000
MAX_OPTION_BYTES = 200
MAX_OPTION_COUNT = 8
MAX_OPEN_CHECKPOINTS = 10
MAX_LISTED_ROLES = 30
MAX_ROLE_DESCRIPTION_LENGTH = 60
TOOLS_ALLOWED_WITHOUT_PLAN = (
    *READ_TOOLS, "SendMessage", "ListAgents", "Wait", "Note", "History", "Plan", "Delegate", "Checkpoint",
    "Finish",
)  # fmt: skip


class PlanParams(ToolParams):
    """The parameters of Plan."""

    text: str


class DelegateParams(ToolParams):
    """The parameters of Delegate."""

    plan: str


class CheckpointParams(ToolParams):
    """The parameters of Checkpoint."""

    question: str
    options: list[str] | None = None
    request: str | None = None


class FinishParams(ToolParams):
    """The parameters of Finish."""

    status: Literal["done", "impossible"]
    summary: str
    commit_message: str | None = None


def start_team(context: RunContext) -> None:
    """Start or resume the goal's lead, which starts all other agents."""
    store, name = context.store, context.store.settings.lead_name
    record = store.sessions.get(name) or register_session(store, name, SessionKind(name), name, store.title)
    context.start_agent(AgentRunner(AgentSession(context, record), _create_lead))


async def _create_lead(session: AgentSession) -> LeadAgent:
    workspace = await session.open_workspace()
    if session.record.kind == SessionKind.SOLO:
        return SoloAgent(session, workspace)
    task_manager = TaskManager(session.context, workspace)
    task_manager.start_ready_tasks()
    return CoordinatorAgent(session, workspace, task_manager)


class LeadAgent(TeamAgent):
    """The base class of leads. It implements Plan, Checkpoint and Finish."""

    def __init__(self, session: AgentSession, workspace: Workspace) -> None:
        super().__init__(session, workspace)
        self._reminded_commands: list[str] = []

    @abstractmethod
    async def get_result_commit(self) -> str:
        """Return the commit that the done gate must judge."""

    async def create_tools(self) -> list[Tool]:
        return [
            create_tool("Plan", PlanParams, self._store_plan, idempotent=True),
            create_tool("Checkpoint", CheckpointParams, self._open_checkpoint, idempotent=True),
            create_tool("Finish", FinishParams, self._finish_goal, idempotent=True),
        ]

    def format_assignment(self) -> str:
        facts = markup.wrap_broker_text("\n".join([*self.list_facts(), render_prompt("context.start")]))
        output = format_baseline_output(self.store, self.workspace, self.session.window_size)
        return output + "\n".join(
            [
                *format_quoted_inputs(self.store.quoted_inputs.get_all(), self.session.window_size // 4),
                *format_omitted_outputs(self.context.project),
                facts,
            ]
        )

    def list_facts(self) -> list[str]:
        """Return the sentences that precede the instruction to start."""
        baseline = self.store.get_baseline()
        return [
            render_prompt("context.baseline", command=record.command, exit_code=record.exit_code)
            for record in (baseline.commands if baseline else [])
        ]

    async def handle_turn_end(self, text: str, key: str) -> None:
        # The lead may be waiting for a build, or may have left a server running and not called Finish.
        commands = self.shell.running_commands
        if commands and commands != self._reminded_commands:
            self._reminded_commands = commands
            self.store.send_broker_message(self.name, render_prompt("team.wait_or_finish"))
        await self.session.wait_for_input()

    def check_tool_allowed(self, tool_name: str) -> None:
        if tool_name not in TOOLS_ALLOWED_WITHOUT_PLAN:
            self._require_approved_plan()
        super().check_tool_allowed(tool_name)

    async def _ask_user(self, kind: CheckpointKind, subject: str, question: str, exact: str) -> bool:
        """Open a checkpoint, or reuse the one for `subject`, and return whether the user approves it."""
        checkpoints = self.store.checkpoints
        asker = BROKER_ADDRESS if kind in DONE_GATE_CHECKPOINT_KINDS else self.name
        checkpoint = checkpoints.find_by_subject(kind, subject) or checkpoints.open(
            kind=kind, asker=asker, question=question, exact=exact, subject=subject
        )
        await self.session.waiter.wait_until(
            lambda: checkpoints.table[checkpoint.id].state != CheckpointState.OPEN
        )
        return checkpoints.table[checkpoint.id].state == CheckpointState.APPROVED

    def _needs_plan_approval(self) -> bool:
        if "plan" not in self.store.contract.team.checkpoints:
            return False
        approved = self.store.checkpoints.table.find_by_state(CheckpointState.APPROVED)
        return not any(checkpoint.kind == CheckpointKind.PLAN for checkpoint in approved)

    def _require_approved_plan(self) -> None:
        if self._needs_plan_approval():
            raise ToolError(render_prompt("system.plan_required"))

    async def _store_plan(self, params: PlanParams, call: CallContext) -> str:
        store = self.store
        validate_text("text", params.text, min(MAX_PLAN_BYTES, self.session.window_size // 4))
        if store.plan != params.text:
            with store.database.transaction():
                store.save_plan(params.text)
                store.add_event(params.text, PlanEvent(), self.name)
            documents.write_plan(store)
        if not self._needs_plan_approval():
            return render_prompt("team.plan_stored")
        is_approved = await self._ask_user(
            CheckpointKind.PLAN, call.key, "Go ahead with this plan?", params.text
        )
        return render_prompt("team.plan_approved" if is_approved else "team.plan_denied")

    def _open_checkpoint(self, params: CheckpointParams, call: CallContext) -> str:
        """Open a checkpoint for a question or a permission request, unless an identical one is open."""
        checkpoints, options = self.store.checkpoints, params.options or []
        validate_text("question", params.question, MAX_QUESTION_BYTES)
        for option in options:
            validate_text("an option", option, MAX_OPTION_BYTES)
        if len(options) > MAX_OPTION_COUNT or (options and params.request):
            raise ToolError(render_prompt("team.invalid_options", limit=MAX_OPTION_COUNT))
        open_checkpoints = checkpoints.list_open()
        if len(open_checkpoints) >= MAX_OPEN_CHECKPOINTS:
            raise ToolError(render_prompt("team.too_many_checkpoints", limit=MAX_OPEN_CHECKPOINTS))
        request = self._get_permission_request(params.request) if params.request else None
        action = request.action if request else None
        duplicates = (
            checkpoint
            for checkpoint in open_checkpoints
            if (checkpoint.question, checkpoint.action) == (params.question, action)
        )
        checkpoint = next(duplicates, None) or checkpoints.open(
            kind=CheckpointKind.ACTION if request else CheckpointKind.QUESTION,
            asker=self.name,
            question=params.question,
            options=options,
            action=action,
            exact=action.target if action else "",
            subject=request.session if request else "",
        )
        return render_prompt("team.checkpoint_opened", id=checkpoint.id)

    def _get_permission_request(self, request_id: str) -> PermissionRequest:
        for request in self.store.permission_requests.get_all():
            if request.id == request_id.strip():
                return request
        raise ToolError(render_prompt("team.request_not_found", request=request_id))

    async def _finish_goal(self, params: FinishParams, call: CallContext) -> str:
        validate_text("summary", params.summary, MAX_SUMMARY_BYTES)
        if params.commit_message:
            validate_text("commit_message", params.commit_message, MAX_SUMMARY_BYTES)
        self._require_nothing_pending()
        if params.status == "impossible":
            self._halt_run(GoalHalted(GoalState.FAILED, StateReason.IMPOSSIBLE, params.summary))
        self._require_approved_plan()
        commit = await self.get_result_commit()
        self.context.gate_commit = commit
        try:
            await run_done_gate(self.session, self._ask_user, commit, params.summary, call.key)
        except GateRejectedError as error:
            self.context.gate_commit = None
            self.store.add_event(f"Not done. {error}", GateEvent(), self.name)
            self.context.stall_detector.record_gate_failure(commit, str(error), error.commands)
            evidence = "\n".join([str(error), *share_output_files(self.workspace, error.commands)])
            raise ToolError(render_prompt("gate.rejected", evidence=evidence)) from None
        with self.store.edit_internal_state() as state:
            state.commit_message = params.commit_message or ""
        self._halt_run(GoalHalted(GoalState.DONE, None, params.summary))

    def _require_nothing_pending(self) -> None:
        """Raise `ToolError` if there is an undelivered correction, an open task or an unanswered question."""
        if self.session.inbox.has_pending_corrections():
            cancel_gate_attempts(self.context)
            raise ToolError(render_prompt("team.corrections_pending"))
        if tasks := self.store.tasks.find_by_state(*OPEN_TASK_STATES):
            raise ToolError(render_prompt("team.tasks_open", tasks=", ".join(task.id for task in tasks)))
        if checkpoint_ids := [
            checkpoint.id
            for checkpoint in self.store.checkpoints.list_open()
            if checkpoint.kind in (CheckpointKind.QUESTION, CheckpointKind.ACTION)
        ]:
            raise ToolError(render_prompt("team.checkpoints_open", ids=", ".join(checkpoint_ids)))

    def _halt_run(self, halt: GoalHalted) -> NoReturn:
        self.context.halt(halt)  # Halt before any await, so that no correction can arrive after the gate.
        raise halt


class SoloAgent(LeadAgent):
    """A lead that implements the goal in its own workspace."""

    async def create_tools(self) -> list[Tool]:
        tools = [*await super().create_tools(), *await create_implementation_tools(self)]
        if self.store.contract.team.developers == "auto":
            tools.append(create_tool("Delegate", DelegateParams, self._delegate_goal, idempotent=True))
        return tools

    def check_tool_allowed(self, tool_name: str) -> None:
        if self.is_finished:  # the call follows Delegate in the same response
            raise ToolError(render_prompt("team.delegation_complete"))
        super().check_tool_allowed(tool_name)

    async def _delegate_goal(self, params: DelegateParams, call: CallContext) -> str:
        """Make the session's work the base of a team's, and start the coordinator."""
        validate_text("plan", params.plan, min(MAX_PLAN_BYTES, self.session.window_size // 4))
        plan_result = await self._store_plan(PlanParams(params.plan), call)
        if self._needs_plan_approval():
            raise ToolError(plan_result)
        project = self.context.project
        await project.adopt_commit(await self.get_result_commit())
        delegation.transfer_lead(self.store, has_changes=project.result_commit != project.start_commit)
        self.is_finished = True
        start_team(self.context)
        return render_prompt("team.delegation_complete")

    async def get_result_commit(self) -> str:
        return await self.commit_work(self.store.title)


class CoordinatorAgent(LeadAgent):
    """A lead that assigns tasks to developers. Its workspace has the accepted work."""

    uses_long_cache = True  # It often waits for longer than the short cache's lifetime.

    def __init__(self, session: AgentSession, workspace: Workspace, task_manager: TaskManager) -> None:
        super().__init__(session, workspace)
        self._task_manager = task_manager

    async def create_tools(self) -> list[Tool]:
        return [*await super().create_tools(), *self._task_manager.tools]

    async def get_result_commit(self) -> str:
        return self.context.project.result_commit

    def list_facts(self) -> list[str]:
        roles = self.store.settings.roles.by_name.values()
        descriptions = [
            f"{role.name} ({' '.join(role.description.split())[:MAX_ROLE_DESCRIPTION_LENGTH]})"
            for role in roles
            if get_session_kind(role.name) == SessionKind.DEVELOPER
        ]
        team = render_prompt(
            "context.team",
            developers=self.store.contract.team.max_developers,
            roles="; ".join(descriptions[:MAX_LISTED_ROLES]),
        )
        return [*super().list_facts(), team]
