"""Definitions of the MCP servers that a contract can name."""

import re
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec import Struct, field, structs

from lidloop.contract.errors import InvalidValueError, UnknownKeyError, locate_errors
from lidloop.contract.files import find_closest_match, read_json
from lidloop.contract.types import Contract

_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")


class McpServer(Struct, frozen=True):
    """The definition of an MCP server. Exactly one of `command` and `url` is set."""

    name: str = field(name="name")
    command: str | None = field(default=None, name="command")
    args: list[str] = field(default_factory=list, name="args")
    env: dict[str, str] = field(default_factory=dict, name="env")
    url: str | None = field(default=None, name="url")
    headers: dict[str, str] = field(default_factory=dict, name="headers")
    type: str | None = field(default=None, name="type")  # "stdio", "http" or "sse", if the file specifies it
    source: str = field(default="config", name="source")  # "config", or the path of .mcp.json

    @property
    def variable_names(self) -> set[str]:
        """The names of the variables that `expand_variables` reads."""
        texts = [self.command, *self.args, *self.env.values(), self.url, *self.headers.values()]
        return {match[1] for text in texts for match in _VARIABLE.finditer(text or "")}

    def expand_variables(self, environment: Mapping[str, str]) -> McpServer:
        """Return a copy in which `${NAME}` and `${NAME:-default}` are replaced from `environment`."""

        def get_value(match: re.Match[str]) -> str:
            value = environment.get(match[1]) or match[2]
            if value is None:
                raise InvalidValueError(
                    f"The MCP server {self.name} needs the variable {match[1]}.",
                    "Set it, and add its name to this list.",
                    field="permissions.secrets",
                )
            return value

        def expand_text(text: str) -> str:
            return _VARIABLE.sub(get_value, text)

        return structs.replace(
            self,
            command=self.command and expand_text(self.command),
            args=[expand_text(argument) for argument in self.args],
            env={name: expand_text(text) for name, text in self.env.items()},
            url=self.url and expand_text(self.url),
            headers={name: expand_text(text) for name, text in self.headers.items()},
        )


_SERVER_KEYS = [key for key in McpServer.__struct_encode_fields__ if key not in ("name", "source")]


def parse_servers(table: object) -> list[McpServer]:
    """Parse the `[mcp.NAME]` tables of config.toml."""
    if not isinstance(table, dict) or not all(isinstance(entry, dict) for entry in table.values()):
        raise InvalidValueError(
            "The value is not a table of tables.", "Define each server in its own table, like [mcp.docs]."
        )
    for name, entry in table.items():
        if unknown_key := next((key for key in entry if key.lower() not in _SERVER_KEYS), None):
            suggestion = find_closest_match(unknown_key, _SERVER_KEYS) or f"one of {', '.join(_SERVER_KEYS)}"
            raise UnknownKeyError(f"Did you mean {suggestion}?", field=f"{name}.{unknown_key}")
    return [_parse_server(name, entry, "config") for name, entry in table.items()]


def resolve_servers(contract: Contract, configured_servers: list[McpServer]) -> list[McpServer]:
    """Return the definitions of the servers in the contract's `permissions.mcp`.

    `configured_servers`, from config.toml, take precedence over the project's .mcp.json, so that a project
    cannot substitute its own program for a server that the user trusts.
    """
    configured = {server.name: server for server in configured_servers}
    path = Path(contract.project_directory, ".mcp.json")
    names = dict.fromkeys(contract.permissions.mcp)
    with locate_errors(field="permissions.mcp"):
        table = read_json(path).get("mcpServers") if names.keys() - configured and path.exists() else None
        entries = table if isinstance(table, dict) else {}
        for name in names:
            if name not in configured and name not in entries:
                raise InvalidValueError(
                    f'Neither config.toml nor {path} defines the server "{name}".',
                    f"The defined servers are: {', '.join([*configured, *entries]) or 'none'}.",
                )
        return [configured.get(name) or _parse_server(name, entries[name], str(path)) for name in names]


def _parse_server(name: str, entry: object, source: str) -> McpServer:
    fields = {key.lower(): value for key, value in entry.items()} if isinstance(entry, dict) else {}
    try:
        server = msgspec.convert({**fields, "name": name, "source": source}, McpServer)
    except msgspec.ValidationError as error:
        raise InvalidValueError(
            f"The server {name} in {source} is invalid: {error}.", "Fix its definition."
        ) from error
    if bool(server.command) == bool(server.url):
        raise InvalidValueError(
            f"The server {name} in {source} needs either a command or a url.", "Set exactly one of them."
        )
    return server
