"""The done gate, which decides whether a commit fulfils the contract.

It stores the result of each stage, so after a pause or a restart it continues at the same stage.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from lidloop.goal import checks
from lidloop.goal.check_inputs.detection import ChangedInputs, detect_changed_inputs
from lidloop.goal.criteria import get_judged_items
from lidloop.goal.permissions import get_path_violation
from lidloop.protocol.enums import CheckpointKind, SessionState
from lidloop.protocol.events import GateEvent
from lidloop.protocol.records import (
    DONE_GATE_CHECKPOINT_KINDS,
    MAX_CHECKPOINT_DIFF_BYTES,
    RESULT_SUBJECT,
    CommandRecord,
    Evidence,
)
from lidloop.session import markup
from lidloop.team.context import RunContext
from lidloop.team.gate_findings import Findings, assess_runs
from lidloop.team.gate_runs import GateRunner, GateRuns
from lidloop.team.runner import AgentRunner
from lidloop.team.session import AgentSession
from lidloop.team.verifier import (
    VERIFIER_NAME_PREFIX,
    create_verifier,
    format_commands,
    format_verdicts,
    get_ordered_diff,
    register_verifier,
)
from lidloop.tools.guard import Guard
from lidloop.utils.excerpts import DEFAULT_MAX_CHARACTERS, extract_failing_lines
from lidloop.utils.tasks import ScopeCancelledError
from lidloop.utils.text import format_single_line
from lidloop_resources import render_prompt

MAX_LABEL_LENGTH = 80
MAX_CONCERN_LENGTH = 600

type AskUser = Callable[[CheckpointKind, str, str, str], Awaitable[bool]]
"""Open a checkpoint with a kind, a subject, a question and an exact text. Return whether it is approved."""


class GateRejectedError(Exception):
    """The commit did not pass the done gate. The message is the evidence, written for the lead."""

    def __init__(self, message: str, commands: Sequence[CommandRecord] = ()) -> None:
        super().__init__(message)
        self.commands = list(commands)  # the run of the checks, if one of them failed


async def run_done_gate(
    lead: AgentSession, ask_user: AskUser, commit: str, summary: str, call_key: str
) -> None:
    """Return if `commit` passes, and otherwise raise `GateRejectedError`.

    Adding or withdrawing a correction restarts the gate.
    """
    context = lead.context
    passed_version = None
    while passed_version != context.store.contract_version:
        version = context.store.contract_version
        with suppress(ScopeCancelledError):
            async with context.correction_signal.open_scope():
                await GateAttempt(lead, ask_user, commit, f"{call_key} {commit} {version}").run(summary)
                passed_version = version


def cancel_gate_attempts(context: RunContext, except_key: str = "") -> None:
    """Withdraw the checkpoints and end the verifiers of every gate attempt other than `except_key`."""
    store = context.store
    for checkpoint in store.checkpoints.list_open():
        if checkpoint.kind in DONE_GATE_CHECKPOINT_KINDS and checkpoint.subject != except_key:
            store.checkpoints.withdraw(checkpoint)
    for assignment in store.verifier_assignments.find_by_prefix(VERIFIER_NAME_PREFIX):
        is_current = except_key and f"{assignment.call_key} ".startswith(f"{except_key} ")
        if assignment.subject == RESULT_SUBJECT and not is_current:
            context.end_agent(assignment.session)


class GateAttempt:
    """One judgement of `commit`. `key` identifies the Finish call, the commit and the set of corrections."""

    def __init__(self, lead: AgentSession, ask_user: AskUser, commit: str, key: str) -> None:
        self._lead = lead
        self._context = lead.context
        self._store = lead.context.store
        self._project = lead.context.project
        self._ask_user = ask_user
        self._start_commit = self._project.start_commit
        self._commit = commit
        self._key = key

    async def run(self, summary: str) -> None:
        """Check the changed paths, run the checks and the verifier, and get the user's approval if needed."""
        contract, check_permission = self._store.contract, self._lead.check_permission
        cancel_gate_attempts(self._context, except_key=self._key)
        self._store.add_event("Checking the result", GateEvent())
        if paths := await self._project.list_unresolved_paths(self._commit):
            raise GateRejectedError(render_prompt("followup.unresolved_conflicts", paths=", ".join(paths)))
        changed_paths = await self._project.list_session_paths(self._commit)
        guard = Guard(contract, [], None, check_permission)
        if violation := get_path_violation(self._store, guard, check_permission, changed_paths):
            raise GateRejectedError(violation)
        named_paths = set[str]()
        inputs, runs, findings = await self._assess_result(named_paths)
        report = await self._require_verifier(inputs, runs, findings, self._key)
        while further_paths := set(report.check_inputs) - named_paths - set(inputs.list_paths()):
            named_paths |= further_paths
            judged_changes = findings.test_changes
            inputs, runs, findings = await self._assess_result(named_paths)
            if findings.test_changes != judged_changes:
                report = await self._require_verifier(
                    inputs, runs, findings, f"{self._key} {len(named_paths)}"
                )
        self._store_unproven(report, findings)
        await self._require_approval(inputs, runs, findings, report, summary)

    async def _assess_result(self, named_paths: set[str]) -> tuple[ChangedInputs, GateRuns | None, Findings]:
        """Detect the changed check inputs, which include `named_paths`, and run the checks accordingly."""
        done = self._store.contract.done
        inputs = await detect_changed_inputs(
            self._project.revisions, done, self._start_commit, self._commit, named_paths
        )
        if not done.checks:
            return inputs, None, assess_runs(inputs, None, None)
        runner = GateRunner(self._store, self._project, self._commit, self._key)
        runs = await runner.run_all(inputs, variant=f" {len(named_paths)}" if named_paths else "")
        if not runs.result.passed:
            message = render_prompt("gate.checks_failed", output=checks.format_failures(runs.result.commands))
            raise GateRejectedError(message, runs.result.commands)
        findings = assess_runs(inputs, runs, self._store.get_baseline())
        findings.caveats += [
            f"`{check}` is flaky: it both failed and passed on these files"
            for check in await runner.find_flaky_checks(runs.result)
        ]
        findings.caveats += await self._project.dependencies.list_unproven_changes(self._commit)
        return inputs, runs, findings

    async def _require_verifier(
        self, inputs: ChangedInputs, runs: GateRuns | None, findings: Findings, call_key: str
    ) -> Evidence:
        """Run the verifier for `call_key`, unless it has already ended, and return its report."""
        labels = {
            item_id: " ".join(text.split())[:MAX_LABEL_LENGTH]
            for item_id, text in get_judged_items(self._store).items()
        }
        labels |= {
            item_id: render_prompt("gate.test_change_item", paths=markup.escape_tags(paths))
            for item_id, paths in findings.test_changes.items()
        }
        introduction = markup.wrap_broker_text(
            render_prompt("gate.checks_passed" if runs else "gate.no_checks")
        )
        if failures := _format_original_failures(runs):
            max_characters = min(DEFAULT_MAX_CHARACTERS, self._store.contract.compaction.window // 10)
            excerpt = extract_failing_lines(failures, max_characters)
            introduction += "\n" + markup.quote_text(
                excerpt, "the checks", "output with the original check inputs"
            )
        record = await register_verifier(
            self._context,
            call_key=call_key,
            subject=RESULT_SUBJECT,
            base_commit=self._start_commit,
            commit=self._commit,
            item_labels=labels,
            introduction=introduction,
            input_paths=inputs.list_paths(),
        )
        if record.state != SessionState.ENDED:
            session = AgentSession(self._context, record, parent=self._lead)
            await self._context.run_agent(AgentRunner(session, create_verifier))
        await self._project.discard_workspace(record.id)
        report = next(evidence for evidence in self._store.evidence.get_all() if evidence.by == record.id)
        if any(item.verdict == "fail" for item in report.verdicts):
            raise GateRejectedError(
                render_prompt(
                    "gate.verifier_failed", verdicts=format_verdicts(report), commands=format_commands(report)
                )
            )
        return report

    def _store_unproven(self, report: Evidence, findings: Findings) -> None:
        """Attach the findings to `report`, from which the goal's `unproven` and its report are derived."""
        test_changes = [
            f"{item.id}: the checks pass only with the change to {findings.test_changes[item.id]} "
            f"({item.verdict}; the verifier says: {item.evidence})"
            for item in report.verdicts
            if item.id in findings.test_changes
        ]
        unproven = [*findings.concerns, *test_changes, *findings.caveats]
        if unproven != report.unproven:
            self._store.evidence.put(report.id, replace(report, unproven=unproven))

    def _describe_unproven_items(self, report: Evidence, items: dict[str, str]) -> list[str]:
        # A constraint often cannot be verified at all, so only the goal's report lists an unverified one.
        unverified = [
            (report, item)
            for item in report.verdicts
            if item.verdict == "unverified" and not item.id.startswith("constraint")
        ]
        # An earlier failure of the same commit still counts, or the lead could retry until a verifier passes.
        disputed = [
            (earlier_report, item)
            for earlier_report in self._store.find_evidence(RESULT_SUBJECT, self._commit)
            for item in earlier_report.verdicts
            if item.verdict == "fail"
        ]
        return [
            f"{item.id}: {items[item.id]}\n    {source.by} says {item.verdict}: {item.evidence}"
            for source, item in unverified + disputed
            if item.id in items
        ]

    async def _require_approval(
        self, inputs: ChangedInputs, runs: GateRuns | None, findings: Findings, report: Evidence, summary: str
    ) -> None:
        """Open a single checkpoint for everything about the result that needs the user, if anything does."""
        unverified = self._describe_unproven_items(
            report, get_judged_items(self._store) | findings.test_changes
        )
        unverified_text = "Part of the result could not be verified. " if unverified else ""
        if findings.concerns:
            concerns = " ".join(
                f"{format_single_line(text, MAX_CONCERN_LENGTH)}." for text in findings.concerns
            )
            kind, question = (
                CheckpointKind.PROTECTED,
                f"{concerns} {unverified_text}Accept the result anyway?",
            )
        elif "finish" in self._store.contract.team.checkpoints:
            status = unverified_text or "The checks and the verifier passed. "
            kind, question = CheckpointKind.FINISH, f"{status}Accept the result?"
        elif unverified:
            kind, question = CheckpointKind.UNVERIFIED, f"{unverified_text}Accept it anyway?"
        else:
            return
        diff = await get_ordered_diff(
            self._project, self._start_commit, self._commit, inputs.list_paths(), MAX_CHECKPOINT_DIFF_BYTES
        )
        details = {
            "Not verified": "\n".join(unverified),
            "With the original check inputs": _format_original_failures(runs),
            "Also not proven": "\n".join(findings.caveats),
            f"{report.by} reports": format_verdicts(report),
            f"{self._lead.name} says": summary,
        }
        exact = "\n".join(
            [diff or "(no change)", *(f"{title}:\n{text}\n" for title, text in details.items() if text)]
        )
        if not await self._ask_user(kind, self._key, question, exact):
            raise GateRejectedError(
                render_prompt(f"gate.denied_{kind}", concerns=". ".join(findings.concerns))
            )


def _format_original_failures(runs: GateRuns | None) -> str:
    return checks.format_failures(runs.original_inputs.commands) if runs and runs.original_inputs else ""
