"""Raises a session's effort, and then its model, after a failure."""

from lidloop.contract.roles import BUILT_IN_SOURCE
from lidloop.contract.types import SessionKind
from lidloop.model.client import ModelClient
from lidloop.model.prices import MODEL_ALIASES, ModelInfo, Usage
from lidloop.protocol.events import EscalationEvent
from lidloop.session import markup
from lidloop.session.transcript import Transcript
from lidloop.store.table import RecordTable
from lidloop.team.session import AgentSession
from lidloop_resources import render_prompt

NEXT_EFFORTS = {"medium": "high", "high": "xhigh"}
MODEL_CHANGE_EFFORT = "high"  # above this level, a stronger model gains more for its cost than more effort
NEXT_MODELS = {MODEL_ALIASES["sonnet"]: MODEL_ALIASES["opus"]}
# The remaining budget must cover this many uncached requests, each with this much output.
MIN_AFFORDABLE_REQUESTS = 5
ASSUMED_OUTPUT_TOKENS = 16_000


class ModelChanged(Exception):
    """The session's record has a new model, so its driver must be replaced."""


class Escalator:
    """Escalates one session by one level for each step that follows a failure.

    It changes neither a model nor an effort that the user named.
    """

    def __init__(
        self, session: AgentSession, transcript: Transcript, client: ModelClient, *, supports_effort: bool
    ) -> None:
        self._session = session
        self._store = store = session.context.store
        self._transcript = transcript
        self._client = client
        self._can_change_effort = supports_effort and session.role.effort is None
        # The model that each session had before it was escalated.
        self._previous_models = RecordTable(store.database, "previous_model", str, store.id)

    async def escalate_after_failure(self) -> None:
        """Escalate if the session has had a new failure. Raise `ModelChanged` if that changes its model."""
        session, effort = self._session, self._transcript.effort
        cause = session.context.stall_detector.failures.take_new_cause(session.name)
        if cause is None or session.record.kind == SessionKind.VERIFIER:
            return
        next_effort = NEXT_EFFORTS.get(effort) if self._can_change_effort else None
        if (effort == MODEL_CHANGE_EFFORT or not next_effort) and (model := await self._find_next_model()):
            with self._store.database.transaction():
                self._previous_models.put(session.name, session.record.model)
                self._set_model(model.id, f"after {cause}")
            raise ModelChanged
        if next_effort and self._is_affordable(self._store.settings.get_model_info(session.record.model)):
            with self._store.database.transaction():
                self._transcript.add_user_text(markup.wrap_broker_text(render_prompt("team.effort_raised")))
                self._transcript.set_effort(next_effort)
                self._add_event(f"effort raised from {effort} to {next_effort} after {cause}")

    def restore_model(self) -> bool:
        """Undo an escalation to a model that the account cannot use. Return whether there was one."""
        previous_model = self._previous_models.get(self._session.name)
        current_model = self._session.record.model
        if self._is_model_named or not previous_model or previous_model == current_model:
            return False
        with self._store.database.transaction():
            self._set_model(previous_model, f"because the account cannot use {current_model}")
        return True

    @property
    def _is_model_named(self) -> bool:
        """Whether the user chose the model. A subagent may have inherited such a choice."""
        session = self._session
        is_user_role = session.role.source != BUILT_IN_SOURCE
        return bool(self._store.contract.team.model or is_user_role or session.parent_name)

    async def _find_next_model(self) -> ModelInfo | None:
        model_id = NEXT_MODELS.get(self._session.record.model)
        if not model_id or self._is_model_named or self._previous_models.get(self._session.name):
            return None
        model = self._store.settings.get_model_info(model_id)
        is_listed = (await self._client.get_limits(model)).has_capabilities
        return model if is_listed and self._is_affordable(model) else None

    def _is_affordable(self, model: ModelInfo) -> bool:
        goal = self._store.goal
        usage = Usage(cache_write_5m_tokens=self._transcript.token_count, output_tokens=ASSUMED_OUTPUT_TOKENS)
        return goal.budget.cost - goal.spent.cost >= MIN_AFFORDABLE_REQUESTS * model.calculate_cost(usage)

    def _set_model(self, model_id: str, reason: str) -> None:
        record = self._session.record
        previous_model, record.model = record.model, model_id
        self._store.sessions.put(record.id, record)
        # The models may differ in where they accept a change of effort, which thinking is signed against.
        self._transcript.remove_thinking()
        self._add_event(f"model changed from {previous_model} to {model_id} {reason}")

    def _add_event(self, text: str) -> None:
        session = self._session
        event = EscalationEvent(session.record.model, self._transcript.effort)
        self._store.add_event(text, event, session.name)
        self._store.escalations.put(self._store.escalations.count() + 1, f"{session.name}: {text}")
