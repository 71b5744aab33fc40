"""The handlers of the peers socket, and of the in-process socket that goals' sessions use."""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from lidloop.errors import ErrorCode, LidloopError
from lidloop.goal.checkpoints import CheckpointStore
from lidloop.orchestration import queries, routing
from lidloop.orchestration.manager import GoalManager
from lidloop.orchestration.proposals import ProposalManager
from lidloop.protocol import peers
from lidloop.protocol.control import GetEvents
from lidloop.protocol.enums import CheckpointKind, CheckpointState, EventKind
from lidloop.protocol.frames import Route
from lidloop.protocol.records import Checkpoint, Goal, Message, PeerInfo
from lidloop.server.router import Connection
from lidloop.server.subscriptions import MailboxSubscriptions

RECENT_GOAL_COUNT = 5
MAX_OPEN_APPROVALS = 50
MAX_QUESTION_LENGTH = 2000


class PeerHandlers:
    """Handles messaging, proposals and approval prompts. No handler here can control a goal."""

    def __init__(self, manager: GoalManager, proposals: ProposalManager) -> None:
        self._manager = manager
        self._messages = manager.messages
        self._proposals = proposals
        self._subscriptions = MailboxSubscriptions(manager.messages)
        self._checkpoints = CheckpointStore(manager.events, "")
        self._resolve_address = partial(routing.resolve_address, manager)

    def get_external_routes(self) -> list[Route[Connection]]:
        return [
            peers.Send.handled_by(self._send_external_message),
            peers.Join.handled_by(self._subscriptions.join_mailbox),
            peers.Receive.handled_by(self._subscriptions.receive_messages),
            peers.Leave.handled_by(self._subscriptions.leave_mailbox),
            peers.Unread.handled_by(self._subscriptions.wait_for_unread),
            peers.Peers.handled_by(self.list_peers),
            peers.GoalStatus.handled_by(self._get_goal_status),
            peers.Propose.handled_by(self._propose_goal),
            peers.AskApproval.handled_by(self._request_approval),
        ]

    def get_session_routes(self) -> list[Route[Connection]]:
        return [
            peers.Send.handled_by(self._send_message),
            peers.Receive.handled_by(self._get_session_messages),
            peers.Peers.handled_by(self.list_peers),
        ]

    def list_peers(self, *_: object) -> list[PeerInfo]:
        return routing.list_peers(self._manager, self._subscriptions.is_online)

    def withdraw_stale_approvals(self) -> None:
        """Withdraw the approval prompts whose clients were connected to the previous broker process."""
        for checkpoint in self._checkpoints.list_open():
            if checkpoint.kind == CheckpointKind.EXTERNAL:
                self._checkpoints.withdraw(checkpoint)

    def _run_as_sender[R](self, sender: str, operation: Callable[[], R]) -> R | LidloopError:
        """Register `sender` and run `operation`. The registration stands even if `operation` is refused.

        Registration fails for the names of the user, the broker and goals' sessions, so that no external
        program can send under them.
        """
        if self._messages.external_peers.register(sender).muted:
            raise LidloopError(f"The user has muted {sender}.", code=ErrorCode.MUTED)
        try:
            with self._manager.database.transaction():
                return operation()
        except LidloopError as error:
            return error

    def _send_message(self, request: peers.Send, _: object) -> peers.Receipt:
        return self._messages.send_message(request, self._resolve_address)

    def _send_external_message(self, request: peers.Send, _: object) -> peers.Receipt | LidloopError:
        return self._run_as_sender(request.sender, lambda: self._send_message(request, None))

    def _get_session_messages(self, request: peers.Receive, _: object) -> list[Message]:
        # The session acknowledges them in the transaction that adds them to its transcript.
        return list(self._messages.get_unread(request.name, request.limit))

    def _get_goal_status(self, request: peers.GoalStatus, _: object) -> list[Goal]:
        if request.goal:
            return [self._manager.find_store(request.goal).goal]
        return queries.get_overview(self._manager, RECENT_GOAL_COUNT).goals

    def _propose_goal(self, request: peers.Propose, _: object) -> Checkpoint | LidloopError:
        return self._run_as_sender(request.sender, lambda: self._proposals.propose_goal(request))

    def _request_approval(
        self, request: peers.AskApproval, _: object
    ) -> Awaitable[Checkpoint] | LidloopError:
        return self._run_as_sender(request.sender, lambda: self._wait_for_approval(request))

    async def _wait_for_approval(self, request: peers.AskApproval) -> Checkpoint:
        checkpoints, events = self._checkpoints, self._manager.events
        if len(checkpoints.list_open()) >= MAX_OPEN_APPROVALS:
            raise LidloopError(
                f"The limit of {MAX_OPEN_APPROVALS} open approval prompts has been reached.",
                code=ErrorCode.LIMIT_EXCEEDED,
                remedy="Try again after the user has answered some.",
            )
        checkpoint_id = checkpoints.open(
            kind=CheckpointKind.EXTERNAL,
            asker=request.sender,
            question=request.question[:MAX_QUESTION_LENGTH],
            exact=request.exact,
        ).id
        try:
            while (checkpoint := checkpoints.table[checkpoint_id]).state == CheckpointState.OPEN:
                await events.read(GetEvents("", events.last_seq, wait=True, kinds=[EventKind.CHECKPOINT]))
        except asyncio.CancelledError:  # the client disconnected, or the broker is stopping
            with suppress(sqlite3.OperationalError):  # on a full disk, the next broker process withdraws it
                if (checkpoint := checkpoints.table[checkpoint_id]).state == CheckpointState.OPEN:
                    checkpoints.withdraw(checkpoint)
            raise
        return checkpoint
