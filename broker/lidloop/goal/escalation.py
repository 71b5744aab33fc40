"""The failures that make a session use more effort or a stronger model."""

from lidloop.goal.store import GoalStore
from lidloop.store.table import RecordTable

ALL_SESSIONS = ""


class FailureLog:
    """Stores the causes of failures, and how many of them each session has responded to.

    It keeps a copy in memory, because every step reads it.
    """

    def __init__(self, store: GoalStore) -> None:
        self._failures = RecordTable(store.database, "failure", tuple[str, str], store.id)
        self._handled_counts = RecordTable(store.database, "handled_failures", int, store.id)
        self._entries = self._failures.get_all()
        self._counts_by_session: dict[str, int] = {}

    def record_failure(self, session_id: str, cause: str) -> None:
        """Record a failure of `session_id`, or of `ALL_SESSIONS`. `cause` is a noun phrase."""
        self._entries.append(self._failures.put(len(self._entries) + 1, (session_id, cause)))

    def take_new_cause(self, session_id: str) -> str | None:
        """Return the cause of the session's latest failure since the previous call, if it had one."""
        if session_id not in self._counts_by_session:
            self._counts_by_session[session_id] = self._handled_counts.get(session_id) or 0
        if not (new_entries := self._entries[self._counts_by_session[session_id] :]):
            return None
        self._counts_by_session[session_id] = self._handled_counts.put(session_id, len(self._entries))
        causes = [cause for subject, cause in new_entries if subject in (session_id, ALL_SESSIONS)]
        return causes[-1] if causes else None
