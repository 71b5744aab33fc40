"""The environment that every test, and every process a test starts, runs in."""

import os
from pathlib import Path

API_KEY = "made-up-key"
UNREACHABLE_URL = "http://127.0.0.1:9"
REGISTRY_VARIABLES = ("PIP_INDEX_URL", "UV_DEFAULT_INDEX", "npm_config_registry", "GOPROXY")
_DROPPED_PREFIXES = ("ANTHROPIC_", "CLAUDE", "CODEX_", "LIDLOOP_", "XDG_", "DBUS_", "GIT_")
_DROPPED_NAMES = {"DISPLAY", "WAYLAND_DISPLAY", "SSH_AUTH_SOCK", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"}
_DROPPED_NAMES |= {"COLUMNS", "LINES"}


def create_isolated_environment(directory: Path) -> dict[str, str]:
    """Return this process's environment for a user whose home and Lidloop data are in `directory`."""
    home = directory / "home"
    home.mkdir(parents=True, exist_ok=True)
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_DROPPED_PREFIXES) and name.upper() not in _DROPPED_NAMES
    }
    # Left unset, these fall back to the machine's own buses.
    no_bus = f"unix:path={directory}/no-bus"
    return inherited | {
        "HOME": str(home),
        "LIDLOOP_HOME": str(directory / "lidloop"),
        "ANTHROPIC_API_KEY": API_KEY,
        "ANTHROPIC_BASE_URL": UNREACHABLE_URL,
        # The broker downloads a changed manifest's packages, which must not reach a public registry.
        **dict.fromkeys(REGISTRY_VARIABLES, UNREACHABLE_URL),
        "PYTHON_KEYRING_BACKEND": "keyring.backends.fail.Keyring",
        "DBUS_SESSION_BUS_ADDRESS": no_bus,
        "DBUS_SYSTEM_BUS_ADDRESS": no_bus,
    }
