"""The entry point of a bundle."""

import os
import runpy
import sys


def restore_environment() -> None:
    """Undo PyInstaller's changes to the library path, which would break git and the user's commands."""
    if "LD_LIBRARY_PATH_ORIG" in os.environ:
        os.environ["LD_LIBRARY_PATH"] = os.environ.pop("LD_LIBRARY_PATH_ORIG")
    else:
        os.environ.pop("LD_LIBRARY_PATH", None)
    # Without these variables, a child process that runs the bundle initializes it again.
    for name in [name for name in os.environ if name.startswith("_PYI_")]:
        del os.environ[name]
    if sys.platform == "darwin":
        os.environ["PATH"] += ":/opt/homebrew/bin:/usr/local/bin"  # Finder gives an app a minimal PATH


restore_environment()
if sys.argv[1:2] == ["-m"]:  # see lidloop.host.paths.get_module_command
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__")
else:
    runpy.run_module("lidloop", run_name="__main__")
