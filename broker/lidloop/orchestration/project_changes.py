"""Keeps changes to the user's working tree from widening a goal that resumes.

The contract, roles, rules and instructions are stored at launch. Three things are still read from the working
tree by each run, outside the sandbox: .mcp.json, any file that a local MCP server loads from its working
directory, and the symbolic links on paths that the sandbox mounts. A session controls all three once its
unfinished work has been applied or merged.
"""

import hashlib
import json
from pathlib import Path

from lidloop.contract.mcp import McpServer, resolve_servers
from lidloop.errors import ErrorCode, LidloopError
from lidloop.goal.store import GoalStore
from lidloop.protocol.events import WarningEvent
from lidloop.utils.text import format_list
from lidloop.workspace.project import Project

MAX_LISTED_PATHS = 5


def compute_server_digests(servers: list[McpServer]) -> dict[str, str]:
    """Hash each definition that comes from the project. It may contain a secret, so it is not stored."""
    return {server.name: _hash_definition(server) for server in servers if server.source != "config"}


async def find_work_in_working_tree(store: GoalStore, project: Project) -> list[str]:
    """Return the paths that the goal has changed and that also differ from its snapshot in the working tree.

    Paths found earlier are checked again, because a session may since have removed them from the result.
    """
    previous_paths = store.internal_state.paths_in_working_tree
    if project.result_commit == project.start_commit and not previous_paths:
        return []
    result = await project.get_result()
    paths = await project.find_modified_paths(sorted({*result.changed_paths, *previous_paths}))
    if paths != previous_paths:
        with store.edit_internal_state() as internal_state:
            internal_state.paths_in_working_tree = paths
    return paths


def check_symbolic_links(store: GoalStore, work_paths: list[str]) -> None:
    """Refuse to run if one of `work_paths` is a symbolic link that leads out of the project."""
    root = Path(store.contract.project_directory).resolve()
    links = [
        path
        for path in work_paths
        if (root / path).is_symlink() and not (root / path).resolve().is_relative_to(root)
    ]
    if links:
        raise LidloopError(
            "The goal's work has put symbolic links to outside the project in your working tree "
            f"({format_list(links, MAX_LISTED_PATHS)}), which could change what its sandbox can read.",
            code=ErrorCode.CONFLICT,
            remedy=f"Remove them, or run `lidloop apply --undo {store.id}`.",
        )


async def select_trusted_servers(
    store: GoalStore, project: Project, work_paths: list[str]
) -> list[McpServer]:
    """Return the contract's MCP servers that are as the user approved them. Log a warning for each other."""
    if not store.contract.permissions.mcp:
        return []
    trusted_servers = []
    for server in resolve_servers(store.contract, store.config_file.load().mcp):
        if server.source != "config" and not await _is_definition_unchanged(
            store, project, server, work_paths
        ):
            cause = (
                f"its definition in {server.source} is not known to be the one from the goal's launch. "
                "Restore that, or define the server in config.toml"
            )
        elif server.command and work_paths:
            cause = (
                "it runs in your working tree, outside the sandbox, and files that the goal changed are "
                f"modified there ({format_list(work_paths, MAX_LISTED_PATHS)}). Restore them"
            )
        else:
            trusted_servers.append(server)
            continue
        text = f"The MCP server {server.name} was not started: {cause}, then pause and resume the goal."
        store.add_event(text, WarningEvent())
    return trusted_servers


async def _is_definition_unchanged(
    store: GoalStore, project: Project, server: McpServer, work_paths: list[str]
) -> bool:
    if (digests := store.settings.mcp_server_digests) is not None:
        return digests.get(server.name) == _hash_definition(server)
    # Format 1 has no digests, so compare with the snapshot. .mcp.json may be a link to any of `work_paths`.
    return not work_paths and not await project.find_modified_paths([".mcp.json"])


def _hash_definition(server: McpServer) -> str:
    definition = [server.type, server.command, server.args, server.env, server.url, server.headers]
    return hashlib.sha256(json.dumps(definition, sort_keys=True).encode()).hexdigest()
