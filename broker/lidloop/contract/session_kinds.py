"""The tools of each session kind: the upper bound that no role file can raise."""

from lidloop.contract.roles import Role
from lidloop.contract.rules import READ_TOOLS, WRITE_TOOLS
from lidloop.contract.types import SessionKind

_COMMON_TOOLS = ("Wait", "Note", "History")
_PEER_TOOLS = ("SendMessage", "ListAgents", *_COMMON_TOOLS)
_WORKSPACE_TOOLS = (*READ_TOOLS, *WRITE_TOOLS, "Bash", "TaskStop")
_TASK_TOOLS = ("Assign", "Verify", "Resolve")
_TOOLS_BY_KIND = {
    SessionKind.COORDINATOR: (*READ_TOOLS, *_PEER_TOOLS, "Plan", *_TASK_TOOLS, "Checkpoint", "Finish"),
    SessionKind.DEVELOPER: (*_WORKSPACE_TOOLS, "Agent", *_PEER_TOOLS),
    SessionKind.SOLO: (*_WORKSPACE_TOOLS, "Agent", *_PEER_TOOLS, "Plan", "Delegate", "Checkpoint", "Finish"),
    SessionKind.VERIFIER: (*READ_TOOLS, "Bash", *_PEER_TOOLS, "Report"),
    SessionKind.SUBAGENT: (*_WORKSPACE_TOOLS, *_COMMON_TOOLS),
}


def get_session_kind(role_name: str) -> SessionKind:
    """Return the session kind of a role. A role that replaces no built-in role runs as a developer."""
    if role_name in (SessionKind.COORDINATOR, SessionKind.SOLO, SessionKind.VERIFIER):
        return SessionKind(role_name)
    return SessionKind.DEVELOPER


def get_tool_names(role: Role, kind: SessionKind) -> list[str]:
    """Return the tools of `kind` that `role` allows, in a fixed order that keeps the prompt cacheable."""
    return [tool_name for tool_name in _TOOLS_BY_KIND[kind] if role.allows_tool(tool_name)]
