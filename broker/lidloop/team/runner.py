"""The life cycle of an agent in one run: create it, run its step loop and release its resources."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress

from lidloop.goal.blockers import AgentStatus
from lidloop.protocol.async_client import AsyncClient
from lidloop.team.agent import TeamAgent
from lidloop.team.driver import LoopDriver, create_driver
from lidloop.team.escalation import ModelChanged
from lidloop.team.session import AgentSession


class AgentRunner[A: TeamAgent]:
    """Implements `RunningAgent`. `create_agent` opens the session's workspace and constructs its agent."""

    def __init__(self, session: AgentSession, create_agent: Callable[[AgentSession], Awaitable[A]]) -> None:
        self.name = session.name
        self._session = session
        self._create_agent = create_agent
        self._agent: A | None = None  # None while its workspace is being opened
        self._driver: LoopDriver | None = None
        self._started = asyncio.Event()

    async def run(self) -> None:
        session = self._session
        with (
            closing(AsyncClient()) as client,
            session.context.store.messages.listen(session.address, self.notify),
        ):
            self._agent = await self._create_agent(session)
            try:
                while not self._agent.is_finished:
                    self._driver = await create_driver(self._agent, client)
                    self._started.set()
                    with suppress(ModelChanged):
                        await self._driver.run()
            finally:
                await self._agent.close()

    async def wait_for_agent(self) -> A:
        """Return the agent once its step loop has started."""
        await self._started.wait()
        assert self._agent
        return self._agent

    def get_status(self) -> AgentStatus:
        return AgentStatus(
            is_waiting=self._session.waiter.is_waiting,
            wake_at=self._session.waiter.wake_at,
            awaits_command=self._agent is not None and self._agent.awaits_command,
            model_error=self._driver.model_error if self._driver else "",
            parent_name=self._session.parent_name,
        )

    def notify(self) -> bool:
        return self._session.waiter.notify()

    def add_deferred_input(self, text: str) -> None:
        self._session.inbox.add_deferred_input(text)
