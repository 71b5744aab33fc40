"""Setup commands: `login`, `logout`, `roles`, `autostart` and `completion`."""

import sys
from pathlib import Path
from typing import Any

import click
lazy from click.shell_completion import shell_complete

from lidloop.cli.arguments import call_broker, read_text
from lidloop.cli.output import format_hanging_indent, json_option, print_json, print_lines
from lidloop.contract.config import load_config
from lidloop.contract.roles import load_roles
from lidloop.contract.session_kinds import get_session_kind, get_tool_names
from lidloop.errors import ErrorCode, LidloopError
from lidloop.host import api_keys, autostart, paths
from lidloop.protocol.control import Login, Logout
from lidloop.protocol.launch import get_client_environment
from lidloop.utils.text import format_single_line


@click.command("login")
def log_in() -> None:
    """Check an API key and store it in the keyring.

    The key is read from a prompt or from standard input. It is only sent to the server that it is stored for.

    Create a key at https://platform.claude.com/settings/keys. Claude Max, Ultra and Team plans include
    monthly API credit.
    """
    url = api_keys.get_server_url(load_config(paths.get_config_path()))
    if url == api_keys.DEFAULT_URL:
        print_lines(api_keys.KEY_SOURCE_HINT, api_keys.PLAN_CREDIT_HINT, to_stderr=True)
    text = click.prompt(f"API key for {url}", hide_input=True) if sys.stdin.isatty() else read_text("-")
    if not (key := text.strip()):
        raise LidloopError(
            "The API key is empty.",
            code=ErrorCode.API_KEY_MISSING,
            remedy="Type it at the prompt, or pipe it to standard input.",
        )
    call_broker(Login(url, key, get_client_environment()))
    try:
        api_keys.store_key(url, key)
    except LidloopError as error:
        raise LidloopError(
            f"The key is valid and is used until the broker stops, but it was not stored. {error.message}",
            code=error.code,
            remedy=error.remedy,
        ) from error
    print_lines(f"The key for {url} is valid, and is in the keyring.")
    _warn_about_environment_key()


@click.command("logout")
def log_out() -> None:
    """Remove the API key from the keyring and the broker."""
    url = api_keys.get_server_url(load_config(paths.get_config_path()))
    call_broker(Logout(url))
    api_keys.delete_key(url)
    print_lines(f"No key is stored for {url} now.")
    _warn_about_environment_key()


def _warn_about_environment_key() -> None:
    if name := api_keys.find_key_variable():
        print_lines(f"{name} is set in this shell, so goals that start here use that key.")


@click.command("roles")
@click.option(
    "--folder",
    "project_directory",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default=".",
    help="The project directory. [default: the current directory]",
)
@json_option
def list_roles(project_directory: Path, as_json: bool) -> None:
    """List the roles and their effective tools."""
    registry = load_roles(project_directory.absolute(), paths.get_config_directory())
    rows = [
        {
            "name": role.name,
            "model": role.model or "inherit",
            "description": role.description,
            "tools": get_tool_names(role, get_session_kind(role.name)),
            "source": role.source,
            "ignored": role.ignored_entries,
        }
        for role in registry.by_name.values()
    ]
    if as_json:
        print_json(rows)
    else:
        print_lines("\n\n".join(map(_format_role, rows)))
    for invalid_role in registry.invalid_roles:
        prefix = f"Refused {format_single_line(invalid_role.source, 500)}: "
        print_lines(format_hanging_indent(prefix, invalid_role.reason, "  "), to_stderr=True)


def _format_role(row: dict[str, Any]) -> str:
    texts = {key: ", ".join(value) if isinstance(value, list) else value for key, value in row.items()}
    lines = [format_single_line(texts.pop("name"))]
    lines += [f"  {key:13}{format_single_line(text, 300)}" for key, text in texts.items() if text]
    return "\n".join(lines)


@click.command("autostart")
@click.argument("switch", type=click.Choice(["on", "off"]), required=False)
@json_option
def configure_autostart(switch: str | None, as_json: bool) -> None:
    """Start the broker at login, so that goals survive a reboot.

    With no argument, print whether autostart is on.
    """
    confirmation = autostart.enable() if switch == "on" else ""
    if switch == "off":
        autostart.disable()
    if as_json:
        print_json({"enabled": autostart.is_enabled()})
    else:
        print_lines(confirmation or f"Autostart is {'on' if autostart.is_enabled() else 'off'}.")


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def print_completion_script(ctx: click.Context, shell: str) -> None:
    """Print the script for Tab completion.

    \b
    In ~/.bashrc:    eval "$(lidloop completion bash)"
    In ~/.zshrc:     eval "$(lidloop completion zsh)"
    In config.fish:  lidloop completion fish | source
    """
    shell_complete(ctx.find_root().command, {}, "lidloop", "_LIDLOOP_COMPLETE", f"{shell}_source")
