"""Committed fixtures are in every workspace, and a real secret only after the user's grant."""

from tests.support.projects import make_project, run_git, write_files
from tests.support.workspaces import run_successfully

TOKEN = "ghp_" + "a1" * 18


async def test_only_committed_and_unmodified_fixtures_are_present(harness):
    fixtures = {"tests/.env": "A=1", ".env.test": "B=2", "pkg/testdata/.ssh/id_rsa": "key"}
    secrets = {".env": "C=3", "tests/live/.env": f"D={TOKEN}", "tests/edited.env": "E=", "spec/.env": "F=6"}
    directory = make_project(harness.scratch_directory / "fixtures", fixtures | secrets)
    write_files(directory, {"tests/edited.env": "E=real", "tests/new.env": "G=7", "tests/staged.env": "H=8"})
    run_git(directory, "add", "tests/staged.env")
    workspace = await harness.start_goal(directory=directory, deny=["Read(spec/**)"])
    assert set((await run_successfully(workspace, "find * .env* -type f")).split()) == set(fixtures)

    await harness.run_and_merge(workspace, "echo A=2 | tee tests/.env tests/added.env tests/new.env > .env")
    await harness.project.publish_branch("result")
    assert run_git(directory, "diff", "--name-only", "main", "result").split() == [
        "tests/.env",
        "tests/added.env",
    ]


async def test_granted_file_reaches_every_workspace_and_no_commit(harness, layering):
    key = f"-----BEGIN PRIVATE KEY-----\n{'A' * 64}\n"
    write_files(
        harness.project_directory, {".gitignore": ".env\n", ".env": "A=1", "tls.key": key, "b.env": ""}
    )
    workspace = await harness.start_goal(deny=["Read(b.env)"])
    files = workspace.withheld_files.get_requestable_files()
    assert sorted(files) == [".env", "tls.key"]
    assert await workspace.request_withheld_file(files[".env"]) == "r1"
    await run_successfully(workspace, "test ! -e .env")

    for name in (".env", "tls.key", "b.env"):
        harness.project.grant_withheld_file(str(harness.project_directory / name))
    for current in (workspace, await harness.open_workspace("gate")):
        assert await run_successfully(current, "test -s tls.key && test ! -e b.env && cat .env") == "A=1"
    await harness.run_and_merge(workspace, "echo '!*' > .gitignore")
    assert await harness.list_changed_paths() == [".gitignore"]


async def test_amended_contract_provides_a_withheld_file(harness):
    write_files(harness.project_directory, {".env": "A=1"})
    await harness.start_goal()
    await harness.project.close()
    harness.load_project(secrets=[".env"])
    assert await run_successfully(await harness.open_workspace("solo"), "cat .env") == "A=1"
