"""The read-only requests about goals."""

import asyncio

from msgspec.structs import asdict

from lidloop.goal import blockers, lifecycle
from lidloop.goal.checkpoints import list_open_checkpoints
from lidloop.goal.report import render_report
from lidloop.goal.store import GoalStore
from lidloop.ledger import costs
from lidloop.orchestration.manager import GoalManager
from lidloop.protocol.control import Overview
from lidloop.protocol.enums import GoalState
from lidloop.protocol.records import ACTIVE_STATES, ENDED_STATES, CostReport, GoalDetail
from lidloop.protocol.review_requests import FileStatistic
from lidloop.session.window import ContextWindow
from lidloop.workspace.diff_statistics import count_changed_lines
from lidloop.workspace.project import Project, Result


def get_overview(manager: GoalManager, max_ended_count: int | None) -> Overview:
    """Return every goal that has not ended, and the `max_ended_count` that ended last (None for all)."""
    ended_goals = [] if max_ended_count == 0 else manager.goals.find_by_state(*ENDED_STATES)
    ended_goals.sort(key=lambda goal: -goal.changed_at)
    goals = manager.goals.find_by_state(*ACTIVE_STATES, GoalState.PAUSED) + ended_goals[:max_ended_count]
    goals.sort(key=lambda goal: -goal.created_at)
    return Overview(manager.events.last_seq, goals, list_open_checkpoints(manager.events))


def get_goal_detail(manager: GoalManager, store: GoalStore) -> GoalDetail:
    sessions = blockers.list_sessions(store, manager.get_agent_statuses(store.id))
    work_blockers = blockers.list_work_blockers(store, sessions)
    return GoalDetail(
        **asdict(store.goal),
        contract=store.contract,
        corrections=store.corrections.get_all(),
        amendments=store.amendments.get_all(),
        plan=store.plan,
        tasks=store.tasks.get_all(),
        notes=store.notes.get_all(),
        sessions=sessions,
        checkpoints=store.checkpoints.table.get_all(),
        evidence=store.evidence.get_all(),
        blockers=blockers.list_blockers(store, work_blockers),
        work_blockers=work_blockers,
        warnings=[*store.settings.warnings, *store.settings.baseline_warnings],
        baseline_failures=store.settings.baseline_failures,
        data_directory=str(store.directory),
    )


async def get_cost_report(store: GoalStore) -> CostReport:
    goal, settings, window_size = store.goal, store.settings, store.contract.compaction.window
    charges = await costs.load_charges(store.database, store.id)
    escalations = store.escalations.get_all()
    return await asyncio.to_thread(
        lambda: CostReport(
            goal.spent,
            goal.budget,
            by_session=costs.group_spend("session", charges),
            by_model=costs.group_spend("model", charges),
            by_kind=costs.group_spend("purpose", charges),
            cache_hit_rate=costs.calculate_cache_hit_rate(charges),
            context_window=window_size,
            escalations=escalations,
            by_window=costs.estimate_cost_by_window(
                charges,
                window_size,
                settings.get_model_info,
                lambda size, base_tokens: ContextWindow(size).get_compaction_threshold(base_tokens),
            ),
        )
    )


async def get_diff(
    manager: GoalManager, store: GoalStore, max_bytes: int, *, since_review: bool = False
) -> str:
    if not store.goal.started:
        return ""
    project, commit = await _resolve_result(manager, store)
    return await project.get_diff(_get_diff_base(project, since_review), commit, max_bytes=max_bytes)


async def write_patch(
    manager: GoalManager, store: GoalStore, *, binary: bool, since_review: bool = False
) -> str:
    """Write the whole diff to a file and return its path, because it may be too large for a reply."""
    project, commit = await _resolve_result(manager, store)
    name = "followup" if since_review else "result"
    patch_path = store.work_directory / f"{name}.{'patch' if binary else 'diff'}"
    await project.write_patch(_get_diff_base(project, since_review), commit, patch_path, binary=binary)
    return str(patch_path)


async def get_diff_statistics(
    manager: GoalManager, store: GoalStore, *, since_review: bool
) -> list[FileStatistic]:
    project, commit = await _resolve_result(manager, store)
    return await count_changed_lines(project, _get_diff_base(project, since_review), commit)


async def get_report(manager: GoalManager, store: GoalStore) -> str:
    if not store.goal.started:
        return render_report(store, Result("", []))
    project, commit = await _resolve_result(manager, store)
    return render_report(store, await project.get_result(commit))


def _get_diff_base(project: Project, since_review: bool) -> str:
    base = project.followup_base if since_review else None
    return base.reviewed_commit if base else project.start_commit


async def _resolve_result(manager: GoalManager, store: GoalStore) -> tuple[Project, str]:
    """Return the project and the commit to show: the one at the done gate, or else the result."""
    lifecycle.require_started(await manager.wait_for_stable_state(store))
    manager.cleanup.raise_if_undelivered(store)
    project, run = manager.projects.get_project(store), manager.runs.get(store.id)
    return project, (run and run.gate_commit) or project.result_commit
