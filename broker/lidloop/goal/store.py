"""The tables, events and directories of one goal."""

import copy
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lidloop.contract.config_file import ConfigFile
from lidloop.contract.types import Contract
from lidloop.goal.checkpoints import CheckpointStore
from lidloop.goal.records import (
    GoalInternalState,
    GoalSettings,
    Grant,
    PermissionRequest,
    SubagentAssignment,
    VerifierAssignment,
)
from lidloop.host import paths
from lidloop.messaging.service import BROKER_ADDRESS, MessageService
from lidloop.protocol.enums import EvidenceKind
from lidloop.protocol.events import EventData, EvidenceEvent, StateEvent
from lidloop.protocol.records import (
    RESULT_SUBJECT,
    Amendment,
    CommandRecord,
    Correction,
    Evidence,
    Goal,
    Note,
    QuotedInput,
    Session,
    Task,
    Verdict,
)
from lidloop.session.archive import TranscriptArchive
from lidloop.store.events import EventLog
from lidloop.store.table import RecordTable
from lidloop.utils.text import sanitize_text

CLEANUP_RECORD_KIND = "chore"
MAX_TITLE_LENGTH = 72


class GoalStore:
    """Typed access to everything stored for one goal.

    It caches only the settings, which only the goal's run changes while it has one, so a goal may have
    several instances.
    """

    def __init__(
        self, events: EventLog, messages: MessageService, config_file: ConfigFile, goal_id: str
    ) -> None:
        self.id = goal_id
        self.events = events
        self.messages = messages
        self.config_file = config_file
        self.database = database = events.database
        self._cached_settings: GoalSettings | None = None

        # Each of these holds at most one record, keyed by the goal id.
        self._goals = RecordTable(database, "goal", Goal, goal_id)
        self._settings = RecordTable(database, "settings", GoalSettings, goal_id)
        self._internal_states = RecordTable(database, "marks", GoalInternalState, goal_id)
        self._plans = RecordTable(database, "plan", str, goal_id)
        self._cleanups = RecordTable(database, CLEANUP_RECORD_KIND, str, goal_id)

        self.corrections = RecordTable(database, "correction", Correction, goal_id)
        self.amendments = RecordTable(database, "amendment", Amendment, goal_id)
        self.quoted_inputs = RecordTable(database, "quoted_input", QuotedInput, goal_id)
        self.notes = RecordTable(database, "note", Note, goal_id)
        self.tasks = RecordTable(database, "task", Task, goal_id)
        self.evidence = RecordTable(database, "evidence", Evidence, goal_id)
        self.permission_requests = RecordTable(database, "refusal", PermissionRequest, goal_id)
        self.grants = RecordTable(database, "grant", Grant, goal_id)
        self.checkpoints = CheckpointStore(events, goal_id)
        # One sentence for each change of a session's effort or model.
        self.escalations = RecordTable(database, "escalation", str, goal_id)
        # The output of each Resolve call, by call key.
        self.resolutions = RecordTable(database, "resolution", str, goal_id)

        # The rest are keyed by session id. The two kinds of assignment share one record kind.
        self.sessions = RecordTable(database, "session", Session, goal_id)
        self.subagent_assignments = RecordTable(database, "errand", SubagentAssignment, goal_id)
        self.verifier_assignments = RecordTable(database, "errand", VerifierAssignment, goal_id)
        # The corrections in the session's transcript: whether each was withdrawn, by correction id.
        self.delivered_corrections = RecordTable(database, "heard", dict[int, bool], goal_id)
        # The number of amendments that the session has been told of.
        self.delivered_amendments = RecordTable(database, "delivered_amendments", int, goal_id)
        self.background_commands = RecordTable(database, "background", list[str], goal_id)
        # The key of the turn that a developer last handed over.
        self.handovers = RecordTable(database, "handover", str, goal_id)

    @property
    def goal(self) -> Goal:
        return self._goals[self.id]

    def find_goal(self) -> Goal | None:
        """Return None during preflight and after the goal's removal."""
        return self._goals.get(self.id)

    @contextmanager
    def edit_goal(self) -> Iterator[Goal]:
        """Yield the goal and store it afterwards. Change its state only with `lifecycle.set_state`."""
        yield (goal := self.goal)
        self._goals.put(self.id, goal)

    @property
    def internal_state(self) -> GoalInternalState:
        return self._internal_states.get(self.id) or GoalInternalState()

    @contextmanager
    def edit_internal_state(self) -> Iterator[GoalInternalState]:
        """Yield the internal state and store it afterwards."""
        yield (internal_state := self.internal_state)
        self._internal_states.put(self.id, internal_state)

    @property
    def settings(self) -> GoalSettings:
        if self._cached_settings is None:
            self._cached_settings = self._settings[self.id]
        return self._cached_settings

    def save_settings(self, settings: GoalSettings) -> None:
        self._cached_settings = self._settings.put(self.id, settings)

    def with_settings(self, settings: GoalSettings) -> GoalStore:
        """Return another instance that has `settings` in place of the stored ones."""
        store = copy.copy(self)
        store._cached_settings = settings
        return store

    @property
    def contract(self) -> Contract:
        return self.settings.contract

    @property
    def title(self) -> str:
        """The first line of the outcome, truncated to the length of a commit subject."""
        return sanitize_text(self.contract.outcome.strip().splitlines()[0], MAX_TITLE_LENGTH)

    @property
    def plan(self) -> str:
        return self._plans.get(self.id) or ""

    def save_plan(self, text: str) -> None:
        self._plans.put(self.id, text)

    @property
    def directory(self) -> Path:
        return paths.get_data_directory() / "goals" / self.id

    @property
    def work_directory(self) -> Path:
        return self.directory / "work"

    @property
    def demo_directory(self) -> Path:
        return paths.get_data_directory() / "demo" / self.id

    def begin_launch(self, settings: GoalSettings) -> None:
        """Store the `settings` for preflight, and schedule a cleanup in case a crash interrupts it."""
        with self.database.transaction():
            self.save_settings(settings)
            self.schedule_cleanup()

    def complete_launch(self, goal: Goal, settings: GoalSettings) -> None:
        """Store the new `goal` with the final `settings` from preflight."""
        with self.database.transaction():
            self.save_settings(settings)
            self._goals.put(self.id, goal)
            self.unschedule_cleanup()
            self.add_event(goal.state, StateEvent(goal.state, goal.reason))

    @property
    def is_cleanup_scheduled(self) -> bool:
        return self._cleanups.get(self.id) is not None

    def schedule_cleanup(self) -> None:
        self._cleanups.put(self.id, self.id)

    def unschedule_cleanup(self) -> None:
        self._cleanups.delete(self.id)

    def get_address(self, session_id: str) -> str:
        return f"{self.id}/{session_id}"

    def open_archive(self, session_id: str) -> TranscriptArchive:
        path = self.directory / "transcripts" / f"{session_id}.md"
        return TranscriptArchive(self.database, self.id, session_id, path)

    def add_event(self, text: str, data: EventData, session_id: str = "") -> None:
        self.events.append(self.id, session_id, text, data)

    def send_broker_message(self, session_id: str, text: str) -> None:
        """Queue `text` for a session, which sees the first line as the broker's and the rest as a quote."""
        self.messages.enqueue_message(BROKER_ADDRESS, self.get_address(session_id), text)

    @property
    def contract_version(self) -> int:
        """A number that increases with each amendment, each correction and each withdrawal."""
        corrections = self.corrections.get_all()
        return self.amendments.count() + sum(2 if correction.withdrawn else 1 for correction in corrections)

    def get_active_corrections(self) -> list[Correction]:
        return [correction for correction in self.corrections.get_all() if not correction.withdrawn]

    def find_evidence(self, subject: str, commit: str) -> list[Evidence]:
        """Return the evidence about `commit` that has been stored since the last amendment."""
        amendment_count = self.amendments.count()
        return [
            evidence
            for evidence in self.evidence.get_all()
            if (evidence.subject, evidence.commit) == (subject, commit)
            and evidence.amendment_count == amendment_count
        ]

    def get_baseline(self) -> Evidence | None:
        """Return the latest run of the checks on the start commit."""
        newest_first = reversed(self.evidence.get_all())
        return next((evidence for evidence in newest_first if evidence.kind == EvidenceKind.BASELINE), None)

    def add_evidence(
        self,
        text: str,
        *,
        kind: EvidenceKind,
        commit: str,
        passed: bool,
        subject: str = RESULT_SUBJECT,
        author: str = BROKER_ADDRESS,
        gate_key: str = "",
        commands: Sequence[CommandRecord] = (),
        verdicts: Sequence[Verdict] = (),
    ) -> Evidence:
        """Store an evidence record, and log an event with `text`."""
        with self.database.transaction():
            evidence = Evidence(
                id=self.evidence.count() + 1,
                kind=kind,
                subject=subject,
                by=author,
                commit=commit,
                gate=gate_key,
                amendment_count=self.amendments.count(),
                passed=passed,
                commands=list(commands),
                verdicts=list(verdicts),
                created_at=time.time(),
            )
            session_id = "" if author == BROKER_ADDRESS else author
            self.add_event(text, EvidenceEvent(evidence.id, kind, passed), session_id)
            return self.evidence.put(evidence.id, evidence)
