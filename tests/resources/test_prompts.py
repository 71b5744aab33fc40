"""Static checks that the prompt templates and the `render_prompt` calls in the source agree."""

import ast
import re
import tomllib
from pathlib import Path
from string import Formatter
from typing import NamedTuple

import pytest

from lidloop.contract.rules import TEAM_TOOLS, WORK_TOOLS
from lidloop.contract.types import SessionKind
from lidloop.protocol.enums import DeliveryState, TaskState
from lidloop.protocol.records import DONE_GATE_CHECKPOINT_KINDS
from lidloop_resources import RESOURCE_DIRECTORY

REPOSITORY_ROOT = Path(__file__).parents[2]
PLACEHOLDERS_BY_KEY = {
    f"{path.stem}.{name}": {field for _, field, _, _ in Formatter().parse(template) if field}
    for path in RESOURCE_DIRECTORY.glob("prompts/*.toml")
    for name, template in tomllib.loads(path.read_text(encoding="utf-8")).items()
}
TOPICS = {key.partition(".")[0] for key in PLACEHOLDERS_BY_KEY}
KEY_PATTERN = re.compile(rf"({'|'.join(TOPICS)})\.\w+")


class PromptCall(NamedTuple):
    """A `render_prompt` call, with the keys that it can render."""

    location: str
    keys: set[str]
    argument_names: set[str | None]  # None stands for `**arguments`


def get_string_constants(tree):
    return {
        node.value
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }


def get_literal_keys(expression):
    """Return the values of a string literal or a conditional expression of literals, or else None."""
    match expression:
        case ast.Constant(value=key):
            return {key}
        case ast.IfExp(body=body, orelse=orelse):
            branches = [get_literal_keys(body), get_literal_keys(orelse)]
            return set().union(*branches) if all(branches) else None
    return None


def expand_formatted_key(expression, candidate_keys, constants):
    """Return the `candidate_keys` that the f-string `expression` gives for values in `constants`."""
    pattern = "".join(
        re.escape(part.value) if isinstance(part, ast.Constant) else r"(\w+)" for part in expression.values
    )
    matches = (re.fullmatch(pattern, key) for key in candidate_keys)
    return {match[0] for match in matches if match and constants.issuperset(match.groups())}


def find_calls(node, scopes):
    """Yield each `render_prompt` call under `node`, with its enclosing scopes, innermost first."""
    if isinstance(node, ast.Module | ast.FunctionDef | ast.AsyncFunctionDef):
        scopes = [node, *scopes]
    elif isinstance(node, ast.Call) and getattr(node.func, "id", None) == "render_prompt":
        yield node, scopes
    for child in ast.iter_child_nodes(node):
        yield from find_calls(child, scopes)


@pytest.fixture(scope="module")
def calls():
    """Find every call. A key that is passed in a variable must be a string literal in an enclosing scope."""
    paths = [path for name in ("broker", "desktop") for path in (REPOSITORY_ROOT / name).rglob("*.py")]
    trees = {path: ast.parse(path.read_text(encoding="utf-8")) for path in paths}
    sites = [(path, node, scopes) for path, tree in trees.items() for node, scopes in find_calls(tree, [])]
    constants = set().union(*map(get_string_constants, trees.values()))
    literal_keys = {key for _, node, _ in sites for key in get_literal_keys(node.args[0]) or ()}

    def resolve_keys(expression, scopes):
        if keys := get_literal_keys(expression):
            return keys
        if isinstance(expression, ast.JoinedStr):
            return expand_formatted_key(expression, PLACEHOLDERS_BY_KEY.keys() - literal_keys, constants)
        for scope in scopes:
            if keys := set(filter(KEY_PATTERN.fullmatch, get_string_constants(scope))) - literal_keys:
                return keys
        return set()

    return [
        PromptCall(
            f"{path.relative_to(REPOSITORY_ROOT)}:{node.lineno}",
            resolve_keys(node.args[0], scopes),
            {keyword.arg for keyword in node.keywords},
        )
        for path, node, scopes in sites
    ]


def test_every_rendered_key_has_a_template(calls):
    assert [call for call in calls if not call.keys or call.keys - PLACEHOLDERS_BY_KEY.keys()] == []


def test_every_template_is_rendered(calls):
    assert PLACEHOLDERS_BY_KEY.keys() - {key for call in calls for key in call.keys} == set()


def test_every_placeholder_has_an_argument(calls):
    missing_arguments = [
        (call.location, key, missing_names)
        for call in calls
        for key in call.keys & PLACEHOLDERS_BY_KEY.keys()
        if None not in call.argument_names
        and (missing_names := PLACEHOLDERS_BY_KEY[key] - call.argument_names)
    ]
    assert missing_arguments == []


def test_every_argument_has_a_placeholder(calls):
    unused_arguments = []
    for call in calls:
        placeholders = {name for key in call.keys for name in PLACEHOLDERS_BY_KEY.get(key, ())}
        if unused_names := call.argument_names - placeholders - {None}:
            unused_arguments.append((call.location, unused_names))
    assert unused_arguments == []


@pytest.mark.parametrize(
    ("key_format", "values"),
    [
        ("system.role_{}", SessionKind),
        ("team.message_state_{}", DeliveryState),
        ("team.wrong_state_{}", set(TaskState) - {TaskState.HANDED_OVER}),
        ("gate.denied_{}", DONE_GATE_CHECKPOINT_KINDS),
        ("descriptions.{}", WORK_TOOLS + TEAM_TOOLS),
    ],
)
def test_every_value_of_a_computed_key_has_a_template(key_format, values):
    assert set(map(key_format.format, values)) - PLACEHOLDERS_BY_KEY.keys() == set()
