"""Verifiers, which test one commit in a temporary workspace and report a verdict for each item."""

import posixpath
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from lidloop.contract.types import SessionKind
from lidloop.goal.check_inputs.conventions import classify_path
from lidloop.goal.records import VerifierAssignment
from lidloop.protocol.enums import EvidenceKind
from lidloop.protocol.records import RESULT_SUBJECT, CommandRecord, Evidence, Session, Verdict
from lidloop.session import markup
from lidloop.team.agent import TeamAgent
from lidloop.team.context import RunContext
from lidloop.team.session import AgentSession, register_session
from lidloop.tools.base import CallContext, Tool, ToolError, ToolParams, create_tool
from lidloop.utils.text import format_list, sanitize_text, truncate_middle
from lidloop.workspace.project import Project
from lidloop.workspace.workspace import Workspace
from lidloop_resources import render_prompt

VERIFIER_NAME_PREFIX = "verifier-"
MAX_DIFF_BYTES = 20_000
MAX_EVIDENCE_BYTES = 2000
MAX_RECORDED_COMMANDS = 100
MAX_COMMAND_BYTES = 500
MAX_COMMAND_LIST_BYTES = 4000


class ReportParams(ToolParams):
    """The parameters of Report."""

    items: list[Verdict]
    check_inputs: list[str] | None = None


async def register_verifier(
    context: RunContext,
    *,
    call_key: str,
    subject: str,
    base_commit: str,
    commit: str,
    item_labels: dict[str, str],
    introduction: str,
    input_paths: list[str] | None = None,
) -> Session:
    """Store a verifier for the change from `base_commit` to `commit`, or return the one for `call_key`.

    `subject` is a task's id or `RESULT_SUBJECT`. `item_labels` maps each id to judge to a short label.
    `introduction` is the start of the verifier's assignment, with its markup. The changes to
    `input_paths`, by default the check inputs by convention, are shown first.
    """
    store, project = context.store, context.project
    max_diff_bytes = min(MAX_DIFF_BYTES, store.contract.compaction.window // 6)
    changed_paths = await project.list_changed_paths(base_commit, commit)
    input_paths = list(filter(classify_path, changed_paths)) if input_paths is None else input_paths
    diff = await get_ordered_diff(project, base_commit, commit, input_paths, max_diff_bytes)
    path_list = _format_changed_paths(changed_paths, input_paths)
    max_list_bytes = store.contract.compaction.window // 3
    quotes = [
        markup.quote_text(truncate_middle(path_list, max_list_bytes), "the work", "changed paths"),
        markup.quote_text(diff, "the work", "diff"),
    ]
    assignments = store.verifier_assignments.find_by_prefix(VERIFIER_NAME_PREFIX)
    if existing := next((assignment for assignment in assignments if assignment.call_key == call_key), None):
        return store.sessions[existing.session]
    name = f"{VERIFIER_NAME_PREFIX}{len(assignments) + 1}"
    items = "\n".join(f"- {item_id}: {label}" for item_id, label in item_labels.items())
    instructions = markup.wrap_broker_text(render_prompt("gate.judge_items", base=base_commit, items=items))
    assignment = VerifierAssignment(
        session=name,
        call_key=call_key,
        text="\n".join([introduction, *quotes, instructions]),
        subject=subject,
        commit=commit,
        items=list(item_labels),
    )
    description = f"verifies {'the result' if subject == RESULT_SUBJECT else subject}"
    with store.database.transaction():
        store.verifier_assignments.put(name, assignment)
        return register_session(store, name, SessionKind.VERIFIER, "verifier", description)


async def get_ordered_diff(
    project: Project, old: str, new: str, first_paths: list[str], max_bytes: int
) -> str:
    """Return up to `max_bytes` of the diff: the existing `first_paths`, the added ones, and the rest."""
    if not first_paths:
        return await project.get_diff(old, new, max_bytes=max_bytes)
    original_paths = await project.revisions.list_paths(old)
    existing_paths = [path for path in first_paths if path in original_paths]
    stages = [await project.revert_paths(old, paths, new) for paths in (existing_paths, first_paths)]
    diff = ""
    for source, target in pairwise([old, *stages, new]):
        if (remaining_bytes := max_bytes - len(diff.encode())) > 0:
            diff += await project.get_diff(source, target, max_bytes=remaining_bytes)
    return diff


def _format_changed_paths(changed_paths: list[str], input_paths: list[str]) -> str:
    labels = dict.fromkeys(input_paths, " (check input)")
    labels |= {path: "" for path in changed_paths if path not in labels}
    return "\n".join(sanitize_text(path, multiline=False) + label for path, label in labels.items()) or "none"


async def create_verifier(session: AgentSession) -> VerifierAgent:
    assignment = session.context.store.verifier_assignments[session.name]
    return VerifierAgent(session, await session.open_workspace(assignment.commit), assignment)


def format_verdicts(report: Evidence) -> str:
    return "\n".join(f"{item.id}: {item.verdict}. {item.evidence}" for item in report.verdicts)


def format_commands(report: Evidence) -> str:
    """List the commands that the broker saw the verifier run, with their exit codes."""
    lines = "\n".join(f"exit {record.exit_code}: {record.command}" for record in report.commands) or "none"
    commands = truncate_middle(lines, MAX_COMMAND_LIST_BYTES)
    return render_prompt("gate.verifier_commands", verifier=report.by, commands=commands)


class VerifierAgent(TeamAgent):
    """An agent whose only output is a report. Its passes are void if it modifies a tracked file."""

    def __init__(self, session: AgentSession, workspace: Workspace, assignment: VerifierAssignment) -> None:
        super().__init__(session, workspace)
        self._assignment = assignment
        self.is_gate_verifier = assignment.subject == RESULT_SUBJECT

    async def create_tools(self) -> list[Tool]:
        bash = next(tool for tool in self.shell.tools if tool.name == "Bash")

        async def run_and_inspect(arguments: dict[str, Any], call: CallContext) -> str:
            # Inspect after every command, to detect a file that is modified, tested and then restored.
            try:
                result = bash.run(arguments, call)
                result = result if isinstance(result, str) else await result
            except ToolError:
                await self._detect_modified_files()
                raise
            await self._detect_modified_files()
            return result

        report_tool = create_tool("Report", ReportParams, self._submit_report, idempotent=True)
        return [replace(bash, run=run_and_inspect), report_tool]

    def format_assignment(self) -> str:
        return self._assignment.text

    def handle_command_exit(self, command: str, exit_code: int | None) -> None:
        record = CommandRecord(truncate_middle(command, MAX_COMMAND_BYTES), exit_code)
        self._assignment.commands = [*self._assignment.commands, record][-MAX_RECORDED_COMMANDS:]
        self._save_assignment()

    async def handle_turn_end(self, text: str, key: str) -> None:
        """Ask for the missing report once. The second time, report every item as unverified."""
        assignment = self._assignment
        if assignment.reminded_turn_key in ("", key):
            assignment.reminded_turn_key = key
            reminder = render_prompt("gate.report_reminder", ids=", ".join(assignment.items))
            with self.store.database.transaction():
                self._save_assignment()
                self.store.send_broker_message(self.name, reminder)
        else:
            evidence = render_prompt("gate.report_missing", text=truncate_middle(text, MAX_EVIDENCE_BYTES))
            self._store_report([Verdict(item_id, "unverified", evidence) for item_id in assignment.items])

    async def _submit_report(self, params: ReportParams, call: CallContext) -> str:
        if sorted(item.id for item in params.items) != sorted(self._assignment.items):
            raise ToolError(render_prompt("gate.report_wrong_ids", ids=", ".join(self._assignment.items)))
        project = self.context.project
        check_inputs = {
            posixpath.relpath(posixpath.join(self.workspace.root, path), self.workspace.root)
            for path in params.check_inputs or []
        }
        if check_inputs:
            check_inputs &= set(
                await project.list_changed_paths(project.start_commit, self._assignment.commit)
            )
        if self._assignment.commands:
            await self._detect_modified_files()
        if not self.is_finished:
            verdicts = [
                Verdict(item.id, item.verdict, truncate_middle(item.evidence, MAX_EVIDENCE_BYTES))
                for item in params.items
            ]
            self._store_report(verdicts, sorted(check_inputs))
        return render_prompt("gate.report_stored")

    async def _detect_modified_files(self) -> None:
        assignment = self._assignment
        if assignment.modified_paths:
            return
        paths = await self.workspace.list_modified_paths(assignment.commit)
        if paths := [path for path in paths if path not in self.store.settings.setup_changed_paths]:
            assignment.modified_paths = paths
            self._save_assignment()

    def _store_report(self, verdicts: list[Verdict], check_inputs: Sequence[str] = ()) -> None:
        """Store `verdicts` as evidence, send a task's report to the coordinator, and end the session."""
        store, assignment = self.store, self._assignment
        if assignment.modified_paths:
            reason = render_prompt("gate.pass_void", paths=format_list(assignment.modified_paths))
            verdicts = [
                Verdict(item.id, "unverified", reason) if item.verdict == "pass" else item
                for item in verdicts
            ]
        with store.database.transaction():
            report = store.add_evidence(
                f"{assignment.subject}: " + ", ".join(f"{item.id} {item.verdict}" for item in verdicts),
                kind=EvidenceKind.VERIFIER,
                subject=assignment.subject,
                author=self.name,
                commit=assignment.commit,
                passed=all(item.verdict == "pass" for item in verdicts),
                commands=assignment.commands,
                verdicts=verdicts,
            )
            if check_inputs:
                report.check_inputs = list(check_inputs)
                store.evidence.put(report.id, report)
            if not self.is_gate_verifier:
                lead_name = store.settings.lead_name
                store.messages.enqueue_message(
                    self.session.address, store.get_address(lead_name), format_verdicts(report)
                )
                next_step = render_prompt(
                    "gate.verify_again" if assignment.modified_paths else "gate.resolve_now",
                    task=assignment.subject,
                )
                store.send_broker_message(lead_name, f"{next_step} {format_commands(report)}")
            self.end_session()

    def _save_assignment(self) -> None:
        self.store.verifier_assignments.put(self.name, self._assignment)
