"""The typed data of each event kind.

The data classes define the stored JSON. Their keys must not change, and a new field needs a default.
"""

from typing import Any, ClassVar

import msgspec
from msgspec import Struct, field

from lidloop.contract.types import BudgetAmounts
from lidloop.protocol.enums import (
    CheckpointState,
    EventKind,
    EvidenceKind,
    GoalState,
    NotificationKind,
    SessionState,
    StateReason,
    TaskState,
)


class EventData(Struct):
    """The base class of event data. The subclass determines the event's `kind`."""

    event_kind: ClassVar[EventKind]


class StateEvent(EventData):
    """A goal's state or budget changed."""

    event_kind = EventKind.STATE
    state: GoalState
    reason: StateReason | None


class PreflightEvent(EventData):
    """Progress of a launch, before the goal exists."""

    event_kind = EventKind.PREFLIGHT


class SessionEvent(EventData):
    """A session started or ended."""

    event_kind = EventKind.SESSION
    state: SessionState


class ActivityEvent(EventData):
    """A session started or stopped waiting."""

    event_kind = EventKind.ACTIVITY
    state: SessionState


class ModelTextEvent(EventData):
    """A model produced the event's `text`."""

    event_kind = EventKind.MODEL_TEXT
    step: int


class ToolCallEvent(EventData):
    """A model called a tool. `input` is truncated to a few KB; the transcript has all of it."""

    event_kind = EventKind.TOOL_CALL
    step: int
    tool: str
    input: dict[str, Any]


class ToolResultEvent(EventData):
    """A tool call returned the event's `text`."""

    event_kind = EventKind.TOOL_RESULT
    step: int
    tool: str
    is_error: bool = field(name="error")


class SpendEvent(EventData):
    """A model request was charged. `spent` is the goal's total, including this request."""

    event_kind = EventKind.SPEND
    purpose: str
    model: str
    tokens: int
    cost: float
    context_tokens: int = field(name="context")
    is_estimate: bool = field(name="estimate")
    spent: BudgetAmounts


class MessageEvent(EventData):
    """A message with the event's `text` was stored. Both addresses are full addresses."""

    event_kind = EventKind.MESSAGE
    message_id: int = field(name="id")
    sender: str = field(name="from")
    recipient: str = field(name="to")


class PlanEvent(EventData):
    """The lead wrote a plan, which is the event's `text`."""

    event_kind = EventKind.PLAN


class NoteEvent(EventData, kw_only=True, omit_defaults=True):
    """A session wrote a note. A coordinator's decision on a task has no `note_id`."""

    event_kind = EventKind.NOTE
    note_id: int | None = field(default=None, name="id")
    kind: str


class TaskEvent(EventData):
    """A task was created or changed."""

    event_kind = EventKind.TASK
    task_id: str = field(name="task")
    state: TaskState


class CorrectionEvent(EventData):
    """The user added or withdrew a correction."""

    event_kind = EventKind.CORRECTION
    correction_id: int = field(name="id")
    withdrawn: bool


class AmendmentEvent(EventData):
    """The user amended the contract. The event's `text` lists the changes."""

    event_kind = EventKind.AMENDMENT
    amendment_id: int = field(name="id")


class PermissionRequestEvent(EventData):
    """An action was denied, and stored as a request that the user can grant."""

    event_kind = EventKind.PERMISSION_REQUEST
    request_id: str = field(name="request")


class CheckpointEvent(EventData):
    """A checkpoint was opened or closed."""

    event_kind = EventKind.CHECKPOINT
    checkpoint_id: str = field(name="id")
    state: CheckpointState


class EvidenceEvent(EventData):
    """An evidence record was stored."""

    event_kind = EventKind.EVIDENCE
    evidence_id: int = field(name="id")
    kind: EvidenceKind
    passed: bool


class GateEvent(EventData):
    """Progress of the done gate."""

    event_kind = EventKind.GATE


class BranchEvent(EventData):
    """The result branch was written."""

    event_kind = EventKind.BRANCH


class StallEvent(EventData):
    """The stall detector warned a session."""

    event_kind = EventKind.STALL
    stall_kind: str = field(name="sign")


class EscalationEvent(EventData):
    """A session's effort or model changed after a failure. The fields have the new values."""

    event_kind = EventKind.ESCALATION
    model: str
    effort: str


class WarningEvent(EventData):
    """An error that does not stop the goal."""

    event_kind = EventKind.WARNING


class AppliedEvent(EventData):
    """The user's working tree was changed by `apply`."""

    event_kind = EventKind.APPLIED


class ReviewEvent(EventData):
    """The user published, dismissed or continued the result."""

    event_kind = EventKind.REVIEW


class RemovedEvent(EventData):
    """The goal was removed."""

    event_kind = EventKind.REMOVED


class PeerEvent(EventData):
    """An external peer registered, or was muted or unmuted."""

    event_kind = EventKind.PEER


class CompactionEvent(EventData):
    """The steps `first_step` to `last_step` were replaced with the summary in the event's `text`."""

    event_kind = EventKind.COMPACTION
    tokens_before: int = field(name="before")
    tokens_after: int = field(name="after")
    first_step: int
    last_step: int


class SleepEvent(EventData):
    """The computer resumed after sleeping for `seconds`."""

    event_kind = EventKind.SLEEP
    seconds: float


class NotificationEvent(EventData):
    """A notification is ready to be claimed. The fields are those of `Notification`."""

    event_kind = EventKind.NOTIFICATION
    id: int
    goal: str
    kind: NotificationKind
    title: str
    body: str
    checkpoint: str | None = None


_DATA_TYPES = {data_type.event_kind: data_type for data_type in EventData.__subclasses__()}


def convert_event_data(kind: EventKind, data: dict[str, Any]) -> EventData:
    """Convert the decoded JSON `data` to the `EventData` subclass of `kind`."""
    return msgspec.convert(data, _DATA_TYPES[kind])
