"""Cargo."""

import re
import shlex
from typing import Any, override

import tomlkit

from lidloop.workspace.dependencies.ecosystems.base import (
    PROBE_PACKAGE,
    Ecosystem,
    Files,
    MirrorSettings,
    get_table,
    list_operands,
    parse_toml,
    select_keys,
)

DEPENDENCY_KEYS = ("dependencies", "dev-dependencies", "build-dependencies", "target", "patch")
PACKAGE_KEYS = ("name", "version", "edition", "rust-version", "resolver")


class CargoEcosystem(Ecosystem):
    """Rust crates, which Cargo downloads."""

    name = "cargo"
    manifest_names = ("Cargo.toml",)
    lock_names = ("Cargo.lock",)
    settings_patterns = (".cargo/config.toml", ".cargo/config", "rust-toolchain", "rust-toolchain.toml")
    package_pattern = re.compile(r"\w[\w-]*(@[\w.^~<>=*+,-]+)?", re.ASCII)

    @override
    def parse_command(self, words: list[str]) -> list[str]:
        return self.filter_packages(list_operands(words, "cargo", "add"))

    @override
    def is_index_url(self, registry_url: str, url: str) -> bool:
        return url == registry_url and url.endswith("/config.json")

    @override
    def build_variables(self, files: Files, settings: MirrorSettings) -> dict[str, str]:
        return {
            "CARGO_HTTP_CAINFO": settings.bundle_path,
            "CARGO_HTTP_PROXY": f"http://127.0.0.1:{settings.proxy_port}",
            "CARGO_HTTP_TIMEOUT": "600",
        }

    @override
    def build_probe_script(self, files: Files) -> str:
        # With no cache, Cargo first requests the index's config.json, which names the download host.
        return f"""cargo_home=$(mktemp -d); cp "${{CARGO_HOME:-$HOME/.cargo}}"/config* "$cargo_home"
            cargo init -q --lib --vcs none --name probe probe; cd probe; printf '[workspace]\\n' >> Cargo.toml
            CARGO_HOME=$cargo_home CARGO_NET_RETRY=0 cargo add {PROBE_PACKAGE} >&2"""

    @override
    def sanitize_files(self, files: Files) -> Files:
        sanitized = select_keys(files, self.lock_names)
        for path in files:
            if path.endswith("Cargo.toml"):
                document = parse_toml(files[path])
                kept = _remove_git_dependencies(
                    select_keys(document, (*DEPENDENCY_KEYS, "features", "workspace"))
                )
                if package := get_table(document, "package"):
                    kept["package"] = select_keys(package, PACKAGE_KEYS)
                    sanitized[path.removesuffix("Cargo.toml") + "src/lib.rs"] = b""
                sanitized[path] = tomlkit.dumps(kept).encode()
        return sanitized

    @override
    def build_download_script(self, old: Files, new: Files, packages: list[str]) -> str:
        script = "cargo fetch; status=$?\n"
        if packages:  # in a package of its own, because the root of a workspace may have none
            script += f"""cd "$(mktemp -d)"; cp -R "$OLDPWD"/{{.cargo,rust-toolchain*}} . 2>/dev/null
                cargo init -q --lib --vcs none --name added
                for name in {shlex.join(packages)}; do cargo add -q "$name" || status=1; done
                cargo fetch\n"""
        return script + "exit $status"

    @override
    def build_install_command(self, old: Files, new: Files) -> str | None:
        def extract_selection(files: Files) -> list[object]:
            documents = [parse_toml(files[path]) for path in sorted(files) if path.endswith("Cargo.toml")]
            tables = [
                select_keys(table, DEPENDENCY_KEYS)
                for document in documents
                for table in (document, get_table(document, "workspace"))
            ]
            return [files.get("Cargo.lock") if "Cargo.lock" in old else None, *filter(None, tables)]

        # Cargo resolves at each build. This only downloads what the next one needs.
        return None if extract_selection(old) == extract_selection(new) else ""

    @override
    def get_user_command(self, files: Files) -> str:
        return "cargo fetch"

    @override
    def parse_url_path(self, path: str) -> str | None:
        if match := re.search(r"/([\w-]+)/(?:\1-)?(\d[\w.+-]*)(?:/download|\.crate)$", path):
            return f"{match[1]}@={match[2]}"
        if match := re.search(r"/(?:[12]|3/\w|[\w-]{2}/[\w-]{2})/([\w-]+)$", path):
            return match[1]
        return "" if path.endswith("/config.json") else None


def _remove_git_dependencies(table: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _remove_git_dependencies(value) if isinstance(value, dict) else value
        for key, value in table.items()
        if not isinstance(get_table(value).get("git"), str)
    }
