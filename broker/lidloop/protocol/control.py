"""The requests of the control socket. A `goal` or `checkpoint` field accepts a unique prefix of the id."""

from msgspec import Struct, field

from lidloop.contract.types import Contract
from lidloop.protocol.build import get_build_id
from lidloop.protocol.enums import EventKind
from lidloop.protocol.frames import Request
from lidloop.protocol.records import (
    Checkpoint,
    Correction,
    CostReport,
    Event,
    Goal,
    GoalDetail,
    GrantScope,
    Message,
    Notification,
    QuotedInput,
    SpendSample,
    ThreadSummary,
    Turn,
)

MAX_DRAFT_COST = 0.10  # dollars


class BrokerInfo(Struct):
    """The identity of the running broker. The first release reports no `build`."""

    pid: int
    version: str
    started_at: float
    active_goals: int
    build: str = ""

    @property
    def is_same_build(self) -> bool:
        """Whether the broker runs the same code as this process, and so accepts its control requests."""
        return self.build == get_build_id()


class Overview(Struct):
    """The goals and open checkpoints as of the event `seq`. Follow `GetEvents` from `seq` for changes."""

    seq: int
    goals: list[Goal]  # newest first
    checkpoints: list[Checkpoint]


class EventPage(Struct):
    """Consecutive events. Pass `seq` as `after` to get the next page."""

    events: list[Event]
    seq: int


class ContractDraft(Struct):
    """The contract items that a model suggests, and the `cost` of that request."""

    constraints: list[str]
    checks: list[str]
    criteria: list[str]
    cost: float


class GetStatus(Request[BrokerInfo], tag="Status"):
    """Identify the running broker, whichever build it is."""

    stable = True


class Launch(Request[GoalDetail], tag="Launch"):
    """Start or queue a goal, and reply after its preflight. Progress is logged as events of the goal `id`.

    Create it with `build_launch_request`. Proposals store it, so its JSON keys must not change.
    """

    id: str
    contract: Contract
    environment: dict[str, str]
    start_at: float | None = None
    after: str | None = None  # a goal that must be done first, and whose result this one starts from
    base_ref: str | None = None  # a git ref to start from, in place of the working tree
    quoted_inputs: list[QuotedInput] = field(default_factory=list)
    ignore_denials: bool = False  # launch even if a check fails after the sandbox denied it something
    branch: str | None = None  # the name of the result branch, in place of lidloop/ID
    batch_id: str = ""  # launches with the same id and the same commands share one preflight


class LaunchDemo(Request[GoalDetail]):
    """Start the demo goal, which uses a scripted model."""

    id: str


class DraftContract(Request[ContractDraft]):
    """Have a model read the project and suggest the rest of a contract, for at most `MAX_DRAFT_COST`."""

    idempotent = False
    project_directory: str
    outcome: str
    environment: dict[str, str]


class Login(Request[None]):
    """Validate `key` with the server at `url`, use it from now on, and resume the goals that lacked a key.

    The client then saves it in the keyring, because only the client can show an unlock prompt.
    """

    url: str
    key: str
    environment: dict[str, str] = field(default_factory=dict)  # supplies the client's proxy settings


class Logout(Request[None]):
    """Discard the key for the server at `url`."""

    url: str


class ListGoals(Request[Overview]):
    """List every goal that has not ended, and the newest `ended` of the others (all if None)."""

    ended: int | None = None


class GetGoal(Request[GoalDetail]):
    """Get a goal with all of its records."""

    goal: str


class GetEvents(Request[EventPage]):
    """Get the events with a seq above `after`, in order. With `wait`, reply only once there is one.

    With `last`, get the last `limit` events before the seq `before`, or before the end of the log. Large
    events make a page shorter than `limit`, so only an empty page marks the end.
    """

    cancel_on_disconnect = True
    goal: str | None = None  # None selects every goal, and "" selects external peers
    after: int = 0
    wait: bool = False
    last: bool = False
    before: int | None = None
    session: str | None = None
    kinds: list[EventKind] = field(default_factory=list)
    search: str = ""
    limit: int = 1000


class GetTranscript(Request[list[Turn]]):
    """Get a session's turns, paged like `GetEvents`."""

    goal: str
    session: str
    after: int = 0
    last: bool = False
    before: int | None = None
    limit: int = 200


class GetCost(Request[CostReport]):
    """Get a goal's cost report."""

    goal: str


class GetSpendSamples(Request[list[SpendSample]]):
    """Get a goal's spend and context sizes over time, reduced to about a thousand samples."""

    goal: str


class ListThreads(Request[list[ThreadSummary]]):
    """List the pairs of addresses that have exchanged messages."""

    goal: str  # "" selects external peers


class GetThread(Request[list[Message]]):
    """Get the last `limit` messages between two full addresses."""

    first_address: str
    second_address: str
    limit: int = 500


class GetPatch(Request[str]):
    """Get the path of a file that contains the whole diff. With `binary`, `git apply` accepts it."""

    goal: str
    binary: bool = True
    since_review: bool = False  # only the changes since the last `Continue`


class GetDiff(Request[str]):
    """Get the first `limit` bytes of the diff, followed by a note if it was truncated."""

    goal: str
    limit: int = 1_000_000
    since_review: bool = False  # as in `GetPatch`


class GetReport(Request[str]):
    """Get a goal's report as Markdown."""

    goal: str


class AddCorrection(Request[Correction]):
    """Add a correction to a goal."""

    idempotent = False
    goal: str
    text: str


class WithdrawCorrection(Request[Correction]):
    """Withdraw the correction with the id `correction`."""

    goal: str
    correction: int


class Pause(Request[Goal]):
    """Pause a goal."""

    goal: str


class Resume(Request[Goal]):
    """Resume a goal. As in `Launch`, `environment` may supply an API key."""

    goal: str
    environment: dict[str, str] = field(default_factory=dict)


class Stop(Request[Goal]):
    """Stop a goal immediately. With `wait`, reply once its work is saved, or with the reason it is not."""

    goal: str
    wait: bool = True


class Extend(Request[Goal]):
    """Add to the budget and resume. With no amount, add 50% to the limit that is closest to exhaustion."""

    idempotent = False
    goal: str
    seconds: float = 0
    tokens: int = 0
    cost: float = 0


class Answer(Request[Checkpoint]):
    """Answer a checkpoint. If it is already closed, return it unchanged."""

    checkpoint: str
    approve: bool
    option: int | None = None
    note: str = ""
    scope: GrantScope = "once"
    environment: dict[str, str] = field(default_factory=dict)  # may supply the API key for a proposed goal


class Apply(Request[list[str]]):
    """Apply a goal's result to the working tree, and get the changed paths."""

    idempotent = False
    goal: str


class UndoApply(Request[list[str]]):
    """Remove the applied result from the working tree, keeping later edits, and get the changed paths."""

    idempotent = False
    goal: str


class Remove(Request[None]):
    """Delete a goal. `force` is required if it is active, or if its work exists only in Lidloop's store."""

    idempotent = False
    goal: str
    force: bool = False
    delete_branch: bool = False  # without `force`, only if other refs or the working tree have its work


class ClaimNotifications(Request[list[Notification]]):
    """Get and delete the pending notifications. The client must show them."""


class SendUserMessage(Request[None]):
    """Send a message from the user to an external peer."""

    idempotent = False
    to: str
    text: str


class MutePeer(Request[None]):
    """Mute or unmute an external peer."""

    name: str
    muted: bool = True
