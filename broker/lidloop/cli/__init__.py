"""The `lidloop` command."""

import atexit
import gc
import os
import sys

from lidloop.errors import LidloopError
lazy from lidloop.cli.app import app as command_group
lazy from lidloop.host.supervisor import run_supervisor
lazy from lidloop.server.main import serve
lazy from lidloop_desktop.app import main as run_tray


def main() -> None:
    """Run the tray app, the broker, the supervisor or a CLI command, according to `sys.argv`."""
    # The first three are long-lived, so they do not load the argument parser.
    match sys.argv[1:]:
        case [] | ["--at-login"] as flags if "_LIDLOOP_COMPLETE" not in os.environ:
            _open_tray(at_login=bool(flags))
        case ["broker", "serve"]:
            serve()
        case ["broker", "run"]:
            sys.exit(run_supervisor())
        case _:
            # Garbage collection during imports and at exit takes a sixth of a short command's time.
            gc.set_threshold(50_000)
            atexit.register(gc.freeze)
            command_group(prog_name="lidloop")


def _open_tray(at_login: bool) -> None:
    if sys.platform == "linux" and not any(map(os.getenv, ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"))):
        sys.exit(
            "lidloop: There is no screen for the tray app (DISPLAY and WAYLAND_DISPLAY are not set).\n"
            "Everything also works in a terminal: try `lidloop demo`, or see `lidloop --help`."
        )
    try:
        sys.exit(run_tray(at_login))
    except LidloopError as error:
        sys.exit(f"lidloop: {error}")
    except ImportError as error:  # Qt needs system libraries that a server may lack
        sys.exit(f"lidloop: The tray app cannot load ({error}). See docs/install.md for what it needs.")
