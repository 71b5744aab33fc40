"""Checkpoints: stored questions that only the user can answer, through the control socket."""

import os
import time
from collections.abc import Sequence

from msgspec.structs import replace

from lidloop.contract.types import Action
from lidloop.errors import ErrorCode, LidloopError
from lidloop.goal import notifications
from lidloop.protocol.control import Answer
from lidloop.protocol.enums import CheckpointKind, CheckpointState, NotificationKind
from lidloop.protocol.events import CheckpointEvent
from lidloop.protocol.records import Checkpoint
from lidloop.store.events import EventLog
from lidloop.store.table import RecordTable

MAX_NOTE_LENGTH = 4000
MAX_CLOSED_PEER_CHECKPOINTS = 100  # retained so that a repeated answer gets the first one back


class CheckpointStore:
    """The checkpoints of one goal, or those of external peers if `goal_id` is ""."""

    def __init__(self, events: EventLog, goal_id: str) -> None:
        self._events = events
        self._goal_id = goal_id
        self.table = _open_table(events, goal_id)

    def list_open(self) -> list[Checkpoint]:
        return self.table.find_by_state(CheckpointState.OPEN)

    def find_by_subject(self, kind: CheckpointKind, subject: str) -> Checkpoint | None:
        for checkpoint in self.table.get_all():
            if (checkpoint.kind, checkpoint.subject) == (kind, subject):
                return checkpoint
        return None

    def open(
        self,
        *,
        kind: CheckpointKind,
        asker: str,
        question: str,
        options: Sequence[str] = (),
        exact: str = "",
        action: Action | None = None,
        subject: str = "",
    ) -> Checkpoint:
        """Store a new checkpoint and notify the user."""
        checkpoint = Checkpoint(
            # Random, so that a button on an old notification can never answer a later question.
            id=f"c{os.urandom(3).hex()}",
            goal=self._goal_id,
            kind=kind,
            asker=asker,
            question=question,
            options=list(options),
            exact=exact,
            action=action,
            subject=subject,
            created_at=time.time(),
        )
        title = "A goal needs you" if self._goal_id else f"{asker} needs you"
        with self._events.database.transaction():
            self._save(checkpoint, question)
            notifications.add_notification(
                self._events,
                self._goal_id,
                NotificationKind.CHECKPOINT,
                title,
                question,
                checkpoint_id=checkpoint.id,
            )
        return checkpoint

    def answer(self, checkpoint: Checkpoint, answer: Answer) -> Checkpoint:
        validate_answer(checkpoint, answer)
        answered = replace(checkpoint)
        answered.state = CheckpointState.APPROVED if answer.approve else CheckpointState.DENIED
        answered.option = answer.option if answer.approve else None
        answered.note = answer.note.strip()
        return self._close(answered)

    def withdraw(self, checkpoint: Checkpoint) -> Checkpoint:
        return self._close(replace(checkpoint, state=CheckpointState.WITHDRAWN))

    def _close(self, checkpoint: Checkpoint) -> Checkpoint:
        with self._events.database.transaction():
            for notification in notifications.list_pending(self._events, self._goal_id):
                if notification.checkpoint == checkpoint.id:
                    notifications.delete_notification(self._events, notification)
            if not self._goal_id:  # a goal's checkpoints are deleted with the goal
                self._prune_closed()
                self.table.delete(checkpoint.id)  # so that the table is in order of closing
            self._save(checkpoint, f"{format_answer(checkpoint)}: {checkpoint.question}")
        return checkpoint

    def _prune_closed(self) -> None:
        """Delete the oldest closed checkpoints, leaving capacity for one more."""
        closed = self.table.find_by_state(*(set(CheckpointState) - {CheckpointState.OPEN}))
        for checkpoint in closed[: 1 - MAX_CLOSED_PEER_CHECKPOINTS]:
            self.table.delete(checkpoint.id)

    def _save(self, checkpoint: Checkpoint, event_text: str) -> None:
        self.table.put(checkpoint.id, checkpoint)
        data = CheckpointEvent(checkpoint.id, checkpoint.state)
        self._events.append(self._goal_id, checkpoint.asker, event_text, data)


def validate_answer(checkpoint: Checkpoint, answer: Answer) -> None:
    option_count = len(checkpoint.options)
    if answer.option is not None and not option_count:
        raise LidloopError(
            f"Option {answer.option} was given, but checkpoint {checkpoint.id} has no options.",
            code=ErrorCode.INVALID_VALUE,
            remedy="Approve or deny it without an option.",
        )
    if answer.approve and option_count and not 1 <= (answer.option or 0) <= option_count:
        options = "; ".join(f"{number}: {option}" for number, option in enumerate(checkpoint.options, 1))
        raise LidloopError(
            f"Approving checkpoint {checkpoint.id} requires an option from 1 to {option_count} ({options}).",
            code=ErrorCode.INVALID_VALUE,
            remedy="Choose an option with --option.",
        )
    if len(answer.note) > MAX_NOTE_LENGTH:
        raise LidloopError(
            f"The note has {len(answer.note):,} characters, and the limit is {MAX_NOTE_LENGTH:,}.",
            code=ErrorCode.LIMIT_EXCEEDED,
            remedy="Shorten it.",
        )


def format_answer(checkpoint: Checkpoint) -> str:
    """Format the state of `checkpoint`, with the chosen option if it has one."""
    if checkpoint.option:
        return f"{checkpoint.state}, option {checkpoint.option} ({checkpoint.options[checkpoint.option - 1]})"
    return checkpoint.state.value


def list_open_checkpoints(events: EventLog) -> list[Checkpoint]:
    """Return the open checkpoints of all goals and external peers."""
    return _open_table(events, None).find_by_state(CheckpointState.OPEN)


def find_checkpoint(events: EventLog, prefix: str) -> Checkpoint:
    """Return the checkpoint whose id starts with `prefix`. Open checkpoints take precedence."""
    matches = _open_table(events, None).find_by_prefix(prefix.lower()) if prefix else []
    matches = [checkpoint for checkpoint in matches if checkpoint.state == CheckpointState.OPEN] or matches
    remedy = "See `lidloop checkpoints`."
    if not matches:
        raise LidloopError(
            f"There is no checkpoint {prefix[:80]!r}.", code=ErrorCode.NOT_FOUND, remedy=remedy
        )
    if len(matches) > 1:
        raise LidloopError(
            f"More than one checkpoint starts with {prefix!r}.", code=ErrorCode.AMBIGUOUS_ID, remedy=remedy
        )
    return matches[0]


def _open_table(events: EventLog, goal_id: str | None) -> RecordTable[Checkpoint]:
    return RecordTable(events.database, "checkpoint", Checkpoint, goal_id)
