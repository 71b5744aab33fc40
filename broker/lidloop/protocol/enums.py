"""The states, reasons and kinds of records. Their values are stored and printed by `--json`."""

from enum import StrEnum


class GoalState(StrEnum):
    """The life-cycle state of a goal."""

    RUNNING = "running"
    WAITING = "waiting"
    PAUSED = "paused"
    DONE = "done"
    FAILED = "failed"
    STOPPED = "stopped"


class StateReason(StrEnum):
    """Why a goal is waiting, paused or failed."""

    # waiting
    CHECKPOINT = "checkpoint"
    TIMER = "timer"
    API = "api"
    QUEUE = "queue"
    # paused
    USER = "user"
    BUDGET = "budget"
    STALLED = "stalled"
    ACCOUNT = "account"
    REJECTED = "rejected"  # the model server rejected a request
    DISK = "disk"
    # failed
    IMPOSSIBLE = "impossible"
    ERROR = "error"


class ReviewState(StrEnum):
    """What the user has done with the result of a goal that has ended."""

    PENDING = "pending"
    APPLIED = "applied"
    PUBLISHED = "published"
    DISMISSED = "dismissed"


class BudgetKind(StrEnum):
    """One of a budget's three limits. Each value is also a field name of `BudgetAmounts`."""

    SECONDS = "seconds"
    TOKENS = "tokens"
    COST = "cost"


class TaskState(StrEnum):
    """The progress of a task that the coordinator assigned."""

    QUEUED = "queued"
    WORKING = "working"
    HANDED_OVER = "handed_over"
    ACCEPTED = "accepted"
    CANCELLED = "cancelled"


class SessionState(StrEnum):
    """Whether a session is working, waiting for input or ended."""

    WORKING = "working"
    WAITING = "waiting"
    ENDED = "ended"


class CheckpointKind(StrEnum):
    """What a checkpoint asks the user to decide."""

    QUESTION = "question"
    ACTION = "action"  # a permission request
    PLAN = "plan"
    FINISH = "finish"
    PROTECTED = "protected"  # a change to protected files, or one that may invalidate a check
    UNVERIFIED = "unverified"  # items that the verifier could not judge
    PROPOSAL = "proposal"  # a goal that an external peer proposed
    EXTERNAL = "outside"  # a permission prompt of another agent


class CheckpointState(StrEnum):
    """Whether a checkpoint is open, and otherwise how it was closed."""

    OPEN = "open"
    APPROVED = "approved"
    DENIED = "denied"
    WITHDRAWN = "withdrawn"


class EvidenceKind(StrEnum):
    """The source of an evidence record."""

    BASELINE = "baseline"  # the checks, before any work
    CHECKS = "checks"  # the checks, on a result
    PROTECTED = "protected"  # the checks, on a result with the original check inputs
    ORIGINAL_CONFIGURATION = "original_configuration"  # the same, but with the result's tests
    ORIGINAL_CODE = "original_code"  # the checks, on the start commit with the result's check inputs
    VERIFIER = "verifier"


class NotificationKind(StrEnum):
    """The occasion of a notification."""

    DONE = "done"
    BUDGET = "budget"
    BUDGET_NEAR = "budget_near"
    CHECKPOINT = "checkpoint"
    PAUSED = "paused"
    FAILED = "failed"
    OUTAGE = "outage"


class TurnKind(StrEnum):
    """The kind of a transcript entry."""

    USER = "user"  # the API's role: any input, whoever wrote it
    ASSISTANT = "assistant"
    RESULT = "result"
    SUMMARY = "summary"


class PeerState(StrEnum):
    """The availability of a goal's session (the first three) or of an external peer."""

    WORKING = "working"
    WAITING = "waiting"
    PAUSED = "paused"
    ONLINE = "online"
    OFFLINE = "offline"
    MUTED = "muted"


class DeliveryState(StrEnum):
    """Whether a stored message is still queued, or was passed to a waiting reader."""

    QUEUED = "queued"
    DELIVERED = "delivered"


class EventKind(StrEnum):
    """The kind of an event log entry. `events.py` has one data class for each."""

    STATE = "state"
    PREFLIGHT = "preflight"
    SESSION = "session"
    ACTIVITY = "activity"
    MODEL_TEXT = "say"
    TOOL_CALL = "call"
    TOOL_RESULT = "result"
    SPEND = "spend"
    MESSAGE = "mail"
    PLAN = "plan"
    NOTE = "note"
    TASK = "task"
    CORRECTION = "correction"
    AMENDMENT = "amendment"
    PERMISSION_REQUEST = "refusal"
    CHECKPOINT = "checkpoint"
    EVIDENCE = "evidence"
    GATE = "gate"
    BRANCH = "branch"
    STALL = "stall"
    ESCALATION = "escalation"
    WARNING = "warning"
    APPLIED = "applied"
    REVIEW = "review"
    REMOVED = "removed"
    PEER = "peer"
    COMPACTION = "compaction"
    SLEEP = "sleep"
    NOTIFICATION = "notice"
