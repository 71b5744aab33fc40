"""Imports dominate the time of a short command, so each command imports only what it needs."""

HEAVY_MODULES = {"asyncio", "subprocess", "rich", "pathspec", "lidloop.cli.follow", "lidloop.server"}


def get_imported_modules(result) -> set[str]:
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "zmq" in modules
    return modules


def test_short_commands_import_no_heavy_module(cli, prepare_goal):
    goal = prepare_goal()
    environment = goal.environment | {"PYTHONPROFILEIMPORTTIME": "1"}
    started = cli("run", "It is 42", "--check", "false", "--solo", "--detach", environment=environment)
    assert not get_imported_modules(started) & HEAVY_MODULES
    goal_id = started.stdout.strip()
    for arguments in (
        ["list"],
        ["show", goal_id],
        ["send", f"{goal_id}/solo", "Hi", "--as", "me"],
        ["stop", goal_id],
    ):
        assert not get_imported_modules(cli(*arguments, environment=environment)) & {
            *HEAVY_MODULES,
            "lidloop.contract.config",
        }
