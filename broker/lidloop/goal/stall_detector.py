"""Detects a goal that makes no progress. It warns the lead once, and pauses the goal on a recurrence."""

import re
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum

from lidloop.goal.checks import describe_failures
from lidloop.goal.escalation import ALL_SESSIONS, FailureLog
from lidloop.goal.store import GoalStore
from lidloop.model.content import ToolCall
from lidloop.protocol.events import StallEvent
from lidloop.protocol.records import CommandRecord
from lidloop.session.hooks import GoalHalted, create_stall_halt
from lidloop.utils.text import format_single_line
from lidloop_resources import render_prompt

CALL_HISTORY_LENGTH = 8
MAX_REPEATED_CALLS = 3  # consecutive calls that each match one in the history, with the same result
SLOW_CALL_SECONDS = 10  # polling at this interval is not a loop
DISTINCT_CALLS_TO_RESET_WARNING = 5
MAX_MESSAGES_WITHOUT_WORK = 6  # between two sessions
MESSAGE_GAP_SECONDS = 300  # a longer gap resets that count
REFUSED_MESSAGES_PER_STALL = 3  # so that a warning can be read before the stall is reported again
MAX_REVIEW_ROUNDS = 5  # verifications and reworks of one commit
MAX_REASSIGNMENTS = 4  # tasks assigned after a cancellation, with none accepted
MAX_CAUSE_LENGTH = 300
COORDINATION_TOOLS = ("SendMessage", "ListAgents", "Wait", "Note", "History", "Plan", "Finish")


class StallKind(StrEnum):
    """A pattern of work without progress. Each value is stored in events, and is a key of stall.toml."""

    REPEATED_CALLS = "repeats"
    IDLE = "idle"
    DEADLOCK = "deadlock"
    GATE_FAILURE = "gate"
    MESSAGE_LOOP = "chatter"
    REVIEW_LOOP = "rounds"
    HANDOVER = "handover"
    REASSIGNMENT = "cancels"


@dataclass
class _CallHistory:
    """The hashes of one session's latest tool calls, and counts of its consecutive calls."""

    hashes: deque[int] = field(default_factory=lambda: deque(maxlen=CALL_HISTORY_LENGTH))
    repeated_count: int = 0
    distinct_count: int = 0
    skip_next_call: bool = False


class StallDetector:
    """Detects repeated tool calls, message loops, review loops and deadlocks.

    Counters are not persisted, so they reset when the goal resumes or the broker restarts.
    """

    def __init__(self, store: GoalStore, halt: Callable[[GoalHalted], None]) -> None:
        self._store = store
        self._halt = halt
        self.failures = FailureLog(store)
        self._warnings: set[tuple[StallKind, str]] = set()  # the kind and subject of each
        self._histories: defaultdict[str, _CallHistory] = defaultdict(_CallHistory)
        self._exchanges: dict[frozenset[str], tuple[int, float]] = {}  # message count and last time
        self._gate_failure_signatures: set[str] = set()
        self._review_counts: Counter[tuple[str, str | None]] = Counter()  # by task id and commit
        self._reassignment_count = 0
        self._was_last_task_cancelled = False

    @property
    def _lead_name(self) -> str:
        return self._store.settings.lead_name

    def record_tool_call(
        self, session_id: str, call: ToolCall, result: str, *, is_error: bool, duration_seconds: float
    ) -> None:
        history = self._histories[session_id]
        if history.skip_next_call:
            history.skip_next_call = False
            return
        call_hash = hash((call.name, repr(call.arguments), result))
        is_repeated = call_hash in history.hashes and duration_seconds < SLOW_CALL_SECONDS
        history.hashes.append(call_hash)
        history.repeated_count = history.repeated_count + 1 if is_repeated else 0
        history.distinct_count = 0 if is_repeated else history.distinct_count + 1
        if history.repeated_count >= MAX_REPEATED_CALLS:
            history.repeated_count = 0
            self.report_stall(StallKind.REPEATED_CALLS, session_id, tool=call.name)
        if history.distinct_count >= DISTINCT_CALLS_TO_RESET_WARNING:
            self._warnings.discard((StallKind.REPEATED_CALLS, session_id))
        if not is_repeated and not is_error and call.name not in COORDINATION_TOOLS:
            self._record_work(session_id)

    def clear_call_history(self, session_id: str) -> None:
        """Forget a session's calls, because new input can make the same call useful again."""
        self._histories[session_id].hashes.clear()

    def record_wakeup(self, session_id: str) -> None:
        """Do not count the session's current call, a Wait that received input, as a repetition."""
        self._histories[session_id].skip_next_call = True

    def reset_warnings(self) -> None:
        """Forget all warnings, after the user has given new direction."""
        self._warnings.clear()
        self._gate_failure_signatures.clear()

    def admit_message(self, sender: str, recipient: str) -> bool:
        """Count a message, whatever its text, and return whether it may be sent."""
        pair, now = frozenset((sender, recipient)), time.monotonic()
        message_count, last_time = self._exchanges.get(pair, (0, now))
        message_count = message_count + 1 if now - last_time < MESSAGE_GAP_SECONDS else 1
        self._exchanges[pair] = message_count, now
        if _is_due(message_count, first=MAX_MESSAGES_WITHOUT_WORK + 1, interval=REFUSED_MESSAGES_PER_STALL):
            self.report_stall(StallKind.MESSAGE_LOOP, _format_pair(pair))
        return message_count <= MAX_MESSAGES_WITHOUT_WORK

    def record_review_round(self, task_id: str, commit: str | None) -> None:
        """Count that `commit` was sent to a verifier or back to its developer."""
        self._review_counts[task_id, commit] += 1
        if (review_count := self._review_counts[task_id, commit]) == 1:
            self._warnings.discard((StallKind.REVIEW_LOOP, task_id))
        elif _is_due(review_count, first=MAX_REVIEW_ROUNDS, interval=2):
            self.report_stall(StallKind.REVIEW_LOOP, task_id)

    def record_task_closed(self, *, accepted: bool) -> None:
        self._was_last_task_cancelled = not accepted
        if accepted:
            self._reassignment_count = 0
            self._warnings.discard((StallKind.REASSIGNMENT, self._lead_name))

    def record_task_assigned(self) -> None:
        if self._was_last_task_cancelled:
            self._was_last_task_cancelled = False
            self._reassignment_count += 1
            if _is_due(self._reassignment_count, first=MAX_REASSIGNMENTS, interval=MAX_REASSIGNMENTS):
                self.report_stall(StallKind.REASSIGNMENT, self._lead_name)

    def record_gate_failure(self, commit: str, evidence: str, commands: list[CommandRecord]) -> None:
        """Report a stall if the last failure had the same `commit`, or the same `evidence`.

        `commands` is the run of the checks, or empty if the result was rejected for another reason.
        """
        signatures = {commit, re.sub(r"0x[0-9a-f]+|\d+\.\d+", "", evidence)}  # ignore addresses and timings
        if signatures & self._gate_failure_signatures:
            cause = describe_failures(commands) or format_single_line(evidence, MAX_CAUSE_LENGTH)
            self.report_stall(StallKind.GATE_FAILURE, self._lead_name, cause=cause)
        else:
            self._warnings.discard((StallKind.GATE_FAILURE, self._lead_name))
        self._gate_failure_signatures = signatures
        self.failures.record_failure(ALL_SESSIONS, "a failure at the done gate")

    def report_inactivity(self, blockers: list[str]) -> None:
        """Report that every session is waiting, and that no timer, command or checkpoint can wake one."""
        kind = StallKind.IDLE if self._store.settings.is_solo else StallKind.DEADLOCK
        self.report_stall(kind, self._lead_name, blockers=" ".join(blockers))

    def report_stall(self, kind: StallKind, subject: str, **values: str) -> None:
        """Warn the lead that `subject` has stalled, or pause the goal if it has been warned already.

        `values` fill the other placeholders of the prompt template for `kind`.
        """
        text = render_prompt(f"stall.{kind}", subject=subject, **values).strip()
        if (kind, subject) in self._warnings:
            self._halt(create_stall_halt(f"{text} This continued after a warning."))
            return
        self._warnings.add((kind, subject))
        warning = f"{text} {render_prompt(f'stall.{kind}_advice')} {render_prompt('stall.last_warning')}"
        recipients = {self._lead_name, subject} if kind == StallKind.REPEATED_CALLS else {self._lead_name}
        with self._store.database.transaction():
            self._store.add_event(text, StallEvent(kind))
            for session_id in recipients:
                self._store.send_broker_message(session_id, warning)
            self.failures.record_failure(
                subject if kind == StallKind.REPEATED_CALLS else self._lead_name, "a stall warning"
            )

    def _record_work(self, session_id: str) -> None:
        self._warnings -= {(StallKind.IDLE, self._lead_name), (StallKind.DEADLOCK, self._lead_name)}
        for pair in [pair for pair in self._exchanges if session_id in pair]:
            del self._exchanges[pair]
            self._warnings.discard((StallKind.MESSAGE_LOOP, _format_pair(pair)))


def _format_pair(pair: frozenset[str]) -> str:
    return " and ".join(sorted(pair))


def _is_due(count: int, *, first: int, interval: int) -> bool:
    """Whether `count` is `first`, or exceeds it by a multiple of `interval`."""
    return count >= first and (count - first) % interval == 0
