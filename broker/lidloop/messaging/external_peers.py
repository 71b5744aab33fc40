"""The registry of external peers: named clients that belong to no goal."""

import re

from msgspec import Struct

from lidloop.errors import ErrorCode, LidloopError
from lidloop.protocol.events import PeerEvent
from lidloop.store.events import EventLog
from lidloop.store.table import RecordTable

MAX_PEER_COUNT = 10_000
MAX_DESCRIPTION_LENGTH = 200

# ASCII only, so that no name can imitate a reserved name with similar letters.
_VALID_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")
_RESERVED_NAME = re.compile(r"user|broker|(coordinator|solo|verifier-\d+|t\d+)(\.\d+)?", re.IGNORECASE)


class ExternalPeer(Struct, frozen=True):
    """The stored registration of an external peer. `about` is its own description."""

    name: str
    about: str = ""
    muted: bool = False


def is_reserved_name(name: str) -> bool:
    """Return whether `name` denotes the user, the broker or a session of a goal."""
    return _RESERVED_NAME.fullmatch(name) is not None


def create_unknown_recipient_error(name: str) -> LidloopError:
    return LidloopError(
        f"Bounced: there is no session named {name[:80]!r}.",
        code=ErrorCode.UNDELIVERABLE,
        remedy="List the peers to see who is there.",
    )


class ExternalPeerRegistry:
    """Registers, finds and mutes external peers."""

    def __init__(self, events: EventLog) -> None:
        self._events = events
        self._database = events.database
        self._table = RecordTable(events.database, "outsider", ExternalPeer, "")
        # Holds committed records only, so a rollback cannot leave it out of date.
        self._cache = {peer.name: peer for peer in self._table.get_all()}

    def register(self, name: str, about: str = "") -> ExternalPeer:
        """Return the peer `name`, creating it or updating its non-empty description if necessary."""
        about = about[:MAX_DESCRIPTION_LENGTH]
        existing = self.find_peer(name)
        if existing and about in ("", existing.about):
            return existing
        if not existing:
            self._check_new_name(name)
        return self._save_peer(ExternalPeer(name, about, bool(existing and existing.muted)), "joined")

    def find_peer(self, name: str) -> ExternalPeer | None:
        return self._cache.get(name) or self._table.get(name)

    def get_peer(self, name: str) -> ExternalPeer:
        """Return the peer `name`, or raise the bounce error for an unknown recipient."""
        if (peer := self.find_peer(name)) is None:
            raise create_unknown_recipient_error(name)
        return peer

    def get_all(self) -> list[ExternalPeer]:
        return self._table.get_all()

    def set_muted(self, name: str, muted: bool) -> None:
        peer = ExternalPeer(name, self.get_peer(name).about, muted)
        self._save_peer(peer, "is muted" if muted else "is no longer muted")

    def _check_new_name(self, name: str) -> None:
        if not _VALID_NAME.fullmatch(name):
            raise LidloopError(
                f"{name[:80]!r} is not a valid peer name.",
                code=ErrorCode.INVALID_VALUE,
                remedy="Use up to 64 ASCII letters, digits, '-', '_' and '.'.",
            )
        if is_reserved_name(name):
            raise LidloopError(
                f"The name {name!r} is reserved.", code=ErrorCode.INVALID_VALUE, remedy="Choose another name."
            )
        if self._table.count() >= MAX_PEER_COUNT:
            raise LidloopError(
                f"The limit of {MAX_PEER_COUNT} peer names has been reached.",
                code=ErrorCode.LIMIT_EXCEEDED,
                remedy="Use a name that is already registered.",
            )

    def _save_peer(self, peer: ExternalPeer, change: str) -> ExternalPeer:
        self._cache.pop(peer.name, None)
        with self._database.transaction():
            self._table.put(peer.name, peer)
            self._events.append("", peer.name, f"{peer.name} {change}", PeerEvent())
            self._database.after_commit(lambda: self._cache.update({peer.name: peer}))
        return peer
