"""Subagents, which work in their parent's workspace with at most its permissions and cannot be nested."""

import asyncio

from lidloop.contract.types import SessionKind
from lidloop.goal.records import SubagentAssignment
from lidloop.session import markup
from lidloop.team.agent import TeamAgent
from lidloop.team.runner import AgentRunner
from lidloop.team.session import AgentSession, register_session
from lidloop.tools.base import CallContext, Tool, ToolError, ToolParams, create_tool, validate_text
from lidloop.workspace.workspace import Workspace
from lidloop_resources import render_prompt

# Both counts are for one parent.
MAX_CONCURRENT_SUBAGENTS = 4
MAX_SUBAGENT_COUNT = 50
MAX_PROMPT_BYTES = 16_000
MAX_DESCRIPTION_LENGTH = 200


class AgentParams(ToolParams):
    """The parameters of the Agent tool."""

    description: str
    prompt: str
    subagent_type: str | None = None


class Subagent(TeamAgent):
    """An agent that ends with its first turn. That turn's text is the result of its parent's Agent call."""

    def __init__(self, session: AgentSession, workspace: Workspace) -> None:
        super().__init__(session, workspace)
        self.final_text = ""

    async def create_tools(self) -> list[Tool]:
        return await self.context.get_mcp_tools(self.session.guard)

    def format_assignment(self) -> str:
        return self.store.subagent_assignments[self.name].text

    async def handle_turn_end(self, text: str, key: str) -> None:
        self.final_text = text
        self.end_session()


async def create_implementation_tools(agent: TeamAgent) -> list[Tool]:
    """Return the Agent tool and the MCP tools, which developers and solo sessions have."""
    return [_create_agent_tool(agent), *await agent.context.get_mcp_tools(agent.session.guard)]


def _create_agent_tool(parent: TeamAgent) -> Tool:
    slots = asyncio.Semaphore(MAX_CONCURRENT_SUBAGENTS)

    async def create_subagent(session: AgentSession) -> Subagent:
        return Subagent(session, parent.workspace)

    async def run_subagent(params: AgentParams, call: CallContext) -> str:
        async with slots:
            record = parent.store.sessions[_register_subagent(parent.session, params, call)]
            session = AgentSession(
                parent.context, record, task_paths=parent.session.task_paths, parent=parent.session
            )
            runner = AgentRunner(session, create_subagent)
            await parent.context.run_agent(runner)
        return (await runner.wait_for_agent()).final_text

    return create_tool("Agent", AgentParams, run_subagent, parallel=True, idempotent=True)


def _register_subagent(parent: AgentSession, params: AgentParams, call: CallContext) -> str:
    """Store the subagent for `call` and return its name. A repeated call gets the same subagent."""
    store = parent.context.store
    siblings = store.subagent_assignments.find_by_prefix(f"{parent.name}.")
    if existing := next((sibling for sibling in siblings if sibling.call_key == call.key), None):
        return existing.session
    if len(siblings) >= MAX_SUBAGENT_COUNT:
        raise ToolError(render_prompt("team.too_many_subagents", limit=MAX_SUBAGENT_COUNT))
    validate_text("prompt", params.prompt, min(MAX_PROMPT_BYTES, call.max_result_bytes * 4))
    role_name = params.subagent_type or "developer"
    if role_name == "general-purpose":  # Claude Code's default subagent type, which models often ask for
        role_name = "developer"
    parent.guard.check_agent(role_name)
    name = f"{parent.name}.{len(siblings) + 1}"
    description = params.description[:MAX_DESCRIPTION_LENGTH]
    text = markup.quote_text(params.prompt, parent.name, "your assignment")
    with store.database.transaction():
        register_session(store, name, SessionKind.SUBAGENT, role_name, description, parent.record.model)
        store.subagent_assignments.put(name, SubagentAssignment(session=name, call_key=call.key, text=text))
    return name
