"""Every fenced example in the README and docs/ is taken from its page and run, or is in EXCLUDED_EXAMPLES.

In a shell example, `$goal` is a running goal, `$finished` one that is done, and `$checkpoint` an open one.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import zmq
from markdown_it import MarkdownIt

import lidloop
from lidloop.contract.config import Config, load_config
from lidloop.contract.goalfile import build_contract, read_goal_file
from lidloop.contract.roles import read_role_file
from lidloop.host.paths import peers_endpoint
from tests.host.gnome_keyring import start_keyring
from tests.host.private_bus import PrivateBus
from tests.mock_api.script import call_tool, emit_text
from tests.support.goals import FINISH, FIX, SOLVE, WAIT
from tests.support.isolation import API_KEY
from tests.support.polling import TIMEOUT_SECONDS
from tests.support.projects import write_files

ROOT = Path(__file__).parents[2]
EXCLUDED_EXAMPLES = {  # keyed by the page and a substring of the example
    ("README.md", "./test"): "Both use apt or Homebrew, and download. .ci/run runs their set-up and ./test",
    ("install.md", "uv tool install"): "It downloads. In CI, packaging/check-wheel does it for the wheel",
    ("install.md", "pipx install"): "It downloads",
    ("recovery.md", "tests.recovery.chaos"): "It takes minutes. tests/recovery/test_chaos.py is a short run",
    ("benchmarks.md", "tests.bench."): "It takes minutes, and needs an idle machine",
    ("architecture.md", "──▶"): "It is a diagram",
}
MESSAGE = "The build is green"  # an example that sends it must also print it
HANDOVER = "The answer is fixed."


class Example(NamedTuple):
    page: str
    line: int
    kind: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    def matches(self, page, substring):
        return page == self.page and substring in self.text


def read_examples():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]:
        for block in MarkdownIt().parse(page.read_text(encoding="utf-8")):
            if block.type in ("fence", "code_block"):
                yield Example(page.name, block.map[0] + 1, get_example_kind(page.name, block), block.content)


def get_example_kind(page, block):
    match page, block.info:
        case _, "sh" if "sudo" in block.content:
            return "as root"  # which no test may run
        case "roles.md", "markdown" | "json":
            return "role"
        case "messaging.md", "json":
            return "frames"
        case _, "toml":
            return "config" if block.content.startswith("# config.toml") else "goal file"
    return block.info


EXAMPLES = list(read_examples())
RUNNABLE_EXAMPLES = [
    example for example in EXAMPLES if not any(example.matches(*entry) for entry in EXCLUDED_EXAMPLES)
]
TESTED_KINDS = set()


def parametrize_examples(kind):
    TESTED_KINDS.add(kind)
    return pytest.mark.parametrize(
        "example", [example for example in RUNNABLE_EXAMPLES if example.kind == kind], ids=str
    )


def test_every_example_kind_has_a_test():
    assert [str(example) for example in RUNNABLE_EXAMPLES if example.kind not in TESTED_KINDS] == []
    assert {example.kind for example in RUNNABLE_EXAMPLES} == TESTED_KINDS


@pytest.mark.parametrize("entry", EXCLUDED_EXAMPLES, ids=" ".join)
def test_every_exclusion_matches_an_example(entry):
    assert any(example.matches(*entry) for example in EXAMPLES)


def respond_as_coordinator(request):
    if not request.get_tool_calls("Assign"):
        return call_tool("Assign", title="Fix the answer", instructions="Make it 42.")
    if HANDOVER in request and not request.get_tool_calls("Verify"):
        return call_tool("Verify", task="t1")
    if "task: pass" in request and not request.get_tool_calls("Resolve"):
        return call_tool("Resolve", task="t1", verdict="accept", reason="It is verified.")
    return FINISH if request.get_tool_calls("Resolve") and not request.get_tool_calls("Finish") else WAIT


@pytest.fixture
def keyring(broker, tmp_path, monkeypatch):
    """The only key is then the one that `login` is given."""
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    with PrivateBus(tmp_path) as bus:
        start_keyring(bus, tmp_path, monkeypatch)
        yield
        broker.run_cli("logout", environment=dict(os.environ)).check_returncode()


def create_example_variables(text, launch_goal):
    """Create the goals and checkpoints that `text` refers to, and return their shell variables."""
    variables = {}
    if "$finished" in text:
        variables["finished"] = launch_goal(SOLVE).wait_for_state("done").id
    if "$checkpoint" in text:
        waiting_goal = launch_goal()
        waiting_goal.get_model("solo").call_expecting_success(
            "Checkpoint", question="Which name?", options=["Old", "New"]
        )
        variables["checkpoint"] = waiting_goal.wait_for_checkpoint().id
    if "$goal" in text and "goal=" not in text:
        goal = launch_goal()
        variables |= {"goal": goal.id, **goal.environment}
    return variables


@parametrize_examples("sh")
def test_shell_example_runs(example, request, project, prepare_goal, launch_goal, tmp_path, monkeypatch):
    write_files(project, {"test_answer.py": "def test_it(): assert int(open('answer.txt').read()) == 42"})
    (home := tmp_path / "home").mkdir()  # examples write there, and the broker's home is shared
    team = prepare_goal(SOLVE | {"coordinator": respond_as_coordinator, "t1": [FIX, emit_text(HANDOVER)]})
    variables = team.environment | create_example_variables(example.text, launch_goal)
    variables |= {"HOME": str(home), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if "lidloop login" in example.text:
        request.getfixturevalue("keyring")
    command = ["bash", "-euo", "pipefail", "-c", example.text]
    result = subprocess.run(command, cwd=project, input=API_KEY, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert (MESSAGE in result.stdout) == (MESSAGE in example.text)


@parametrize_examples("python")
def test_python_example_runs(example, broker):
    output = subprocess.check_output([sys.executable, "-c", example.text], text=True)
    assert (MESSAGE in output) == (MESSAGE in example.text)


@parametrize_examples("frames")
def test_broker_replies_match_the_example(example, broker):
    send, queued, bounced = map(json.loads, example.text.splitlines())
    misaddressed = send | {
        "id": bounced["id"],
        "request": send["request"] | {"to": "nobody", "key": "astray"},
    }
    with lidloop.Peer(send["request"]["to"]) as reader, zmq.Context.instance().socket(zmq.DEALER) as dealer:
        dealer.rcvtimeo = TIMEOUT_SECONDS * 1000
        dealer.connect(peers_endpoint())

        def send_frame(frame):
            dealer.send_json(frame)
            return json.loads(next(filter(None, iter(dealer.recv, None))))

        reply = send_frame(send)
        assert reply == queued | {"result": queued["result"] | {"id": reply["result"]["id"]}}
        assert send_frame(misaddressed) == bounced
        assert reader.receive(TIMEOUT_SECONDS).text == send["request"]["text"]


@parametrize_examples("goal file")
def test_goal_file_example_loads(example, tmp_path):
    (path := tmp_path / "goal.toml").write_text(example.text)
    assert build_contract(read_goal_file(path), path.parent, Config()).outcome in example.text


@parametrize_examples("config")
def test_config_example_loads_and_differs_from_defaults(example, tmp_path):
    (path := tmp_path / "config.toml").write_text(example.text)
    assert load_config(path) != Config()


@parametrize_examples("role")
def test_role_example_loads(example, tmp_path):
    (path := tmp_path / ("role.json" if example.text.startswith("{") else "role.md")).write_text(example.text)
    [role] = read_role_file(path)
    assert "Read" in role.tools
