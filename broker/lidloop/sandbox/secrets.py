"""Identifies the secret files that are withheld from every workspace and every commit."""

import fnmatch
import os
import re
from contextlib import suppress
from pathlib import Path

from lidloop.contract.patterns import match_path
from lidloop.contract.rules import get_denied_read_patterns
from lidloop.contract.types import Contract
from lidloop.host import paths

SECRET_NAMES = (
    ".env", ".env[._~-]*", "*.env", ".envrc", ".dev.vars", ".netrc", ".pgpass", ".pypirc", ".git-credentials",
    ".vault-token", "id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "master.key", "*.tfstate",
    "*.tfstate.backup",
)  # fmt: skip
TEMPLATE_NAMES = ("*example*", "*sample*", "*template*", "*.dist", "*.defaults", "*.ts", "*.js", "*.py")
SECRET_DIRECTORIES = frozenset({".ssh", ".aws", ".gnupg", ".kube", ".azure"})
# Builds need these settings files, so they are withheld only if they contain a credential.
SETTINGS_NAMES = frozenset({".npmrc", ".yarnrc.yml", "pip.conf", "uv.toml", "auth.json"})
CREDENTIAL_PATTERN = re.compile(
    rb"(token|passw(or)?d|secret|_auth|authident|oauth|api.?key)\"?\s*[=:]\s*+[\"']?+(?!\$)\S|://[^/\s]+@",
    re.I,
)
# Files with these names are searched for a private key. In JSON, the key's newlines are escaped.
KEY_FILE_NAME_PATTERN = re.compile(r"[^.]*|.*\.(pem|key|p8|json)")
PRIVATE_KEY_PATTERN = re.compile(rb"PRIVATE KEY-----(\s|\\n)+[\w+/]{40}")
# A committed file with a secret's name is a test fixture in these directories, or with one of these names.
FIXTURE_DIRECTORIES = frozenset({
    "test", "tests", "__tests__", "testing", "testdata", "test-data", "test_data", "fixture", "fixtures",
    "__fixtures__", "test-fixtures", "spec", "specs", "e2e",
})  # fmt: skip
FIXTURE_NAMES = frozenset({".env.test", ".env.tests", ".env.testing", ".env.ci", "test.env", ".test.env"})
# The formats of tokens that well-known services issue. A file that has one is no fixture.
LIVE_TOKEN_PATTERN = re.compile(
    rb"\b(AKIA[A-Z0-9]{16}(?<!EXAMPLE)|(sk-|[sr]k_live_|gh[opsu]_|github_pat_|glpat-|xox[abp]-|npm_|pypi-|hf_|AIza)"
    rb"(?=[\w-]*\d)[\w-]{20})"
)

# Relative to the home directory. Hidden even if `permissions.read` names a parent directory.
HOME_CREDENTIALS = (
    *SECRET_DIRECTORIES, ".env", ".netrc", ".pgpass", ".pypirc", ".npmrc", ".git-credentials", ".vault-token",
    ".docker", ".claude", ".claude.json", ".codex", ".password-store", ".config/gh", ".config/gcloud",
    ".config/anthropic", ".config/git/credentials", ".local/share/keyrings", ".local/share/kwalletd",
    ".local/share/python_keyring", ".local/share/uv/credentials", ".gem/credentials", ".m2/settings.xml",
    ".gradle/gradle.properties", ".cargo/credentials", ".cargo/credentials.toml", "Library/Keychains",
    ".config/lidloop", ".local/share/lidloop", ".local/state/lidloop",
    ".m2/settings-security.xml", ".config/pypoetry/auth.toml", ".config/pnpm/auth.ini",
)  # fmt: skip
# Relative to a toolchain, a dependency directory or a directory in `permissions.read`.
TOOLCHAIN_CREDENTIALS = (
    "credentials", "credentials.toml", ".condarc", ".env", ".netrc", "etc/npmrc", "pip.conf",
    "auth.toml",
)  # fmt: skip
# Root keeps its user id in the sandbox, so file modes alone do not protect these.
SYSTEM_CREDENTIALS = (
    "/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/gshadow-", "/etc/ssh", "/etc/ssl/private",
    "/etc/environment", "/etc/pip.conf", "/etc/npmrc", "/etc/gitconfig",
)  # fmt: skip

_match_secret_name = re.compile("|".join(map(fnmatch.translate, SECRET_NAMES))).match
_match_template_name = re.compile("|".join(map(fnmatch.translate, TEMPLATE_NAMES))).match


def is_secret_name(name: str) -> bool:
    return bool(_match_secret_name(name)) and not _match_template_name(name)


def contains_credential(file: Path) -> bool:
    return bool(CREDENTIAL_PATTERN.search(read_file_head(file)))


def read_file_head(file: Path, max_bytes: int = 1 << 20) -> bytes:
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as stream:
                return stream.read(max_bytes)
    return b""


def get_lidloop_directories() -> list[Path]:
    """Return the directories that contain Lidloop's store, settings and sockets."""
    directories = [
        paths.get_home_override(),
        paths.get_data_directory(),
        paths.get_config_directory(),
        paths.get_runtime_directory(),
    ]
    return [directory.resolve() for directory in directories if directory]


class SecretFilter:
    """Classifies paths relative to `repository_root`. `prefix` is the project directory, relative to it."""

    def __init__(self, contract: Contract, repository_root: Path, prefix: str) -> None:
        self._repository_root = repository_root
        self._prefix = prefix
        self._denied_project_patterns, self._denied_absolute_patterns = get_denied_read_patterns(contract)
        self._granted_patterns = contract.permissions.secrets
        self._granted_paths = {
            os.path.normpath(repository_root / prefix / name) for name in self._granted_patterns
        }

    def is_withheld(self, path: str) -> bool:
        """Return whether `path` is excluded from every commit, whether the user or a session created it."""
        if self.is_withheld_by_path(path):
            return True
        return path.rpartition("/")[2] in SETTINGS_NAMES and contains_credential(self._repository_root / path)

    def is_withheld_by_path(self, path: str) -> bool:
        *directories, name = path.split("/")
        return (
            is_secret_name(name)
            or not SECRET_DIRECTORIES.isdisjoint(directories)
            or self.is_read_denied(path)
        )

    def is_fixture(self, path: str, content: bytes = b"") -> bool:
        """Return whether `path`, which would be withheld, is a test fixture if committed with `content`."""
        *directories, name = path.removeprefix(self._prefix).split("/")
        is_test_path = name in FIXTURE_NAMES or not FIXTURE_DIRECTORIES.isdisjoint(directories)
        return is_test_path and not self.is_read_denied(path) and not LIVE_TOKEN_PATTERN.search(content)

    def is_withheld_if_untracked(self, path: str) -> bool:
        """Return whether `path` is a granted secret or a private key. If tracked, it is a test fixture."""
        if self._granted_patterns and self.is_granted(path):
            return True
        may_be_key = KEY_FILE_NAME_PATTERN.fullmatch(path.rpartition("/")[2])
        return bool(
            may_be_key and PRIVATE_KEY_PATTERN.search(read_file_head(self._repository_root / path, 4096))
        )

    def is_granted(self, path: str) -> bool:
        """Return whether `permissions.secrets` names `path`. It is readable, but never committed."""
        if self.is_read_denied(path):
            return False
        is_listed = str(self._repository_root / path) in self._granted_paths
        return is_listed or self._matches_in_project(self._granted_patterns, path)

    def is_read_denied(self, path: str) -> bool:
        if self._matches_in_project(self._denied_project_patterns, path):
            return True
        patterns = self._denied_absolute_patterns
        return bool(patterns) and match_path(patterns, f"{self._repository_root}/{path}")

    def _matches_in_project(self, patterns: list[str], path: str) -> bool:
        return (
            bool(patterns)
            and path.startswith(self._prefix)
            and match_path(patterns, path.removeprefix(self._prefix))
        )
