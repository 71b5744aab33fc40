"""npm, pnpm and Yarn."""

import json
import re
import shlex
from typing import Any, Literal, override

import yaml

from lidloop.workspace.dependencies.ecosystems.base import (
    Ecosystem,
    Files,
    MirrorSettings,
    get_list,
    get_table,
    list_operands,
    select_keys,
    select_members,
)

type Manager = Literal["npm", "pnpm", "yarn", "berry"]

DEPENDENCY_KEYS = ("dependencies", "devDependencies", "optionalDependencies", "peerDependencies")
SELECTION_KEYS = ("overrides", "resolutions", "catalog", "catalogs", "peerDependenciesMeta")
PNPM_WORKSPACE_FILE = "pnpm-workspace.yaml"
NAME = r"(?:@[\w.-]+/)?\w[\w.-]*"
RANGE = r"(?!\.)[\w.^~<>=|*+ -]*"
REGISTRY_SPECIFIER = re.compile(
    rf"(?!.*\.(?:tgz|tar|gz)$)(?:npm:(?:{NAME}@)?|workspace:|catalog:|\$)?{RANGE}", re.ASCII
)
PINNED_MANAGER = re.compile(r"(npm|pnpm|yarn)@(\d+)[\d.]*(\+sha\d+\.\w+)?")
NPM_OPTIONS = "--no-audit --no-fund"
# The command that installs the manifests, the command that adds packages, and the options of both.
DOWNLOAD_COMMANDS: dict[Manager, tuple[str, str, str]] = {
    "npm": ("npm install", "npm install", f"--ignore-scripts --git=false {NPM_OPTIONS}"),
    "pnpm": ("pnpm install --no-frozen-lockfile", "pnpm add --ignore-workspace-root-check",
             "--ignore-scripts --ignore-pnpmfile"),
    "yarn": ("yarn install", "yarn add -W", "--ignore-scripts --ignore-engines --non-interactive"),
    "berry": ("yarn install --no-immutable", "yarn add", "--mode=skip-build"),
}  # fmt: skip
INSTALL_COMMANDS: dict[Manager, str] = {
    "npm": f"npm install {NPM_OPTIONS}",
    "pnpm": "pnpm install --no-frozen-lockfile --config.confirm-modules-purge=false",
    "yarn": "yarn install --non-interactive",
    "berry": "yarn install --no-immutable",
}


class NodeEcosystem(Ecosystem):
    """Packages of an npm registry, installed by the package manager that the project's files select."""

    name = "node"
    manifest_names = ("package.json", PNPM_WORKSPACE_FILE)
    lock_names = ("package-lock.json", "npm-shrinkwrap.json", "pnpm-lock.yaml", "yarn.lock")
    settings_patterns = (
        ".npmrc", ".yarnrc", ".yarnrc.yml", ".yarn/releases/*", ".yarn/plugins/**/*", ".nvmrc",
        ".node-version",
    )  # fmt: skip
    installs_ahead = True
    package_pattern = re.compile(rf"(?!.*\.(?:tgz|tar|gz)$){NAME}(?:@{RANGE})?", re.ASCII)

    @override
    def select_files(self, files: Files) -> Files:
        manifest = _parse_file("package.json", files)
        patterns = [
            *get_list(manifest, "workspaces"),
            *get_list(get_table(manifest, "workspaces"), "packages"),
            *get_list(_parse_file(PNPM_WORKSPACE_FILE, files), "packages"),
        ]
        return select_members(files, patterns, "package.json")

    @override
    def parse_command(self, words: list[str]) -> list[str]:
        return self.filter_packages(list_operands(words, "npm|pnpm|yarn", "add|i|install"))

    @override
    def list_registry_urls(self, files: Files) -> list[str]:
        locks = b"".join(files.get(name, b"") for name in self.lock_names).decode(errors="replace")
        return sorted(set(re.findall(r'\bresolved"?:? "(https?://[^/"@]+/)[^"]*/-/[^"/]+\.tgz', locks)))

    @override
    def build_variables(self, files: Files, settings: MirrorSettings) -> dict[str, str]:
        proxy_url = f"http://127.0.0.1:{settings.proxy_port}"
        # A proxy or a CA file in the user's settings would take precedence over the standard variables.
        variables = {
            "NODE_EXTRA_CA_CERTS": settings.bundle_path,
            "npm_config_cafile": settings.bundle_path,
            "npm_config_proxy": proxy_url,
            "npm_config_https_proxy": proxy_url,
            # The default of 10 to 60 seconds between attempts is far too long for a local server.
            "npm_config_fetch_retries": "6",
            "npm_config_fetch_retry_mintimeout": "100",
            "npm_config_fetch_retry_maxtimeout": "1000",
            "npm_config_audit": "false",
            "npm_config_update_notifier": "false",
        }
        if _detect_manager(files) == "berry":
            variables |= {
                "YARN_HTTP_PROXY": proxy_url,
                "YARN_HTTPS_PROXY": proxy_url,
                "YARN_ENABLE_TELEMETRY": "0",
            }
        return variables

    @override
    def build_probe_script(self, files: Files) -> str:
        manager = _detect_manager(files)
        lines = [
            "npm config get registry",
            "npm config list | sed -n 's/^@[^ ]*:registry = \"\\(.*\\)\"/\\1/p'",
        ]
        if manager == "berry":
            lines += [
                "yarn config get npmRegistryServer",
                "yarn config get npmScopes --json | grep -oE 'https?://[^\"]+'",
            ]
        elif manager != "npm":
            lines.append(f"{manager} config get registry")
        return "\n".join(lines)

    @override
    def sanitize_files(self, files: Files) -> Files:
        sanitized = select_keys(files, self.lock_names)
        for path in files.keys() - sanitized.keys():
            document = _parse_file(path, files)
            kept = _remove_external_specifiers(_extract_dependencies(document))
            kept |= select_keys(document, ("name", "version", "private", "workspaces", "packages"))
            if PINNED_MANAGER.fullmatch(str(document.get("packageManager"))):
                kept["packageManager"] = document["packageManager"]
            sanitized[path] = json.dumps(kept, default=str).encode()  # JSON is valid YAML
        return sanitized

    @override
    def build_download_script(self, old: Files, new: Files, packages: list[str]) -> str:
        install, add, options = DOWNLOAD_COMMANDS[_detect_manager(new)]
        script = f"{install} {options}"
        return f"{add} {options} {shlex.join(packages)} || {{ {script}; false; }}" if packages else script

    @override
    def build_install_command(self, old: Files, new: Files) -> str | None:
        if self._extract_selection(old) == self._extract_selection(new):
            return None
        manager, has_lock = _detect_manager(new), not new.keys().isdisjoint(self.lock_names)
        command = INSTALL_COMMANDS[manager]
        if manager == "npm" and has_lock:  # another version of npm would rewrite a lock file that is current
            is_current = "npm ci --dry-run --ignore-scripts >/dev/null 2>&1"
            return f"{command} $({is_current} && echo --no-save)"
        no_lock_option = {"npm": " --no-save", "berry": ""}.get(manager, " --no-lockfile")
        return command if has_lock else command + no_lock_option

    @override
    def get_user_command(self, files: Files) -> str:
        return f"{_detect_manager(files).replace('berry', 'yarn')} install"

    @override
    def parse_url_path(self, path: str) -> str | None:
        if match := re.search(rf"/({NAME})/-/(?:@[\w.-]+/)?[\w.-]+?-(\d+\.\d+\.\d+[\w.+-]*)\.tgz$", path):
            return f"{match[1]}@{match[2]}"
        return match[1] if (match := re.search(rf"/({NAME})$", path)) else None

    def _extract_selection(self, files: Files) -> dict[str, object]:
        selection = {
            path: content if path in self.lock_names else _extract_dependencies(_parse_file(path, files))
            for path, content in files.items()
        }
        return {path: value for path, value in selection.items() if value}


def _detect_manager(files: Files) -> Manager:
    declared = PINNED_MANAGER.match(str(_parse_file("package.json", files).get("packageManager")))
    name = declared[1] if declared else None
    if name == "pnpm" or (not name and ("pnpm-lock.yaml" in files or PNPM_WORKSPACE_FILE in files)):
        return "pnpm"
    if name == "yarn" or (not name and "yarn.lock" in files and "package-lock.json" not in files):
        is_berry = b"\n__metadata:" in files.get("yarn.lock", b"") or (declared and declared[2] != "1")
        return "berry" if is_berry else "yarn"
    return "npm"


def _parse_file(path: str, files: Files) -> dict[str, Any]:
    content = files.get(path, b"{}")
    try:
        if path.endswith(".json"):
            return get_table(json.loads(content))
        # Aliases are not expanded, because a few lines of them can describe gigabytes.
        is_safe = not any(isinstance(token, yaml.AliasToken) for token in yaml.scan(content))
        return (
            get_table(yaml.safe_load(content))
            if is_safe
            else {"packages": ["**"], "catalog": {"": content.hex()}}
        )
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from error


def _extract_dependencies(document: dict[str, Any]) -> dict[str, Any]:
    selection = select_keys(document, (*DEPENDENCY_KEYS, *SELECTION_KEYS))
    selection["pnpm"] = select_keys(get_table(document, "pnpm"), SELECTION_KEYS)
    return {key: value for key, value in selection.items() if value}


def _remove_external_specifiers(table: dict[str, Any]) -> dict[str, Any]:
    """Remove git, URL, file and patch dependencies, whose installation can run their code."""
    return {
        key: _remove_external_specifiers(value) if isinstance(value, dict) else value
        for key, value in table.items()
        if isinstance(value, dict | bool) or REGISTRY_SPECIFIER.fullmatch(str(value))
    }
