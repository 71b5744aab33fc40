"""The snapshot and the baseline of a goal that starts from the queue, or continues after an amendment."""

from collections.abc import Callable

from lidloop.goal.store import GoalStore
from lidloop.orchestration.preflight import Preflight, store_baseline
from lidloop.orchestration.projects import ProjectRegistry
from lidloop.protocol.enums import GoalState
from lidloop.protocol.events import PreflightEvent
from lidloop.workspace.git.snapshot_source import SnapshotSource
from lidloop.workspace.project import Project
from lidloop.workspace.state_files import load_state, save_state

TRIAL_HOSTS_FILE_NAME = "trial-hosts"


def save_trial_hosts(store: GoalStore, project: Project) -> None:
    """Store the hosts that `setup` reached in the preflight at launch, before `project` is deleted."""
    if hosts := project.list_setup_hosts():
        save_state(store.directory / TRIAL_HOSTS_FILE_NAME, hosts)


class GoalStarter:
    """Prepares a goal at the beginning of a run. After an interruption, the next run repeats it."""

    def __init__(self, get_store: Callable[[str], GoalStore], projects: ProjectRegistry) -> None:
        self.preflight = Preflight()
        self._get_store = get_store
        self._projects = projects

    async def find_source(self, after: str | None, base_ref: str | None) -> SnapshotSource | None:
        """Return where a snapshot that is taken now gets its files, or None for the working tree.

        For a goal that is behind unfinished ones, these are the files that the first of those starts from.
        """
        while after and (goal := (store := self._get_store(after)).find_goal()):
            project = self._projects.get_project(store)
            if goal.state == GoalState.DONE:
                return await project.get_result_source(goal.branch)
            if goal.started:
                return project.get_start_source()
            after, base_ref = goal.after, goal.base_ref
        return SnapshotSource(base_ref) if base_ref else None

    async def prepare_run(self, store: GoalStore, project: Project) -> None:
        """Take the snapshot and the baseline, if the goal lacks them for its current contract."""
        goal, state = store.goal, store.internal_state
        if goal.started and not state.needs_baseline:
            return
        if not goal.started:
            await project.delete_all_data()  # a failed attempt's snapshot is outdated
            store.add_event("Taking a snapshot of the project", PreflightEvent())
            source = await self.find_source(goal.after, goal.base_ref)
            if source and source.setup_hosts is not None:
                trial_hosts = load_state(store.directory / TRIAL_HOSTS_FILE_NAME, list[str]) or []
                source = source._replace(setup_hosts=sorted({*source.setup_hosts, *trial_hosts}))
            await project.take_snapshot(None, source, store.settings.git_settings)
        elif state.needs_setup:
            await project.reset_setup()
        # The user has seen the preflight of the launch or amendment, and is not asked for grants now.
        result = await self.preflight.run(store, project, ignore_denials=True)
        with store.database.transaction():
            store.save_settings(store_baseline(store, result))
            with store.edit_internal_state() as state, store.edit_goal() as goal:
                state.needs_baseline = state.needs_setup = False
                if not goal.started and goal.after and (previous := self._get_store(goal.after).find_goal()):
                    goal.base_ref = previous.branch or previous.base_ref
                goal.started = True
