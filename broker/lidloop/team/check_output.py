"""Presents the output of checks to a session, which can read the whole of it in a file."""

from pathlib import Path

from lidloop.goal import checks
from lidloop.goal.store import GoalStore
from lidloop.protocol.records import CommandRecord
from lidloop.session import markup
from lidloop.utils.excerpts import DEFAULT_MAX_CHARACTERS, extract_failing_lines
from lidloop.utils.text import format_list
from lidloop.workspace.project import Project
from lidloop.workspace.workspace import Workspace
from lidloop_resources import render_prompt

MAX_LISTED_OUTPUTS = 30


def share_output_files(workspace: Workspace, commands: list[CommandRecord]) -> list[str]:
    """Make the saved output of each failure readable in `workspace`. Return a sentence with each path."""
    return [
        render_prompt("gate.output_file", command=record.command, path=workspace.share_file(file))
        for record in commands
        if record.exit_code != 0 and record.output_file and (file := Path(record.output_file)).exists()
    ]


def format_omitted_outputs(project: Project) -> list[str]:
    """Return a section that names the paths that the checks write, or none if they write none."""
    paths = project.list_check_output_paths()
    text = render_prompt("gate.omitted_outputs", paths=format_list(paths, MAX_LISTED_OUTPUTS))
    return [markup.wrap_broker_text(text)] if paths else []


def format_baseline_output(store: GoalStore, workspace: Workspace, window_size: int) -> str:
    """Quote the failing lines of the baseline, in proportion to `window_size`. Return "" if it passed."""
    baseline = store.get_baseline()
    if not baseline or baseline.passed:
        return ""
    max_characters = min(DEFAULT_MAX_CHARACTERS, window_size // 10)
    failures = extract_failing_lines(checks.format_failures(baseline.commands), max_characters)
    text = "\n".join([failures, *share_output_files(workspace, baseline.commands)])
    return markup.quote_text(text, "the checks", "output before any work") + "\n"
