"""Go modules."""

import re
import shlex
from typing import override

from lidloop.workspace.dependencies.ecosystems.base import Ecosystem, Files, MirrorSettings, list_operands

MODULE = r"[a-z0-9][a-z0-9-]*\.[\w.~/-]+"
# Without GOVCS, Go would fall back to cloning a module from its own host.
DOWNLOAD_VARIABLES = "export GOVCS='*:off' GOFLAGS=-mod=mod GOWORK=off"


class GoEcosystem(Ecosystem):
    """Go modules, which the `go` command downloads."""

    name = "go"
    manifest_names = ("go.mod",)
    package_pattern = re.compile(rf"{MODULE}(@[\w.+-]+)?", re.ASCII)

    @override
    def parse_command(self, words: list[str]) -> list[str]:
        return self.filter_packages(list_operands(words, "go", "get|install"))

    @override
    def build_variables(self, files: Files, settings: MirrorSettings) -> dict[str, str]:
        return {"SSL_CERT_FILE": settings.bundle_path}

    @override
    def build_probe_script(self, files: Files) -> str:
        return r"""export GOTOOLCHAIN=local; go env GOPROXY | tr ',|' '\n\n'
            go env GOSUMDB | awk '$1 != "off" { sub(/\+.*/, "", $1); print ($2 ? $2 : "https://" $1) }'"""

    @override
    def sanitize_files(self, files: Files) -> Files:
        return {"go.mod": b"module download\n"}

    @override
    def build_download_script(self, old: Files, new: Files, packages: list[str]) -> str:
        lines = [DOWNLOAD_VARIABLES, "status=0"]
        if modules := sorted(self._list_modules(new)):
            lines.append(f"go mod edit {shlex.join(f'-require={module}' for module in modules)}")
            lines.append(f"go mod download {shlex.join(modules)}; go list -m all >/dev/null || status=1")
        lines += [f"go get {shlex.quote(package)} || status=1" for package in packages]
        return "\n".join([*lines, "go mod download", "exit $status"])

    @override
    def build_install_command(self, old: Files, new: Files) -> str | None:
        return "" if self._list_modules(new) - self._list_modules(old) else None

    @override
    def get_user_command(self, files: Files) -> str:
        return "go mod download"

    @override
    def parse_url_path(self, path: str) -> str | None:
        if re.search(r"/(tile/\d+/[\w/.]+|supported|lookup/[\w.~/!@+-]+)$", path):
            return ""
        if match := re.search(
            r"/([a-z0-9-]+\.[\w.~/!-]+)/@(?:latest|v/list|v/([\w.+!-]+)\.(?:info|mod|zip))$", path
        ):
            package = f"{match[1]}@{match[2] or 'latest'}"
            return re.sub("!([a-z])", lambda escape: escape[1].upper(), package)
        return None

    def _list_modules(self, files: Files) -> set[str]:
        text = b"\n".join(files.values()).decode(errors="replace")
        pairs = re.findall(rf"(?m)(?:^\s*|require\s+|=>\s*)({MODULE})\s+(v[\w.+-]+)\s*(?://.*)?$", text)
        return {f"{module}@{version}" for module, version in pairs if not version.endswith("-000000000000")}
