"""The adapter between a `TeamAgent` and the step loop of `lidloop.session`."""

import asyncio

from lidloop.contract.session_kinds import get_tool_names
from lidloop.ledger.ledger import BillingContext
from lidloop.model.client import ModelClient, ModelLimits
from lidloop.model.content import ToolCall
from lidloop.model.errors import ModelUnavailableError
from lidloop.model.prices import ModelInfo
from lidloop.model.request import RequestPrefix
from lidloop.protocol.async_client import AsyncClient
from lidloop.protocol.events import EventData
from lidloop.session.cache_refresher import CacheRefresher
from lidloop.session.history_tool import create_history_tool
from lidloop.session.loop import AgentLoop
from lidloop.session.requester import ModelRequester
from lidloop.session.transcript import Transcript
from lidloop.session.window import ContextWindow
from lidloop.team import prompts
from lidloop.team.agent import TeamAgent
from lidloop.team.common_tools import CommonTools
from lidloop.team.escalation import Escalator, ModelChanged
from lidloop.tools.base import Tool
from lidloop.tools.files import create_file_tools
from lidloop.utils.text import truncate_middle
from lidloop_resources import render_prompt

MAX_SETUP_OUTPUT_BYTES = 2000


async def create_driver(agent: TeamAgent, broker_client: AsyncClient) -> LoopDriver:
    agent_tools = await agent.create_tools()
    model_client = await agent.context.get_model_client()
    model = agent.store.settings.get_model_info(agent.session.record.model)
    limits = await model_client.get_limits(model)
    return LoopDriver(agent, agent_tools, broker_client, model_client, model, limits)


class LoopDriver:
    """Owns an agent's transcript, tools and step loop, and implements the loop's `SessionHooks`."""

    def __init__(
        self,
        agent: TeamAgent,
        agent_tools: list[Tool],
        broker_client: AsyncClient,
        model_client: ModelClient,
        model: ModelInfo,
        limits: ModelLimits,
    ) -> None:
        session, context = agent.session, agent.context
        self._agent = agent
        self._session = session
        self._context = context
        self._store = context.store
        self._broker_client = broker_client
        self._common_tools = CommonTools(session, broker_client, lambda: bool(agent.shell.running_commands))
        tools = self._select_tools(agent_tools)
        self._has_shell = any(tool.name == "Bash" for tool in tools)
        self._is_setup_due = self._has_shell
        window = ContextWindow(min(filter(None, (session.record.context_window, limits.context_tokens))))
        self._transcript = self._open_transcript(tools, model_client, window.size, limits)
        self._escalator = Escalator(
            session, self._transcript, model_client, supports_effort=limits.supports_effort
        )
        billing = BillingContext(session.name, model, agent.uses_long_cache, agent.is_gate_verifier)
        requester = ModelRequester(
            self._store.database,
            model_client,
            context.ledger,
            billing,
            session.address,
            context.request_state_update,
        )
        self._loop = AgentLoop(
            self._transcript,
            requester,
            tools,
            self,
            window,
            max_output_tokens=limits.max_output_tokens,
            max_turns=session.role.max_turns,
            cache_refresher=CacheRefresher(self._transcript, requester, billing, agent.get_min_wait_seconds),
        )

    async def run(self) -> None:
        """Run the step loop. Raise `ModelChanged` if a new driver must continue it."""
        try:
            await self._loop.run()
        except ModelUnavailableError:
            if self._escalator.restore_model():
                raise ModelChanged from None
            raise

    @property
    def model_error(self) -> str:
        """The error that the current model request is being retried for, or an empty string."""
        is_requesting = not (self._session.waiter.is_suspended or self._loop.tool_executor.is_executing)
        return self._loop.requester.error_message if is_requesting else ""

    @property
    def finished(self) -> bool:
        return self._agent.is_finished

    def build_context_message(self) -> str:
        return self._format_context(self._loop.compactor.window.size)

    def format_corrections(self) -> str:
        return prompts.format_corrections(self._store)

    def has_pending_corrections(self) -> bool:
        return self._session.inbox.has_pending_corrections()

    async def deliver_pending_input(self) -> None:
        await self._context.yield_to_event_loop()
        await self._escalator.escalate_after_failure()
        if self._is_setup_due:
            await self._run_setup()
        inbox, window = self._session.inbox, self._loop.compactor.window
        self._session.window_size = window.size
        messages = await inbox.fetch_messages(self._broker_client)
        if self._context.is_halted:
            raise asyncio.CancelledError
        inbox.deliver_input(messages, self._transcript, window.max_result_bytes * 2)

    async def handle_turn_end(self, text: str, key: str) -> None:
        await self._agent.handle_turn_end(text, key)

    def check_tool_allowed(self, tool_name: str) -> None:
        self._agent.check_tool_allowed(tool_name)

    def handle_tool_result(
        self, call: ToolCall, result: str, *, is_error: bool, duration_seconds: float
    ) -> None:
        self._agent.store_running_commands()
        self._is_setup_due = self._has_shell
        self._common_tools.record_tool_call(call.name)
        self._context.stall_detector.record_tool_call(
            self._session.name, call, result, is_error=is_error, duration_seconds=duration_seconds
        )

    def add_event(self, text: str, data: EventData) -> None:
        self._store.add_event(text, data, self._session.name)

    def _select_tools(self, agent_tools: list[Tool]) -> list[Tool]:
        """Return the tools that the session's kind, role and contract allow, followed by its MCP tools."""
        session = self._session
        candidates = [
            *create_file_tools(self._agent.workspace, session.guard),
            *self._agent.shell.tools,
            *self._common_tools.tools,
            create_history_tool(lambda: self._transcript),
            *agent_tools,
        ]
        tools_by_name = {tool.name: tool for tool in candidates}
        names = list(
            filter(session.guard.is_tool_available, get_tool_names(session.role, session.record.kind))
        )
        names += [name for name in tools_by_name if name.startswith("mcp__")]
        return [tools_by_name[name] for name in names if name in tools_by_name]

    def _open_transcript(
        self, tools: list[Tool], model_client: ModelClient, window_size: int, limits: ModelLimits
    ) -> Transcript:
        """Load the session's transcript, or start it with a context message."""
        agent, session, store = self._agent, self._session, self._store
        prefix = RequestPrefix(
            session.record.model,
            prompts.build_system_prompt(
                store, session.record.kind, session.role, agent.workspace.root, window_size
            ),
            [tool.definition for tool in tools],
            session.role.effort,
            agent.uses_long_cache,
            streams_tool_input=limits.has_capabilities,
        )
        with store.database.transaction():
            transcript = Transcript(store.open_archive(session.name), prefix, model_client.encoder)
            if transcript.is_empty:
                transcript.add_user_text(self._format_context(window_size))
                session.inbox.mark_corrections_delivered()
            agent.report_lost_commands()
        return transcript

    def _format_context(self, window_size: int) -> str:
        assignment = self._agent.format_assignment()
        if withheld_names := list(self._agent.workspace.withheld_files.get_requestable_files()):
            assignment = f"{prompts.format_withheld_files(withheld_names)}\n{assignment}"
        return prompts.build_context_message(self._store, self._session.record, assignment, window_size)

    async def _run_setup(self) -> None:
        """Run the contract's `setup` if the sandbox is new or a dependency file has changed."""
        self._is_setup_due = False
        for command, result in await self._agent.workspace.run_setup():
            is_setup = command in self._store.contract.setup
            if result.exit_code == 0:
                text = render_prompt(
                    "team.setup_succeeded" if is_setup else "dependencies.installed", command=command
                )
            else:
                output = truncate_middle("\n".join([result.output, *result.notes]), MAX_SETUP_OUTPUT_BYTES)
                text = render_prompt(
                    "team.setup_failed" if is_setup else "dependencies.install_failed",
                    command=command,
                    output=output,
                )
            self._session.inbox.add_deferred_input(text)
