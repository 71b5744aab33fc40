"""A failed command is attributed to the sandbox only if the sandbox caused it."""

import pytest

from tests.support.projects import write_files
from tests.support.workspaces import run_unchecked


@pytest.fixture
def shell_files(harness):
    ignored_files = {".gitignore": ".env\ndist\n", ".env": "export API_URL=x\n", "dist/cli/main.sh": "true\n"}
    write_files(harness.project_directory, ignored_files)
    write_files(harness.scratch_directory, {"sibling/package.json": "", "sibling/data/a": "a"})
    write_files(harness.home, {".aws/config": "", "notes.txt": ""})
    harness.environment["DATABASE_URL"] = "set"


async def diagnose(harness, command, name="goal", **permissions):
    await harness.load_project(name, **permissions).take_snapshot(harness.environment)
    workspace = await harness.project.open_workspace("checks", harness.check_permission, clean=True)
    result = await run_unchecked(workspace, command)
    output = "\n".join([result.output, *result.notes])
    return result.exit_code, harness.project.find_missing_grants(command, output, harness.environment)


@pytest.mark.parametrize(
    ("command", "expected_flag"),
    [
        ("cat .env", "--secret .env"),
        ("set -a; [ -f .env ] && . ./.env; set -u; echo $API_URL", "--secret .env"),
        ("set -u; echo $DATABASE_URL", "--secret DATABASE_URL"),
        ("cat ../sibling/data/a", "--read {scratch}/sibling"),
        ("cat {home}/notes.txt", "--read {home}/notes.txt"),
        ("cat {home}/.aws/config", "--secret {home}/.aws/config"),
        ("bash dist/cli/main.sh", "--read dist"),
    ],
)
async def test_suggested_grant_makes_the_command_pass(harness, shell_files, command, expected_flag):
    directories = {"home": harness.home, "scratch": harness.scratch_directory}
    command = command.format(**directories)
    exit_code, [grant] = await diagnose(harness, command)
    assert exit_code
    assert grant.flag == expected_flag.format(**directories)
    assert await diagnose(harness, command, "granted", **{grant.key: [grant.value]}) == (0, [])


async def test_refused_host_is_named(harness):
    _, grants = await diagnose(harness, "curl -fsS --noproxy '' http://localhost:9/")
    assert [grant.flag for grant in grants] == ["--network localhost:9"]


async def test_failure_with_another_cause_has_no_grant(harness, shell_files):
    command = """echo 'AssertionError in /usr/lib/x.py: .env was parsed wrongly'; echo 'API_KEY is not set'
        cat missing.txt .env.other /nowhere ../absent ~/absent; no-such-program; exit 1"""
    assert await diagnose(harness, command) == (1, [])
