import os
from pathlib import Path

import pytest
from msgspec.structs import replace

from lidloop.cli.goal_sources import read_goal_sources
from lidloop.cli.run_options import build_run_contract
from lidloop.contract.config import Config, load_config
from lidloop.contract.goalfile import (
    build_contract,
    describe_grants,
    format_goal_file,
    read_goal_file,
    validate_contract,
)
from lidloop.contract.types import BudgetAmounts, Contract, DoneConfig, Permissions, TeamConfig
from lidloop.errors import ErrorCode
from tests.support.errors import raises_error

MINIMAL_GOAL = 'outcome = "It works"\ndone.checks = ["true"]\n'


@pytest.fixture
def load_goal(tmp_path, monkeypatch):
    """Return a function that builds a contract as `lidloop run goal.toml` does."""
    monkeypatch.setenv("LIDLOOP_HOME", str(tmp_path))

    def load_goal(text, config=""):
        (tmp_path / "goal.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        (tmp_path / "config.toml").write_text(config)
        [source] = read_goal_sources((str(tmp_path / "goal.toml"),))
        return build_run_contract(source, {}, load_config(tmp_path / "config.toml"))

    return load_goal


def test_goal_without_a_budget_gets_finite_defaults(load_goal, tmp_path):
    assert load_goal(MINIMAL_GOAL) == Contract("It works", str(tmp_path), done=DoneConfig(checks=["true"]))
    assert load_goal(MINIMAL_GOAL).budget == BudgetAmounts(7200, 5_000_000, 20)


def test_bom_crlf_and_alternative_spellings_give_the_same_contract(load_goal):
    canonical = (
        'outcome = "Xuất dữ liệu"\n[done]\nchecks = ["make a, b"]\n[budget]\ntime = "1h30m"\ncost = 5\n'
        '[permissions]\nnetwork = ["a.com", "b.com"]\ndeny = ["Bash(a, b)", "Edit"]\n'
        '[team]\ndevelopers = 2\ncheckpoints = ["plan"]\nmodel = "opus"\n'
    )
    variant = (
        '\ufeffOutcome = " Xuất dữ liệu "\n[Done]\nCHECKS = "make a, b"\n[BUDGET]\nTime = "90 min"\n'
        'cost = "5 USD"\n[permissions]\nnetwork = "A.com, b.com"\ndeny = "Bash(a, b), Edit"\n'
        'sandbox = "True"\n[team]\ndevelopers = "2"\ncheckpoints = "Plan"\nmodel = "Opus"'
    )
    assert load_goal(variant.replace("\n", "\r\n")) == load_goal(canonical)


@pytest.mark.parametrize(
    ("line", "field", "expected_text"),
    [
        ("budget.time = 30", "budget.time", "no unit"),
        ("budget.cost = 0", "budget.cost", "more than zero"),
        ("budget.cost = nan", "budget.cost", "US dollars"),
        ("budget.tokens = inf", "budget.tokens", "number of tokens"),
        ('budget = "$5"', "budget", "must be a table"),
        ("budget.cost = 5\nbudget.Cost = 50", "budget.cost", "twice"),
        ("team.developers = -1", "team.developers", "from 0 to"),
        ("team.developers = true", "team.developers", "from 0 to"),
        ('team.checkpoints = ["merge"]', "team.checkpoints", "plan, finish"),
        ("compaction.window = 150", "compaction.window", '"150k"'),
        ("constraints = [1]", "constraints", "text in quotes"),
        ('setup = "a\\u0000b"', "setup", "NUL"),
        ('permissions.sandbox = "maybe"', "permissions.sandbox", "true or false"),
        ('permissions.network = "localhost"', "permissions.network", "Add a port"),
        ('permissions.network = "https://a.com/x"', "permissions.network", "not a host"),
        ('permissions.write = "src/, docs/"', "permissions.write", "one path or several"),
        ('permissions.write = ["../x"]', "permissions.write", "outside the project"),
        ('done.protect = ["*.{js,ts}"]', "done.protect", "braces"),
        ('permissions.deny = ["Bsh(rm *)"]', "permissions.deny", "did you mean Bash"),
        ('permissions.deny = ["Bash(rm *"]', "permissions.deny", "Tool(specifier)"),
        ('permissions.ask = ["Edit:*"]', "permissions.ask", "Tool(specifier)"),
        ('folder = "nowhere"', "folder", "not a directory"),
        ('folder = "~"', "folder", "whole home directory"),
    ],
)
def test_invalid_value_error_names_the_file_key_and_remedy(load_goal, line, field, expected_text):
    with raises_error(ErrorCode.INVALID_VALUE) as caught:
        load_goal(MINIMAL_GOAL + line)
    assert caught.value.field == field
    assert expected_text in str(caught.value)
    assert "goal.toml" in str(caught.value)


@pytest.mark.parametrize(
    ("line", "field", "remedy"),
    [
        ("budget.tokns = 5", "budget.tokns", "Did you mean budget.tokens?"),
        ("budgets.cost = 5", "budgets", "Did you mean budget?"),
        ("cost = 5", "cost", "Did you mean cost under [budget]?"),
        ('done.constraints = ["x"]', "done.constraints", "at the top"),
        ("budget.zebra = 5", "budget.zebra", "time, tokens, cost"),
        ("budget.seconds = 5", "budget.seconds", "time, tokens, cost"),
        ('permissions.granted = [{kind = "command", target = "x"}]', "permissions.granted", "The keys here"),
    ],
)
def test_unknown_key_error_names_the_file_key_and_closest_match(load_goal, line, field, remedy):
    with raises_error(ErrorCode.UNKNOWN_KEY, r"goal\.toml") as caught:
        load_goal(MINIMAL_GOAL + line)
    assert caught.value.field == field
    assert remedy in caught.value.remedy


@pytest.mark.parametrize(
    ("text", "code", "expected_text"),
    [
        ('done.checks = "true"', ErrorCode.INVALID_VALUE, "outcome is missing"),
        ('outcome = "x"\ndone.checks = [" "]', ErrorCode.INVALID_VALUE, "no check and no criterion"),
        ("outcome = \u201cx\u201d\n", ErrorCode.INVALID_FILE, "curly quotes"),
        (MINIMAL_GOAL + "budget.cost = $5\n", ErrorCode.INVALID_FILE, "budget.cost = $5"),
        (MINIMAL_GOAL.encode("utf-16"), ErrorCode.INVALID_FILE, "not UTF-8"),
        ("a = " + "[" * 5000, ErrorCode.INVALID_FILE, "not valid TOML"),
        ("#" * (2 << 20), ErrorCode.LIMIT_EXCEEDED, "larger than"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_goal_file_is_rejected_with_its_cause(load_goal, text, code, expected_text):
    with raises_error(code) as caught:
        load_goal(text)
    assert expected_text in str(caught.value)


def test_named_pipe_is_rejected_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "goal.toml")
    with raises_error(ErrorCode.INVALID_FILE, "not a regular file"):
        read_goal_file(tmp_path / "goal.toml")


def test_goal_lists_replace_defaults_except_deny_and_ask(load_goal):
    config = '[budget]\ncost = 3\ntime = "1h"\n[permissions]\nnetwork = "a.com"\ndeny = "Edit"\nask = "Agent"'
    contract = load_goal(
        MINIMAL_GOAL + "budget.cost = 4\n[permissions]\nnetwork = []\ndeny = 'Bash'\nask = []", config
    )
    assert contract.budget == BudgetAmounts(3600, 5_000_000, 4)
    assert contract.permissions == Permissions(deny=["Edit", "Bash"], ask=["Agent"])


def test_project_directory_resolves_from_the_file_and_read_paths_from_the_project(load_goal, tmp_path):
    (tmp_path / "app").mkdir()
    contract = load_goal(MINIMAL_GOAL + 'folder = "app"\npermissions.read = ["../data", "~/notes"]')
    assert contract.project_directory == str(tmp_path / "app")
    assert contract.permissions.read == [str(tmp_path / "data"), str(Path.home().resolve() / "notes")]


@pytest.mark.parametrize(
    "change",
    [
        {"budget": BudgetAmounts(60, 1000, float("nan"))},
        {"budget": BudgetAmounts(float("inf"), 1000, 1)},
        {"budget": BudgetAmounts(60, 0, 1)},
        {"done": DoneConfig(checks=["true"], timeout=-1)},
        {"done": DoneConfig()},
        {"done": DoneConfig(checks=[" "])},
        {"outcome": " "},
        {"team": TeamConfig(developers=10**6)},
        {"project_directory": "."},
    ],
)
def test_contract_from_a_client_is_validated_like_a_goal_file(load_goal, change):
    contract = load_goal(MINIMAL_GOAL)
    validate_contract(contract)
    with raises_error(ErrorCode.INVALID_VALUE):
        validate_contract(replace(contract, **change))


def test_formatted_goal_file_round_trips(tmp_path):
    table = {"done": {"criteria": ['a "b"\n\\c'], "protect": []}, "outcome": "x\x1b", "team": {"model": None}}
    (tmp_path / "goal.toml").write_text(format_goal_file(table))
    assert read_goal_file(tmp_path / "goal.toml") == {"outcome": "x\x1b", "done": table["done"]}


def test_grant_description_lists_every_granted_permission(load_goal, tmp_path):
    assert describe_grants(load_goal(MINIMAL_GOAL)) == []
    permissions = {"read": "/opt/x", "secrets": ".env", "network": "a.com", "peers": "ci", "mcp": "docs"}
    permissions |= {"allow": "Bash(ls)", "sandbox": False}
    table = {"outcome": "x", "setup": "make deps", "done": {"checks": "true", "protect": []}}
    description = "\n".join(
        describe_grants(build_contract(table | {"permissions": permissions}, tmp_path, Config()))
    )
    for expected_text in [
        "/opt/x",
        ".env",
        "a.com",
        ": ci",
        "docs",
        "Bash(ls)",
        "no sandbox",
        "make deps",
        "Makefile",
    ]:
        assert expected_text in description
