from pathlib import Path

import pytest

from lidloop.contract.instructions import MAX_INSTRUCTION_CHARACTERS, load_instructions
from tests.support.projects import write_files


@pytest.fixture
def project(tmp_path):
    (tmp_path / "repo/.git").mkdir(parents=True)
    return tmp_path / "repo"


def test_user_instructions_come_first_then_the_repository_root_downward(project):
    write_files(Path.home(), {".claude/CLAUDE.md": "@mine.md", ".claude/mine.md": "one"})
    write_files(
        project, {"CLAUDE.md": "two", "app/.claude/CLAUDE.md": "three", "app/CLAUDE.local.md": "four"}
    )
    write_files(project, {"AGENTS.md": "excluded"})
    lines = load_instructions(project / "app").split("\n")
    assert [line for line in lines if line.isalpha()] == ["one", "two", "three", "four"]


def test_agents_md_is_read_if_the_project_has_no_claude_md(project):
    assert load_instructions(project) == ""
    write_files(project, {"AGENTS.md": "Use tabs."})
    assert load_instructions(project) == "From AGENTS.md:\nUse tabs."


def test_imports_stop_at_max_depth_and_skip_duplicates_and_code(project):
    write_files(
        project, {"CLAUDE.md": "See @docs/1.md. `x @no.md`\n```\n@no.md\n```\nme@no.md", "no.md": "excluded"}
    )
    write_files(project, {f"docs/{n}.md": f"level{n} @{n + 1}.md @../CLAUDE.md" for n in range(1, 6)})
    text = load_instructions(project)
    assert [text.count(word) for word in ("See", "level4", "level5", "excluded")] == [1, 1, 0, 0]


def test_imports_and_symlinks_exclude_secrets_and_files_outside_the_repository(project):
    write_files(project.parent, {"outside.md": "decoy"})
    write_files(project, {".env": "decoy", "id_rsa": "decoy", "private/a.md": "decoy"})
    write_files(
        project,
        {"CLAUDE.md": f"@.env @id_rsa @../outside.md @{project.parent}/outside.md @a.md @private/a.md"},
    )
    (project / "a.md").symlink_to(".env")
    (project / "CLAUDE.local.md").symlink_to("../outside.md")
    text = load_instructions(project, ["Read(private/**)"])
    assert "@.env" in text
    assert "decoy" not in text


def test_oversized_import_is_truncated_without_displacing_other_files(project):
    write_files(project, {"CLAUDE.md": "@big.md", "big.md": "x" * 500_000, "CLAUDE.local.md": "Keep this."})
    text = load_instructions(project)
    assert len(text) < MAX_INSTRUCTION_CHARACTERS + 200
    assert "Read big.md for the rest" in text
    assert text.endswith("Keep this.")
