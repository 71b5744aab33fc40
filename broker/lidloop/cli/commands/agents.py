"""Commands for other agents on this machine and for a phone: `mcp`, `connect` and `hook`."""

import os
import sys
lazy import asyncio

import click

from lidloop.cli.output import json_option, print_json, print_lines
lazy from lidloop.cli.phone import connect_ntfy
lazy from lidloop.integrations.agent_config import plan_claude_code_edits, plan_codex_edits
lazy from lidloop.integrations.approval_hook import request_approval, withdraw_approval_requests
lazy from lidloop.integrations.mcp_server import serve_mcp
lazy from lidloop.integrations.wake_client import wait_for_message
lazy from lidloop_resources import render_prompt

EXIT_WAKE = 2  # the exit code with which a background hook wakes Claude Code


@click.command("mcp")
@click.option("--as", "name", help="This session's peer name. [default: the current directory's name]")
def run_mcp_server(name: str | None) -> None:
    """Serve MCP, so that another agent can join as a peer."""
    asyncio.run(serve_mcp(name))


@click.command("connect")
@click.argument("agent", type=click.Choice(["claude-code", "codex", "ntfy"]))
@click.option("--approvals/--no-approvals", default=None, help="Forward its permission prompts to Lidloop.")
@click.option("--server", "server_url", metavar="URL", help="For ntfy: your own server. [default: ntfy.sh]")
@click.option("--remove", is_flag=True, help="Remove everything that this command added.")
@click.option("--dry-run", is_flag=True, help="Print what would change, and change nothing.")
@json_option
def connect_agent(
    agent: str, approvals: bool | None, server_url: str | None, remove: bool, dry_run: bool, as_json: bool
) -> None:
    """Set up Claude Code or Codex to join as a peer, or ntfy to reach your phone."""
    if approvals is not None if agent == "ntfy" else server_url is not None:
        raise click.UsageError(
            "--approvals applies only to claude-code and codex, and --server only to ntfy."
        )
    if agent == "ntfy":
        connect_ntfy(server_url, remove=remove, dry_run=dry_run, as_json=as_json)
        return
    if remove and approvals:
        raise click.UsageError(
            "--remove conflicts with --approvals. To remove only those, use --no-approvals."
        )
    plan_edits = plan_codex_edits if agent == "codex" else plan_claude_code_edits
    edits = plan_edits(connected=not remove, approvals=approvals)
    for edit in edits:
        print_lines(*edit.format_diff(), "", to_stderr=as_json)
        if not dry_run:
            edit.apply()
    if as_json:
        print_json({"paths": [str(edit.path) for edit in edits]})
    elif not edits:
        print_lines("Nothing to change.")
    elif dry_run:
        print_lines("Nothing was written.")
    elif remove:
        print_lines(f"Removed. New {agent} sessions no longer join.")
    else:
        print_lines(
            f"Connected. New {agent} sessions join as peers. To undo: lidloop connect {agent} --remove"
        )
        if agent == "codex" and approvals:
            print_lines("Codex runs the hook only after you trust it: type /hooks in Codex.")


@click.group("hook", hidden=True)
def hook_group() -> None:
    """The hooks that `connect` installs."""


@hook_group.command("wake")
def run_wake_hook() -> None:
    """Wait for a message, then exit 2, which wakes an idle Claude Code."""
    # Outside its terminal interface, as in `claude -p`, Claude Code blocks until the hook exits.
    if os.environ.get("CLAUDE_CODE_ENTRYPOINT") == "cli" and wait_for_message():
        # The agent trusts a hook's output more than it should trust a peer, so the message text is omitted.
        print_lines(render_prompt("mcp.wake"), to_stderr=True)
        sys.exit(EXIT_WAKE)


@hook_group.command("approve")
@click.option("--wait", "timeout_seconds", type=float, required=True)
def run_approve_hook(timeout_seconds: float) -> None:
    """Forward a permission prompt to the user."""
    sys.stdout.buffer.write(request_approval(sys.stdin.buffer.read(), timeout_seconds))


@hook_group.command("settle")
def run_settle_hook() -> None:
    """Withdraw a prompt that was answered in the agent itself."""
    withdraw_approval_requests(sys.stdin.buffer.read())
