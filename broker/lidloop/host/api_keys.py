"""API keys in the system keyring, one for each server URL.

Each operation runs in a short-lived subprocess. A locked keyring can block indefinitely, and only a process
can be killed. A new process also finds a keyring that started after the broker.
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Literal

lazy import keyring

from lidloop.errors import ErrorCode, LidloopError
from lidloop.host import paths
lazy from lidloop.contract import values
lazy from lidloop.contract.config import Config

DEFAULT_URL = "https://api.anthropic.com"
KEY_VARIABLES = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")  # in order of precedence
KEY_PAGE_URL = "https://platform.claude.com/settings/keys"
KEY_SOURCE_HINT = f"Create a key at {KEY_PAGE_URL}."
PLAN_CREDIT_HINT = (
    "Claude Max, Ultra and Team plans include monthly API credit: claim it at claude.ai, under "
    "Settings > Billing."
)
KEYRING_SERVICE = "lidloop"
READ_TIMEOUT_SECONDS = 20
WRITE_TIMEOUT_SECONDS = 120  # the first write may prompt the user for a new password

_UNLOCK_REMEDY = "Unlock the keyring and try again"
_INSTALL_REMEDY = "Install a keyring such as gnome-keyring"
_NO_KEYRING_EXIT_CODE = 3

type _Operation = Literal["get", "set", "delete", "name"]


def get_server_url(config: Config, environment: Mapping[str, str] = os.environ) -> str:
    """The API's base URL: ANTHROPIC_BASE_URL, then `model.base_url`, then `DEFAULT_URL`."""
    try:
        environment_url = values.parse_url(environment.get("ANTHROPIC_BASE_URL", ""))
    except LidloopError as error:
        message = f"ANTHROPIC_BASE_URL: {error.message}"
        raise LidloopError(message, code=ErrorCode.INVALID_VALUE, remedy=error.remedy) from error
    return (environment_url or config.model.base_url or DEFAULT_URL).rstrip("/")


def find_key_variable(environment: Mapping[str, str] = os.environ) -> str | None:
    """The name of the variable that supplies the API key, if any."""
    return next((name for name in KEY_VARIABLES if environment.get(name, "").strip()), None)


def load_key(url: str) -> str | None:
    """The key for `url`, or None if there is no such key or no keyring. It blocks."""
    return _run_in_subprocess("get", url, "", READ_TIMEOUT_SECONDS)


def store_key(url: str, key: str) -> None:
    _run_in_subprocess("set", url, key, WRITE_TIMEOUT_SECONDS)


def delete_key(url: str) -> None:
    _run_in_subprocess("delete", url, "", WRITE_TIMEOUT_SECONDS)


def get_keyring_name() -> str:
    """The name of the keyring backend that would store a key."""
    return str(_run_in_subprocess("name", "", "", READ_TIMEOUT_SECONDS))


def _run_in_subprocess(operation: _Operation, url: str, key: str, timeout_seconds: float) -> str | None:
    try:
        result = subprocess.run(
            paths.get_module_command("lidloop.host.api_keys"),
            input=json.dumps([operation, url.rstrip("/"), key]),
            capture_output=True,
            text=True,
            timeout=timeout_seconds,
        )
    except subprocess.TimeoutExpired:
        raise _build_error(f"The keyring did not respond in {timeout_seconds} s.", _UNLOCK_REMEDY) from None
    if result.returncode == _NO_KEYRING_EXIT_CODE:
        raise _build_error("There is no keyring to store the key in.", _INSTALL_REMEDY)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise _build_error(f"The keyring reported an error ({cause}).", _UNLOCK_REMEDY)
    value: str | None = json.loads(result.stdout)
    return value


def _build_error(message: str, remedy: str) -> LidloopError:
    remedy += ", or set ANTHROPIC_API_KEY in the shell that starts the goal."
    return LidloopError(message, code=ErrorCode.KEYRING_UNAVAILABLE, remedy=remedy)


def _run_operation(operation: _Operation, url: str, key: str) -> str | None:
    try:
        if operation == "set":
            keyring.set_password(KEYRING_SERVICE, url, key)
            return None
        stored_key = keyring.get_password(KEYRING_SERVICE, url)
        if operation == "name":
            return str(keyring.get_keyring().name)
        if operation == "delete" and stored_key is not None:
            keyring.delete_password(KEYRING_SERVICE, url)
        return stored_key
    except keyring.errors.NoKeyringError:
        if operation in ("set", "name"):
            sys.exit(_NO_KEYRING_EXIT_CODE)
        return None
    except keyring.errors.KeyringError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    json.dump(_run_operation(*json.load(sys.stdin)), sys.stdout)
