"""Describes what a goal and its sessions are waiting for."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from lidloop.contract.types import SessionKind
from lidloop.goal.checks import describe_failures
from lidloop.goal.store import GoalStore
from lidloop.protocol.enums import EvidenceKind, GoalState, SessionState, StateReason, TaskState
from lidloop.protocol.records import ACTIVE_STATES, Session, Task


@dataclass(frozen=True, slots=True)
class AgentStatus:
    """What a running agent is doing at one instant."""

    is_waiting: bool
    wake_at: float | None  # the deadline of its timed wait
    awaits_command: bool  # the exit of a background command would wake it
    model_error: str  # why its model request is being retried, or ""
    parent_name: str | None  # the agent that is blocked on it


def list_sessions(store: GoalStore, statuses: Mapping[str, AgentStatus]) -> list[Session]:
    """Return the stored sessions, with the state and deadline from `statuses`, which is by session id."""
    sessions = store.sessions.get_all()
    for session in sessions:
        if session.state != SessionState.ENDED:
            status = statuses.get(session.id)
            session.state = SessionState.WORKING if status and not status.is_waiting else SessionState.WAITING
            session.wake_at = status.wake_at if status else None
    return sessions


def list_blockers(store: GoalStore, work_blockers: list[str]) -> list[str]:
    """Return one sentence for each thing that the goal waits for, ending with `work_blockers`."""
    goal = store.goal
    if goal.state == GoalState.DONE:
        return []
    if goal.state not in ACTIVE_STATES:
        failure = _describe_gate_failure(store)
        return [
            line
            for line in (goal.detail, "" if failure.partition(": ")[2] in goal.detail else failure)
            if line
        ]
    lines = [goal.detail] if goal.reason == StateReason.API or goal.queue_position else []
    lines += [
        f"Checkpoint {checkpoint.id} waits for you: {checkpoint.question}"
        for checkpoint in store.checkpoints.list_open()
    ]
    return lines + work_blockers


def list_work_blockers(store: GoalStore, sessions: list[Session]) -> list[str]:
    """Return one sentence for each blocked task and session. `sessions` is from `list_sessions`."""
    if store.goal.state not in ACTIVE_STATES:
        return []
    tasks = store.tasks.find_by_state(TaskState.QUEUED, TaskState.HANDED_OVER)
    lines = [_describe_task(store, task) for task in tasks]
    lines += [_describe_wait(store, session) for session in sessions if session.state == SessionState.WAITING]
    return [line for line in [*lines, _describe_gate_failure(store)] if line]


def format_day_and_time(timestamp: float) -> str:
    return time.strftime("%a %H:%M", time.localtime(timestamp))


def _describe_gate_failure(store: GoalStore) -> str:
    """Name the checks that failed in the done gate's latest run on a result, or return "" if none did."""
    runs = [evidence for evidence in store.evidence.get_all() if evidence.kind == EvidenceKind.CHECKS]
    failures = describe_failures(runs[-1].commands) if runs else ""
    return failures and f"The done gate rejected the last result: {failures}"


def _describe_task(store: GoalStore, task: Task) -> str:
    if task.state == TaskState.HANDED_OVER:
        return f"{task.id} is handed over, and waits to be verified and resolved."
    unmet = [task_id for task_id in task.dependencies if store.tasks[task_id].state != TaskState.ACCEPTED]
    return f"{task.id} waits for {' and '.join(unmet) or 'a free developer'}."


def _describe_wait(store: GoalStore, session: Session) -> str:
    if session.waiting_for:
        return f"{session.id} waits for an answer from {session.waiting_for}."
    if session.wake_at:
        return f"{session.id} waits until {format_day_and_time(session.wake_at)}."
    if session.kind == SessionKind.DEVELOPER and store.tasks[session.id].state == TaskState.WORKING:
        return f"{session.id} waits for a message or a command, with its task unfinished."
    return ""
