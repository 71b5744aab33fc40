"""The requests of the peers socket. They are documented in docs/messaging.md, and none controls a goal."""

from typing import Any

from msgspec import Struct, field

from lidloop.protocol.enums import DeliveryState
from lidloop.protocol.frames import Request
from lidloop.protocol.records import Checkpoint, Goal, Message, PeerInfo


class PeerRequest[R](Request[R]):
    """The base class of the documented requests, which any build accepts from any program."""

    stable = True


class Receipt(Struct):
    """The id and delivery state of a stored message. A bounce is an error and has no receipt."""

    id: int
    state: DeliveryState


class Send(PeerRequest[Receipt], tag="Send"):
    """Send a message. A retry with the same `sender` and `key` returns the first receipt."""

    sender: str
    to: str
    text: str
    key: str


class Join(PeerRequest[str], tag="Join"):
    """Become the only reader of a mailbox, and get its name. With `vary`, a name in use becomes `name-2`."""

    name: str
    about: str = ""
    vary: bool = False


class Receive(PeerRequest[list[Message]], tag="Receive"):
    """Acknowledge messages up to the id `acknowledge`, and get the oldest unacknowledged messages.

    It joins the mailbox if necessary. `wait` is a timeout in seconds, or None for no timeout.
    """

    cancel_on_disconnect = True
    name: str
    acknowledge: int = 0
    wait: float | None = 0
    limit: int = 100


class Leave(PeerRequest[None], tag="Leave"):
    """Acknowledge messages up to the id `acknowledge`, and release the mailbox."""

    name: str
    acknowledge: int = 0


class Unread(PeerRequest[int], tag="Unread"):
    """Wait for an unread message with an id above `after`, and get the newest unread id."""

    cancel_on_disconnect = True
    name: str
    after: int = 0


class Peers(PeerRequest[list[PeerInfo]], tag="Peers"):
    """List the addresses that can receive messages. The control socket also accepts this request."""


class GoalStatus(PeerRequest[list[Goal]], tag="GoalStatus"):
    """Get one goal, or every goal that has not ended and the most recent that have."""

    goal: str | None = None


class Propose(PeerRequest[Checkpoint], tag="Propose"):
    """Ask the user to start a goal. `table` has a goal file's keys. The decision arrives as a message."""

    idempotent = False
    sender: str
    table: dict[str, Any]
    project_directory: str = field(name="folder")
    environment: dict[str, str]


class AskApproval(PeerRequest[Checkpoint], tag="AskApproval"):
    """Forward another agent's permission prompt and wait for the answer. A disconnect withdraws it."""

    idempotent = False
    cancel_on_disconnect = True
    sender: str
    question: str
    exact: str
