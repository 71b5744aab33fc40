"""Decides which commands get the proxy variables.

They change the behaviour of HTTP clients, and so the result of tests that mock or inspect requests.
"""

import re

from lidloop.sandbox.command import CommandResult
from lidloop.sandbox.environment import build_proxy_variables
from lidloop.sandbox.hosts import get_local_ports

UNSET_COMMAND = f"unset {' '.join(build_proxy_variables(0))}; "
DOWNLOAD_COMMAND_PATTERN = re.compile(
    r"://|_PROXY|_proxy"
    r"|(?<![\w./-])(curl|wget|install|add|ci|sync|fetch|pull|clone|download|get|update|upgrade|tidy)(?![\w./-])"
    r"|\b(p?npm (i|view|dlx|remove|uninstall)|(uv|poetry|yarn) (lock|remove|dlx|up)|uvx)\b"
)
NAME_RESOLUTION_ERROR_PATTERN = re.compile(
    r"name resolution|Name or service not known|nodename nor servname|EAI_AGAIN|ENOTFOUND|dns error"
    r"|(Could not|Couldn't|[Uu]nable to|Failed to) resolve (host|'\S+' \()"
    r"|dial tcp: lookup|Network is unreachable"
)


class ProxySelector:
    """Selects the proxy for each command if `allowed_hosts` has a remote host, and otherwise on demand.

    `restore_command` resets further variables for a command that does not get the proxy.
    """

    def __init__(self, allowed_hosts: list[str], restore_command: str = "") -> None:
        self._unset_command = UNSET_COMMAND + restore_command
        self._has_remote_host = any(not get_local_ports([entry]) for entry in allowed_hosts)
        self._network_commands: set[str] = set()

    def prepare_command(self, command: str) -> str:
        return command if self._needs_proxy(command) else self._unset_command + command

    def record_result(self, command: str, result: CommandResult) -> bool:
        """Return whether `command` failed for lack of the proxy. If so, it gets the proxy from now on."""
        if not result.exit_code or self._needs_proxy(command):
            return False
        if NAME_RESOLUTION_ERROR_PATTERN.search(result.output):
            self._network_commands.add(command)
        return command in self._network_commands

    def _needs_proxy(self, command: str) -> bool:
        return (
            self._has_remote_host
            or command in self._network_commands
            or bool(DOWNLOAD_COMMAND_PATTERN.search(command))
        )
