"""The runs of the checks that one attempt of the done gate needs. Each is stored as evidence."""

import asyncio
import time
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass

from lidloop.goal import checks
from lidloop.goal.check_inputs.changes import InputChange
from lidloop.goal.check_inputs.conventions import InputKind
from lidloop.goal.check_inputs.detection import ChangedInputs
from lidloop.goal.store import GoalStore
from lidloop.protocol.enums import EvidenceKind
from lidloop.protocol.records import RESULT_SUBJECT, Evidence
from lidloop.sandbox.sandbox import supports_bind_mounts
from lidloop.workspace.project import Project

# New tests can hang on the original code, so that run gets only this much longer than the others took.
OPTIONAL_RUN_GRACE_FACTOR = 0.25
MIN_OPTIONAL_RUN_GRACE_SECONDS = 2
CONDITIONS = {
    EvidenceKind.CHECKS: "",
    EvidenceKind.PROTECTED: " with the original check inputs",
    EvidenceKind.ORIGINAL_CONFIGURATION: " with the original configuration",
    EvidenceKind.ORIGINAL_CODE: " with the new tests on the original code",
}


@dataclass
class GateRuns:
    """The evidence of each run. A run that was not needed, or did not end in time, is None."""

    result: Evidence
    original_inputs: Evidence | None = None
    original_configuration: Evidence | None = None
    original_code: Evidence | None = None


class GateRunner:
    """Runs the checks on `commit`, and on its combinations with the start commit, for the attempt `key`."""

    def __init__(self, store: GoalStore, project: Project, commit: str, key: str) -> None:
        self._store = store
        self._project = project
        self._commit = commit
        self._key = key
        self._semaphore = asyncio.Semaphore(1 if _may_share_services(store) else len(CONDITIONS))

    async def run_all(self, inputs: ChangedInputs, variant: str) -> GateRuns:
        """Start all runs together, and cancel those that become irrelevant. `variant` identifies `inputs`."""
        started_at, tasks = time.monotonic(), list[asyncio.Future[Evidence]]()
        tests, configuration = (
            inputs.select_changes(InputKind.TEST),
            inputs.select_changes(InputKind.CONFIGURATION),
        )
        baseline = self._store.get_baseline()
        passed_at_start = bool(baseline and any(record.exit_code == 0 for record in baseline.commands))

        def start_run(run: Awaitable[Evidence]) -> asyncio.Future[Evidence]:
            tasks.append(asyncio.ensure_future(run))
            return tasks[-1]

        result = start_run(self._run_result())
        original_inputs = original_configuration = original_code = None
        if inputs.changes:
            original_inputs = start_run(self._run_restored(EvidenceKind.PROTECTED, inputs.changes, variant))
        if tests and configuration and passed_at_start:
            kind = EvidenceKind.ORIGINAL_CONFIGURATION
            original_configuration = start_run(self._run_restored(kind, configuration, variant))
        if inputs.adds_tests and inputs.has_code_changes and passed_at_start and not variant:
            original_code = start_run(self._run_on_original_code(inputs.changes))
        try:
            runs = GateRuns(await result)
            if not runs.result.passed or not original_inputs:
                return runs
            runs.original_inputs = await original_inputs
            if configuration and not runs.original_inputs.passed:
                runs.original_configuration = await (original_configuration or original_inputs)
            if original_code:
                grace_seconds = OPTIONAL_RUN_GRACE_FACTOR * (time.monotonic() - started_at)
                await asyncio.wait(
                    [original_code], timeout=max(grace_seconds, MIN_OPTIONAL_RUN_GRACE_SECONDS)
                )
                runs.original_code = original_code.result() if original_code.done() else None
            return runs
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def find_flaky_checks(self, result: Evidence) -> list[str]:
        """Return the checks that pass in `result` and have failed before on the same files."""
        passed_checks = {record.command for record in result.commands if record.exit_code == 0}
        flaky_checks = set[str]()
        baseline = self._store.get_baseline()  # an earlier one may be of a snapshot that was discarded
        for earlier in self._store.evidence.get_all():
            is_comparable = (
                (earlier.kind == EvidenceKind.CHECKS or earlier == baseline)
                and (earlier.subject, earlier.amendment_count) == (RESULT_SUBJECT, result.amendment_count)
                and (failed_checks := passed_checks & set(checks.list_failed_checks(earlier)))
            )
            if is_comparable and not await self._project.list_changed_paths(earlier.commit, self._commit):
                flaky_checks |= failed_checks
        return sorted(flaky_checks)

    async def _run_result(self) -> Evidence:
        """Run the checks on the result. If they pass after a failure on the same files, run them again."""
        evidence = await self._run_checks(EvidenceKind.CHECKS, self._commit, {})
        if evidence.passed and await self.find_flaky_checks(evidence):
            return await self._run_checks(EvidenceKind.CHECKS, self._commit, {}, variant=" repeated")
        return evidence

    async def _run_restored(self, kind: EvidenceKind, changes: list[InputChange], variant: str) -> Evidence:
        return await self._run_checks(
            kind, self._commit, {change.path: change.restored for change in changes}, variant
        )

    async def _run_on_original_code(self, changes: list[InputChange]) -> Evidence:
        texts = {
            change.path: change.transplanted
            for change in changes
            if change.restored is None or change.transplanted is not None
        }
        return await self._run_checks(EvidenceKind.ORIGINAL_CODE, self._project.start_commit, texts)

    async def _run_checks(
        self, kind: EvidenceKind, commit: str, texts: Mapping[str, str | None], variant: str = ""
    ) -> Evidence:
        """Run the checks on `commit` with `texts`, unless this attempt already has that evidence.

        A text of None selects the file from the other one of the start commit and the result.
        """
        for evidence in self._store.evidence.get_all():
            if (evidence.kind, evidence.gate) == (kind, self._key + variant):
                return evidence
        async with self._semaphore:
            if texts:
                other_commit = self._project.start_commit if commit == self._commit else self._commit
                commit = await self._project.revisions.combine_commits(commit, other_commit, texts)
            name = checks.WORKSPACE_NAME if kind == EvidenceKind.CHECKS else f"{checks.WORKSPACE_NAME}-{kind}"
            run = await checks.run_checks(
                self._store, self._project, commit, workspace_name=name, condition=CONDITIONS[kind]
            )
        commands = run.check_commands if checks.all_passed(run.setup_commands) else run.setup_commands
        passed = checks.all_passed(commands)
        return self._store.add_evidence(
            f"The checks {'pass' if passed else 'fail'}{CONDITIONS[kind]}",
            kind=kind,
            commit=self._commit,
            gate_key=self._key + variant,
            passed=passed,
            commands=commands,
        )


def _may_share_services(store: GoalStore) -> bool:
    """Return whether concurrent runs could use the same granted service, or listen on the same port."""
    permissions = store.contract.permissions
    actions = [
        *(grant.action for grant in store.grants.get_all()),
        *store.config_file.load_or_default().granted,
    ]
    has_service = permissions.network or any(action.kind == "host" for action in actions)
    return bool(has_service) or not supports_bind_mounts(permissions.sandbox)
