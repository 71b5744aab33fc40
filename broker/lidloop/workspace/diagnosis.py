"""Determines from a failed command's output whether the sandbox caused the failure.

A check often fails at a goal's start for the goal's own reason, so each finding needs two facts: an error
that names something, and that the user's shell has it while the sandbox does not.
"""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath

from lidloop.protocol.preflight import SuggestedGrant
from lidloop.sandbox import toolchains
from lidloop.sandbox.policy import is_within
from lidloop.workspace.layout import Layout
from lidloop.workspace.withheld_files import WithheldFiles

MAX_EXAMINED_LINES = 200
MAX_LINE_LENGTH = 1000
MAX_GRANTS = 10
PROJECT_MARKERS = (".git", "pyproject.toml", "package.json", "Cargo.toml", "go.mod", "pyvenv.cfg")
# These match the proxy's messages, `workspace.*_denied`.
HOST_DENIAL_PATTERN = re.compile(r"(\S+:\d+)(?:, which needs its own grant)? \(request r\d+\)")
PORT_DENIAL_PATTERN = re.compile(r"service on port (\d+), which the sandbox cannot reach")
MISSING_PATH_PATTERN = re.compile(
    r"no such file|not found|ENOENT|not exist|n't exist|NotFound|NoSuchFile|bad interpreter|no rule to make"
    r"|(cannot|can't|could not|couldn't|unable to|failed to) "
    r"(find|open|read|load|access|stat|locate|resolve)",
    re.I,
)
# Python prints this for every hidden editable install, whether or not the check imports it.
SITE_WARNING_PATTERN = re.compile(r"^.*does not exist; skipping sys\.path append.*$", re.M)
MISSING_VARIABLE_PATTERN = re.compile(
    r"KeyError|unbound variable|not (set|defined|present)|unset|missing|required|must be set", re.I
)
MISSING_PROGRAM_PATTERN = re.compile(r"([\w.+-]+): (?:command )?not found")
PATH_PATTERN = re.compile(r"(?<![\w.:/~-])(?:file://)?((?:~|\.\.)?/[^\s'\"`:,;()<>\[\]{}|&\0]+)")
VARIABLE_PATTERN = re.compile(r"\b[A-Z][A-Z0-9_]{2,}\b")
# A sandbox has no desktop session, and the model's key is never offered.
UNGRANTABLE_VARIABLE_PATTERN = re.compile(
    r"(ANTHROPIC|LIDLOOP|DBUS|XDG|SSH)_.*|(OLD)?PWD|SHLVL|TMPDIR|.*DISPLAY|.*_PROXY"
)
VIRTUAL_DIRECTORIES = tuple(map(Path, ("/dev", "/proc", "/run")))


class FailureDiagnosis:
    """Compares the user's shell, with `shell_environment`, to a clean checkout that has `layout`."""

    def __init__(self, layout: Layout, shell_environment: Mapping[str, str]) -> None:
        self._layout = layout
        self._shell_environment = shell_environment
        self._project_directory = layout.repository_root / layout.snapshot.origin.prefix
        self._home = toolchains.get_user_home(layout.environment)

    def find_missing_grants(self, command: str, output: str) -> list[SuggestedGrant]:
        path_errors = _select_lines(SITE_WARNING_PATTERN.sub("", output), MISSING_PATH_PATTERN)
        variable_names = {
            *VARIABLE_PATTERN.findall(_select_lines(output, MISSING_VARIABLE_PATTERN)),
            *re.findall(r"\$\{?(\w+)", command),
        }
        grants = [
            *_find_refused_hosts(output),
            *self._find_withheld_files(path_errors, variable_names),
            *self._find_withheld_variables(variable_names),
            *self._find_build_products(path_errors),
        ]
        if self._layout.contract.permissions.sandbox:
            grants += self._find_hidden_paths(path_errors, output)
        return list({(grant.key, grant.value): grant for grant in grants}.values())[:MAX_GRANTS]

    def _find_withheld_files(self, path_errors: str, variable_names: set[str]) -> Iterator[SuggestedGrant]:
        withheld_files = self._layout.withheld_files
        for name in find_missing_files(withheld_files, path_errors):
            yield SuggestedGrant("secrets", name, f"{name} is withheld, because it may contain a secret.")
        # A dotenv library ignores a missing file, so the error names only a variable.
        for name, file in withheld_files.get_requestable_files().items():
            if variable_names and "env" in file.name and os.access(file, os.R_OK) and file.is_file():
                content = file.read_text(errors="replace")
                defined_names = re.findall(r"^[\ufeff \t]*(?:export )?(\w+) *=", content, re.M)
                if used_names := sorted(variable_names.intersection(defined_names)):
                    yield SuggestedGrant("secrets", name, f"{name} sets {used_names[0]}, and is withheld.")

    def _find_withheld_variables(self, names: set[str]) -> Iterator[SuggestedGrant]:
        for name in sorted(names.intersection(self._shell_environment).difference(self._layout.environment)):
            if not UNGRANTABLE_VARIABLE_PATTERN.fullmatch(name):
                yield SuggestedGrant("secrets", name, f"The variable {name} of your shell is withheld.")

    def _find_build_products(self, path_errors: str) -> Iterator[SuggestedGrant]:
        if not path_errors:
            return
        origin = self._layout.snapshot.origin
        finder = self._layout.create_product_finder()
        for path in finder.find_products(self._layout.goal_directory / "carried"):
            # An import may omit the suffix or the file name, or be relative to another directory.
            stem = PurePath(path).with_suffix("").as_posix().removesuffix("/index")
            tail = "/".join(stem.split("/")[-2:])
            # The name of a directory, such as "build", is a common word in errors.
            is_file = not (self._layout.goal_directory / "carried" / path).is_dir()
            if (
                is_file
                and tail in path_errors
                and (
                    mentions_path(path_errors, origin.format_paths([path])[0])
                    or re.search(rf"/{re.escape(tail)}(\.\w+)?(?![\w/.-])", path_errors)
                )
            ):
                [name] = origin.format_paths([finder.find_output_directory(path) or path])
                yield SuggestedGrant(
                    "read",
                    name,
                    f"{name} is an ignored build product, which checks do not get because it may be stale. "
                    "If the goal can change its sources, add the build command to the check instead.",
                )

    def _find_hidden_paths(self, path_errors: str, output: str) -> Iterator[SuggestedGrant]:
        names = PATH_PATTERN.findall(path_errors)
        search_path = self._shell_environment.get("PATH")
        for program in set(MISSING_PROGRAM_PATTERN.findall(path_errors)):
            names.append(shutil.which(program, path=search_path) or "")
        names += self._find_linked_packages(output)
        host_paths = self._layout.host_paths
        visible_paths = [*host_paths.readable, *host_paths.stores, *host_paths.caches]
        visible_paths += [self._layout.repository_root, *VIRTUAL_DIRECTORIES]
        credentials = toolchains.get_credential_paths(self._layout.environment)
        for name in dict.fromkeys(filter(None, names)):
            absolute_name = re.sub("^~", lambda _: str(self._home), name.rstrip("."))
            path = Path(os.path.realpath(self._project_directory / absolute_name))
            if not os.access(path, os.R_OK) or is_within(self._layout.repository_root, path):
                continue
            if is_within(self._home, path) or path.is_socket() or path == Path("/tmp").resolve():
                continue
            if toolchains.is_hidden(path, credentials):
                if not toolchains.is_hidden(path, [*host_paths.denied, *self._layout.granted_paths]):
                    yield SuggestedGrant(
                        "secrets", str(path), f"{path} is hidden, because it has credentials."
                    )
            elif not toolchains.is_hidden(path, [*visible_paths, *host_paths.hidden]):
                directory = self._find_enclosing_project(path)
                yield SuggestedGrant("read", str(directory), f"{path} is not visible in the sandbox.")

    def _find_linked_packages(self, output: str) -> Iterator[str]:
        """Yield the targets of the editable installs and package links that a failed import names."""
        modules = set(re.findall(r"No module named '(\w+)", output))
        packages = set(re.findall(r"Cannot find (?:module|package) '((?:@[\w.-]+/)?\w[\w.-]*)", output))
        for directory in self._layout.snapshot.dependency_directories:
            directory_path = self._layout.repository_root / directory
            yield from (
                str(directory_path / name) for name in packages if (directory_path / name).is_symlink()
            )
            for file in directory_path.glob("lib/*/site-packages/*.pth") if modules else ():
                for line in file.read_text(errors="replace").splitlines():
                    names = (f"{line}/{module}{suffix}" for module in modules for suffix in ("", ".py"))
                    yield from filter(os.path.exists, names) if line.startswith("/") else ()

    def _find_enclosing_project(self, path: Path) -> Path:
        """Return the project that contains `path`, whose other files are likely needed too, or `path`."""
        for directory in (path, *path.parents):
            if is_within(self._home, directory) or is_within(self._layout.repository_root, directory):
                break
            if any(os.path.lexists(directory / name) for name in PROJECT_MARKERS):
                return directory
        return path


def find_missing_files(withheld_files: WithheldFiles, output: str) -> dict[str, Path]:
    """Return the requestable files that an error in `output` names, by their path or by their name alone."""
    if not (files := withheld_files.get_requestable_files()):
        return {}
    errors = _select_lines(output, MISSING_PATH_PATTERN)
    exact = {
        name: file
        for name, file in files.items()
        if mentions_path(errors, name) or mentions_path(errors, str(file))
    }
    return exact or {name: file for name, file in files.items() if mentions_path(errors, file.name)}


def mentions_path(text: str, path: str) -> bool:
    """Return whether `text` contains all of `path`, and not as a part of a longer path or name."""
    return path in text and bool(re.search(rf"(?<![\w./-])(\./)?{re.escape(path)}(?![\w/-]|\.\w)", text))


def _select_lines(output: str, pattern: re.Pattern[str]) -> str:
    lines = dict.fromkeys(line[:MAX_LINE_LENGTH] for line in output.splitlines())
    return "\n".join(list(filter(pattern.search, lines))[-MAX_EXAMINED_LINES:])


def _find_refused_hosts(output: str) -> Iterator[SuggestedGrant]:
    denials = _select_lines(output, re.compile("The network proxy refused|the sandbox cannot reach"))
    endpoints = HOST_DENIAL_PATTERN.findall(denials)
    endpoints += [f"localhost:{port}" for port in PORT_DENIAL_PATTERN.findall(denials)]
    for endpoint in endpoints:
        yield SuggestedGrant("network", endpoint, f"The sandbox refused a connection to {endpoint}.")
