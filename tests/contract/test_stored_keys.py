"""The JSON keys of stored contract structs. A renamed key would drop a stored goal's restriction."""

import msgspec
import pytest

from lidloop.contract.config import Price
from lidloop.contract.mcp import McpServer
from lidloop.contract.roles import RoleRegistry
from lidloop.contract.types import Action, Contract

CONTRACT = {
    "outcome": "It works",
    "folder": "/project",
    "constraints": ["Add no dependency"],
    "setup": ["make deps"],
    "done": {"checks": ["make test"], "criteria": ["It is documented"], "timeout": 5.0, "protect": ["ci/"]},
    "budget": {"seconds": 60.0, "tokens": 1000, "cost": 1.5},
    "permissions": {
        "write": ["src/"],
        "read": ["/data"],
        "secrets": [".env"],
        "network": ["example.com"],
        "peers": ["ci"],
        "mcp": ["docs"],
        "allow": ["Bash(ls)"],
        "ask": ["Bash(rm *)"],
        "deny": ["Agent"],
        "sandbox": False,
    },
    "team": {"developers": 1, "checkpoints": ["plan"], "model": "opus"},
    "compaction": {"window": 2000},
}
ROLE = {
    "name": "reviewer",
    "description": "Reviews changes.",
    "prompt": "Be specific.",
    "model": "haiku",
    "effort": "low",
    "max_turns": 3,
    "window": 2000,
    "color": "red",
    "tools": ["Read", "Bash"],
    "disallowed": ["Bash(rm *)"],
    "source": "/roles/reviewer.md",
    "ignored": ["hooks"],
    "within": [],
}
ROLE_REGISTRY = {
    "found": {"reviewer": ROLE | {"within": [ROLE]}},
    "refused": [{"name": "editor", "source": "/roles/editor.md", "reason": "The file has no header."}],
}
MCP_SERVER = {
    "name": "docs",
    "command": "docs-server",
    "args": ["--stdio"],
    "env": {"MODE": "test"},
    "url": "http://127.0.0.1:1",
    "headers": {"X-Mode": "test"},
    "type": "stdio",
    "source": "/project/.mcp.json",
}


@pytest.mark.parametrize(
    ("struct_type", "stored"),
    [
        (Contract, CONTRACT),
        (RoleRegistry, ROLE_REGISTRY),
        (McpServer, MCP_SERVER),
        (Price, {"input": 3.0, "output": 15.0}),
        (Action, {"kind": "command", "target": "git push"}),
    ],
)
def test_stored_json_round_trips_with_every_key_and_value(struct_type, stored):
    encoded = msgspec.json.encode(stored)
    assert msgspec.json.encode(msgspec.json.decode(encoded, type=struct_type)) == encoded
