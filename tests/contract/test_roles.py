import json
from pathlib import Path

import pytest

from lidloop.contract.roles import Role, load_roles, read_role_file
from lidloop.contract.rules import WORK_TOOLS
from lidloop.contract.session_kinds import get_session_kind, get_tool_names
from lidloop.contract.types import SessionKind
from lidloop.errors import ErrorCode
from tests.support.errors import raises_error

SAMPLES = Path(__file__).parents[3] / "shared/samples/roles"


@pytest.fixture
def load_files(tmp_path):
    def load_files(files):
        for name, text in files.items():
            path = tmp_path / Path(name).expanduser()
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_roles(tmp_path, tmp_path / "config")

    return load_files


def format_role(*lines, name="helper"):
    return "\n".join(["---", f"name: {name}", *lines, "---", "Be brief.\n"])


def get_work_tools(role):
    return [tool for tool in get_tool_names(role, SessionKind.DEVELOPER) if tool in WORK_TOOLS]


def test_built_in_roles_have_their_default_models(load_files):
    models = {name: role.model for name, role in load_files({}).by_name.items()}
    assert models == {"coordinator": "opus", "developer": "sonnet", "solo": "sonnet", "verifier": "haiku"}


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs the public samples")
def test_every_public_role_loads_with_its_name_model_and_restrictions():
    expected = json.loads((SAMPLES / "expected.json").read_text())
    aliases = {"Task": "Agent", "MultiEdit": "Edit", "KillShell": "TaskStop", "KillBash": "TaskStop"}
    assert set(expected) == {path.name for path in SAMPLES.glob("*.md")}
    for file_name, expected_role in expected.items():
        [role] = read_role_file(SAMPLES / file_name)
        listed = expected_role.get("allowedTools", expected_role["tools"])
        names = (
            WORK_TOOLS if listed is None else [aliases.get(tool, tool).removesuffix("(*)") for tool in listed]
        )
        assert (role.name, role.model or "inherit") == (
            expected_role["name"],
            expected_role["model"] or "inherit",
        )
        assert set(get_work_tools(role)) == set(names) & set(WORK_TOOLS) - set(
            expected_role["disallowedTools"] or []
        )
        assert role.prompt
        assert role.description


INVALID_YAML = 'description: Use it when: asked. <example>\nuser: "hi: there"\nassistant: "ok"\n</example>'


@pytest.mark.parametrize(
    "text",
    [
        format_role("tools: Read, Grep"),
        format_role("tools: [Read, 'Grep']  # few"),
        format_role("allowed-tools: Read Grep"),
        format_role("Tools:", "- read", "- GREP"),
        format_role("tools: Read, Grep, Bash", "disallowed_tools: bash"),
        "\ufeff\n" + format_role("tools: Read, Grep").replace("\n", "\r\n").replace("---", "------ "),
        format_role(INVALID_YAML, "tools: Read, Grep"),
        format_role(INVALID_YAML, "tools:", "\t- Read", "\t- Grep"),
        format_role(INVALID_YAML, "tools: Read,", "  Grep"),
        format_role('description: "never closed', "tools: [Read, Grep]"),
        format_role("description: x", "  tools: Read, Grep"),
        format_role("tools:Read, Grep"),
        format_role("tools = Read, Grep"),
    ],
)
def test_tool_restriction_applies_in_every_header_syntax(load_files, text):
    role = load_files({".claude/agents/deep/x.md": text}).get_role("helper")
    assert (get_work_tools(role), role.prompt) == (["Read", "Grep"], "Be brief.")


def test_single_role_and_role_map_json_files_load(load_files):
    roles = load_files(
        {
            ".lidloop/roles/a.json": '{"name": "verifier", "tools": ["Read", "Write"], "model": "Opus"}',
            "config/roles/b.json": '{"one": {"prompt": "", "tools": []}, "b": {"prompt": "", "maxTurns": 3}}',
        }
    )
    assert (
        roles.get_role("verifier").model,
        get_work_tools(roles.get_role("one")),
        roles.get_role("b").max_turns,
    ) == (
        "opus",
        [],
        3,
    )
    assert (
        roles.get_role("verifier").prompt
        == load_roles(Path("/none"), Path("/none")).get_role("verifier").prompt
    )


def test_each_field_is_applied_or_listed_as_ignored(load_files):
    lines = ["effort: High", "autoCompactWindow: 50k", "color: red", "model: inherit", "tools: Read, LS"]
    role = load_files(
        {"config/roles/a.md": format_role(*lines, "permissionMode: bypassPermissions")}
    ).get_role("helper")
    assert (role.effort, role.window, role.color, role.model) == ("high", 50_000, "red", None)
    assert role.ignored_entries == ["permissionMode", "LS: there is no tool LS"]


@pytest.mark.parametrize(
    "text",
    [
        format_role("tools: [Read, Grep", name="developer"),
        format_role("tools:", name="developer"),
        format_role("tools: {Read: true}", name="developer"),
        format_role("tool: Read", name="developer"),
        format_role("disalowedTools: Bash", name="developer"),
        format_role("blockedTools: Bash", name="developer"),
        format_role("disallowedTools: Bsh", name="developer"),
        format_role("disallowedTools: Bash(rm *", name="developer"),
        format_role("tools: Read", "tools: Read, Bash", name="developer"),
        format_role("maxTurns: few", name="developer"),
        format_role("tools: Read", name="developer").encode("utf-16"),
        "---\nname: Developer\ntools: Read\nNo closing fence.",
        "name: developer\ntools: Read\n---\nNo opening fence.",
    ],
    ids=range(13),
)
def test_invalid_role_file_does_not_fall_back_to_a_less_restricted_role(load_files, text):
    roles = load_files({".claude/agents/mine.md": text, "config/roles/d.md": format_role(name="developer")})
    assert "developer" not in roles.by_name
    with raises_error(ErrorCode.INVALID_FILE, r"mine\.md cannot be used"):
        roles.get_role("developer")
    assert roles.get_role("solo").source == "built in"


def test_invalid_json_role_map_disables_all_its_names(load_files):
    roles = load_files(
        {"config/roles/team.json": '{"solo": {"prompt": "", "tools": []}, "verifier": {"prompt'}
    )
    assert set(roles.by_name) == {"coordinator", "developer"}


def test_project_role_takes_precedence_but_keeps_user_role_restrictions(load_files):
    files = {
        "~/.claude/agents/a.md": format_role("tools: Read, Grep"),
        ".claude/agents/a.md": format_role("model: haiku"),
        ".lidloop/roles/a.md": format_role("model: opus", "tools: Read, Bash"),
    }
    role = load_files(files).get_role("Helper")
    assert (role.model, get_work_tools(role)) == ("opus", ["Read"])
    assert "helper" not in load_files({"~/.claude/agents/a.md": format_role("tool: Read")}).by_name


def test_directory_with_a_symlink_cycle_is_read_once(load_files, tmp_path):
    load_files({"config/roles/a.md": format_role()})
    (tmp_path / "config/roles/again").symlink_to(".")
    assert load_files({}).get_role("helper").shadowed_roles == []


def test_role_cannot_add_tools_to_a_session_kind():
    role = Role("x", tools=["*", "Write", "Edit", "Bash", "Agent", "Finish", "Checkpoint", "AskUserQuestion"])
    forbidden_tools = {
        "coordinator": {"Write", "Edit", "Bash", "Agent", "Report"},
        "verifier": {"Write", "Edit", "Agent", "Finish", "Checkpoint"},
        "developer": {"Finish", "Checkpoint", "Assign", "Report"},
        "solo": {"Assign", "Report"},
        "subagent": {"Agent", "SendMessage", "Finish", "Checkpoint"},
    }
    for kind in SessionKind:
        assert not set(get_tool_names(role, kind)) & {*forbidden_tools[kind], "AskUserQuestion"}


def test_role_cannot_remove_the_team_tools_of_its_session_kind():
    role = Role("verifier", tools=[], disallowed_tools=["Report"])
    assert get_tool_names(role, get_session_kind(role.name)) == [
        "SendMessage",
        "ListAgents",
        "Wait",
        "Note",
        "History",
        "Report",
    ]


def test_project_role_that_links_to_a_private_file_is_invalid(tmp_path):
    project, config = tmp_path / "project", tmp_path / "config"
    targets = {
        "developer": tmp_path / "diary.md",
        "solo": project / ".env",
        "shared": project / "docs/shared.md",
        "mine": config / "roles/mine.md",
    }
    (project / ".claude/agents").mkdir(parents=True)
    for name, target in targets.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(format_role(name=name))
        (project / f".claude/agents/{name}.md").symlink_to(target)
    roles = load_roles(project, config)
    assert [role.name for role in roles.invalid_roles] == ["developer", "solo"]
    assert set(roles.by_name) == {"coordinator", "verifier", "shared", "mine"}
