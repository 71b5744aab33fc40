"""The package stores and caches of the user's tools, which a sandbox exposes copy-on-write."""

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

# Each entry lists the locations of one directory in order of precedence. A location applies if its variable
# is set. $CACHE and $DATA are the platform's base directories.
# An offline build requires these, so they are read-only where there are no overlays.
STORES = (
    "$CARGO_HOME/registry ~/.cargo/registry",
    "$CARGO_HOME/git ~/.cargo/git",
    "$GOMODCACHE $GOPATH/pkg/mod ~/go/pkg/mod",
    "~/.m2/repository",
    "$MAVEN_USER_HOME/wrapper ~/.m2/wrapper",
    "$GRADLE_USER_HOME/caches ~/.gradle/caches",
    "$GRADLE_USER_HOME/wrapper ~/.gradle/wrapper",
    "$GRADLE_USER_HOME/jdks ~/.gradle/jdks",
    "~/.ivy2/cache",
    "$NUGET_PACKAGES ~/.nuget/packages",
    "$COREPACK_HOME $XDG_CACHE_HOME/node/corepack ~/.cache/node/corepack",
    "$YARN_GLOBAL_FOLDER $XDG_DATA_HOME/yarn/berry ~/.yarn/berry",
    "$PRE_COMMIT_HOME $XDG_CACHE_HOME/pre-commit ~/.cache/pre-commit",
    "$PREK_HOME $XDG_CACHE_HOME/prek ~/.cache/prek",
    "$POETRY_VIRTUALENVS_PATH $POETRY_CACHE_DIR/virtualenvs $CACHE/pypoetry/virtualenvs",
    "$WORKON_HOME $XDG_DATA_HOME/virtualenvs ~/.local/share/virtualenvs",
    "$DATA/hatch/env",
    "$DENO_DIR $CACHE/deno",
)
# These only save downloads or time.
CACHES = (
    "$UV_CACHE_DIR $XDG_CACHE_HOME/uv ~/.cache/uv",
    "$PIP_CACHE_DIR $CACHE/pip",
    "$POETRY_CACHE_DIR/cache $CACHE/pypoetry/cache",
    "$POETRY_CACHE_DIR/artifacts $CACHE/pypoetry/artifacts",
    "$npm_config_cache/_cacache $NPM_CONFIG_CACHE/_cacache ~/.npm/_cacache",
    "$npm_config_cache/_npx $NPM_CONFIG_CACHE/_npx ~/.npm/_npx",
    "$PNPM_HOME/store $DATA/pnpm/store",
    "$PNPM_HOME/.tools $DATA/pnpm/.tools",
    "$CACHE/pnpm",
    "$YARN_CACHE_FOLDER $CACHE/yarn",
    "$BUN_INSTALL/install/cache ~/.bun/install/cache",
    "$CACHE/node-gyp",
    "$GOCACHE $CACHE/go-build",
    "$CACHE/golangci-lint",
    "$CCACHE_DIR $CACHE/ccache",
    "~/.ccache",
    "$CACHE/coursier",
)
# These contain programs, and are read-only.
TOOLCHAINS = (
    "$UV_PYTHON_INSTALL_DIR $XDG_DATA_HOME/uv/python ~/.local/share/uv/python",
    "$UV_TOOL_DIR $XDG_DATA_HOME/uv/tools ~/.local/share/uv/tools",
    "$PIPX_HOME/venvs $DATA/pipx/venvs",
    "$PIPX_HOME/shared $DATA/pipx/shared",
    "$POETRY_HOME/venv $DATA/pypoetry/venv",
    "$DATA/pypoetry/python",
    "$DATA/pnpm",
    "$DATA/mise",
    "$FNM_DIR $DATA/fnm",
    "$DATA/gem",
    "$PLAYWRIGHT_BROWSERS_PATH $CACHE/ms-playwright",
    "$CACHE/Cypress",
    "~/.cache/puppeteer",
)


def resolve_directories(entries: Iterable[str], environment: Mapping[str, str], home: Path) -> list[Path]:
    """Return the existing directories that `entries` describe for a user with `environment`."""
    if sys.platform == "darwin":
        cache, data = home / "Library/Caches", home / "Library/Application Support"
    else:
        cache = Path(environment.get("XDG_CACHE_HOME") or home / ".cache")
        data = Path(environment.get("XDG_DATA_HOME") or home / ".local/share")
    bases = {f"${name}": value.partition(":")[0] for name, value in environment.items()}
    bases |= {"~": str(home), "$CACHE": str(cache), "$DATA": str(data)}
    directories = []
    for entry in entries:
        locations = (location.partition("/") for location in entry.split())
        paths = (
            Path(bases[base], remainder)
            for base, _, remainder in locations
            if bases.get(base, "").startswith("/")
        )
        if (path := next(paths, None)) and path.is_dir():
            directories.append(path)
    return list(dict.fromkeys(directories))
