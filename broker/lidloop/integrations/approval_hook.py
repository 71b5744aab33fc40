"""Forwards another agent's permission prompts to the user as checkpoints."""

import hashlib
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from lidloop.errors import LidloopError
from lidloop.host import paths
from lidloop.integrations import wake_client
from lidloop.protocol.client import Client
from lidloop.protocol.peers import AskApproval
from lidloop_resources import render_prompt

DIALOG_TOOLS = ("AskUserQuestion", "ExitPlanMode")  # their prompts need more than approval or denial
MARKER_POLL_INTERVAL_SECONDS = 0.5

# After any of these the hook prints nothing, so the agent's own prompt decides.
_IGNORED_ERRORS = (LidloopError, OSError, msgspec.DecodeError, RecursionError)


class HookInput(msgspec.Struct):
    """The JSON on a hook's standard input. It has no call id, so the tool and its input identify the call."""

    cwd: str = ""
    tool_name: str = ""
    tool_input: Any = None


def request_approval(input_json: bytes, timeout_seconds: float) -> bytes:
    """Open a checkpoint for the prompt, and return the hook's output. It is empty unless the user answers."""
    with suppress(*_IGNORED_ERRORS):
        hook_input = msgspec.json.decode(input_json, type=HookInput)
        if not hook_input.tool_name or hook_input.tool_name in DIALOG_TOOLS:
            return b""
        with _exit_when_withdrawn(hook_input), Client(paths.peers_endpoint(), start=False) as client:
            peer_name = wake_client.get_session_name() or wake_client.derive_peer_name(Path(hook_input.cwd))
            question = f"Allow {hook_input.tool_name} in {hook_input.cwd}?"
            request = AskApproval(peer_name, question, _format_tool_call(hook_input))
            checkpoint = client.call(request, timeout_seconds)
        if checkpoint.state == "approved":
            return _encode_decision(behavior="allow")
        if checkpoint.state == "denied":
            message = render_prompt("mcp.denied", note=checkpoint.note).strip()
            return _encode_decision(behavior="deny", message=message)
    return b""


def withdraw_approval_requests(input_json: bytes) -> None:
    """Withdraw the checkpoint of a tool call that has run, or all of the agent's if its turn has ended.

    Claude Code leaves the approval hook running when the user approves at its own prompt.
    """
    with suppress(*_IGNORED_ERRORS):
        hook_input = msgspec.json.decode(input_json, type=HookInput)
        digest_pattern = _hash_tool_call(hook_input) if hook_input.tool_name else "*"
        for marker_path in paths.get_runtime_directory().glob(f"asking-{os.getppid()}-{digest_pattern}-*"):
            marker_path.unlink(missing_ok=True)


@contextmanager
def _exit_when_withdrawn(hook_input: HookInput) -> Iterator[None]:
    """Exit, which closes the checkpoint, when the marker file is deleted or the agent has exited."""
    agent_pid = os.getppid()
    marker_name = f"asking-{agent_pid}-{_hash_tool_call(hook_input)}-{os.getpid()}"
    marker_path = paths.get_runtime_directory() / marker_name

    def handle_signal(signal_number: int, _: object) -> None:
        if signal_number == signal.SIGTERM or os.getppid() != agent_pid or not marker_path.exists():
            raise SystemExit(0)

    marker_path.touch()
    signal.signal(signal.SIGTERM, handle_signal)
    signal.signal(signal.SIGALRM, handle_signal)
    signal.setitimer(signal.ITIMER_REAL, MARKER_POLL_INTERVAL_SECONDS, MARKER_POLL_INTERVAL_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        marker_path.unlink(missing_ok=True)


def _encode_decision(**decision: str) -> bytes:
    output = {"hookEventName": "PermissionRequest", "decision": decision}
    return msgspec.json.encode({"hookSpecificOutput": output})


def _hash_tool_call(hook_input: HookInput) -> str:
    call_json = msgspec.json.encode([hook_input.tool_name, hook_input.tool_input], order="sorted")
    return hashlib.sha256(call_json).hexdigest()[:16]


def _format_tool_call(hook_input: HookInput) -> str:
    """The exact command and its other parameters. `description` is omitted: it is the model's own claim."""
    match hook_input:
        case HookInput(tool_name="Bash" | "apply_patch", tool_input={"command": str(command), **parameters}):
            parameters.pop("description", None)
            return f"{command}\n\n{_format_json(parameters)}" if parameters else command
    return f"{hook_input.tool_name} {_format_json(hook_input.tool_input)}"


def _format_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode()
