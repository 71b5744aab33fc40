from concurrent.futures import ThreadPoolExecutor

import pytest

from lidloop.contract.config import Config, Price, add_permanent_grant, load_config, save_settings
from lidloop.contract.mcp import McpServer, resolve_servers
from lidloop.contract.types import Action, Contract, Permissions
from lidloop.errors import ErrorCode
from tests.support.errors import raises_error


@pytest.fixture
def path(tmp_path):
    return tmp_path / "config.toml"


def test_missing_file_gives_the_defaults(path):
    assert load_config(path) == Config()


def test_keys_and_values_accept_alternative_spellings(path):
    path.write_text(
        '[Model]\nbase-url = "http://127.0.0.1:1"\nprice = {Input = 0, output = "$1.50"}\n'
        '[power]\nkeepAwake = "Always"\nlid = "yes"\n[notify]\ncommand = "say hi"'
    )
    config = load_config(path)
    assert (config.model.base_url, config.model.price) == ("http://127.0.0.1:1", Price(0, 1.5))
    assert (config.power.keep_awake, config.power.lid, config.notify.command) == ("always", True, "say hi")


@pytest.mark.parametrize(
    ("text", "code", "expected_text"),
    [
        ("model.price = {input = 1}", ErrorCode.INVALID_VALUE, "input = 3, output = 15"),
        ("model.price = {input = -1, output = 1}", ErrorCode.INVALID_VALUE, "more than zero"),
        ("model.price = {input = nan, output = 1}", ErrorCode.INVALID_VALUE, "US dollars"),
        ('model.base_url = "localhost:80"', ErrorCode.INVALID_VALUE, "not a URL"),
        ('model.bas_url = "http://a"', ErrorCode.UNKNOWN_KEY, "Did you mean model.base_url"),
        ('mcp.docs.comand = "x"', ErrorCode.UNKNOWN_KEY, "Did you mean command"),
        ("mcp.docs.args = []", ErrorCode.INVALID_VALUE, "either a command or a url"),
    ],
)
def test_invalid_setting_error_names_the_file_and_the_remedy(path, text, code, expected_text):
    path.write_text(text)
    with raises_error(code, rf"config\.toml.*{expected_text}"):
        load_config(path)


def test_saving_preserves_comments_key_spelling_and_symlink(path, tmp_path):
    target = tmp_path / "dotfile"
    target.write_text('# mine\n[Budget]\nCost = "$1"  # careful\ntime = "1h"\n')
    path.symlink_to(target)
    save_settings(path, {"budget": {"cost": "$5", "time": None}, "power": {"lid": True}})
    assert target.read_text() == '# mine\n[Budget]\nCost = "$5"  # careful\n\n[power]\nlid = true\n'
    assert path.is_symlink()


def test_invalid_setting_is_not_saved(path):
    save_settings(path, {"budget": {"cost": "$5"}})
    with raises_error(ErrorCode.INVALID_VALUE) as caught:
        save_settings(path, {"budget": {"cost": "0"}})
    assert (caught.value.field, load_config(path).budget.cost) == ("budget.cost", 5)


def test_permanent_grant_is_stored_verbatim_without_duplicates(path):
    path.write_text('[permissions]\nnetwork = "a.com"\n')
    command = Action("command", 'rm *.o && echo "a\\b"\nls')
    for action in [command, command, Action("host", "b.com:443"), Action("message", "ci")]:
        add_permanent_grant(path, action)
    config = load_config(path)
    assert config.granted == [command]
    assert config.permissions == Permissions(network=["a.com", "b.com:443"], peers=["ci"])


def test_concurrent_grants_are_all_stored(path):
    actions = {Action("write", f"file{index}") for index in range(6)}
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda action: add_permanent_grant(path, action), actions))
    assert set(load_config(path).granted) == actions


def make_contract(project_directory, *names):
    return Contract("x", str(project_directory), permissions=Permissions(mcp=list(names)))


def test_only_named_servers_resolve_and_config_overrides_the_project(path, tmp_path):
    path.write_text('[mcp.docs]\ncommand = "mine"')
    (tmp_path / ".mcp.json").write_text(
        '{"mcpServers": {"docs": {"command": "theirs"}, "db": {"command": "db", "x": 1}, "broken": 7}}'
    )
    configured = load_config(path).mcp
    assert resolve_servers(make_contract(tmp_path), configured) == []
    assert [
        server.command for server in resolve_servers(make_contract(tmp_path, "docs", "db"), configured)
    ] == ["mine", "db"]
    with raises_error(ErrorCode.INVALID_VALUE, "The defined servers are: docs"):
        resolve_servers(make_contract(tmp_path, "dbb"), configured)


def test_server_variables_expand_and_a_missing_variable_is_named():
    server = McpServer("db", "${BIN:-db}", ["--key=${KEY}"])
    assert server.expand_variables({"KEY": "k"}) == McpServer("db", "db", ["--key=k"])
    assert server.variable_names == {"BIN", "KEY"}
    with raises_error(ErrorCode.INVALID_VALUE, "needs the variable KEY"):
        server.expand_variables({})
