"""Finds the host paths that a sandbox exposes: the system, toolchains, caches and the contract's paths."""

import os
import pwd
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lidloop.sandbox import caches, secrets
from lidloop.sandbox.environment import CERTIFICATE_VARIABLES, TOOLCHAIN_VARIABLES
from lidloop.sandbox.policy import is_within

SYSTEM_DIRECTORIES = (
    ("/usr", "/bin", "/sbin", "/opt", "/System", "/Library", "/Applications", "/private/etc",
     "/private/var/db", "/private/var/select", "/nix")
    if sys.platform == "darwin" else
    ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/opt", "/sys", "/snap", "/nix/store",
     "/home/linuxbrew/.linuxbrew")
)  # fmt: skip
HOME_TOOLCHAINS = (
    ".pyenv", ".rustup", ".nvm", ".volta", ".rbenv", ".asdf", ".sdkman", ".ghcup", ".local/lib",
    ".local/pipx", ".gem/ruby", ".jenv", ".goenv", ".nodenv", ".jdks",
)  # fmt: skip
# Without bind mounts the private home has another path, so these variables point tools at the user's home.
TOOL_HOME_VARIABLES = {
    "PYENV_ROOT": ".pyenv",
    "RUSTUP_HOME": ".rustup",
    "CARGO_HOME": ".cargo",
    "GOMODCACHE": "go/pkg/mod",
}


@dataclass(frozen=True)
class HostPaths:
    """The host paths that a sandbox may read, by purpose, and those that it must hide."""

    readable: list[Path]
    stores: list[Path]
    caches: list[Path]
    hidden: list[Path]
    denied: list[Path]  # the part of `hidden` that `permissions.secrets` cannot expose


def get_system_directories() -> list[Path]:
    return [Path(directory) for directory in SYSTEM_DIRECTORIES if Path(directory).exists()]


def get_user_home(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("HOME") or Path.home()).resolve()


def get_home_directories(environment: Mapping[str, str]) -> set[Path]:
    """Return the home directory according to `environment`, the broker, and the password database."""
    directories = {get_user_home(environment), Path.home().resolve()}
    with suppress(KeyError):  # a container's user may have no entry
        directories.add(Path(pwd.getpwuid(os.getuid()).pw_dir).resolve())
    return directories


def get_credential_paths(environment: Mapping[str, str]) -> list[Path]:
    home_paths = [
        home / name for home in get_home_directories(environment) for name in secrets.HOME_CREDENTIALS
    ]
    return [*home_paths, *map(Path, secrets.SYSTEM_CREDENTIALS)]


def find_host_paths(
    environment: Mapping[str, str],
    repository_root: Path,
    venvs: list[Path],
    read_paths: list[Path],
    granted_paths: list[Path],
    denied_paths: list[Path],
) -> HostPaths:
    """Classify the host's paths. A credential inside `read_paths` stays hidden, unlike in `granted_paths`."""
    home = get_user_home(environment)
    cargo_home = Path(environment.get("CARGO_HOME", home / ".cargo"))

    # A toolchain directory that contains one of these would expose it.
    private_directories = [
        *get_home_directories(environment), repository_root, Path("/tmp"), Path("/run"), Path("/var/tmp"),
    ]  # fmt: skip

    def select_paths(paths: Iterable[Path]) -> list[Path]:
        return [
            path
            for path in paths
            if not is_within(path, repository_root)
            and not any(is_within(directory, path.resolve()) for directory in private_directories)
        ]

    store_paths, cache_paths = (
        select_paths(caches.resolve_directories(entries, environment, home))
        for entries in (caches.STORES, caches.CACHES)
    )
    toolchain_paths = select_paths(_filter_existing_paths(_find_toolchains(environment, home, venvs)))
    contract_paths = [
        path
        for path in _filter_existing_paths([*read_paths, *granted_paths])
        if not is_within(path, repository_root)
    ]
    requested_paths = [*toolchain_paths, *contract_paths]

    candidates = get_credential_paths(environment)
    candidates += [
        path / name
        for path in [*requested_paths, *store_paths, *cache_paths, cargo_home]
        for name in secrets.TOOLCHAIN_CREDENTIALS
    ]
    credentials = [path.resolve() for path in candidates if is_credential(path)]
    credentials = [
        path
        for path in credentials
        if not any(is_within(path, granted.resolve()) for granted in granted_paths)
    ]
    always_hidden = [*denied_paths, *secrets.get_lidloop_directories()]
    hidden = [*credentials, *always_hidden]

    visible = [path for path in requested_paths if not is_hidden(path, hidden)]
    visible_secrets = [
        path for path in contract_paths if path in granted_paths and not is_hidden(path, always_hidden)
    ]
    outermost = filter_outermost_paths([*get_system_directories(), *visible])
    return HostPaths(
        readable=list(dict.fromkeys([*outermost, *visible_secrets])),
        stores=[path for path in filter_outermost_paths(store_paths) if not is_hidden(path, hidden)],
        caches=[path for path in filter_outermost_paths(cache_paths) if not is_hidden(path, hidden)],
        hidden=hidden,
        denied=always_hidden,
    )


def is_hidden(path: Path, hidden_paths: list[Path]) -> bool:
    real_path = path.resolve()
    return any(is_within(real_path, hidden_path) for hidden_path in hidden_paths)


def is_credential(path: Path) -> bool:
    """Return whether a candidate credential file exists. A settings file must also contain a credential."""
    if path.name in ("pip.conf", "npmrc", ".condarc", "environment", "gitconfig"):
        return secrets.contains_credential(path)
    return os.access(path, os.F_OK)


def filter_outermost_paths(paths: list[Path]) -> list[Path]:
    """Return the sorted `paths` that are not inside another of `paths`."""
    outermost: list[Path] = []
    for path in sorted(paths):
        if not outermost or not is_within(path, outermost[-1]):
            outermost.append(path)
    return outermost


def _find_toolchains(environment: Mapping[str, str], home: Path, venvs: list[Path]) -> Iterator[Path]:
    yield from (home / name for name in HOME_TOOLCHAINS)
    yield from caches.resolve_directories(caches.TOOLCHAINS, environment, home)
    for name in (*TOOLCHAIN_VARIABLES, *CERTIFICATE_VARIABLES):
        yield Path(environment.get(name, ""))
    for entry in map(Path, environment.get("PATH", "").split(":")):
        yield _get_installation_root(entry, home)
        if entry in (home / "bin", home / ".local/bin"):
            yield from _find_linked_programs(entry, home)
        if (entry.parent / "pyvenv.cfg").exists():
            venvs = [*venvs, entry.parent]
    for venv in venvs:
        yield from _find_interpreter_paths(venv, home)


def _find_linked_programs(directory: Path, home: Path) -> Iterator[Path]:
    """Yield the installation of each program that a symlink in `directory` refers to."""
    with suppress(OSError), os.scandir(directory) as entries:
        for link in filter(os.DirEntry.is_symlink, entries):
            program = Path(os.path.realpath(link))
            if program.is_file() and os.access(program, os.X_OK):
                yield (
                    _get_installation_root(program.parent, home) if program.parent.name == "bin" else program
                )


def _find_interpreter_paths(venv: Path, home: Path) -> list[Path]:
    """Return `venv` and each installation on the symlink chain to its interpreter.

    The chain must end at a Python executable, so that a project's symlink cannot expose other files.
    """
    python = venv / "bin/python"
    real_path = Path(os.path.realpath(python))
    is_executable = os.access(real_path, os.X_OK) and real_path.is_file()
    if not (
        is_executable and real_path.name.startswith(("python", "pypy")) and (venv / "pyvenv.cfg").is_file()
    ):
        return []
    paths = [venv.resolve()]
    while python.is_symlink():
        python = python.parent.resolve() / python.readlink()
        paths.append(_get_installation_root(Path(os.path.normpath(python.parent)), home))
    return paths


def _get_installation_root(program_directory: Path, home: Path) -> Path:
    """Return the parent of `program_directory` if its programs need it and it holds no user files."""
    parent, name = program_directory.parent, program_directory.name
    if parent in (home, home / ".local", Path("/")) or (parent / ".git").exists():
        return program_directory
    needs_parent = name == "shims" or (name == "bin" and (parent / "lib").is_dir())
    return parent if needs_parent else program_directory


def _filter_existing_paths(paths: Iterable[Path]) -> list[Path]:
    """Return the absolute, readable `paths`, followed by their symlink targets."""
    existing = [path for path in dict.fromkeys(paths) if path.is_absolute() and os.access(path, os.R_OK)]
    return list(dict.fromkeys([*existing, *(path.resolve() for path in existing)]))
