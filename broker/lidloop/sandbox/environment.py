"""The environment variables that a goal stores and that its commands receive."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from lidloop.contract.types import Contract
from lidloop.sandbox.secrets import CREDENTIAL_PATTERN, LIVE_TOKEN_PATTERN

TOOLCHAIN_VARIABLES = (
    "PYENV_ROOT", "CONDA_PREFIX", "VIRTUAL_ENV", "NVM_DIR", "VOLTA_HOME", "PNPM_HOME", "RUSTUP_HOME",
    "GOROOT", "JAVA_HOME", "ANDROID_HOME", "DOTNET_ROOT", "ASDF_DIR", "ASDF_DATA_DIR", "MISE_DATA_DIR",
    "RBENV_ROOT", "GEM_HOME", "SDKMAN_DIR", "UV_PYTHON_INSTALL_DIR", "MAVEN_HOME", "M2_HOME", "GRADLE_HOME",
)  # fmt: skip
CERTIFICATE_VARIABLES = (
    "SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS",
    "PIP_CERT", "GIT_SSL_CAINFO",
)  # fmt: skip
# Settings of the shell, the locale and toolchains. Any other variable may hold a secret.
STORABLE_VARIABLES = frozenset({
    *TOOLCHAIN_VARIABLES, *CERTIFICATE_VARIABLES, "PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG",
    "LANGUAGE", "TZ", "TERM", "COLORTERM", "TERM_PROGRAM", "NO_COLOR", "FORCE_COLOR", "CLICOLOR",
    "CLICOLOR_FORCE", "PY_COLORS", "COLUMNS", "LINES", "CI", "PAGER", "LESS", "SOURCE_DATE_EPOCH",
    "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME", "GEM_PATH", "CC", "CXX", "AR",
    "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH",
    "LIBRARY_PATH", "LD_LIBRARY_PATH", "PKG_CONFIG_PATH", "MAKEFLAGS", "SDKROOT", "DEVELOPER_DIR",
    "MACOSX_DEPLOYMENT_TARGET", "CLASSPATH", "WORKON_HOME", "TOXENV", "RAILS_ENV", "RACK_ENV", "APP_ENV",
    "MIX_ENV", "RUBYOPT", "DJANGO_SETTINGS_MODULE", "MPLBACKEND", "QT_QPA_PLATFORM", "OMP_NUM_THREADS",
    "NUGET_PACKAGES", "DENO_DIR", "BUN_INSTALL", "FNM_DIR", "PLAYWRIGHT_BROWSERS_PATH", "CONDA_DEFAULT_ENV",
    "NODE_ENV", "NODE_PATH", "NODE_OPTIONS", "NODE_NO_WARNINGS",
})  # fmt: skip
STORABLE_NAME_PATTERN = re.compile(
    r"(LC|PYTEST|PYENV|PIP|PIPX|UV|POETRY|PRE_COMMIT|PREK|SETUPTOOLS|YARN|COREPACK|CARGO|CGO|CMAKE|CTEST|CCACHE)_\w+"
    r"|PYTHON[A-Z_]+|RUST(UP_\w+|_\w+|C|C_WRAPPER|FLAGS|DOCFLAGS)|(JAVA|JDK_JAVA|MAVEN|GRADLE)_(\w+_)?(OPTS|OPTIONS|HOME)"
    r"|GO(PATH|BIN|CACHE|MODCACHE|FLAGS|(NO)?PROXY|PRIVATE|(NO)?SUMDB|TOOLCHAIN|OS|ARCH|WORK|DEBUG|EXPERIMENT|111MODULE)"
    r"|(?i:npm_config_(registry|cache|prefix|store_dir))"
)
# The last ones describe the process that started Lidloop, or a terminal, and not the user's settings.
EXCLUDED_NAME_PATTERN = re.compile(
    r"TOKEN|SECRET|KEY|PASS|AUTH|CREDENTIAL|LOGIN|HTTP_BASIC|HTTPS?_PROXY|_USERNAME"
    r"|^(PYTEST_(CURRENT|VERSION|XDIST)|PYTHON(HOME|STARTUP)$|UV_(RUN_|INTERNAL)|PYENV_DIR|LC_TERMINAL)"
)
# The user's directories are not writable without bind mounts, so tools must use the private home instead.
WRITABLE_DIRECTORY_PATTERN = re.compile(
    r"XDG_\w+|\w*CACHE_(DIR|FOLDER)|CCACHE_DIR|GOCACHE|(?i:npm_config_cache)"
)

# These disable only update checks, which cannot succeed, and a warning about links across mounts.
DEFAULT_VARIABLES = {
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "npm_config_update_notifier": "false",
    "UV_LINK_MODE": "copy",
}


def is_storable_name(name: str) -> bool:
    """Return whether `name` is a setting of the shell, the locale or a toolchain."""
    if name in STORABLE_VARIABLES:
        return True
    return bool(STORABLE_NAME_PATTERN.fullmatch(name)) and not EXCLUDED_NAME_PATTERN.search(name)


def filter_storable_variables(contract: Contract, launcher_environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that are safe to store with a goal: no secret, and no URL with credentials."""
    return {
        name: value
        for name, value in launcher_environment.items()
        if is_storable_name(name)
        and name not in contract.permissions.secrets
        and not any(pattern.search(os.fsencode(value)) for pattern in _get_secret_patterns(name))
    }


def _get_secret_patterns(name: str) -> list[re.Pattern[bytes]]:
    """Return the patterns of a credential in the value. A directory in a search path may have any name."""
    return [] if name.endswith(("PATH", "HOME")) else [CREDENTIAL_PATTERN, LIVE_TOKEN_PATTERN]


def filter_permitted_variables(contract: Contract, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the storable variables and those that `permissions.secrets` names."""
    secrets = {name: environment[name] for name in contract.permissions.secrets if name in environment}
    return filter_storable_variables(contract, environment) | secrets


def build_command_environment(
    environment: Mapping[str, str], repository_root: Path, sandbox_repository_root: Path, prefix: str
) -> dict[str, str]:
    """Rewrite paths under `repository_root` to the workspace, and put the project's programs first on PATH.

    `prefix` is the project directory, relative to the repository root.
    """
    root_pattern = re.compile(rf"(?<![^:]){re.escape(str(repository_root))}(?![^/:])")
    rewritten = {
        name: root_pattern.sub(lambda _: str(sandbox_repository_root), value)
        for name, value in environment.items()
    }
    project_entries = [
        str(directory / program_directory)
        for directory in (sandbox_repository_root / prefix, sandbox_repository_root)
        for program_directory in (".venv/bin", "node_modules/.bin")
    ]
    if active_environment := rewritten.get("VIRTUAL_ENV"):
        project_entries.insert(0, f"{active_environment}/bin")
    path_entries = [*project_entries, *rewritten.get("PATH", os.defpath).split(":"), "/usr/bin", "/bin"]
    path = ":".join(dict.fromkeys(path_entries))
    # On macOS, only a terminal sets the locale, so an app that the Finder started has none.
    locale = {"LANG": "en_US.UTF-8"} if sys.platform == "darwin" and "TERM" not in environment else {}
    return {**locale, **DEFAULT_VARIABLES, **rewritten, "PATH": path}


def build_proxy_variables(port: int) -> dict[str, str]:
    url = f"http://127.0.0.1:{port}"
    variables = {"HTTP_PROXY": url, "HTTPS_PROXY": url, "NO_PROXY": "localhost,127.0.0.1,::1,0.0.0.0"}
    return (
        variables | {name.lower(): value for name, value in variables.items()} | {"NODE_USE_ENV_PROXY": "1"}
    )
