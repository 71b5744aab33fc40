"""Small projects for goals to work on."""

import subprocess
from pathlib import Path

FILES = {"answer.txt": "41\n", "README.md": "A project with one answer.\n"}
CHECK = "grep -x 42 answer.txt || { echo the answer is $(cat answer.txt); exit 1; }"


def run_git(directory: Path, *arguments: str) -> str:
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", "-C", directory, *identity, *arguments], text=True)


def write_files(directory: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def write_role(directory: Path, name: str, setting: str, prompt: str = "Work.") -> None:
    text = f"---\nname: {name}\ndescription: For a test\n{setting}\n---\n{prompt}"
    write_files(directory, {f".claude/agents/{name}.md": text})


def make_project(directory: Path, files: dict[str, str] = FILES) -> Path:
    """Create a git repository with `files` in a single commit."""
    write_files(directory, files)
    run_git(directory, "init", "-q", "-b", "main")
    run_git(directory, "add", ".")
    run_git(directory, "commit", "-qm", "Start")
    return directory


def read_working_tree(directory: Path) -> dict[str, bytes]:
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {str(path): (directory / path).read_bytes() for path in paths if path.parts[0] != ".git"}
