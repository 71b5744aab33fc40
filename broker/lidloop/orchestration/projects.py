"""The `Project` object of each goal."""

from weakref import WeakValueDictionary

from lidloop.goal.credentials import CredentialStore
from lidloop.goal.store import GoalStore
from lidloop.workspace.project import Project


class ProjectRegistry:
    """Gives all concurrent users of a goal the same `Project`, so that its locks exclude each other."""

    def __init__(self, credentials: CredentialStore) -> None:
        self._credentials = credentials
        self._projects = WeakValueDictionary[str, Project]()

    def get_project(self, store: GoalStore) -> Project:
        if (project := self._projects.get(store.id)) is None:
            environment = self._credentials.get_project_environment(store)
            project = self._projects[store.id] = Project(store.work_directory, store.contract, environment)
        return project

    def discard_project(self, goal_id: str) -> None:
        """Forget the project of a deleted goal, whose id a later launch may use again."""
        self._projects.pop(goal_id, None)
