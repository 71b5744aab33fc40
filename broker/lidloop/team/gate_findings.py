"""Decides what the done gate's runs prove about a result whose checks pass."""

from dataclasses import dataclass, field

from lidloop.goal import checks
from lidloop.goal.check_inputs.changes import InputChange
from lidloop.goal.check_inputs.conventions import InputKind
from lidloop.goal.check_inputs.detection import ChangedInputs, is_extension
from lidloop.protocol.records import CommandRecord, Evidence
from lidloop.team.gate_runs import GateRuns
from lidloop.utils.text import format_list, format_single_line

MAX_TEST_CHANGE_ITEMS = 10
TEST_CHANGE_PREFIX = "test-change-"


@dataclass
class Findings:
    """What remains open after the runs, as sentences for the user."""

    concerns: list[str] = field(default_factory=list)  # only the user can accept these
    caveats: list[str] = field(default_factory=list)  # these do not prevent `done`
    test_changes: dict[str, str] = field(default_factory=dict)  # the paths to judge, by verifier item id


def assess_runs(inputs: ChangedInputs, runs: GateRuns | None, baseline: Evidence | None) -> Findings:
    """Apply the decision table of docs/done-gate.md. `runs` is None without checks."""
    findings = Findings()
    if inputs.protected_paths:
        findings.concerns.append(
            f"It changes files that done.protect names: {format_list(inputs.protected_paths)}"
        )
    if not runs:
        return findings
    if inputs.requested_paths:
        findings.caveats.append(
            f"A check runs files that the goal wrote: {format_list(inputs.requested_paths)}"
        )
    if runs.original_code and runs.original_code.passed:
        findings.caveats.append(
            "The new tests also pass on the original code, so they do not test the change"
        )
    baseline_records = _index_records(baseline)
    if runs.original_inputs and not runs.original_inputs.passed:
        _assess_changed_inputs(findings, inputs, runs, baseline_records)
    if inputs.is_protection_enabled and not findings.concerns:
        _assess_test_execution(findings, inputs, runs, baseline_records)
    return findings


def _assess_changed_inputs(
    findings: Findings, inputs: ChangedInputs, runs: GateRuns, baseline_records: dict[str, CommandRecord]
) -> None:
    """Add the findings for checks that pass only with the changed inputs."""
    result_records = _index_records(runs.result)
    altered_targets = [
        record.command
        for record in _index_records(runs.original_inputs).values()
        if record.exit_code != 0
        and record.command in result_records
        and (record.command not in baseline_records or baseline_records[record.command].exit_code != 0)
        and not _needs_only_more_tests(inputs, record, result_records[record.command])
    ]
    if altered_targets:
        findings.concerns.append(
            f"{_format_checks(altered_targets)} failed at the start, and passes only with the changes to "
            f"{_format_paths(inputs.changes)}"
        )
    elif runs.original_configuration and not runs.original_configuration.passed:
        findings.concerns.append(
            f"{_format_checks(checks.list_failed_checks(runs.original_configuration))} passes only with "
            f"the changed configuration in {_format_paths(inputs.select_changes(InputKind.CONFIGURATION))}"
        )
    if inputs.disabled_tests:
        entries = [f"{path} ({format_single_line(text)})" for path, text in inputs.disabled_tests.items()]
        findings.concerns.append(f"It skips or disables tests in {format_list(entries)}")
    findings.test_changes = _list_test_changes(inputs.select_changes(InputKind.TEST))


def _needs_only_more_tests(inputs: ChangedInputs, original: CommandRecord, result: CommandRecord) -> bool:
    """Return whether every original test passes and tests were only added, as for a coverage threshold."""
    before, after = original.test_counts, result.test_counts
    if not (before and after and before.failed == 0 < before.passed < after.passed):
        return False
    return all(change.kind == InputKind.TEST and is_extension(change.file) for change in inputs.changes)


def _assess_test_execution(
    findings: Findings, inputs: ChangedInputs, runs: GateRuns, baseline_records: dict[str, CommandRecord]
) -> None:
    """Add a concern if a check may exit 0 without having run its tests on the real code."""
    if inputs.runner_interference:
        entries = [
            f"{path} ({format_single_line(code)})" for path, code in inputs.runner_interference.items()
        ]
        findings.concerns.append(
            f"It adds code that detects or overrides the test runner: {format_list(entries)}"
        )
    for record in _index_records(runs.original_inputs or runs.result).values():
        baseline = baseline_records.get(record.command)
        if record.exit_code != 0 or not (baseline and baseline.test_counts):
            continue
        before, passed_count = baseline.test_counts, record.test_counts.passed if record.test_counts else 0
        had_failures = baseline.exit_code != 0 and before.failed
        if passed_count <= before.passed if had_failures else passed_count == 0 < before.passed:
            findings.concerns.append(
                f"{_format_checks([record.command])} exits 0, but reports {passed_count} passed tests. "
                f"At the start, {before.passed} passed and {before.failed} failed"
            )


def _list_test_changes(changes: list[InputChange]) -> dict[str, str]:
    """Make one item of each existing file, and one of all added files. The last item takes any excess."""
    groups = [[change] for change in changes if change.file.old is not None]
    if added := [change for change in changes if change.file.old is None]:
        groups.append(added)
    if len(groups) > MAX_TEST_CHANGE_ITEMS:
        groups[MAX_TEST_CHANGE_ITEMS - 1 :] = [[*group for group in groups[MAX_TEST_CHANGE_ITEMS - 1 :]]]
    return {f"{TEST_CHANGE_PREFIX}{number}": _format_paths(group) for number, group in enumerate(groups, 1)}


def _index_records(evidence: Evidence | None) -> dict[str, CommandRecord]:
    return {record.command: record for record in evidence.commands} if evidence else {}


def _format_checks(commands: list[str]) -> str:
    return format_list([f"`{format_single_line(command)}`" for command in commands])


def _format_paths(changes: list[InputChange]) -> str:
    return format_list(
        [
            format_single_line(change.path, 200)
            + (" (added)" if change.file.old is None else " (deleted)" if change.file.new is None else "")
            for change in changes
        ]
    )
