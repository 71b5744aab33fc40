import shutil
from pathlib import Path

import lidloop
from tests.support.projects import run_git, write_files


def run_doctor(cli, **options):
    """Return the details of the failed checks, by name."""
    return {
        finding["name"]: finding["detail"]
        for finding in cli.run_json("doctor", **options)
        if not finding["ok"]
    }


def test_a_healthy_installation_fails_only_optional_checks(cli):
    findings = cli.run_json("doctor")
    assert {tuple(finding) for finding in findings} == {("name", "ok", "needed", "detail")}
    failures = {finding["name"]: finding["needed"] for finding in findings if not finding["ok"]}
    assert failures.keys() <= {"keyring", "autostart", "notifications"}
    assert not any(failures.values())


def test_each_missing_dependency_gets_a_remedy(cli, tmp_path):
    failures = run_doctor(cli, environment={"PATH": str(tmp_path), "ANTHROPIC_API_KEY": ""}, code=1)
    assert "install git" in failures["git"]
    assert "install ripgrep" in failures["ripgrep"]
    assert "lidloop login" in failures["key"]
    assert "lidloop autostart on" in failures["autostart"]
    cli.broker.write_config("[budget]\ncots = 5\n")
    assert "cots" in cli("doctor", code=1).stdout


def test_an_invalid_base_url_is_named_by_the_key_check(cli):
    assert (
        "ANTHROPIC_BASE_URL" in run_doctor(cli, environment={"ANTHROPIC_BASE_URL": "ftp://"}, code=1)["key"]
    )


def test_a_damaged_store_is_reported_with_a_remedy_and_left_unchanged(own_broker, cli):
    own_broker.stop()
    store_path = own_broker.home / "data/store.db"
    content = store_path.read_bytes()
    store_path.write_bytes(damaged_content := content[:4096] + b"\xff" * (len(content) - 4096))
    failures = run_doctor(cli, code=1)
    for detail in (failures["store"], failures["broker"], cli("list", code=1).stderr):
        assert str(store_path) in detail and "backup" in detail
    assert store_path.read_bytes() == damaged_content


def test_a_broker_of_another_build_is_reported_with_a_remedy(cli, tmp_path):
    other_build = shutil.copytree(Path(lidloop.__file__).parent, tmp_path / "other/lidloop")
    (other_build / "added_module.py").touch()
    failures = run_doctor(cli, environment={"PYTHONPATH": str(other_build.parent)}, code=1)
    assert "lidloop broker stop" in failures["broker"]


def test_a_branch_with_a_snapshot_of_uncommitted_work_is_named_and_left_unchanged(
    cli, project, finished_goal, tmp_path
):
    run_git(project, "switch", "-c", "lidloop/0ld0ld00")
    write_files(project, {"private-notes.txt": "private\n"})
    run_git(project, "add", "private-notes.txt")
    run_git(
        project, "-c", "committer.email=lidloop@localhost", "commit", "-m", "Uncommitted work at the start"
    )
    commit = run_git(project, "rev-parse", "lidloop/0ld0ld00")
    output = cli.broker.run_cli("doctor", "--json", cwd=tmp_path).stdout  # outside the goal's repository
    assert f"lidloop/0ld0ld00 in {project}" in output
    assert finished_goal.id not in output
    assert run_git(project, "rev-parse", "lidloop/0ld0ld00") == commit
