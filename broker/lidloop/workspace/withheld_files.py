"""The secret files that workspaces lack, and those that the user has granted since the snapshot."""

import posixpath
from pathlib import Path

from lidloop.contract.types import Contract
from lidloop.sandbox.secrets import SecretFilter
from lidloop.workspace.git.origin import format_exact_rule
from lidloop.workspace.git.snapshot import Snapshot
from lidloop.workspace.state_files import load_state, save_state


class WithheldFiles:
    """Stores the grants of withheld files. A file is identified by its absolute path on the host."""

    def __init__(self, goal_directory: Path, contract: Contract, snapshot: Snapshot) -> None:
        origin = snapshot.origin
        self._root = Path(origin.repository_root)
        self._grant_file = goal_directory / "granted"
        self._exclude_file = goal_directory / "repository/info/exclude"
        self._secrets = SecretFilter(contract, self._root, origin.prefix)
        names = [*snapshot.withheld_paths, *snapshot.withheld_ignored_paths]
        paths = {name: posixpath.normpath(origin.prefix + name) for name in names}
        # Paths relative to the repository root, by path relative to the project directory.
        self._paths = {name: path for name, path in paths.items() if not self._secrets.is_read_denied(path)}
        self._contract_paths = list(filter(self._secrets.is_granted, self._paths.values()))

    def list_granted_paths(self) -> list[str]:
        """Return the files, relative to the repository root, that a grant or an amended contract names."""
        if not self._paths:
            return []
        return [*self._contract_paths, *(load_state(self._grant_file, list[str]) or [])]

    def get_requestable_files(self) -> dict[str, Path]:
        """Return the files that are neither granted nor denied, by path relative to the project directory."""
        granted_paths = self.list_granted_paths()
        return {name: self._root / path for name, path in self._paths.items() if path not in granted_paths}

    def grant_file(self, file: Path) -> None:
        """Grant `file` to every workspace. This has no effect unless it is requestable."""
        if file in self.get_requestable_files().values():
            path = str(file.relative_to(self._root))
            with self._exclude_file.open("ab") as stream:
                stream.write(format_exact_rule(path))
            save_state(self._grant_file, [*(load_state(self._grant_file, list[str]) or []), path])
