"""The records of goals and peers, as stored and as printed by `--json`.

JSON keys must not change: rename an attribute with `field(name=...)`. Timestamps are seconds since the epoch.
"""

from typing import Any, Literal

from msgspec import Struct, field

from lidloop.contract.types import Action, BudgetAmounts, Contract, SessionKind
from lidloop.protocol.enums import (
    CheckpointKind,
    CheckpointState,
    EventKind,
    EvidenceKind,
    GoalState,
    NotificationKind,
    PeerState,
    ReviewState,
    SessionState,
    StateReason,
    TaskState,
    TurnKind,
)
from lidloop.protocol.preflight import CommandFailure
lazy from lidloop.protocol.events import EventData, convert_event_data

ACTIVE_STATES = (GoalState.RUNNING, GoalState.WAITING)
ENDED_STATES = (GoalState.DONE, GoalState.FAILED, GoalState.STOPPED)
DONE_GATE_CHECKPOINT_KINDS = (CheckpointKind.PROTECTED, CheckpointKind.UNVERIFIED, CheckpointKind.FINISH)

MAX_CHECKPOINT_DIFF_BYTES = 200_000  # the done gate truncates the diff in `Checkpoint.exact` to this size
RESULT_SUBJECT = "result"  # the `Evidence.subject` that stands for the whole goal

GrantScope = Literal["once", "goal", "always"]


class Goal(Struct, kw_only=True):
    """The state, budget and progress of a goal."""

    id: str
    state: GoalState
    reason: StateReason | None = None
    detail: str = ""  # an explanation of `reason`, or the team's summary if `has_summary`
    remedy: str = ""  # the end of `detail`: the CLI command that continues the goal
    outcome: str
    project_directory: str = field(name="folder")
    branch: str | None = None
    spent: BudgetAmounts = BudgetAmounts()  # while running, a client adds the time since `counted_at`
    counted_at: float = 0
    budget: BudgetAmounts
    daily_limit: float | None = None  # set while the daily limit, and not `budget`, has paused it
    tasks_done: int = 0
    tasks_total: int = 0
    created_at: float
    changed_at: float  # the time of the last state change
    start_at: float | None = None
    after: str | None = None  # the id of the goal whose result it starts from
    base_ref: str | None = None  # the git ref that it starts from: `--from`, or the branch of `after`
    queue_position: int | None = None  # 1 for the first goal in the queue; None for a goal that is not in it
    started: bool = True  # False until its snapshot is taken, before which it has no diff or result
    applied: bool = False
    reinstall_commands: list[str] = []  # what installs the dependency changes; set by `apply`
    review: ReviewState | None = None  # None until the goal is over, and if it changed nothing
    pull_request_url: str | None = None
    followup_count: int = 0  # how often it has been continued
    demo: bool = False  # the model is scripted, so `spent` is not billed
    unproven: list[str] = []  # what to check before trusting the result; may include a model's text
    off_branch_count: int = 0  # the number of changed files that no branch has

    @property
    def reinstall_notice(self) -> str:
        """The text that follows an apply or an undo. Empty if the result changes no dependency."""
        commands = "; ".join(self.reinstall_commands)
        return commands and f"The dependencies changed. To update your own installation, run: {commands}"

    @property
    def title(self) -> str:
        """The first paragraph of the outcome, which for a ticket is its title."""
        return self.outcome.strip().partition("\n\n")[0]

    def __post_init__(self) -> None:
        """Derive `review` unless a command has set it, so that it also holds for format 1 goals."""
        has_result = self.review or self.branch or self.off_branch_count or self.applied
        if has_result and self.is_over and self.review not in (ReviewState.PUBLISHED, ReviewState.DISMISSED):
            self.review = ReviewState.APPLIED if self.applied else ReviewState.PENDING

    @property
    def result_location(self) -> str:
        """A sentence that says where the result is, or "" if there is no result."""
        if not self.off_branch_count:
            return f"The result is the branch {self.branch}." if self.branch else ""
        location = "in your working tree" if self.applied else "only in Lidloop's store until you apply it"
        if not self.branch:
            return f"The result is on no branch. It is {location}."
        files = "1 changed file" if self.off_branch_count == 1 else f"{self.off_branch_count} changed files"
        return f"The branch {self.branch} lacks {files}. The whole result is {location}."

    @property
    def cause(self) -> str:
        """`detail` without `remedy`, for a client that offers buttons in place of commands."""
        return self.detail.removesuffix(self.remedy).rstrip()

    @property
    def is_over(self) -> bool:
        """Whether the goal has ended permanently. One that failed with an error can still be resumed."""
        return self.state == GoalState.STOPPED or self.has_summary

    @property
    def has_summary(self) -> bool:
        """Whether the team ended the goal, in which case a model wrote `detail`."""
        return self.state == GoalState.DONE or self.reason == StateReason.IMPOSSIBLE


class Correction(Struct):
    """An instruction that the user added to a goal after its launch."""

    id: int
    text: str
    created_at: float = field(name="at")
    withdrawn: bool = False


class Amendment(Struct):
    """A change that the user made to a goal's contract after its launch."""

    id: int
    changes: list[str]  # one sentence each
    created_at: float = field(name="at")
    changes_checks: bool = False


class QuotedInput(Struct, frozen=True):
    """Text by a third party, such as an issue's comment. A session gets it as data, never as the user's."""

    author: str
    label: str
    text: str


class Note(Struct):
    """A fact, decision or question that a session recorded."""

    id: int
    author: str
    kind: Literal["fact", "decision", "question"]
    text: str
    created_at: float = field(name="at")


class Task(Struct, kw_only=True):
    """A unit of work that the coordinator assigned to a developer."""

    id: str  # also the id of the developer's session
    title: str
    instructions: str
    paths: list[str] | None = None
    dependencies: list[str] = field(default_factory=list, name="after")
    role: str
    state: TaskState = TaskState.QUEUED
    commit: str | None = None  # the commit of the last handover
    handover: str = ""
    reworks: int = 0
    rework: str = ""  # the coordinator's reason for the last rework


class Session(Struct, kw_only=True):
    """One agent's conversation within a goal."""

    id: str  # such as "coordinator", "t1", "verifier-2" or "t1.1"
    kind: SessionKind = field(name="seat")
    role: str
    model: str
    context_window: int = field(name="window")
    description: str = field(default="", name="job")
    state: SessionState = SessionState.WORKING
    waiting_for: str = field(default="", name="waits_on")  # the recipient of its last unanswered question
    wake_at: float | None = None


class Checkpoint(Struct, kw_only=True):
    """A question for the user. A model may have written `question`; the broker's records supply `exact`.

    A client must show a non-empty `exact` as plain text before it lets the user approve.
    """

    id: str
    goal: str  # "" if an external peer opened it
    kind: CheckpointKind
    asker: str
    question: str
    options: list[str] = []
    exact: str = ""  # the verbatim command, host, plan, diff or contract
    action: Action | None = None  # set for `CheckpointKind.ACTION`, whose answer has a scope
    subject: str = ""  # the commit or plan to which the answer applies
    state: CheckpointState = CheckpointState.OPEN
    option: int | None = None
    note: str = ""
    created_at: float = field(name="at")

    @property
    def has_diff(self) -> bool:
        """Whether `exact` starts with the diff that the user would approve."""
        return self.kind in DONE_GATE_CHECKPOINT_KINDS

    @property
    def is_truncated(self) -> bool:
        """Whether the diff in `exact` has reached its size limit, so that the rest of it may be missing."""
        return self.has_diff and len(self.exact.encode(errors="replace")) >= MAX_CHECKPOINT_DIFF_BYTES


class TestCounts(Struct, frozen=True):
    """The totals that a test runner printed."""

    passed: int
    failed: int


class CommandRecord(Struct):
    """A command whose execution the broker observed. `exit_code` is None if it was killed."""

    command: str
    exit_code: int | None = field(name="code")
    output: str = ""  # only the relevant lines, if it is long
    output_file: str | None = None  # the whole output of a failed check, if `output` is only a part
    test_counts: TestCounts | None = None


class Verdict(Struct, forbid_unknown_fields=True):
    """A verifier's judgement of one contract item."""

    id: str
    verdict: Literal["pass", "fail", "unverified"]
    evidence: str


class Evidence(Struct, kw_only=True):
    """The outcome of running the checks or a verifier on a commit."""

    id: int
    kind: EvidenceKind
    subject: str = RESULT_SUBJECT  # or a task id
    by: str = "broker"  # or the verifier's session id
    commit: str
    gate: str = ""  # for checks: the done gate attempt that ran them
    amendment_count: int = 0  # when it was stored; it does not count after a later amendment
    passed: bool
    commands: list[CommandRecord] = []
    verdicts: list[Verdict] = []
    check_inputs: list[str] = []  # the changed paths that the verifier named as deciding a check
    unproven: list[str] = []  # for the done gate's verifier: what the whole gate left open
    created_at: float = field(name="at")


class GoalDetail(Goal, kw_only=True):
    """A goal together with its contract and all of its records."""

    contract: Contract
    corrections: list[Correction]
    amendments: list[Amendment] = []
    plan: str
    tasks: list[Task]
    notes: list[Note]
    sessions: list[Session]
    checkpoints: list[Checkpoint]
    evidence: list[Evidence]
    blockers: list[str] = field(name="holdups")  # sentences that say what the goal waits for
    work_blockers: list[str] = []  # those of `blockers` that are about tasks and sessions
    warnings: list[str]  # from the launch
    baseline_failures: list[CommandFailure] = []  # the checks that fail before any work
    data_directory: str = field(name="data_folder")

    @property
    def has_team(self) -> bool:
        """Whether the lead is a coordinator, by the contract or since the solo session delegated."""
        has_coordinator = any(session.kind == SessionKind.COORDINATOR for session in self.sessions)
        return has_coordinator or self.contract.team.starts_as_team


class Event(Struct):
    """An entry of the event log. `text` is for display; read the structured `data` through `payload`."""

    seq: int
    timestamp: float = field(name="at")
    goal: str  # "" for external peers
    session: str
    kind: EventKind
    text: str
    data: dict[str, Any]

    @property
    def payload(self) -> EventData:
        """`data` as the `EventData` subclass of this event's `kind`. Narrow it with `match`."""
        return convert_event_data(self.kind, self.data)


class Turn(Struct):
    """One entry of a session's full transcript, as readable text."""

    seq: int
    step: int
    timestamp: float = field(name="at")
    kind: TurnKind
    text: str


class Notification(Struct):
    """A desktop notification, stored until a client has claimed it."""

    id: int
    goal: str
    kind: NotificationKind
    title: str
    body: str
    checkpoint: str | None = None
    remedy: str = ""  # the end of `body`: see `Goal.remedy`
    daily_limit: float | None = None  # the daily limit that it is about, for `RaiseDailyLimit`

    @property
    def body_without_remedy(self) -> str:
        return self.body.removesuffix(self.remedy).rstrip()


class Spend(Struct):
    """The usage and cost of one group of model requests."""

    name: str
    requests: int
    tokens: int
    cache_read: int
    cost: float
    estimated_cost: float  # the part of `cost` that was estimated, for lack of a plausible report


class CostReport(Struct):
    """A goal's spend, grouped by session, model and request kind."""

    spent: BudgetAmounts
    budget: BudgetAmounts
    by_session: list[Spend]
    by_model: list[Spend]
    by_kind: list[Spend]
    cache_hit_rate: float
    context_window: int = field(name="window")
    by_window: dict[int, float]  # the estimated cost in dollars for other context window sizes
    escalations: list[str] = []  # one sentence for each change of a session's effort or model


class SpendSample(Struct, array_like=True):
    """A goal's cumulative `cost` and `tokens`, and one session's context size, at `timestamp`."""

    timestamp: float
    session: str
    cost: float
    tokens: int
    context_tokens: int


class ThreadSummary(Struct):
    """The number of messages from one full address to another."""

    sender: str
    to: str
    message_count: int = field(name="count")
    last_at: float


class Message(Struct):
    """A text message between two full addresses."""

    id: int
    sender: str
    to: str
    text: str
    at: float


class PeerInfo(Struct):
    """An address that can receive messages, with the number of its `unread` messages."""

    name: str
    state: PeerState
    about: str = ""
    unread: int = 0
