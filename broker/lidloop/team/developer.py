"""Developers, each of which implements one task in its own workspace."""

from collections.abc import Callable

from msgspec.structs import replace

from lidloop.errors import LidloopError
from lidloop.goal.permissions import get_path_violation
from lidloop.goal.stall_detector import StallKind
from lidloop.messaging.limits import MAX_GOAL_MESSAGE_BYTES
from lidloop.protocol.enums import TaskState
from lidloop.protocol.records import Task
from lidloop.session import markup
from lidloop.team.agent import TeamAgent
from lidloop.team.check_output import format_baseline_output, format_omitted_outputs
from lidloop.team.session import AgentSession
from lidloop.team.subagent import create_implementation_tools
from lidloop.tools.base import Tool
from lidloop.utils.text import format_list, truncate_middle
from lidloop.workspace.workspace import Workspace
from lidloop_resources import render_prompt

MAX_DIFF_BYTES = 6000


class DeveloperAgent(TeamAgent):
    """An agent that hands its work over to the coordinator at the end of each turn."""

    def __init__(
        self, session: AgentSession, workspace: Workspace, save_task: Callable[[Task], None]
    ) -> None:
        super().__init__(session, workspace)
        self._save_task = save_task
        self._lead_name = self.store.settings.lead_name
        self._is_between_turns = False
        self._rejected_commit: str | None = None

    async def create_tools(self) -> list[Tool]:
        return await create_implementation_tools(self)

    def format_assignment(self) -> str:
        task, author = self.store.tasks[self.name], self._lead_name
        sections = [markup.quote_text(f"{task.title}\n{task.instructions}", author, f"your task, {task.id}")]
        if task.paths:
            sections.append(
                markup.wrap_broker_text(render_prompt("context.task_paths", paths=", ".join(task.paths)))
            )
        sections += format_omitted_outputs(self.context.project)
        if task.rework:
            sections.append(markup.quote_text(task.rework, author, "the latest rework"))
        output = format_baseline_output(self.store, self.workspace, self.session.window_size)
        return output + "\n".join(sections)

    async def handle_turn_end(self, text: str, key: str) -> None:
        if self.store.handovers.get(self.name) != key:
            await self._hand_over_task(truncate_middle(text, MAX_GOAL_MESSAGE_BYTES), key)
        self._is_between_turns = True
        await self.session.wait_for_input()
        self._is_between_turns = False

    @property
    def awaits_command(self) -> bool:
        return super().awaits_command and not self._is_between_turns

    async def has_changes_since(self, commit: str) -> bool:
        """Return whether the workspace differs from `commit`, as it can if input arrived after a handover."""
        if self._is_between_turns:
            return False
        current_commit = await self.commit_work("Work in progress")
        return bool(await self.context.project.list_changed_paths(commit, current_commit))

    async def _hand_over_task(self, summary: str, turn_key: str) -> None:
        store, project, session = self.store, self.context.project, self.session
        try:
            commit = await self.commit_work(store.tasks[self.name].title)
        except LidloopError as error:
            self._reject_handover(str(error), "")
            return
        base_commit = await project.find_merge_base(commit)
        changed_paths = await project.list_changed_paths(base_commit, commit)
        diff = await project.get_diff(base_commit, commit, max_bytes=MAX_DIFF_BYTES)
        with store.database.transaction():
            store.handovers.put(self.name, turn_key)
            if violation := get_path_violation(store, session.guard, session.check_permission, changed_paths):
                self._reject_handover(violation, commit)
                return
            task = store.tasks[self.name]
            # If nothing has changed since the last handover, `summary` is an ordinary message.
            is_new_handover = (task.state, task.commit) != (TaskState.HANDED_OVER, commit)
            if is_new_handover or self.context.stall_detector.admit_message(self.name, self._lead_name):
                store.messages.enqueue_message(session.address, store.get_address(self._lead_name), summary)
            if is_new_handover:
                self._save_task(replace(task, state=TaskState.HANDED_OVER, commit=commit, handover=summary))
                text = render_prompt(
                    "team.task_handed_over", task=task.id, paths=format_list(changed_paths), diff=diff
                )
                store.send_broker_message(self._lead_name, text)

    def _reject_handover(self, reason: str, commit: str) -> None:
        """Send the developer `reason`, and report a stall if the same `commit` was rejected last time."""
        self.store.send_broker_message(self.name, render_prompt("team.handover_rejected", reason=reason))
        if commit == self._rejected_commit:
            self.context.stall_detector.report_stall(StallKind.HANDOVER, self.name)
        self._rejected_commit = commit
