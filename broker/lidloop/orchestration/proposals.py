"""Goals that external peers propose. A proposal starts only when the user approves it."""

import asyncio
from pathlib import Path
from weakref import WeakValueDictionary

from lidloop.contract.goalfile import build_contract, describe_grants
from lidloop.contract.types import Contract
from lidloop.errors import ErrorCode, LidloopError
from lidloop.goal.checkpoints import CheckpointStore, find_checkpoint, validate_answer
from lidloop.goal.criteria import get_contract_items
from lidloop.messaging.service import BROKER_ADDRESS
from lidloop.model.connection import is_connection_variable
from lidloop.orchestration.launcher import GoalLauncher
from lidloop.orchestration.manager import GoalManager
from lidloop.protocol.control import Answer, Launch
from lidloop.protocol.enums import CheckpointKind, CheckpointState
from lidloop.protocol.launch import generate_goal_id
from lidloop.protocol.meters import format_amounts
from lidloop.protocol.peers import Propose
from lidloop.protocol.records import Checkpoint
from lidloop.sandbox.environment import filter_storable_variables
from lidloop.store.table import RecordTable
from lidloop.workspace.git.user_git import filter_git_variables
from lidloop_resources import render_prompt

MAX_OPEN_CHECKPOINTS_PER_PEER = 5
MAX_OUTCOME_LENGTH = 300


class ProposalManager:
    """Stores each proposal with a checkpoint, and launches it when that is approved."""

    def __init__(self, manager: GoalManager, launcher: GoalLauncher) -> None:
        self._manager = manager
        self._launcher = launcher
        self._checkpoints = CheckpointStore(manager.events, "")
        self._answer_locks = WeakValueDictionary[str, asyncio.Lock]()  # by checkpoint id
        self._launches = RecordTable(manager.database, "proposal", Launch, "")

    def propose_goal(self, request: Propose) -> Checkpoint:
        open_count = sum(checkpoint.asker == request.sender for checkpoint in self._checkpoints.list_open())
        if open_count >= MAX_OPEN_CHECKPOINTS_PER_PEER:
            raise LidloopError(
                f"{request.sender} has {open_count} open checkpoints, which is the limit.",
                code=ErrorCode.LIMIT_EXCEEDED,
                remedy="Wait until the user answers one.",
            )
        config = self._manager.config_file.load()
        contract = build_contract(request.table, Path(request.project_directory), config)
        checkpoint = self._checkpoints.open(
            kind=CheckpointKind.PROPOSAL,
            asker=request.sender,
            question=f"{request.sender} proposes a goal: {contract.outcome[:MAX_OUTCOME_LENGTH]}",
            exact=_format_terms(contract),
        )
        environment = filter_storable_variables(contract, request.environment)
        self._launches.put(checkpoint.id, Launch(generate_goal_id(), contract, environment))
        return checkpoint

    async def answer_proposal(
        self, checkpoint: Checkpoint, answer: Answer, environment: dict[str, str]
    ) -> Checkpoint:
        """Answer with the user's `environment`. If the launch fails, the checkpoint stays open.

        An answer that arrives during the preflight of an approval waits for it, and then has no effect.
        """
        async with self._answer_locks.setdefault(checkpoint.id, asyncio.Lock()):
            checkpoint = find_checkpoint(self._manager.events, checkpoint.id)
            if checkpoint.state != CheckpointState.OPEN:
                return checkpoint
            validate_answer(checkpoint, answer)
            launch = self._launches[checkpoint.id]
            if answer.approve:
                launch.environment = _merge_environments(launch.environment, environment)
                await self._launcher.launch_goal(launch)
            return self._close_proposal(checkpoint, answer, launch.id)

    def _close_proposal(self, checkpoint: Checkpoint, answer: Answer, goal_id: str) -> Checkpoint:
        with self._manager.database.transaction():
            checkpoint = self._checkpoints.answer(checkpoint, answer)
            text = render_prompt(f"team.proposal_{checkpoint.state}", id=checkpoint.id, goal=goal_id)
            note = f" Their note: {checkpoint.note}" if checkpoint.note else ""
            self._manager.messages.enqueue_message(BROKER_ADDRESS, checkpoint.asker, text + note)
            self._launches.delete(checkpoint.id)
        return checkpoint


def _merge_environments(proposer: dict[str, str], approver: dict[str, str]) -> dict[str, str]:
    """Take the model server's connection settings and git's settings from `approver`, and the rest not."""
    return (
        {name: value for name, value in proposer.items() if not is_connection_variable(name)}
        | {name: value for name, value in approver.items() if is_connection_variable(name)}
        | filter_git_variables(approver)
    )


def _format_terms(contract: Contract) -> str:
    lines = [
        f"folder: {contract.project_directory}",
        *(f"{item_id}: {text}" for item_id, text in get_contract_items(contract).items()),
        *(f"check: {check}" for check in contract.done.checks),
        f"budget: {', '.join(format_amounts(contract.budget).values())}",
        f"developers: {contract.team.developers}",
        *(f"grants: {grant}" for grant in describe_grants(contract)),
    ]
    # Continuation lines are indented, so that no value can imitate a term.
    return "\n".join(line.replace("\n", "\n    ") for line in lines)
