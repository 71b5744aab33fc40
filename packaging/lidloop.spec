# The PyInstaller spec for dist/lidloop/ and, on macOS, dist/Lidloop.app. packaging/bundle runs it.
import sys

from PyInstaller.utils.hooks import collect_data_files, collect_submodules, copy_metadata

from lidloop._version import __version__

# desktop_notifier and the CLI import modules by name, which PyInstaller cannot detect.
platform_packages = ["desktop_notifier"] if sys.platform == "darwin" else []

analysis = Analysis(
    ["entry.py"],
    hiddenimports=[
        module
        for package in ("lidloop", "lidloop_desktop", *platform_packages)
        for module in collect_submodules(package)
    ],
    datas=[
        *collect_data_files("lidloop_resources", include_py_files=True),  # the demo project is Python
        *(entry for package in platform_packages for entry in collect_data_files(package)),
        *copy_metadata("lidloop", recursive=True),
    ],
    excludes=["tkinter", "PIL", "pytest", "mypy", "setuptools", *([] if platform_packages else ["desktop_notifier"])],
)
program = EXE(
    PYZ(analysis.pure),
    analysis.scripts,
    exclude_binaries=True,
    name="lidloop",
    console=sys.platform != "darwin",
)
# Qt's GTK theme would load the build machine's GTK beside the user's GTK modules.
binaries = [entry for entry in analysis.binaries if "gtk" not in entry[0]]
datas = [entry for entry in analysis.datas if "gtk" not in entry[0]]
collection = COLLECT(program, binaries, datas, name="lidloop")

if sys.platform == "darwin":
    BUNDLE(
        collection,
        name="Lidloop.app",
        icon="../build/lidloop.icns",
        bundle_identifier="lidloop.app",
        version=__version__,
        info_plist={"LSUIElement": True},  # in the menu bar only, with no Dock icon
    )
